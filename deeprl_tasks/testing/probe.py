"""Runs a lone task and checks what it returns. Inside a pool's worker, it can be stopped when it hangs."""

import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np

from deeprl_tasks.errors import MissingDependency, UnknownTask
from deeprl_tasks.monitor.recorder import reported_episode
from deeprl_tasks.pool.worker.rollout.driver import mask_from_method
from deeprl_tasks.tasks.agents import MultiAgentTask
from deeprl_tasks.tasks.base import TRUNCATED, BaseTask, Options
from deeprl_tasks.tasks.gym import masks
from deeprl_tasks.tasks.registry import call_task_fn, make
from deeprl_tasks.testing.actions import RandomChooser
from deeprl_tasks.testing.inspections import Finding, generators, leaks, rendering
from deeprl_tasks.testing.inspections.parts import summary_of
from deeprl_tasks.testing.reports import traced
from deeprl_tasks.testing.subjects import AgentsSubject, Specs, Subject
from deeprl_tasks.testing.time_steps import CheckError, Inconclusive, TimeStep

_SECONDS_PER_CALL = 0.05


def build_first(task_fn: str | Callable[..., Any]) -> BaseTask:
    """What a pool without a ``log_dir`` builds as its task 0."""
    return make(task_fn) if isinstance(task_fn, str) else call_task_fn(task_fn, None, 0)


class Probe(BaseTask):
    """Holds the task under test, and runs commands on it in ``do``. It is a task so that a pool takes it."""

    _task: BaseTask
    _subject: Subject | AgentsSubject
    _globals: generators.States

    def __init__(self, task_fn: str | Callable[..., Any]) -> None:
        super().__init__()
        self._task_fn = task_fn
        self._built = False
        self._activity = ""

    def do(self, command: str, *args: Any) -> Any:
        """The result of a command, or the ``CheckError`` or ``Inconclusive`` that it has run into."""
        self._activity = command
        try:
            return getattr(self, f"_{command}")(*args)
        except UnknownTask:
            raise
        except Inconclusive as reason:
            return reason
        except (CheckError, MissingDependency) as error:
            return CheckError(str(error))
        except (Exception, SystemExit) as error:
            return CheckError(f"Its {self._activity} raised {traced(error)}")

    def close(self) -> None:
        self.do("close")

    def _build(self) -> Specs:
        self._close()
        self._activity, self._globals = "constructor", generators.global_states()
        task = self._task = build_first(self._task_fn)
        self._built = True
        subject = self._subject = AgentsSubject(task) if isinstance(task, MultiAgentTask) else Subject(task)
        return Specs(
            str(task.name),
            subject.observation_space,
            subject.action_space,
            task.max_steps,
            task.waits,
            getattr(task.sample_action, "__func__", None) is not BaseTask.sample_action,
            subject.agents,
            subject.reward_parts,
        )

    def _close(self) -> None:
        built, self._built, self._activity = self._built, False, "close"
        if built:
            self._task.close()

    def _close_twice(self) -> None:
        self._close()
        self._task.close()

    def _reset(self, seed: int | None, options: Options = None) -> TimeStep:
        return self._time_step(self._subject.reset(seed, options))._replace(first=True)

    def _step(self, action: Any) -> TimeStep:
        result = self._subject.step(action)
        if not np.isfinite(result.reward).all():
            result = result._replace(
                violation=result.violation or f"Expected a finite reward, but found {result.reward}."
            )
        if not result.done:
            return self._time_step(result)
        ended, self._activity = not self._task.game_continues, "reset"
        first = self._subject.reset_after_an_end()
        return self._time_step(first)._replace(
            reward=result.reward,
            done=True,
            truncated=bool(result.info.get(TRUNCATED)),
            terminal_state=result.state,
            ended=ended or reported_episode(first.info) is not None,
            violation=result.violation or first.violation,
            info=summary_of(result.info),
        )

    def _time_step(self, result: TimeStep) -> TimeStep:
        """A subject's ``result``, with its mask and with a summary in place of its info."""
        self._activity = masks.METHOD
        # Each of several agents has its own mask, in its state or its info.
        mask = None if self._subject.agents else mask_from_method(self._task)
        if mask is None:
            mask = masks.mask_in(result.state, result.info)
        return result._replace(mask=mask, info=summary_of(result.info))

    def _play_towards_an_end(
        self, chooser: RandomChooser, time_step: TimeStep, most: int
    ) -> tuple[RandomChooser, TimeStep, int]:
        """Take up to ``most`` steps here, which is faster than a round trip for each.

        Returns ``chooser`` as it is now, the last time step with the first violation, and the steps taken.
        """
        until, steps, violation = time.monotonic() + _SECONDS_PER_CALL, 0, None
        while not steps or (steps < most and not time_step.ended and time.monotonic() < until):
            self._activity = "step"
            time_step = self._step(chooser.choose(time_step, self._sample_action))
            steps, violation = steps + 1, violation or time_step.violation
        return chooser, time_step._replace(violation=violation), steps

    def _sample_action(self) -> Any:
        return self._task.sample_action()

    def _globals_drawn_from(self) -> list[str]:
        """The global generators that have moved since just before the task was built."""
        return [name for name, state in generators.global_states().items() if state != self._globals[name]]

    def _generators(self) -> generators.States:
        return generators.all_states(self._task)

    def _findings(self) -> list[Finding]:
        return self._subject.watcher.take_findings()

    def _usage(self) -> leaks.Usage:
        return leaks.usage()

    def _render(self) -> list[Finding]:
        tracemalloc.stop()  # the search for leaks is over, and its tracing would slow the drawing
        return [Finding("render", fault) for fault in rendering.render_faults(self._task)]

    def _render_other_modes(self, seed: int) -> list[Finding]:
        self._close()
        return [Finding("render", fault) for fault in rendering.other_mode_faults(self._task, seed)]
