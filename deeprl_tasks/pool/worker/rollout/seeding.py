"""Seeds the global generators for a rollout's policy, so that a new worker draws what the old one would."""

import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

#: For Python's generator and for numpy's: how to get its state, to set it, to seed it, and to draw from it.
_GENERATORS: list[tuple[Callable[..., Any], ...]] = [
    (random.getstate, random.setstate, random.seed, random.random),
    (partial(np.random.get_state, legacy=False), np.random.set_state, np.random.seed, np.random.random),
]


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
        unseeded, noted = False, []
        for get_state, set_state, set_seed, draw in _GENERATORS:
            before = get_state()
            set_seed(seed)
            noted.append((partial(set_state, before), draw, draw()))
            set_seed(seed)
        output = ask(*arguments)
        if all(draw() == first_number for _, draw, first_number in noted):
            for put_back, _, _ in noted:
                put_back()
        return output

    return seeded
