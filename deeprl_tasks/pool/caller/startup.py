"""Starting a pool: choosing the transport, dividing the tasks among processes, and building them there."""

import itertools
import os
from collections.abc import Sequence
from contextlib import ExitStack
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


class _Unlike(Exception):
    """Two spaces do not fit into one pool."""


def start_workers(settings: Settings, clean_up: ExitStack) -> Builder:
    """Start the workers and build the tasks. Task functions that cannot be pickled get forked workers.

    Closing ``clean_up`` ends the workers, wherever an error or a Ctrl-C has stopped this.
    """
    compiled.notice_if_missing()
    try:
        return _start(settings, clean_up, forks=settings.start_method == "fork")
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
    return _start(settings, clean_up, forks=True)


def _start(settings: Settings, clean_up: ExitStack, forks: bool) -> Builder:
    with interrupts_deferred():
        transport = _transport(settings, forks)
        clean_up.callback(transport.close)
    builder = Builder(transport, table := TaskTable(settings))
    try:
        if not settings.recipe.threads:
            _build_shared(builder, settings)
    except _NeedsProcess as need:
        logger.warning(A_PROCESS_EACH, str(need), settings.num_workers)
        transport.dismiss(transport.shares)
        table.specs.clear()
    if not table.specs:
        transport.arrange(_shares(settings.num_workers, settings.num_workers))
        _build(builder, table.tasks)
    for share in transport.shares:
        transport.connection(share).is_set_up = True
    if not table.specs[0].as_given:
        _join_specs(table)
    elif settings.seed is None:
        table.seeds.unused.clear()
    return builder


def _transport(settings: Settings, forks: bool) -> Transport:
    if settings.processes == 0:
        return InlineTransport(settings)
    if settings.backend == "ray":
        require("ray", "ray")
        from deeprl_tasks.pool.transports.ray.transport import RayTransport

        return RayTransport(settings, shipping.pack(settings.recipe, same_machine=False))
    local = LocalTransport(settings, (shipping.for_fork if forks else shipping.pack)(settings.recipe), forks)
    if settings.recipe.threads:
        return ThreadTransport(local, _shares(settings.num_workers, settings.processes or local.cores()))
    return local


def _build_shared(builder: Builder, settings: Settings) -> None:
    """First come one task per worker and one of each kind, which decide how the tasks are divided."""
    transport, table, processes = builder.transport, builder.table, settings.processes
    transport.arrange(
        guess := _shares(len(table.tasks), transport.cores() if processes is None else processes)
    )
    kinds = len(settings.recipe.task_fns)
    probes = {share: share[: max(1, kinds - share.start)] for share in guess}
    _build(builder, [task for built in probes.values() for task in built])
    shares = guess if processes is not None else _final_shares(settings, guess, list(table.specs.values()))
    if shares != guess:
        # A worker stays only if all that it has built is still its own.
        starts = {share.start for share in shares}
        leaving = [share for share, built in probes.items() if len(built) > 1 or built[0] not in starts]
        transport.dismiss(leaving)
        for task in (task for share in leaving for task in probes[share]):
            del table.specs[task]
        transport.arrange(shares)
    if conflict := _build(builder, [task for task in table.tasks if task not in table.specs]):
        logger.warning(
            "Tasks that share a process may disturb each other, because %s. Drop processes=%d, and each "
            "gets its own.",
            conflict,
            processes,
        )


def _build(builder: Builder, tasks: Sequence[int]) -> str:
    """Returns why tasks that share a process should not, if they have to all the same."""
    transport, specs = builder.transport, builder.table.specs
    reply = builder.build(tasks, may_move := transport.settings.processes is None)
    if reply.failures:
        _raise_for(builder, min(reply.failures, key=lambda failure: failure.index))
    # Most tasks are alike, and spaces are slow to load and to compare.
    loaded = {pickled: pickling.load(pickled) for pickled in set(reply.values.values())}
    specs.update({task: loaded[pickled] for task, pickled in reply.values.items()})
    conflicts = (each.conflict for task, each in specs.items() if len(transport.share_of(task)) > 1)
    if (conflict := next(filter(None, conflicts), "")) and may_move:
        raise _NeedsProcess(conflict)
    return conflict


def _raise_for(builder: Builder, failure: Failure) -> NoReturn:
    """Raise the failure of a constructor, unless it comes from sharing a process."""
    transport, task, share = builder.transport, failure.index, builder.transport.share_of(failure.index)
    # Where `task_fn` is not copied, the same env twice is a mistake in it.
    mistaken = isinstance(failure.cause, SameEnv) and not transport.copies_task_fns
    if task == share.start or mistaken or isinstance(failure.cause, shipping.CannotShip):
        raise builder.table.error(failure)
    if transport.settings.processes is not None:
        raise builder.table.error(
            failure,
            f"Task {share.start} was built in the same process without an error. If the simulator "
            f"can be open only once in a process, drop processes={transport.settings.processes}.",
        )
    # Try it alone in a new worker. A process each would be a costly way to learn of a plain error.
    transport.dismiss([share])
    edges = sorted({0, task, task + 1, *(each.stop for each in transport.shares)})
    transport.arrange([range(start, stop) for start, stop in itertools.pairwise(edges)])
    if builder.build([task]).failures:
        raise builder.table.error(failure)
    raise _NeedsProcess(f"beside another task, task {task} {failure.problem.splitlines()[0].rstrip('.')}")


def _final_shares(settings: Settings, guess: list[range], seen: list[TaskSpecs]) -> list[range]:
    """The tasks of each process, now that one task of each has been ``seen``."""
    recipe, count = settings.recipe, settings.num_workers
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


def _join_specs(table: TaskTable) -> None:
    """Check that the tasks' spaces agree, and widen the bounds of task 0's observation space to hold all."""
    first = joined = table.specs[0]
    distinct = {id(table.specs[task]): task for task in reversed(table.tasks)}
    for task in sorted(distinct.values())[1:]:
        specs = table.specs[task]
        if _agents_of(specs) != _agents_of(first):
            raise ValueError(
                f"All tasks of a pool need the same agents, but task 0 ({first.name}) has "
                f"{_agents_of(first):.300} and task {task} ({specs.name}) has {_agents_of(specs):.300}. "
                "Use one pool for each."
            )
        try:
            widest = _widest(getattr(joined, field := "observation_space"), specs.observation_space)
            _widest(getattr(first, field := "action_space"), specs.action_space)
        except _Unlike:
            choices = isinstance(first.action_space, spaces.Discrete) and field == "action_space"
            remedy = "For Atari games, pass full_action_space=True. Otherwise wrap" if choices else "Wrap"
            raise ValueError(
                f"All tasks of a pool need the same {field}, but task 0 ({first.name}) has "
                f"{getattr(first, field)} and task {task} ({specs.name}) has {getattr(specs, field)}. "
                f"{remedy} the envs so that they agree, or use one pool for each."
            ) from None
        # Tasks with other parts of a reward share a pool only if all are scalarised.
        part_keys = joined.part_keys if specs.part_keys == first.part_keys else ()
        joined = table.specs[0] = joined._replace(observation_space=widest, part_keys=part_keys)


def _agents_of(specs: TaskSpecs) -> str:
    if specs.agents is None:
        return "just one"
    return f"the agents {list(specs.agents.names)}{' in turns' * specs.agents.turn_based}"


def _widest(one: Any, other: Any) -> Any:
    """A space that holds both, which may differ only in the bounds of their boxes."""
    is_box = isinstance(one, spaces.Box)
    if type(one) is not type(other) or (is_box and (one.shape, one.dtype) != (other.shape, other.dtype)):
        raise _Unlike
    if equal_spaces(one, other):
        return one
    if is_box:
        low, high = np.minimum(one.low, other.low), np.maximum(one.high, other.high)
        return spaces.Box(low, high, one.shape, one.low.dtype.type)
    if isinstance(one, spaces.Dict) and one.keys() == other.keys():
        return spaces.Dict([(key, _widest(one[key], other[key])) for key in one])
    if isinstance(one, spaces.Tuple) and len(one) == len(other):
        return spaces.Tuple(map(_widest, one, other))
    raise _Unlike
