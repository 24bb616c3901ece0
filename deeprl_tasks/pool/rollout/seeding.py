"""Seeds the global generators for a rollout's policy, so that a new worker draws what the old one would."""

import pickle
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

#: For Python's generator and for numpy's: how to get its state, to set it, and to seed it.
_GENERATORS: list[tuple[Callable[..., Any], ...]] = [
    (random.getstate, random.setstate, random.seed),
    (partial(np.random.get_state, legacy=False), np.random.set_state, np.random.seed),
]


def with_seeded_globals(ask: Callable[..., Any], seed: int) -> Callable[..., Any]:
    """``ask``, with the global generators seeded before its first call.

    Tasks may draw from Python's and numpy's too, and must get the same numbers as under ``step``. So each of
    these is put back if that first call has not used it.
    """
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
    unseeded = True

    def seeded(*arguments: Any) -> Any:
        nonlocal unseeded
        if not unseeded:
            return ask(*arguments)
        unseeded, states = False, []
        for get_state, _, set_seed in _GENERATORS:
            before = get_state()
            set_seed(seed)
            states.append((before, pickle.dumps(get_state())))
        output = ask(*arguments)
        for (get_state, set_state, _), (before, fresh) in zip(_GENERATORS, states, strict=True):
            if pickle.dumps(get_state()) == fresh:
                set_state(before)
        return output

    return seeded
