"""A worker's side of a rollout: it loads the policy, and plays with it or only asks it for actions."""

from collections.abc import Callable
from typing import Any

from deeprl_tasks.pool import compiled
from deeprl_tasks.pool.data.actions import Actions, action_checker
from deeprl_tasks.pool.data.buffers import Buffers, rollout_states
from deeprl_tasks.pool.data.failures import Failure
from deeprl_tasks.pool.data.progress import LOADING, RUNNING, TICK, running
from deeprl_tasks.pool.engines.batch import Batch
from deeprl_tasks.pool.infos import Endings, Infos
from deeprl_tasks.pool.messages import Act, Play
from deeprl_tasks.pool.rollout import trajectory
from deeprl_tasks.pool.rollout.policies import load_policy
from deeprl_tasks.tasks.base import Info
from deeprl_tasks.tasks.gym.spaces import gymnasium_space

POLICY = "the rollout's policy"


class _TaskFailed(Exception):
    """Ends a rollout whose reply has a task's failure."""


class Player:
    """Runs policies for one worker. ``open_rollout`` gives the shared memory for a rollout's states."""

    _policy: Callable[[Any], Any]

    def __init__(self, own_process: bool, open_rollout: Callable[[int], Any] | None) -> None:
        self._own_process = own_process
        self._open_rollout = open_rollout

    def play(self, batch: Batch, request: Play, pool_buffers: Buffers) -> None:
        out, progress, step, first = batch.out, batch.progress, batch.engine.step, request.tasks[0]
        reply, infos = out.reply, []

        def take_step(actions: Actions) -> None:
            step(None, actions)
            progress[RUNNING] = first
            progress[TICK] += 1
            if reply.failures:
                raise _TaskFailed
            if request.keywords:
                infos.extend(_infos_of_ends(batch, request))
                reply.infos.clear()

        shared = None
        if request.shared and self._open_rollout:
            columns = rollout_states(
                batch.buffers.layout, request.steps, len(pool_buffers.ends), self._open_rollout
            )
            shared = [column[:, first : first + len(request.tasks)] for column in columns]
        check = action_checker(gymnasium_space(batch.tasks[0].task.action_space))
        usually_read, out.read_each_step = out.read_each_step, False
        try:
            policy, buffers = self._load(batch, request), batch.buffers
            played = trajectory.play(request.steps, policy, check, take_step, buffers, buffers.states, shared)
            played.infos, played.states = infos, [] if shared else played.states
            reply.values[first] = played
        except _TaskFailed:
            pass
        except BaseException as error:
            reply.fail(Failure.caught(first, POLICY, error))
            reply.failures[-1].recoverable = False
        finally:
            out.read_each_step = usually_read
        reply.infos.clear()
        if reply.failures:
            reply.not_done.update(request.tasks)  # all have run ahead of what the caller will get

    def act(self, batch: Batch, request: Act) -> None:
        reply, first = batch.out.reply, request.tasks[0]
        with running(batch.progress, reply, first, POLICY):
            if request.play is not None:
                self._policy = self._load(batch, request.play)
            for states in request.batches:
                batch.progress[TICK] += 1
                reply.values[first] = self._policy(states)

    def _load(self, batch: Batch, request: Play) -> Callable[[Any], Any]:
        first, progress = request.tasks[0], batch.progress
        tick, progress[RUNNING], progress[TICK] = progress[TICK], first, LOADING
        policy = load_policy(request.policy, request.seeds[first], self._own_process)
        progress[TICK] = tick + 1
        return policy


def _infos_of_ends(batch: Batch, request: Play) -> list[Info]:
    """What the episode files need of the infos of the tasks whose step has just ended."""
    buffers = batch.buffers
    dones, rows = compiled.read_ends(buffers.ends, None)
    if rows is None:
        return []
    ends = compiled.copy_rows(buffers.end_arrays, rows)
    endings = Endings(rows + request.tasks[0], ends, buffers.layout, 0.0, True, None)
    infos = Infos(request.tasks, buffers.info_arrays, buffers.info_forms, batch.out.reply, endings)
    return [{key: info[key] for key in request.keywords if key in info} for info in infos[dones]]
