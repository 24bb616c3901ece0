"""Every seed of a pool, derived from the one that the caller gave."""

import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.tasks.state.generators import seed_globals

# Some simulators take only a signed 32-bit seed.
_LIMIT = 2**31
_REBUILD, _GLOBALS, _SAMPLING, _POLICY, _EVALUATION, _SPACES = range(1, 7)


def task_seeds(seed: Any, tasks: Sequence[int]) -> list[int | None]:
    """The seed of each of ``tasks``: derived from an int, or taken from a list."""
    if seed is None:
        return [None] * len(tasks)
    if isinstance(seed, list | tuple | range) or (isinstance(seed, np.ndarray) and seed.ndim):
        if len(seed) != len(tasks):
            raise ValueError(f"Expected an int or {len(tasks)} seeds, one per task, but found {len(seed)}.")
        return [None if each is None else whole_number("Each seed", each) for each in seed]
    start, stride = np.random.SeedSequence(whole_number("seed", seed)).generate_state(2).tolist()
    # With an odd stride no two tasks of a pool can get the same seed.
    return [(start + task * (stride | 1)) % _LIMIT for task in tasks]


def _derive(*key: int) -> int:
    return int(np.random.SeedSequence(key).generate_state(1)[0]) % _LIMIT


class Seeds:
    """Each task's latest seed, and those of these that no reset has used yet."""

    def __init__(self, seed: Any, count: int) -> None:
        fresh = task_seeds(random.SystemRandom().getrandbits(128), range(count))
        given = task_seeds(seed, range(count))
        self.latest = [(other or 0) if one is None else one for one, other in zip(given, fresh, strict=True)]
        self.unused: dict[int, int] = dict(enumerate(self.latest))
        #: What each task's constructor draws from, whenever the task is built. Only a load changes it.
        self.built = [_derive(_GLOBALS, latest) for latest in self.latest]
        #: The number of evaluations since a seed was last given.
        self.evaluations = 0

    def for_reset(self, task: int, given: int | None) -> int | None:
        """The seed to reset ``task`` with. It is given again until ``used`` is called."""
        if given is not None and not (type(given) is int and given >= 0):
            return given  # only a task that takes its seeds as given gets one like this
        if given is not None:
            self.unused[task] = self.latest[task] = given
            self.evaluations = 0
        return self.unused.get(task)

    def used(self, task: int) -> None:
        self.unused.pop(task, None)

    def renew(self, task: int) -> None:
        """Give a rebuilt task a seed that it has not played, and that the same run would give again."""
        self.unused[task] = self.latest[task] = _derive(_REBUILD, self.latest[task])

    def for_evaluation(self, given: Sequence[int | None]) -> "Seeds":
        """Those of one more evaluation. Only the first may play the seeds that no reset has used yet."""
        unused, self.evaluations = {} if self.evaluations else self.unused, self.evaluations + 1
        own = [
            unused.get(task, _derive(_EVALUATION, latest, self.evaluations))
            for task, latest in enumerate(self.latest)
        ]
        return Seeds([other if one is None else one for one, other in zip(given, own, strict=True)], len(own))

    def for_policy(self, first_task: int, rollout: int) -> int:
        return _derive(_POLICY, self.latest[first_task], first_task, rollout)

    def for_spaces(self) -> int:
        return _derive(_SPACES, *self.built)

    def for_sampling(self) -> int:
        return _derive(_SAMPLING, *self.latest)


def seed_global_generators(seed: int) -> None:
    seed_globals(seed)
    if (torch := sys.modules.get("torch")) is not None:
        torch.manual_seed(seed)
