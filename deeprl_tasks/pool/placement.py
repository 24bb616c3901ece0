"""Where a pool's tasks run: on which transport, in how many processes, and which of them together."""

import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass

from deeprl_tasks.common.cores import PROCESSES_VARIABLE
from deeprl_tasks.common.extras import require
from deeprl_tasks.common.notices import logger
from deeprl_tasks.pool.data import shipping
from deeprl_tasks.pool.protocol import Blueprint, TaskSpecs
from deeprl_tasks.pool.transports.base import Transport
from deeprl_tasks.pool.transports.inline import InlineTransport
from deeprl_tasks.pool.transports.pipe import PipeTransport
from deeprl_tasks.pool.transports.process import CAN_FORK

# A kernel steps about this many tasks in the time that one more process costs the parent.
_KERNEL_TASKS_PER_PROCESS = 2048


@dataclass(frozen=True)
class Placement:
    """The pool's arguments of the same names."""

    num_workers: int
    processes: int | None
    start_method: str | None
    backend: str
    ray_options: dict[str, object] | None

    def open(self, blueprint: Blueprint) -> Transport:
        """Raises ``CannotShip`` if a clean interpreter could not be given the task functions."""
        if self.processes == 0:
            return InlineTransport(blueprint)
        if self.backend == "ray":
            require("ray", "ray")
            from deeprl_tasks.pool.transports.ray.transport import RayTransport

            processes = self.processes and min(self.processes, self.num_workers)
            return RayTransport(shipping.pack(blueprint), processes, self.ray_options or {})
        if self.start_method == "fork":
            return PipeTransport(blueprint, forks=True)
        return PipeTransport(shipping.pack(blueprint), forks=False)

    def open_by_fork(self, blueprint: Blueprint, reason: shipping.CannotShip) -> Transport:
        """The way out when ``open`` has failed for ``reason``."""
        if self.start_method == "spawn" or self.backend == "ray" or not CAN_FORK:
            forking = ', or use start_method="fork"' if CAN_FORK and self.backend != "ray" else ""
            raise TypeError(
                f"{reason}. Have it capture only plain values, or define it in a module{forking}."
            ) from reason
        logger.warning(
            "%s, so the workers are forked. That is unsafe if this process has threads, gRPC or CUDA. "
            'Capture only what can be pickled to avoid it, or pass start_method="fork" to accept it.',
            reason,
        )
        return PipeTransport(blueprint, forks=True)

    def first_guess(self, transport: Transport) -> list[range]:
        """The tasks of each process, before any task has been seen."""
        return _shares(self.num_workers, transport.cores() if self.processes is None else self.processes)

    def settle(self, guess: list[range], seen: Iterable[TaskSpecs], one_kernel: bool) -> list[range]:
        """The same, knowing one task of each process. ``one_kernel``: all tasks could share a kernel."""
        seen = list(seen)
        if self.processes is not None:
            return guess
        if any(specs.waits for specs in seen):
            return _shares(self.num_workers, self.num_workers)
        if one_kernel and all(specs.has_kernel for specs in seen) and not os.environ.get(PROCESSES_VARIABLE):
            return _shares(
                self.num_workers, min(len(guess), -(-self.num_workers // _KERNEL_TASKS_PER_PROCESS))
            )
        return guess


def _shares(tasks: int, processes: int) -> list[range]:
    processes = max(1, min(processes, tasks))
    edges = [-(-tasks * process // processes) for process in range(processes + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]
