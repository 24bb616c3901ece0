"""The kernel of LunarLander and BipedalWalker: which tasks it can play, and its trial against Gymnasium."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.wrappers import TimeLimit

from deeprl_tasks.tasks.base import Info
from deeprl_tasks.tasks.engine import Outputs, PerTaskEngine
from deeprl_tasks.tasks.families.box2d.lander import Lander
from deeprl_tasks.tasks.families.box2d.stepper import Stepper
from deeprl_tasks.tasks.families.box2d.walker import Walker
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.gym.stack import Stack, Step, plain_stack
from deeprl_tasks.tasks.trial import DIFFERENT_RESULTS, passes_trial

_ENV_METHODS = ("step", "reset")
_TRIAL_STEPS, _TRIAL_EPISODE_STEPS = 260, 120
_PRECISIONS = (np.float32, np.float64, np.float32, np.float16)


class Box2DKernel(PerTaskEngine):
    """Steps each task with a `Stepper` that has passed its trial."""

    def __init__(self, tasks: Sequence[Any], outputs: Outputs) -> None:
        super().__init__(self._step_of, tasks, outputs)
        self._steppers: dict[int, Stepper] = {}
        for task in tasks:  # now, so that the notice of a failed trial comes with the pool's start
            _tried_stepper(task)

    def save(self, rows: Sequence[int]) -> None:
        for row in rows:
            if stepper := self._steppers.get(id(self._tasks[row])):
                stepper.save()
            self._tasks[row]._kernel_reset = None

    def _step_of(self, task: Any) -> Step | None:
        self._steppers.pop(id(task), None)
        if (found := _tried_stepper(task)) is None:
            return None
        kind, stack = found
        if not (_has_plain_constants(kind) and kind.follows(stack.core)):
            return None
        stepper = self._steppers[id(task)] = kind(stack.core)
        return _task_step(task, stack, stepper)


def _task_step(task: Any, stack: Stack, stepper: Stepper) -> Step:
    """The task's faster step. When an episode ends, it hands the task a faster reset for the pool to use."""
    wrapped_step = stack.around(stepper.step)

    def reset() -> tuple[Any, Info]:
        if stack.time_limit is not None:
            stack.time_limit._elapsed_steps = 0
        if stack.monitor is not None:
            stack.monitor.recorder.begin()
            stack.monitor.finished = False
        return stepper.reset(), {}

    def step(action: Any) -> tuple[Any, Any, Any, Info]:
        result = wrapped_step(action)
        if result[2]:
            task._kernel_reset = reset
        return result

    return step


def stepper_class(task: Any) -> tuple[type[Stepper], Stack] | None:
    """What can step ``task``, with the layers of its env. None if it is of another kind."""
    stack = plain_stack(task, _ENV_METHODS)
    # The kernel relies on the pool's check of the actions.
    if stack is None or task.action_space is not stack.core.action_space:
        return None
    core = stack.core
    for kind in Lander, Walker:
        if type(core) is envs.class_at(kind.env_class):
            known = kind.known_arguments.issuperset(getattr(stack.core.spec, "kwargs", ()))
            return (kind, stack) if known else None
    return None


def _has_plain_constants(kind: type[Stepper]) -> bool:
    """A numpy number among the constants of the env's module could change the precision of its steps."""
    constants = vars(kind.module()).values()
    return not any(isinstance(constant, np.generic | np.ndarray) for constant in constants)


def _tried_stepper(task: Any) -> tuple[type[Stepper], Stack] | None:
    if (found := stepper_class(task)) is None:
        return None
    kind, (core, *_) = found
    arguments = kind.trial_arguments(core)

    def fault() -> str | None:
        real, twin = (type(task)(TimeLimit(type(core)(**arguments), _TRIAL_EPISODE_STEPS)) for _ in range(2))
        return None if _plays_alike(kind, real, twin) else DIFFERENT_RESULTS

    return found if passes_trial(type(core).__name__, (kind, *arguments.items()), fault) else None


def _plays_alike(kind: type[Stepper], real: Any, twin: Any) -> bool:
    stack = Stack(twin.env.env, twin.env, None)
    step, generator = _task_step(twin, stack, kind(stack.core)), np.random.default_rng(0)
    real.reset(seed=0)
    twin.reset(seed=0)
    for count in range(_TRIAL_STEPS):
        action: Any = int(generator.integers(4))
        if shape := real.action_space.shape:
            action = generator.normal(size=shape).astype(_PRECISIONS[count % len(_PRECISIONS)])
        (state, reward, done, info), (found, *rest) = real.step(action), step(action)
        if state.tobytes() != found.tobytes() or rest != [reward, done, info]:
            return False
        if done and real.reset().tobytes() != twin.reset().tobytes():
            return False
    return True
