"""Seeds the global generators for a rollout's policy, so that a new worker draws what the old one would."""

import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from deeprl_tasks.tasks.state.generators import global_states, seed_globals, set_global_states


def with_seeded_globals(ask: Callable[..., Any], seed: int) -> Callable[..., Any]:
    """``ask``, with the global generators seeded before its first call.

    Tasks may draw from Python's and numpy's too, and must get the same numbers as under ``step``. So both
    are put back if that first call has used neither. An epsilon-greedy policy may use one only now and then.
    """
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
    unseeded = True

    def seeded(*arguments: Any) -> Any:
        nonlocal unseeded
        if not unseeded:
            return ask(*arguments)
        unseeded, before = False, global_states()
        seed_globals(seed)
        first_numbers = random.random(), np.random.random()
        seed_globals(seed)
        output = ask(*arguments)
        if random.random() == first_numbers[0] and np.random.random() == first_numbers[1]:
            set_global_states(before)
        return output

    return seeded
