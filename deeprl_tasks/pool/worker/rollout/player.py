"""A worker's side of a rollout: it loads the policy, and plays with it or only asks it for actions."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from deeprl_tasks.common.own_generators import OwnGenerators
from deeprl_tasks.pool.protocol import captured
from deeprl_tasks.pool.protocol.actions import Actions
from deeprl_tasks.pool.protocol.buffers import Buffers, rollout_states
from deeprl_tasks.pool.protocol.failures import Failure
from deeprl_tasks.pool.protocol.messages import Act, Play
from deeprl_tasks.pool.protocol.progress import LOADING, RUNNING, STOPPED, TICK, Progress, running
from deeprl_tasks.pool.protocol.rollout.packing import PackedPolicy, unpack_policy
from deeprl_tasks.pool.protocol.rollout.policies import asker
from deeprl_tasks.pool.worker.batch import Batch
from deeprl_tasks.pool.worker.rollout.driver import Driver, mask_from_method
from deeprl_tasks.pool.worker.rollout.loop import play
from deeprl_tasks.tasks.gym.spaces import gymnasium_space

POLICY = "the rollout's policy"


class _CutShort(Exception):
    """Ends a rollout in which a task has failed, or which the caller no longer wants."""


class Player:
    """Runs policies for one worker. The two functions open the shared memory for states and for weights."""

    #: The policy of the latest `Act`.
    _ask: Callable[..., Any]

    def __init__(
        self,
        own_process: bool,
        open_rollout: Callable[[int], Any] | None,
        open_weights: Callable[[range], Any] | None,
    ) -> None:
        self._own_process = own_process
        self._open_rollout, self._open_weights = open_rollout, open_weights
        #: The code of the latest rollout's policy.
        self._code = b""

    def play(self, batch: Batch, request: Play, pool_buffers: Buffers) -> None:
        out, progress, step, first = batch.out, batch.progress, batch.engine.step, request.tasks[0]
        reply, ticket = out.reply, request.ticket
        self._code = request.policy.code or self._code

        def take_step(actions: Actions) -> None:
            step(None, actions)
            progress[RUNNING] = first
            progress[TICK] += 1
            if reply.failures or progress[STOPPED] == ticket:
                raise _CutShort

        def method_masks() -> list[Any]:
            masks = []
            for pooled in batch.tasks:
                with running(progress, reply, pooled.index, "action_masks"), pooled.generators.in_use:
                    masks.append(mask_from_method(pooled.task))
            if reply.failures:
                raise _CutShort
            progress[RUNNING] = first
            return masks

        shared = None
        if request.slot and self._open_rollout:
            layout, count = batch.buffers.layout, len(pool_buffers.ends)
            columns = rollout_states(layout, request.steps, count, request.slot, self._open_rollout)
            shared = [column[:, first : first + len(request.tasks)] for column in columns]
        space, buffers = gymnasium_space(batch.tasks[0].task.action_space), batch.buffers
        try:
            with self._loaded(batch, request, request.policy._replace(code=self._code)) as ask:
                driver = Driver(ask, request.tasks, request.actor, method_masks)
                played = play(
                    request, driver, space, batch.tasks[0].agents, take_step, buffers, buffers.states, shared
                )
            played.states = [] if shared else played.states
            reply.values[first] = played
            for row in played.ends.max(0).nonzero()[0].tolist():
                reply.reset_infos[first + row] = buffers.reset_infos.get(row)
        except _CutShort:
            pass
        except BaseException as error:
            reply.fail(failure_of(error, first))
        if first not in reply.values:
            reply.not_done.update(request.tasks)  # all have run ahead of what the caller will get

    def act(self, batch: Batch, request: Act) -> None:
        reply, first = batch.out.reply, request.tasks[0]
        with running(batch.progress, reply, first, POLICY):
            if request.play is not None:
                with self._loaded(batch, request.play, request.play.policy) as ask:
                    self._ask = ask
            for arguments in request.calls:
                batch.progress[TICK] += 1
                reply.values[first] = self._ask(*arguments)

    def _loaded(self, batch: Batch, request: Play, packed: PackedPolicy) -> AbstractContextManager[Any]:
        load = partial(self._load, batch.progress, request, packed)
        return nullcontext(load()) if self._own_process else captured.loaded_here(load)

    def _load(self, progress: Progress, request: Play, packed: PackedPolicy) -> Any:
        tick, progress[RUNNING], progress[TICK] = progress[TICK], request.tasks[0], LOADING
        ask = asker(unpack_policy(packed, request.seed, self._open_weights))
        progress[TICK] = tick + 1
        if torch := sys.modules.get("torch"):
            ask = _with_own_torch(torch, request.seed, ask)
            if self._own_process:
                torch.cuda.manual_seed_all(request.seed)
        return OwnGenerators(request.seed).around(ask)


def _with_own_torch(torch: Any, seed: int, ask: Callable[..., Any]) -> Callable[..., Any]:
    """Between two calls, torch's global generator is the tasks' again."""
    generator, state = torch.default_generator, torch.Generator().manual_seed(seed).get_state()

    def call(*arguments: Any) -> Any:
        nonlocal state
        of_tasks = generator.get_state()
        try:
            generator.set_state(state)
            return ask(*arguments)
        finally:
            state = generator.get_state()
            generator.set_state(of_tasks)

    return call


def failure_of(error: BaseException, first_task: int) -> Failure:
    """For an error in a rollout that is not a step's, and that new tasks would therefore not cure."""
    failure = Failure.caught(first_task, POLICY, error)
    failure.recoverable = False
    return failure
