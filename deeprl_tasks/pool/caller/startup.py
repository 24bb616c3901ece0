"""Starting a pool: choosing the transport, dividing the tasks among processes, and building them there."""

import itertools
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces

from deeprl_tasks.common.cores import PROCESSES_VARIABLE
from deeprl_tasks.common.extras import require
from deeprl_tasks.common.interrupts import interrupts_deferred
from deeprl_tasks.common.notices import logger
from deeprl_tasks.errors import TaskError
from deeprl_tasks.pool.caller.builder import Builder
from deeprl_tasks.pool.caller.moving import A_PROCESS_EACH
from deeprl_tasks.pool.caller.task_table import TaskTable
from deeprl_tasks.pool.protocol import compiled, pickling, shipping
from deeprl_tasks.pool.protocol.failures import Failure
from deeprl_tasks.pool.protocol.specs import TaskSpecs
from deeprl_tasks.pool.settings import CAN_FORK, Settings
from deeprl_tasks.pool.transports.base import Transport
from deeprl_tasks.pool.transports.inline import InlineTransport
from deeprl_tasks.pool.transports.local import LocalTransport
from deeprl_tasks.pool.transports.threads import ThreadTransport
from deeprl_tasks.pool.worker.sharing import SameEnv
from deeprl_tasks.tasks.gym.spaces import equal_spaces

# A kernel steps about this many tasks in the time that one more process costs the caller.
_KERNEL_TASKS_PER_PROCESS = 2048


class _NeedsProcess(Exception):
    """The tasks need a process each. The message says why, as in "because ..."."""


class _Placement:
    """Finds out, by building them, how the tasks are to be divided among processes."""

    def __init__(self, builder: Builder, table: TaskTable) -> None:
        self._builder, self.transport, self._table = builder, builder.transport, table

    def start(self, settings: Settings) -> None:
        """Build every task, in a process each if they turn out to need that."""
        transport, table, count = self.transport, self._table, settings.num_workers
        if settings.recipe.threads:
            transport.arrange(_shares(count, count))
            return self._build(table.tasks)
        try:
            self._build_shared(settings)
            return
        except _NeedsProcess as need:
            reason = str(need)
        logger.warning(A_PROCESS_EACH, reason, count)
        transport.dismiss(transport.shares)
        table.specs.clear()
        transport.arrange(_shares(count, count))
        self._build(table.tasks)

    def _build_shared(self, settings: Settings) -> None:
        """First come one task per worker and one of each kind, which decide the placement."""
        transport, table = self.transport, self._table
        guess = _shares(
            settings.num_workers, transport.cores() if settings.processes is None else settings.processes
        )
        transport.arrange(guess)
        kinds = len(settings.recipe.task_fns)
        probes = {share: share[: max(1, kinds - share.start)] for share in guess}
        self._build([task for built in probes.values() for task in built])
        shares = _final_shares(settings, guess, list(table.specs.values()))
        if shares != guess:
            # A worker stays only if all that it has built is still its own.
            starts = {share.start for share in shares}
            leaving = [share for share, built in probes.items() if len(built) > 1 or built[0] not in starts]
            transport.dismiss(leaving)
            for task in (task for share in leaving for task in probes[share]):
                del table.specs[task]
            transport.arrange(shares)
        self._build([task for task in table.tasks if task not in table.specs])
        if conflict := self._conflict():
            logger.warning(
                "Tasks that share a process may disturb each other, because %s. Drop processes=%d, and each "
                "gets its own.",
                conflict,
                settings.processes,
            )

    def _build(self, tasks: Sequence[int]) -> None:
        reply = self._builder.build(tasks, may_move=self.transport.settings.processes is None)
        if reply.failures:
            self._raise_for(min(reply.failures, key=lambda failure: failure.index))
        # Most tasks are alike, and spaces are slow to load and to compare.
        loaded = {pickled: pickling.load(pickled) for pickled in set(reply.values.values())}
        self._table.specs.update({task: loaded[pickled] for task, pickled in reply.values.items()})
        if self.transport.settings.processes is None and (conflict := self._conflict()):
            raise _NeedsProcess(conflict)

    def _conflict(self) -> str:
        """Why tasks that share a process should not. Empty if nothing shows that."""
        found = (
            specs.conflict
            for task, specs in self._table.specs.items()
            if specs.conflict and len(self.transport.share_of(task)) > 1
        )
        return next(found, "")

    def _raise_for(self, failure: Failure) -> NoReturn:
        """Raise the failure of a constructor, unless it comes from sharing a process."""
        transport, task, advice = self.transport, failure.index, ""
        share = transport.share_of(task)
        # Where `task_fn` is not copied, the same env twice is a mistake in it.
        mistaken = isinstance(failure.cause, SameEnv) and not transport.copies_task_fns
        if task != share.start and not mistaken and not isinstance(failure.cause, shipping.CannotShip):
            if transport.settings.processes is not None:
                advice = (
                    f"Task {share.start} was built in the same process without an error. If the simulator "
                    f"can be open only once in a process, drop processes={transport.settings.processes}."
                )
            elif self._builds_alone(task):
                problem = failure.problem.splitlines()[0].rstrip(".")
                raise _NeedsProcess(f"beside another task, task {task} {problem}")
        raise self._table.error(failure, advice)

    def _builds_alone(self, task: int) -> bool:
        """Try one task in a new worker. A process each would be a costly way to learn of a plain error."""
        transport, share = self.transport, self.transport.share_of(task)
        transport.dismiss([share])
        alone = range(task, task + 1)
        parts = [part for part in (range(share.start, task), alone, range(task + 1, share.stop)) if part]
        transport.arrange(
            [part for each in transport.shares for part in (parts if each == share else [each])]
        )
        return not self._builder.build([task]).failures


def start_workers(settings: Settings, table: TaskTable, clean_up: ExitStack) -> Builder:
    """Start the workers and build the tasks. Task functions that cannot be pickled get forked workers.

    Closing ``clean_up`` ends the workers, wherever an error or a Ctrl-C has stopped this.
    """
    compiled.notice_if_missing()
    try:
        return _start_on(partial(_transport, settings), settings, table, clean_up)
    except (shipping.CannotShip, TaskError) as error:
        reason = error if isinstance(error, shipping.CannotShip) else error.__cause__
        if not isinstance(reason, shipping.CannotShip):
            raise
    clean_up.close()
    can_fork = CAN_FORK and settings.backend != "ray"
    if settings.start_method is not None or not can_fork:
        forking = ', or use start_method="fork"' if can_fork else ""
        raise TypeError(
            f"{reason}. Have it capture only plain values, or define it in a module{forking}."
        ) from reason
    logger.warning(
        "%s, so the workers are forked. That is unsafe if this process has threads, gRPC or CUDA. "
        'Capture only what can be pickled to avoid it, or pass start_method="fork" to accept it.',
        reason,
    )
    table.specs.clear()
    forking_transport = partial(_local_transport, settings, forks=True)
    return _start_on(forking_transport, settings, table, clean_up)


def _transport(settings: Settings) -> Transport:
    if settings.processes == 0:
        return InlineTransport(settings)
    if settings.backend == "ray":
        require("ray", "ray")
        from deeprl_tasks.pool.transports.ray.transport import RayTransport

        return RayTransport(settings, shipping.pack(settings.recipe, same_machine=False))
    return _local_transport(settings, forks=settings.start_method == "fork")


def _local_transport(settings: Settings, forks: bool) -> Transport:
    local = LocalTransport(settings, (shipping.for_fork if forks else shipping.pack)(settings.recipe), forks)
    if settings.recipe.threads:
        return ThreadTransport(local, _shares(settings.num_workers, settings.processes or local.cores()))
    return local


def _start_on(
    open_transport: Callable[[], Transport], settings: Settings, table: TaskTable, clean_up: ExitStack
) -> Builder:
    with interrupts_deferred():
        transport = open_transport()
        clean_up.callback(transport.close)
    builder = Builder(transport, table)
    _Placement(builder, table).start(settings)
    for share in transport.shares:
        transport.connection(share).is_set_up = True
    return builder


def _final_shares(settings: Settings, guess: list[range], seen: list[TaskSpecs]) -> list[range]:
    """The tasks of each process, now that one task of each has been ``seen``."""
    recipe, count = settings.recipe, settings.num_workers
    if settings.processes is not None:
        return guess
    if any(specs.waits for specs in seen):
        return _shares(count, count)
    one_kernel = recipe.kernels and not recipe.check_finite and len(recipe.task_fns) == 1
    if one_kernel and all(specs.has_kernel for specs in seen) and not os.environ.get(PROCESSES_VARIABLE):
        return _shares(count, min(len(guess), -(-count // _KERNEL_TASKS_PER_PROCESS)))
    return guess


def _shares(tasks: int, processes: int) -> list[range]:
    processes = max(1, min(processes, tasks))
    edges = [-(-tasks * process // processes) for process in range(processes + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]


def join_spaces(table: TaskTable) -> None:
    """Check that the tasks' spaces agree, and widen the bounds of task 0's observation space to hold all."""
    first = table.specs[0]
    for task in table.tasks:
        specs = table.specs[task]
        if specs is not first and _agents_of(specs) != _agents_of(first):
            raise ValueError(
                f"All tasks of a pool need the same agents, but task 0 ({first.name}) has "
                f"{_agents_of(first):.300} and task {task} ({specs.name}) has {_agents_of(specs):.300}. "
                "Use one pool for each."
            )
        for field in ("observation_space", "action_space") if specs is not first else ():
            expected, found = getattr(first, field), getattr(specs, field)
            if not _alike(expected, found):
                choices = isinstance(expected, spaces.Discrete) and field == "action_space"
                remedy = "For Atari games, pass full_action_space=True. Otherwise wrap" if choices else "Wrap"
                raise ValueError(
                    f"All tasks of a pool need the same {field}, but task 0 ({first.name}) has "
                    f"{expected} and task {task} ({specs.name}) has {found}. "
                    f"{remedy} the envs so that they agree, or use one pool for each."
                )
    distinct = {id(specs): specs.observation_space for specs in table.specs.values()}
    if len(distinct) > 1:
        table.specs[0] = first._replace(observation_space=_widest(list(distinct.values())))
    if any(specs.part_keys != first.part_keys for specs in table.specs.values()):
        table.specs[0] = table.specs[0]._replace(part_keys=())  # they share a pool only if all are scalarised


def _agents_of(specs: TaskSpecs) -> str:
    if specs.agents is None:
        return "just one"
    return f"the agents {list(specs.agents.names)}{' in turns' * specs.agents.turn_based}"


def _alike(one: Any, other: Any) -> bool:
    """Whether two spaces differ at most in the bounds of their boxes."""
    if type(one) is not type(other):
        return False
    if isinstance(one, spaces.Box):
        return bool(one.shape == other.shape and one.dtype == other.dtype)
    if isinstance(one, spaces.Dict):
        return one.keys() == other.keys() and all(_alike(one[key], other[key]) for key in one)
    if isinstance(one, spaces.Tuple):
        return len(one) == len(other) and all(map(_alike, one, other))
    return equal_spaces(one, other)


def _widest(alike: list[Any]) -> Any:
    first = alike[0]
    if all(space == first for space in alike):
        return first
    if isinstance(first, spaces.Box):
        lows, highs = [space.low for space in alike], [space.high for space in alike]
        return spaces.Box(np.min(lows, axis=0), np.max(highs, axis=0), first.shape, first.low.dtype.type)
    if isinstance(first, spaces.Dict):
        return spaces.Dict([(key, _widest([space[key] for space in alike])) for key in first])
    if isinstance(first, spaces.Tuple):
        return spaces.Tuple([_widest(list(parts)) for parts in zip(*alike, strict=True)])
    return first
