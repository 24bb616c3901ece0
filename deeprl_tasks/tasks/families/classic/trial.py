"""Building a kernel only after it has matched the installed Gymnasium on this machine.

Another Gymnasium may have other equations, and another numpy its own sine. Then the pool steps the tasks
themselves, so that results never depend on which tasks share a process.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

from deeprl_tasks.tasks.engine import Outputs, PlainOutputs
from deeprl_tasks.tasks.families.classic.kernel import ClassicKernel
from deeprl_tasks.tasks.families.classic.physics import pendulum
from deeprl_tasks.tasks.families.classic.physics.model import Physics
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.gym.task import GymTask
from deeprl_tasks.tasks.trial import DIFFERENT_RESULTS, passes_trial

_STEPS = 150
_EPISODE_STEPS = 6
_PRECISIONS = (np.float32, np.float64, np.float32, np.float16)


def tried_kernel(physics: Physics, tasks: Sequence[Any], outputs: Outputs) -> ClassicKernel:
    """A kernel for ``tasks``. If it fails its trial, its ``restore`` refuses them."""
    kernel = ClassicKernel(physics, tasks, outputs)
    name = physics.env_class.partition(".")[2]
    if passes_trial(name, (physics, type(tasks[0])), lambda: _fault(physics, tasks[0])):
        kernel.compile()
    return kernel


def _fault(physics: Physics, task: Any) -> str | None:
    # Functions that differ only now and then could slip through a short play.
    if physics is pendulum.PHYSICS and not _widens_squares_exactly():
        return "numpy's power function here is not the C library's"
    angles = np.linspace(-10, 10, 1001)
    for ours, theirs in ((math.sin, np.sin), (math.cos, np.cos)):
        if list(map(ours, angles.tolist())) != theirs(angles).tolist():
            return "numpy's sine and cosine here are not the C library's"
    return None if _plays_alike(physics, task) else DIFFERENT_RESULTS


def _widens_squares_exactly() -> bool:
    """numpy 1 squares a float32 torque as a float64. With AVX-512, 1 result in 250 is off by one bit."""
    torques = np.linspace(-2, 2, 4000, dtype=np.float32)
    if (torques[0] ** 2).dtype == np.float32:
        return True
    return all(torque**2 == float(torque) ** 2 for torque in torques)


def _plays_alike(physics: Physics, task: Any) -> bool:
    real, twin = _fresh_copy(task), _fresh_copy(task)
    state = real.reset(seed=0)
    twin.reset(seed=0)
    outputs = PlainOutputs(np.zeros_like([state]))
    kernel = ClassicKernel(physics, [twin], outputs)
    kernel.compile()

    options = None
    for step, action in enumerate(_actions(real.env.action_space)):
        if step == _STEPS // 5:
            options = physics.trial_options
        # Restoring now and then tries that too, while the steps between try the kernel's own resets.
        if step % 10 == 0 and not kernel.restore([0], [options]):
            return False
        kernel.step(None, np.array([action]))
        state, reward, done, info = real._advance(action)
        if done:
            if not np.array_equal(state, outputs.terminal_states[0]) or len(info) != 1:
                return False
            state = real.reset(options=options)
        elif info:
            return False
        kernel.save([0])
        if not (
            (reward, done) == (outputs.rewards[0], bool(outputs.ends[0]))
            and np.array_equal(state, outputs.states[0])
            and np.array_equal(real.env.env.state, twin.env.env.state)
        ):
            return False
    return True


def _fresh_copy(task: Any) -> Any:
    """A task of the same class, over a new env with short episodes."""
    fresh = object.__new__(type(task))
    GymTask.__init__(fresh, TimeLimit(type(envs.innermost(task.env))(), _EPISODE_STEPS))
    return fresh


def _actions(space: Any) -> list[Any]:
    generator = np.random.default_rng(0)
    if isinstance(space, spaces.Discrete):
        return list(generator.integers(space.n, size=_STEPS).tolist())
    draws = generator.normal(size=(_STEPS, 1))
    return [draw.astype(_PRECISIONS[step % len(_PRECISIONS)]) for step, draw in enumerate(draws)]
