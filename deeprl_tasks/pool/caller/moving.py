"""Moves the tasks of one worker into a process each, when that worker has found that they need it."""

from dataclasses import replace

from deeprl_tasks.common.interrupts import interrupts_deferred
from deeprl_tasks.common.notices import notice
from deeprl_tasks.pool.caller.builder import Builder
from deeprl_tasks.pool.protocol.failures import Failure
from deeprl_tasks.pool.protocol.messages import Move, Resume, Stay, requests_among
from deeprl_tasks.pool.transports.base import Transport

A_PROCESS_EACH = "Each task gets a process of its own, because %s. Pass processes=%d to start that way."


def move_apart(builder: Builder, share: range, move: Move) -> Failure | None:
    """Returns why a task did not come back, if one did not. Tasks that only wait then stay as they were."""
    transport, before = builder.transport, builder.transport.shares
    singles = [range(task, task + 1) for task in share]
    if transport.settings.ray_options and not move.is_needed:  # the cluster may lack what each would reserve
        _stay(transport, share, "each would need what ray_options asks for.")
        return None
    if move.is_needed:
        transport.dismiss([share])  # first, since its tasks may hold ports or files
    with interrupts_deferred():
        transport.arrange([part for each in before for part in (singles if each == share else [each])])
        if not move.is_needed:
            transport.set_aside(singles[0])
    failure = _bring_back(builder, singles, move.resume)
    if failure and not move.is_needed:
        with interrupts_deferred():
            transport.put_back(singles[0])
            transport.dismiss(singles[1:])
            transport.dismiss_set_aside()
            transport.arrange(before)
        _stay(transport, share, f"task {failure.index} {failure.problem}")
        return None
    transport.dismiss_set_aside()
    return failure


def _stay(transport: Transport, share: range, why: str) -> None:
    transport.connection(share).policy_code = b""  # it has not read the request that it answered with a move
    transport.ask(Stay(share))
    notice(f"Tasks that share a process wait in turn, and cannot be moved: {why} Pass processes=num_workers.")


def _bring_back(builder: Builder, singles: list[range], resume: Resume) -> Failure | None:
    tasks = range(singles[0].start, singles[-1].stop)
    if failures := builder.set_up(tasks):
        return failures[0]
    answer = builder.resume(
        [replace(resume.only(each), log=requests_among(resume.log, set(each))) for each in singles]
    )
    lost = [
        Failure(task, f"did not come back in a process of its own: {mismatch.reason}.")
        for task, mismatch in answer.values.items()
    ]
    return next(iter(answer.failures or lost or builder.reapply(tasks)), None)
