"""Where other libraries' envs keep their state. The attribute names are stored in snapshots."""

import sys
from typing import Any, NamedTuple

import numpy as np

from deeprl_tasks.common.layers import class_at, derives, weakly_cached
from deeprl_tasks.tasks.state import dm_control, metaworld, mujoco, options


class Simulator(NamedTuple):
    """How to save an env of a class whose whole state is known."""

    #: The attributes that hold state.
    fields: tuple[str, ...] = ()
    #: Whether the rest is in the env's MuJoCo `data`.
    is_mujoco: bool = False


_CLASSIC_CONTROL = {
    "acrobot.AcrobotEnv": ("state",),
    "cartpole.CartPoleEnv": ("state", "steps_beyond_terminated"),
    "continuous_mountain_car.Continuous_MountainCarEnv": ("state",),
    "mountain_car.MountainCarEnv": ("state",),
    "pendulum.PendulumEnv": ("state", "last_u"),
}
_MUJOCO = {
    "ant_v{}.AntEnv": (),
    "half_cheetah_v{}.HalfCheetahEnv": (),
    "hopper_v{}.HopperEnv": (),
    "humanoid_v{}.HumanoidEnv": (),
    "humanoidstandup_v{}.HumanoidStandupEnv": (),
    "inverted_double_pendulum_v{}.InvertedDoublePendulumEnv": (),
    "inverted_pendulum_v{}.InvertedPendulumEnv": (),
    "pusher_v{}.PusherEnv": ("cylinder_pos", "goal_pos", "init_qpos"),
    "reacher_v{}.ReacherEnv": ("goal",),
    "swimmer_v{}.SwimmerEnv": (),
    "walker2d_v{}.Walker2dEnv": (),
}
_SIMULATORS = {
    **{f"classic_control.{path}": Simulator(fields) for path, fields in _CLASSIC_CONTROL.items()},
    **{
        f"mujoco.{path.format(version)}": Simulator(fields, is_mujoco=True)
        for path, fields in _MUJOCO.items()
        for version in (4, 5)
    },
}
# Attributes that do not change how an env plays.
_INCIDENTAL = (
    *("_np_random_seed", "_ezpickle_args"),
    *("screen_width", "screen_height", "screen_dim", "width", "height", "camera_id"),
)
_NUMBERS = (int, float, np.number)
# Left out while they have these values, so that snapshots of format 1, which hold no int, agree.
_USUAL_INTS = {"max_speed": 8, "goal_velocity": 0}
# Envs whose physics world outlives a reset, by the name of a base class.
_REUSED_WORLDS = {"BipedalWalker": "Box2D", "CarRacing": "Box2D", "MJCFBaseBulletEnv": "PyBullet"}
# State that outlives a reset, in envs whose episodes are replayed.
_CARRIED = {
    "pettingzoo.butterfly.knights_archers_zombies.knights_archers_zombies.raw_env": (
        "zombie_spawn_interval._current_step",
    ),
    "pettingzoo.sisl.multiwalker.multiwalker_base.MultiWalkerEnv": ("seed_val",),
}


def carried_fields(env: Any) -> tuple[str, ...]:
    """The attributes of an innermost env that a replay must restore before it resets."""
    return next((paths for kind, paths in _CARRIED.items() if isinstance(env, class_at(kind) or ())), ())


def saver_of(layer: Any) -> Any:
    """What has the layer's ``get_state`` and ``set_state``: the layer itself, unless they are ours."""
    saver = _saver_of_class(type(layer))
    is_ours = saver is not dm_control.Env or dm_control.holds_suite_task(layer)
    return saver(layer) if saver and is_ours else layer


@weakly_cached
def _saver_of_class(kind: type) -> type | None:
    if kind in map(class_at, dm_control.HOLDERS):
        return dm_control.Env
    if derives(kind, "metaworld.sawyer_xyz_env.SawyerXYZEnv", "metaworld."):
        return metaworld.Env
    return metaworld.Layer if derives(kind, "gymnasium.Wrapper", "metaworld.") else None


def simulator_of(env: Any) -> Simulator | None:
    """None if the env's whole state is not known. That includes subclasses, which may have more."""
    kind: type = type(env)
    simulator = _simulator_of_class(kind) if saver_of(env) is env else Simulator()
    return None if simulator and simulator.is_mujoco and mujoco.lets_bodies_sleep(env) else simulator


@weakly_cached
def _simulator_of_class(kind: type) -> Simulator | None:
    found = (each for path, each in _SIMULATORS.items() if class_at(f"gymnasium.envs.{path}") is kind)
    return next(found, None)


def settings(env: Any) -> dict[str, Any]:
    """The constants of an env whose state is known, such as its gravity."""
    simulator = simulator_of(env)
    if simulator is None:
        return {}
    if (saver := saver_of(env)) is not env:
        return options.recorded(saver.settings(), {})
    floats, others = mujoco.constants(env) if simulator.is_mujoco else {}, {}
    for name, value in vars(env).items():
        if name in simulator.fields or name in _INCIDENTAL:
            continue
        if type(value) is float:
            floats[name] = value
        elif simulator.is_mujoco:
            if isinstance(value, (*_NUMBERS, tuple, np.ndarray)):
                others[name] = value
        elif type(value) is not bool and isinstance(value, _NUMBERS) and _USUAL_INTS.get(name) != value:
            others[name] = value
    return options.recorded(floats, others)


def reused_world(env: Any) -> str | None:
    """The name of the env's physics engine, if earlier episodes leave traces in it."""
    names = (kind.__name__ for kind in type(env).__mro__)
    return next((_REUSED_WORLDS[name] for name in names if name in _REUSED_WORLDS), None)


def has_console(env: Any) -> bool:
    """Whether this is ale-py's own env. The generator for its sticky actions is inside the emulator."""
    return type(env) is class_at("ale_py.env.AtariEnv")


def console_state(env: Any) -> bytes:
    return bytes(env.ale.cloneState(include_rng=True).serialize())


def restore_console(env: Any, state: bytes) -> None:
    env.ale.restoreState(sys.modules["ale_py"].ALEState(state))
