"""What the caller knows of each task, and can therefore give back to one that is rebuilt."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from deeprl_tasks.common.notices import logger
from deeprl_tasks.errors import TaskError
from deeprl_tasks.pool.caller.arguments import autoreset_mode
from deeprl_tasks.pool.caller.health import Health
from deeprl_tasks.pool.protocol.failures import Failure
from deeprl_tasks.pool.protocol.layout import Layout, Leaf
from deeprl_tasks.pool.protocol.messages import Operation, Reset
from deeprl_tasks.pool.protocol.seeds import Seeds
from deeprl_tasks.pool.protocol.specs import TaskSpecs
from deeprl_tasks.pool.settings import Settings


class TaskTable:
    """Each task's specs, seeds and options. Its actions and lasting changes are in the ``ActionHistory``."""

    def __init__(self, settings: Settings) -> None:
        self.tasks = range(count := settings.num_workers)
        self.health = Health(self.tasks)
        self.seeds = Seeds(settings.seed, count)
        self.seed_sampler()
        self.autoreset = autoreset_mode(settings.autoreset)
        self.specs: dict[int, TaskSpecs] = {}
        #: Pickled, and empty for None.
        self.options = [b""] * count
        #: Packed. A task whose info is empty has no entry.
        self.reset_infos: dict[int, bytes] = {}
        #: The latest call that started or stopped a task's video.
        self.filming: dict[int, Operation] = {}
        #: The number of rollouts so far, from which the policy's seed is derived.
        self.rollouts = 0
        #: The number of loads and restores so far.
        self.restores = 0
        self._was_seeded = False

    def seed_sampler(self) -> None:
        #: All the randomness of `sample_actions`, so that a snapshot can hold it.
        self.sampler = np.random.default_rng(self.seeds.for_sampling())

    def random_actions(self) -> Any:
        layout, count = self._action_layout, len(self.tasks)
        return layout.join([_random_actions(leaf, self.sampler, count) for leaf in layout.leaves])

    @cached_property
    def _action_layout(self) -> Layout:
        if (space := self.specs[0].action_space) is None:
            raise TypeError("These tasks have no action space to sample from. Set their `action_space`.")
        return Layout(deepcopy(space))

    def warn_of_seeds(self, seeds: Sequence[int | None]) -> None:
        """When the caller first gives seeds, say which kinds of task do not follow them."""
        if not self._was_seeded and any(seed is not None for seed in seeds):
            self._was_seeded = True
            for text in {specs.seed_notice for specs in self.specs.values()} - {""}:
                logger.warning(text)

    def reset_request(
        self, tasks: Sequence[int], seeds: dict[int, int | None], options: dict[int, bytes], new_game: bool
    ) -> Reset:
        """A reset in which a task without a seed gets its unused one, if any, and keeps its options."""
        return Reset(
            tasks,
            {task: self.seeds.for_reset(task, seeds.get(task)) for task in tasks},
            {task: options.get(task, self.options[task]) for task in tasks},
            new_game,
        )

    def note_reset(self, reset: Reset) -> None:
        for task in reset.tasks:
            self.options[task] = reset.options[task]
            self.seeds.used(task)

    def note_reset_infos(self, packed: Iterable[tuple[int, bytes]]) -> None:
        for task, info in packed:
            if info:
                self.reset_infos[task] = info
            else:
                self.reset_infos.pop(task, None)

    def name_of(self, task: int) -> str | None:
        return self.specs[task].name if task in self.specs else None

    def title(self, task: int) -> str:
        return f"Task {task} ({self.name_of(task)})"

    def error(self, failure: Failure, advice: str = "") -> TaskError:
        return failure.error(self.name_of(failure.index), advice)

    def raise_first(self, failures: Sequence[Failure]) -> None:
        if failures:
            raise self.error(min(failures, key=lambda failure: failure.index))


def _random_actions(leaf: Leaf, generator: np.random.Generator, count: int) -> Any:
    space, shape = leaf.space, (count, *leaf.shape)
    if isinstance(space, spaces.Discrete):
        return generator.integers(space.start, int(space.start) + int(space.n), shape)
    if isinstance(space, spaces.Box) and leaf.dtype.kind == "f" and space.is_bounded():
        return generator.uniform(space.low, space.high, shape).astype(leaf.dtype)
    space.seed(int(generator.integers(2**31)))
    samples = [space.sample() for _ in range(count)]
    return tuple(samples) if leaf.loose else np.stack(samples)
