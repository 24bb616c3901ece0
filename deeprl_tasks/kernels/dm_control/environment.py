"""The step of dm_control's ``Environment``. Most tasks' rewards and observations are their own code."""

import copy
from contextlib import suppress
from functools import cache, partial
from typing import Any

import mujoco
import numpy as np
from dm_control import suite
from dm_control.rl.control import flatten_observation
from dm_control.utils import rewards
from dm_env import StepType, TimeStep

from deeprl_tasks.common.layers import derives
from deeprl_tasks.kernels.dm_control.rules import RULES
from deeprl_tasks.kernels.dm_control.stand_ins import (
    class_of_doubles,
    is_library_tolerance,
    remembering,
    reward_methods,
)
from deeprl_tasks.kernels.kernel import Kernel, Unsupported
from deeprl_tasks.kernels.methods import watch
from deeprl_tasks.kernels.mujoco._compiled import take_action, untimed
from deeprl_tasks.kernels.mujoco.simulation import CLOCK, refuse_callbacks

_RUNGE_KUTTA = int(mujoco.mjtIntegrator.mjINT_RK4)
_MID, _LAST = StepType.MID, StepType.LAST


class _Player:
    def __init__(self, env: Any) -> None:
        self.env, self.task, self.physics = env, env._task, env._physics
        bases = (self.task, "rl.control.Task"), (self.physics, "mujoco.Physics")
        if not all(derives(type(each), f"dm_control.{base}", "dm_control.suite.") for each, base in bases):
            raise Unsupported("its task or its physics is not one of the suite's")
        self.tolerance = rewards.tolerance
        if not is_library_tolerance(self.tolerance):
            raise Unsupported("dm_control's tolerance has been replaced, or computes something else")
        refuse_callbacks()
        kind: type = type(self.task)
        self.own_task = watch(self.task, "before_step", *reward_methods(kind))
        self.own_physics = watch(
            self.physics, "set_control", "step", "_step_with_up_to_date_position_velocity"
        )
        self.double: Any = object.__new__(class_of_doubles(kind))
        self.double.__dict__ = vars(self.task)
        self.wrapped_data = None

    def step(self, action: Any) -> Any:
        env, task, physics = self.env, self.task, self.physics
        is_same = env._task is task and env._physics is physics and rewards.tolerance is self.tolerance
        if env._reset_next_step or not (is_same and self.own_task.applies and self.own_physics.applies):
            return NotImplemented
        if physics._data is not self.wrapped_data:
            self._attach()
        # With a timer of its own, somebody is profiling.
        if not physics.legacy_step or mujoco.get_mjcb_time() or not take_action(action, self.ctrl):
            return NotImplemented
        warnings = self.warnings.tobytes()
        untimed(CLOCK, self._simulate, env._n_sub_steps)
        if self.warnings.tobytes() != warnings:
            self._report(warnings)
        task.after_step(physics)
        scorer, observer = (self.rules,) * 2 if self.rules and self.rules.applies() else (self.double, task)
        reward, observation = scorer.get_reward(physics), observer.get_observation(physics)
        if env._flat_observation:
            observation = flatten_observation(observation)
        env._step_count += 1
        discount = 1.0 if env._step_count >= env._step_limit else task.get_termination(physics)
        if discount is None:
            return tuple.__new__(TimeStep, (_MID, reward, 1.0, observation))
        env._reset_next_step = True
        return TimeStep(_LAST, reward, discount, observation)

    def _attach(self) -> None:
        """At the first step, and after the physics has loaded another model."""
        physics = self.physics
        self.wrapped_data, self.model, self.data = physics._data, physics.model.ptr, physics.data.ptr
        self.options, self.ctrl, self.warnings = self.model.opt, self.data.ctrl, physics._warnings
        physics._named = remembering(physics.named)
        self.rules: Any = None
        # Most tasks have none. Or one of its methods has been replaced, or a body renamed.
        with suppress(KeyError, Unsupported):
            self.rules = RULES[type(self.task)](self.task, physics)

    def _simulate(self, count: int) -> None:
        """Like dm_control, it ends with the first half of the next step, so that the sensors are current."""
        if self.options.integrator != _RUNGE_KUTTA:
            mujoco.mj_step2(self.model, self.data)
            count -= 1
        if count > 0:
            mujoco.mj_step(self.model, self.data, count)
        mujoco.mj_step1(self.model, self.data)

    def _report(self, before: bytes) -> None:
        """Have the physics' own check see MuJoCo's counts of warnings change."""
        after, self.warnings[:] = self.warnings.copy(), np.frombuffer(before, self.warnings.dtype)
        with self.physics.check_invalid_state():
            self.warnings[:] = after


def _reset(env: Any, seed: Any, options: Any) -> Any:
    """Some tasks take hundreds of steps in it."""
    is_usual = seed is None and options is None and not mujoco.get_mjcb_time()
    return untimed(CLOCK, type(env).reset, env) if is_usual else NotImplemented


@cache
def _loaded(domain: str, task: str) -> Any:
    return suite.load(domain, task, {"random": 0, "time_limit": 0.2})


def example(domain: str = "walker", task: str = "walk", integrator: int = _RUNGE_KUTTA) -> Any:
    """A copy takes a tenth of the time of a load."""
    env = copy.deepcopy(_loaded(domain, task))
    env.physics.model.opt.integrator = integrator
    return env


ENVIRONMENT = Kernel(
    step=lambda env: _Player(env).step,
    reset=lambda env: partial(_reset, env),
    examples=lambda env: [
        example,
        partial(example, "humanoid", "walk", 0),
        partial(example, "cartpole", "swingup"),
    ],
    trial_steps=12,
)
