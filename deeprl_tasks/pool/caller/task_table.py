"""What the caller knows of each task, and can therefore give back to one that is rebuilt."""

from collections.abc import Iterable, Sequence
from typing import Any

from gymnasium.vector import AutoresetMode

from deeprl_tasks.errors import TaskError
from deeprl_tasks.pool.protocol.failures import Failure
from deeprl_tasks.pool.protocol.messages import Operation, Reset
from deeprl_tasks.pool.protocol.seeds import Seeds
from deeprl_tasks.pool.protocol.specs import TaskSpecs


class TaskTable:
    """Each task's specs, seeds and options. Its actions and lasting changes are in the ``ActionHistory``."""

    def __init__(self, count: int, seed: Any, autoreset: AutoresetMode) -> None:
        self.tasks = range(count)
        self.seeds = Seeds(seed, count)
        self.autoreset = autoreset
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

    def error(self, failure: Failure, advice: str = "") -> TaskError:
        return failure.error(self.name_of(failure.index), advice)

    def raise_first(self, failures: Sequence[Failure]) -> None:
        if failures:
            raise self.error(min(failures, key=lambda failure: failure.index))
