"""The scheduler: it submits steps, waits for them and delivers their results.

    ParallelizedTask.step      checks the actions
      Scheduler.step           within a CallGuard.call:  submit, wait, deliver
        Dispatcher             records what is done; after a failure, Recovery raises, restarts or resumes
          Transport  -- Step -->  ProcessWrapper.handle     in each worker
                     <- Reply --    Engine.step             steps its tasks
      Scheduler._deliver  <======  Buffers                  states, rewards, ends and infos
        EpisodeLog             writes a row for each finished episode

A step counts when it is delivered. Only then are its episodes logged, so a replay doubles no row.
"""

import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from itertools import repeat
from typing import Any, TypeAlias, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from deeprl_tasks.common.notices import logger
from deeprl_tasks.common.stopwatch import Stopwatch
from deeprl_tasks.errors import NotReady, TaskError
from deeprl_tasks.pool.caller import arguments
from deeprl_tasks.pool.caller.agents import ShownAgents
from deeprl_tasks.pool.caller.builder import Builder
from deeprl_tasks.pool.caller.episode_log import EpisodeLog
from deeprl_tasks.pool.caller.guard import CallGuard, Phase, Purpose
from deeprl_tasks.pool.caller.health import Status
from deeprl_tasks.pool.caller.recovery import Recovery
from deeprl_tasks.pool.caller.rollout.carries import CarryTable
from deeprl_tasks.pool.protocol import compiled, pickling
from deeprl_tasks.pool.protocol.actions import action_checker, actions_as_given
from deeprl_tasks.pool.protocol.buffers import Buffers, batch_of, state_of
from deeprl_tasks.pool.protocol.infos import Endings, Infos, View
from deeprl_tasks.pool.protocol.messages import Access, Configure, Reply, Request, Reset, Step
from deeprl_tasks.pool.protocol.seeds import task_seeds
from deeprl_tasks.tasks.gym.spaces import Space

StepResult: TypeAlias = tuple[Any, NDArray[np.float64], NDArray[np.bool_], Infos]
T = TypeVar("T")
_LONGEST_PAUSE_SECONDS = 0.005

# Looking up a member on its enum is slow, and many steps need these.
_SAME_STEP, _NEXT_STEP = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP
_PENDING, _FINISHED = Status.PENDING, Status.FINISHED


def pause_after(seconds: float) -> float:
    """The time until the next look at the workers, which adds only a little to a wait of ``seconds``."""
    return min(seconds / 16, _LONGEST_PAUSE_SECONDS)


class Scheduler:
    """Runs the calls on one pool, one at a time."""

    #: Set by `attach`, as soon as the layout of the states is known.
    buffers: Buffers

    def __init__(self, builder: Builder) -> None:
        table, settings = builder.table, builder.transport.settings
        self.table, self.health, self._all_tasks = table, table.health, table.tasks
        self.builder, self.transport = builder, builder.transport
        space, self.as_given = table.specs[0].action_space, table.specs[0].as_given
        self._check_actions = partial(actions_as_given, space) if self.as_given else action_checker(space)
        module = compiled.extension() or compiled
        self._copy_rows = self._copy_results = module.copy_rows
        self._read_ends = module.read_ends
        if not settings.copy:
            self._copy_results = compiled.view_rows
            self._read_ends = partial(compiled.read_ends_into, np.zeros(len(table.tasks), bool))
        self.log = EpisodeLog(table.specs, settings.info_keywords)
        self.recovery = Recovery(builder)
        self.dispatcher, self.guard = self.recovery.dispatcher, CallGuard(table, self.recovery, self.log)
        self.carries = CarryTable(table)
        #: None unless the tasks have several agents.
        self.agents = table.specs[0].agents and ShownAgents(table.specs[0].agents, table, self.carries)
        self._has_reward_parts = bool(table.specs[0].part_keys)
        #: One task's states, in a space that the caller may edit. None until a reset shows it, if need be.
        self.shown_space = self.agents and deepcopy(self.agents.spec.observations.space)
        if (states := table.specs[0].observation_space) is not None:
            self.attach(states)

    def attach(self, space: Space) -> None:
        try:
            self.builder.attach(space)
        finally:
            if self.transport.buffers is not None:
                self.buffers = self.transport.buffers
                self._view = View(self.buffers.layout, {})
                self.dispatcher.follow(self.buffers)
                if self.agents:
                    self.agents.follow(self.buffers)
                else:
                    self.shown_space = deepcopy(self.buffers.layout.space)

    # The step. `step` runs within a `guard.call`, and `send` and `recv` make their own.

    def checked_step(self, tasks: Sequence[int], actions: Any) -> Step:
        return Step(tasks, self._check_actions(actions, len(tasks)))

    def step(self, step: Step) -> StepResult:
        if self.health.statuses:
            self._admit_finished(step.tasks)
        self.dispatcher.submit(step)
        self.dispatcher.wait(step.tasks)
        return self._deliver(step.tasks)

    def send(self, step: Step) -> None:
        def submit(step: Step) -> None:
            self._admit_finished(step.tasks)
            self.health.set_status(step.tasks, Status.PENDING)
            self.dispatcher.submit(step)

        self.guard.call(submit, step, step.tasks, Purpose.STEP)

    def recv(self, least: int, most: int, timeout: float | None) -> tuple[Sequence[int], StepResult]:
        self.guard.check_phase()
        # In the order of sending, so that a limit on their number starves none.
        pending = [task for task, status in self.health.statuses.items() if status is _PENDING]
        if not pending:
            dropped = " A failure or an interrupt dropped what was sent; call reset()."
            advice = dropped if self.guard.phase is Phase.BROKEN else ""
            raise NotReady(f"Nothing is pending. Call send() before recv().{advice}")

        def ready() -> list[int]:
            stepping = self.transport.stepping()
            return [task for task in pending if task not in stepping] if stepping else pending

        def receive(wanted: int) -> tuple[Sequence[int], StepResult]:
            if timeout is not None:
                self._collect_until(lambda: len(ready()) >= wanted, timeout)
            elif wanted == len(self._all_tasks):  # quicker than the look at each worker below
                self.dispatcher.wait(self._all_tasks)
            else:
                self.dispatcher.collect(wanted == len(pending))
            while len(chosen := ready()[:most]) < wanted and timeout is None:
                self.dispatcher.collect(True)
            tasks = self._all_tasks if len(chosen) == len(self._all_tasks) else sorted(chosen)
            self.health.set_status(tasks, Status.READY)
            return tasks, self._deliver(tasks)

        return self.guard.call(receive, min(least, len(pending)))

    def finishes_within(self, seconds: float) -> bool:
        """Wait that long at most for all that has been started."""
        wait = partial(self._collect_until, lambda: not self.transport.is_busy(self._all_tasks))
        guard, phase = self.guard, self.guard.phase
        guard.phase = Phase.IDLE if phase is Phase.STARTED else phase
        finishes = guard.call(wait, seconds)
        guard.phase = phase if phase is Phase.STARTED else guard.phase
        return finishes

    def _collect_until(self, is_over: Callable[[], bool], seconds: float) -> bool:
        clock = Stopwatch()
        self.dispatcher.collect(False)
        while not (over := is_over()) and (waited := clock.read()) < seconds:
            time.sleep(pause_after(waited))
            self.dispatcher.collect(False)
        return over

    def _admit_finished(self, tasks: Sequence[int]) -> None:
        """Let the finished ones among these tasks take a step. In the mode NEXT_STEP, that is their reset."""
        health, unseeded = self.health, self.table.seeds.unused
        either = tasks if len(tasks) < len(health.statuses) else health.statuses
        finished = [task for task in either if health.statuses.get(task) is _FINISHED and task in tasks]
        health.set_status(finished, Status.READY)
        if self.table.autoreset is _NEXT_STEP:
            health.resetting.update(finished)
            # One that was rebuilt after its end needs its new seed, which a reset by the worker would lack.
            if rebuilt := unseeded and [task for task in finished if task in unseeded]:
                self.dispatcher.wait(rebuilt)
                self.recovery.write_results(set(rebuilt))

    def _deliver(self, tasks: Sequence[int]) -> StepResult:
        """Copy the results of the finished step out of the buffers, and log its episodes."""
        buffers = self.buffers
        rows = None if tasks is self._all_tasks else tasks
        columns = self._copy_results(buffers.step_arrays, rows)
        rewards = columns.pop()
        states = columns[0] if buffers.layout.flat else batch_of(buffers.layout, columns)
        dones, ended, began = self._read_ends(buffers.ends, rows)
        extra, endings = self.dispatcher.deliver(tasks), None if ended is None else self._endings(ended)
        infos = Infos(tasks, buffers.infos.take(rows), endings, began, states, self._view)
        if self.carries.unstepped:
            self.carries.note_step(tasks)
        if began is not None:
            self.health.note_beginnings(began.tolist())
            self.take_reset_infos(began)
        if (files := self.log.files).all_alike and not files.evaluation_start:
            files.steps += len(tasks)  # what `count` would do, without the time of a call
        else:
            files.count(tasks)
        if endings is not None:
            log, returns, lengths = self.log, endings.rows[1], endings.rows[2]
            if self.health.restarts or self.health.restarted:
                self.health.note_ends(ended, lengths)
            log.record(ended, returns, lengths, endings.time, infos[dones] if log.keywords else ())
        if extra:
            self.log.record_extra(extra)
        if self._has_reward_parts:
            (rewards,) = self._copy_results([buffers.shown_rewards()], rows)
            if self.agents:
                states, infos = self.agents.unpacked_step(tasks, dones, infos)
        return states, rewards, dones, infos

    def take_reset_infos(self, tasks: NDArray[np.intp]) -> list[bytes] | None:
        """Note the infos of the resets that a step has made, and return them unless all are empty."""
        packed = self.buffers.reset_infos.take(tasks)
        if packed or self.table.reset_infos:
            self.table.note_reset_infos(zip(tasks.tolist(), packed or repeat(b""), strict=False))
        return packed

    def _endings(self, tasks: NDArray[np.intp]) -> Endings:
        buffers, log, were_reset = self.buffers, self.log, self.table.autoreset is _SAME_STEP
        if self.carries.memories:
            self.carries.note_ends(tasks.tolist())
        if not were_reset:
            self.health.set_status(tasks.tolist(), _FINISHED)
        return Endings(
            tasks,
            self._copy_rows(buffers.end_arrays, tasks),
            were_reset,
            self.take_reset_infos(tasks) if were_reset else None,
            buffers.given_last_states.take(tasks) if were_reset and self.as_given else None,
            buffers.layout,
            time.monotonic() - log.started,
            log.games,
        )

    # The reset. The dispatcher records it as the replies come, which uses up the seeds and keeps the options.

    def start_reset(
        self, tasks: Sequence[int], single: bool, seed: Any, options: Any, new_game: bool
    ) -> Callable[[], Any]:
        """Returns the function that waits for the reset, and gives a batch of states or a ``single`` one."""
        if not tasks and self.transport.buffers is None:
            return lambda: np.zeros(0)
        table, listed = self.table, [seed] if single and np.ndim(seed) == 0 else seed
        seeds = listed if self.as_given and type(listed) is list else task_seeds(listed, tasks)
        table.warn_of_seeds(seeds)
        pickled = zip(tasks, arguments.pickled_options(options, len(tasks)), strict=True)
        given = dict(zip(tasks, seeds, strict=True)), {task: each for task, each in pickled if each}

        def finish(reset: Reset) -> Any:
            self.finish_reset(reset, started=True)
            if seed is not None and tasks is table.tasks and not self.as_given:
                table.rollouts = 0
                table.seed_sampler()
            return self.states(tasks, single)

        # The request is made only once lost tasks have been rebuilt, since that gives them new seeds.
        return self.guard.start(
            lambda: table.reset_request(tasks, *given, new_game), finish, tasks, Purpose.RESET
        )

    def finish_reset(self, reset: Reset, started: bool = False) -> None:
        self.guard.drop_undelivered()
        spaces = self.ask(reset, started).values
        self.carries.note_reset(reset.tasks)
        self.health.set_status(reset.tasks, Status.READY)
        if self.transport.buffers is None and spaces:  # tasks that declare no space have now shown it
            self.attach(spaces[min(spaces)])

    # Other requests

    def ask(self, request: Request[T], started: bool = False) -> Reply[T]:
        """Within a call: carry out a command."""
        reply = self.dispatcher.ask(request, started)
        if reply.extra_episodes:
            self.log.record_extra(reply.extra_episodes)
        return reply

    def access(
        self, tasks: Sequence[int], kind: str, name: str, payload: Any, lasting: bool = False
    ) -> list[Any]:
        request = Access(tasks, arguments.operation(kind, name, payload, lasting))
        with self.guard.at_rest():
            return self._answers(request, self.guard.call(self.ask, request, tasks))

    def start_call(self, tasks: Sequence[int], name: str, payload: Any) -> Callable[[], list[Any]]:
        request = Access(tasks, arguments.operation("call", name, payload))
        wait = self.guard.start(lambda: request, partial(self.ask, started=True), tasks, Purpose.INSPECT)
        return lambda: self._answers(request, wait())

    def _answers(self, request: Access, reply: Reply[bytes]) -> list[Any]:
        """Outside the call, since these errors leave the pool as it is."""
        self.table.raise_first(reply.failures)
        answers = []
        for task in request.tasks:
            try:
                answers.append(pickling.load(reply.values[task]))
            except Exception as error:
                name = request.operation.name
                raise TaskError(f"Task {task}'s {name!r} cannot be unpickled here: {error}", task) from error
        return answers

    def configure(self, options: dict[int, bytes], autoreset: AutoresetMode) -> None:
        """Set some tasks' pickled reset options, and the mode of all."""
        table, before = self.table, self.table.autoreset
        tasks = list(options) if autoreset is before else table.tasks

        def change(_: None) -> None:
            table.raise_first(self.ask(Configure(tasks, options, autoreset, before)).failures)
            table.autoreset = autoreset
            for task, each in options.items():
                table.options[task] = each
            if autoreset is not before:
                self.recovery.write_results(self.health.restarted)

        self.guard.call(change, None, tasks, Purpose.RESET)

    # The states outside a step

    def show(self, tasks: Sequence[int]) -> None:
        """Note that the caller gets the states which these tasks have now."""
        if self.dispatcher.shown:
            self.dispatcher.shown.update(tasks)
        if self.agents:
            self.agents.show(tasks)

    def states(self, tasks: Sequence[int], single: bool = False) -> Any:
        """Deliver the states of tasks that have been reset or loaded: a batch, or one ``single`` state."""
        self.show(tasks)
        layout, columns = self.buffers.layout, self.buffers.states
        if single:
            return self._unpacked(state_of(layout, columns, tasks[0]))
        rows = None if tasks is self._all_tasks else tasks
        return self._unpacked(batch_of(layout, self._copy_results(columns, rows)))

    def latest_states(self) -> Any:
        if not self.as_given and Status.NEVER_RESET in map(self.guard.status, self._all_tasks):
            return None
        self.guard.check_phase()
        self.health.check(self._all_tasks, to_step=False)
        return self._unpacked(batch_of(self.buffers.layout, self._copy_rows(self.buffers.states, None)))

    def _unpacked(self, states: Any) -> Any:
        return self.agents.spec.states_in(states) if self.agents else states

    # The end

    def close_quietly(self) -> None:
        """For when an exception would hide another one, or could reach nobody."""
        try:
            self.close()
        except TaskError as error:
            logger.warning("%s", error)

    def close(self) -> None:
        """If an interrupt cuts this short, calling it again finishes the job."""
        if self.guard.phase is not Phase.FORKED:
            if self.guard.stream:
                self.guard.stream.close()
            self.guard.phase = Phase.CLOSED
            self.log.files.record_steps()
            self.dispatcher.follow(None)
            self.table.raise_first(self.transport.close())
