"""After a failure, the caller plays a worker's part of a rollout, so that ``on_failure`` covers each step."""

from collections.abc import Callable
from typing import Any

from deeprl_tasks.errors import NotReady, TaskError
from deeprl_tasks.pool.caller.recovery import ATTEMPTS
from deeprl_tasks.pool.caller.scheduler import Scheduler
from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.actions import Actions
from deeprl_tasks.pool.protocol.messages import Access, Act, Operation, Play, Reply, Step
from deeprl_tasks.pool.protocol.rollout.trajectory import Trajectory
from deeprl_tasks.pool.transports.connection import Connection
from deeprl_tasks.pool.worker.rollout.driver import Driver, mask_from_method
from deeprl_tasks.pool.worker.rollout.loop import play
from deeprl_tasks.pool.worker.rollout.player import failure_of
from deeprl_tasks.tasks.gym import masks


def step_through(scheduler: Scheduler, request: Play, share: range) -> Reply[Trajectory]:
    """The reply that the worker of ``share`` would have given. Nothing is logged."""
    table, dispatcher, answer = scheduler.table, scheduler.dispatcher, Reply[Trajectory]()
    buffers = scheduler.buffers.view(share)

    def take_step(actions: Actions) -> None:
        dispatcher.submit(Step(share, actions))
        dispatcher.wait(share)
        (done,) = buffers.ends.nonzero()
        scheduler.health.note_ends(done + share.start, buffers.final_lengths[done])
        scheduler.take_reset_infos(done + share.start)
        answer.extra_episodes += dispatcher.deliver(share)

    def method_masks() -> list[Any]:
        operation = Operation("apply", masks.METHOD, pickling.dump_code(mask_from_method))
        reply = dispatcher.ask(Access(share, operation))
        table.raise_first(reply.failures)
        dispatcher.compact_if_due(share)
        return [pickling.load(reply.values[task]) for task in share]

    driver = Driver(_remote_policy(scheduler, request, share), share, request.actor, method_masks)
    shown = dispatcher.shown.columns if dispatcher.shown else scheduler.buffers.states
    seen = [column[share.start : share.stop] for column in shown]
    try:
        answer.values[share.start] = play(
            request, driver, table.specs[0].action_space, table.specs[0].agents, take_step, buffers, seen
        )
    except (TaskError, NotReady):
        raise
    except (TypeError, ValueError) as error:
        raise table.error(failure_of(error, share.start)) from error
    finally:
        buffers.release()  # a traceback would keep the shared memory mapped
    return answer


def _remote_policy(scheduler: Scheduler, request: Play, share: range) -> Callable[..., Any]:
    """The policy, run by the worker of ``share``. In this process it could hang or crash the caller."""
    host: Connection | None = None
    calls: list[tuple[Any, ...]] = []

    def policy(*arguments: Any) -> Any:
        nonlocal host
        calls.append(arguments)
        for _ in range(ATTEMPTS):
            # A new worker repeats the earlier calls, which brings back the policy's generators and fields.
            earlier, host = host, scheduler.transport.connection(share)
            reply = scheduler.dispatcher.ask(
                Act(share, None, [arguments]) if host is earlier else Act(share, request, calls)
            )
            if not any(failure.lost for failure in reply.failures):
                break
        scheduler.table.raise_first(reply.failures)
        return reply.values[share.start]

    return policy
