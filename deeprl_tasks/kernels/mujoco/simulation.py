"""What the rules of all MuJoCo envs share: the physics, the reset, and views into the env's own data.

The rules do Gymnasium's arithmetic in its order and on numpy's scalars, so the results have the same bits and
types whatever the options and the action's precision. MuJoCo is called through its binding, which adds next
to nothing to a step, turns MuJoCo's errors into exceptions, and lets those of callbacks through.
"""

import ctypes
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import mujoco
import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.kernels.kernel import Kernel, Unsupported
from deeprl_tasks.kernels.mujoco._compiled import take_action, untimed

Result: TypeAlias = tuple[Any, Any, Any, bool, dict[str, Any]]

_CALLBACKS = ("act_bias", "act_dyn", "act_gain", "contactfilter", "control", "passive", "sensor")


def _clock_address() -> int:
    """Where MuJoCo's ``mjcb_time`` lies, or 0 if the library is not beside the binding.

    While that pointer is null, a step does not time its stages for ``data.timer``, which saves up to a
    quarter of it. The binding's ``set_mjcb_time(None)`` only puts back its own clock.
    """
    folder = Path(mujoco.__file__).parent
    for library in (*folder.glob("libmujoco.*"), *folder.glob("mujoco.dll")):
        try:
            return ctypes.addressof(ctypes.c_void_p.in_dll(ctypes.CDLL(str(library)), "mjcb_time"))
        except (OSError, ValueError):
            continue
    return 0


CLOCK = _clock_address()
#: For any other env on MuJoCo: its own step, while the clock stands still.
UNTIMED = Kernel(lambda env: partial(untimed, CLOCK, type(env).step, env), lambda env: (), wraps=True)


class Simulation:
    """The kernel of one env. A subclass has the rules of one robot, for v4 and v5."""

    #: The env's methods and properties whose work the rules do, apart from those in `kernel`.
    replaces: ClassVar[tuple[str, ...]] = ()
    #: Whether an untrained robot falls within a few dozen steps. Only then does a kernel for `reset` pay.
    falls: ClassVar[bool] = False

    def __init__(self, env: Any) -> None:
        self.env, self.is_v4 = env, type(env).__module__.endswith("_v4")
        refuse_callbacks()
        if not self._attach():
            raise Unsupported("its model lacks a part that the kernel reads")

    @classmethod
    def kernel(cls) -> Kernel:
        shared = ("do_simulation", "_step_mujoco_simulation", "_get_obs", "_get_rew")
        return Kernel(
            step=lambda env: cls(env).step,
            reset=(lambda env: cls(env).reset) if cls.falls else None,
            replaces=shared + cls.replaces + (("reset_model", "set_state") if cls.falls else ()),
            examples=_examples,
        )

    def step(self, action: Any) -> Any:
        return self.play(action) if self._is_usual() and take_action(action, self.ctrl) else NotImplemented

    def reset(self, seed: int | None, options: Any) -> Any:
        if seed is not None or not self._is_usual():
            return NotImplemented
        env = self.env
        mujoco.mj_resetData(self.model, self.data)
        positions, speeds = self.noise()
        self.qpos[:], self.qvel[:] = env.init_qpos + positions, env.init_qvel + speeds
        untimed(CLOCK, mujoco.mj_forward, self.model, self.data)
        return self.observe(), env._get_reset_info()

    def make_views(self, data: Any) -> None:
        """Keep the parts of ``data`` that the rules read. It is called again if the env gets other data."""

    def play(self, action: Any) -> Result:
        """The env's ``step``. The action is in ``ctrl`` already."""
        raise NotImplementedError

    def observe(self) -> Any:
        raise NotImplementedError

    def noise(self) -> tuple[Any, Any]:
        """What a reset adds to the initial positions and speeds."""
        scale, uniform = self.env._reset_noise_scale, self.env.np_random.uniform
        return uniform(-scale, scale, len(self.qpos)), uniform(-scale, scale, len(self.qvel))

    def advance(self) -> Any:
        """Simulate the frames of one step. Returns the env's ``dt``."""
        untimed(CLOCK, mujoco.mj_step, self.model, self.data, self.env.frame_skip)
        mujoco.mj_rnePostConstraint(self.model, self.data)
        return self.options.timestep * self.env.frame_skip

    def survival(self, healthy: Any) -> tuple[Any, Any]:
        """The reward for being healthy, and whether the episode has terminated."""
        reward, can_end = self.env._healthy_reward, self.env._terminate_when_unhealthy
        if self.is_v4:
            return float(healthy or can_end) * reward, not healthy if can_end else False
        if healthy is np.True_ and type(reward) is float:  # arithmetic on numpy's bools is slow
            return np.float64(reward), False
        return healthy * reward, not healthy and can_end

    def _is_usual(self) -> bool:
        env = self.env
        is_attached = (env.model is self.model and env.data is self.data) or self._attach()
        return is_attached and env.render_mode != "human"

    def _attach(self) -> bool:
        model, data = self.env.model, self.env.data
        self.model: Any = None
        try:
            self.options, self.ctrl, self.qpos, self.qvel = model.opt, data.ctrl, data.qpos, data.qvel
            self.make_views(data)
        except (AttributeError, IndexError, KeyError):
            return False  # if it is an error for the env too, the env will say so
        self.model, self.data = model, data
        return True


def refuse_callbacks() -> None:
    if any(getattr(mujoco, f"get_mjcb_{name}")() for name in _CALLBACKS):
        raise Unsupported("a MuJoCo callback is set, which would be called in the trial")


def motion_info(place: Any, before: Any, after: Any, dt: Any) -> dict[str, Any]:
    """The info of a robot that is at ``place``, and whose centre has moved from ``before`` to ``after``."""
    return {
        "x_position": place[0],
        "y_position": place[1],
        "distance_from_origin": length(place),
        "x_velocity": (after[0] - before[0]) / dt,
        "y_velocity": (after[1] - before[1]) / dt,
    }


def length(vector: NDArray[np.float64]) -> Any:
    """``np.linalg.norm(vector)``, without its costly layers of Python."""
    return np.float64(math.sqrt(vector.dot(vector)))


def _examples(env: Any) -> list[Callable[[], Any]]:
    """The env as it is, and with every switch flipped and every weight changed, also a later Gymnasium's."""
    others: dict[str, Any] = {}
    for name, value in vars(env).items():
        if type(value) is bool and name.startswith("_"):
            others[name] = not value
        elif type(value) in (int, float) and name.endswith(("_weight", "_reward", "_scale")):
            others[name] = value + 0.013 * (len(others) + 1)
    return [partial(twin_of, env, {}), partial(twin_of, env, others)]


def twin_of(env: Any, options: dict[str, Any]) -> Any:
    """An env with the same model, but with data of its own. That is quicker than compiling the model."""
    twin: Any = object.__new__(type(env))
    # A function among the attributes may be bound to the original.
    vars(twin).update({name: value for name, value in vars(env).items() if not callable(value)}, **options)
    twin.data, twin.init_qpos = mujoco.MjData(twin.model), env.init_qpos.copy()
    twin.render_mode = twin.mujoco_renderer = None
    return twin
