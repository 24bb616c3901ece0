"""Runs a lone task and checks what it returns. Inside a pool's worker, it can be stopped when it hangs."""

import math
import pickle
import random
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from deeprl_tasks.errors import MissingDependency, UnknownTask
from deeprl_tasks.monitor.recorder import as_reward, reported_episode
from deeprl_tasks.tasks.base import TRUNCATED, BaseTask, Transition, reset_task
from deeprl_tasks.tasks.gym import envs, masks
from deeprl_tasks.tasks.gym.spaces import Space, copy_of, gymnasium_space
from deeprl_tasks.tasks.multi import MultiTask
from deeprl_tasks.tasks.registry import call_task_fn, make
from deeprl_tasks.testing.reports import traced
from deeprl_tasks.testing.spaces import SpaceChecker
from deeprl_tasks.testing.time_steps import CheckError, TimeStep

_SECONDS_PER_CALL = 0.05


class Specs(NamedTuple):
    """What the checks need to know of a built task."""

    name: str
    observation_space: Space | None
    action_space: Space | None
    time_limit: Any
    waits: bool
    #: Whether it has a ``sample_action`` of its own, which may know the legal moves.
    samples_itself: bool
    has_mask_method: bool


def build_first(task_fn: str | Callable[..., Any]) -> BaseTask:
    """What a pool without a ``log_dir`` builds as its task 0."""
    return make(task_fn) if isinstance(task_fn, str) else call_task_fn(task_fn, None, 0)


class Probe(BaseTask):
    """Holds the task under test, and runs commands on it in ``do``. It is a task so that a pool takes it."""

    _task: BaseTask
    _space_checker: SpaceChecker
    _globals: dict[str, bytes]

    def __init__(self, task_fn: str | Callable[..., Any]) -> None:
        super().__init__()
        self._task_fn = task_fn
        self._built = False
        self._activity = ""

    def do(self, command: str, *args: Any) -> Any:
        """The result of a command, or the ``CheckError`` that it has run into."""
        self._activity = command
        try:
            return getattr(self, f"_{command}")(*args)
        except UnknownTask:
            raise
        except (CheckError, MissingDependency) as error:
            return CheckError(str(error))
        except (Exception, SystemExit) as error:
            return CheckError(f"Its {self._activity} raised {traced(error)}")

    def close(self) -> None:
        self.do("close")

    def _build(self) -> Specs:
        self._close()
        self._activity, self._globals = "constructor", _global_generators()
        task = self._task = build_first(self._task_fn)
        self._built = True
        if isinstance(task, MultiTask):
            raise CheckError("A MultiTask is several tasks. Check each of them instead.")
        return Specs(
            str(task.name),
            gymnasium_space(task.observation_space),
            gymnasium_space(task.action_space),
            task.max_steps,
            task.waits,
            getattr(task.sample_action, "__func__", None) is not BaseTask.sample_action,
            self._mask_method() is not None,
        )

    def _close(self) -> None:
        built, self._built, self._activity = self._built, False, "close"
        if built:
            self._task.close()

    def _reset(self, seed: int) -> TimeStep:
        task = self._task
        state = copy_of(reset_task(task, seed))
        self._space_checker = SpaceChecker(task, state)
        violation = self._space_checker.wrong_dims or self._space_checker.violation(state, "the state")
        return TimeStep(state, mask=self._mask(state, task.reset_info), violation=violation)

    def _step(self, action: Any) -> TimeStep:
        task, space_checker = self._task, self._space_checker
        state, reward, done, info = _transition(task.step(action))
        violation = space_checker.violation(state, "the terminal state" if done else "the state")
        if not math.isfinite(reward):
            violation = violation or f"Expected a finite reward, but found {reward}."
        if not done:
            return TimeStep(state, reward, mask=self._mask(state, info), violation=violation)
        ended, truncated, self._activity = not task.game_continues, bool(info.get(TRUNCATED)), "reset"
        first = copy_of(task.reset())
        ended = ended or reported_episode(task.reset_info) is not None
        violation = violation or space_checker.violation(first, "the state after a reset")
        return TimeStep(
            first, reward, True, truncated, state, self._mask(first, task.reset_info), ended, violation
        )

    def _play_towards_an_end(
        self, choose: Callable[..., Any], time_step: TimeStep, most: int
    ) -> tuple[Any, TimeStep, int, Any]:
        """Take up to ``most`` steps here, which is faster than a round trip for each.

        Returns ``choose`` as it is now, the last time step, the steps taken, and their first violation.
        """
        until, steps, violations = time.monotonic() + _SECONDS_PER_CALL, 0, []
        while steps < most and not time_step.ended and (not steps or time.monotonic() < until):
            self._activity = "step"
            time_step = self._step(choose(time_step, self._sample_action))
            steps += 1
            violations.append(time_step.violation)
        return choose, time_step, steps, next(filter(None, violations), None)

    def _sample_action(self) -> Any:
        return self._task.sample_action()

    def _globals_drawn_from(self) -> list[str]:
        """The global generators that have moved since just before the task was built."""
        return [name for name, state in _global_generators().items() if state != self._globals[name]]

    def _mask(self, state: Any, info: Any) -> Any:
        self._activity = masks.METHOD
        if (method := self._mask_method()) is None:
            return masks.mask_in(state, info)
        return method() if callable(method) else method

    def _mask_method(self) -> Any:
        found = (getattr(each, masks.METHOD, None) for each in (self._task, *envs.layers(self._task.env)))
        return next((method for method in found if method is not None), None)


def _transition(result: Any) -> Transition:
    """What a subclass's own ``step`` has returned, in the form that ``BaseTask.step`` gives."""
    if not isinstance(result, tuple | list) or len(result) != 4:
        found = f"{len(result)} values" if isinstance(result, tuple | list) else f"{result!r:.80}"
        raise CheckError(f"Expected a task's step to return (state, reward, done, info), but found {found}.")
    state, reward, done, info = result
    if not isinstance(info, Mapping | None):
        raise CheckError(f"Expected a dict as the info, but found {info!r:.80}.")
    return copy_of(state), as_reward(reward), bool(done), dict(info or {})


def _global_generators() -> dict[str, bytes]:
    return {"np.random": pickle.dumps(np.random.get_state()), "random": pickle.dumps(random.getstate())}
