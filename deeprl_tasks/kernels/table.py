"""Every kernel, by the exact class of the layer that it is for. A subclass may change anything."""

from importlib import import_module

from deeprl_tasks.common.layers import class_at, derives
from deeprl_tasks.kernels.kernel import Kernel, Unsupported

#: Each class as "module.Class", and its kernel as "module:NAME" within this package.
KERNELS: dict[str, str] = {
    # Classic control
    "gymnasium.envs.classic_control.acrobot.AcrobotEnv": "classic:ACROBOT",
    "gymnasium.envs.classic_control.cartpole.CartPoleEnv": "classic:CARTPOLE",
    "gymnasium.envs.classic_control.continuous_mountain_car.Continuous_MountainCarEnv": "classic:CAR",
    "gymnasium.envs.classic_control.mountain_car.MountainCarEnv": "classic:CAR",
    "gymnasium.envs.classic_control.pendulum.PendulumEnv": "classic:PENDULUM",
    # Box2D
    "gymnasium.envs.box2d.bipedal_walker.BipedalWalker": "box2d:WALKER",
    "gymnasium.envs.box2d.lunar_lander.LunarLander": "box2d:LANDER",
    # MuJoCo
    **{
        f"gymnasium.envs.mujoco.{module}_v{version}.{name}": f"mujoco.{place}"
        for module, name, place in (
            ("ant", "AntEnv", "spatial:ANT"),
            ("half_cheetah", "HalfCheetahEnv", "planar:HALF_CHEETAH"),
            ("hopper", "HopperEnv", "planar:HOPPER"),
            ("humanoid", "HumanoidEnv", "spatial:HUMANOID"),
            ("humanoidstandup", "HumanoidStandupEnv", "spatial:HUMANOID_STANDUP"),
            ("inverted_double_pendulum", "InvertedDoublePendulumEnv", "mounted:INVERTED_DOUBLE_PENDULUM"),
            ("inverted_pendulum", "InvertedPendulumEnv", "mounted:INVERTED_PENDULUM"),
            ("reacher", "ReacherEnv", "mounted:REACHER"),
            ("swimmer", "SwimmerEnv", "planar:SWIMMER"),
            ("walker2d", "Walker2dEnv", "planar:WALKER2D"),
        )
        for version in (4, 5)
    },
    "gymnasium.envs.mujoco.pusher_v5.PusherEnv": "mujoco.mounted:PUSHER",
    # dm_control
    "dm_control.rl.control.Environment": "dm_control.environment:ENVIRONMENT",
    "shimmy.dm_control_compatibility.DmControlCompatibilityV0": "dm_control.shimmy:COMPATIBILITY",
    "deeprl_tasks.tasks.families.dmc.SuiteEnv": "kernel:OWN_STEP",
    # Atari and Procgen, and wrappers for images
    "ale_py.env.AtariEnv": "atari.screens:ENV",
    "deeprl_tasks.tasks.families.atari.env.AtariEnv": "kernel:OWN_STEP",
    "deeprl_tasks.tasks.families.procgen.env.ProcgenEnv": "kernel:OWN_STEP",
    "gymnasium.wrappers.AtariPreprocessing": "atari.wrappers:PREPROCESSING",
    "gymnasium.wrappers.FrameStackObservation": "atari.wrappers:FRAME_STACK",
    "gymnasium.wrappers.GrayscaleObservation": "atari.wrappers:GRAYSCALE",
    "gymnasium.wrappers.ResizeObservation": "atari.wrappers:RESIZE",
    "stable_baselines3.common.atari_wrappers.MaxAndSkipEnv": "atari.wrappers:MAX_AND_SKIP",
    "stable_baselines3.common.atari_wrappers.WarpFrame": "atari.wrappers:WARP_FRAME",
    "stable_baselines3.common.atari_wrappers.AtariWrapper": "kernel:OWN_STEP",
    "stable_baselines3.common.atari_wrappers.EpisodicLifeEnv": "kernel:OWN_STEP",
    "stable_baselines3.common.atari_wrappers.FireResetEnv": "kernel:OWN_STEP",
    "stable_baselines3.common.atari_wrappers.NoopResetEnv": "kernel:OWN_STEP",
    "stable_baselines3.common.atari_wrappers.StickyActionEnv": "kernel:OWN_STEP",
    # Other wrappers
    "gymnasium.wrappers.TimeLimit": "wrappers.episodes:TIME_LIMIT",
    "gymnasium.wrappers.OrderEnforcing": "wrappers.episodes:ORDER_ENFORCING",
    "gymnasium.wrappers.PassiveEnvChecker": "wrappers.episodes:PASSIVE_ENV_CHECKER",
    "gymnasium.wrappers.RecordEpisodeStatistics": "wrappers.episodes:EPISODE_STATISTICS",
    "gymnasium.wrappers.TransformAction": "wrappers.transforms:TRANSFORM_ACTION",
    "gymnasium.wrappers.ClipAction": "wrappers.transforms:CLIP_ACTION",
    "gymnasium.wrappers.RescaleAction": "wrappers.transforms:RESCALE_ACTION",
    "gymnasium.wrappers.TransformObservation": "wrappers.transforms:TRANSFORM_OBSERVATION",
    "gymnasium.wrappers.FlattenObservation": "wrappers.transforms:FLATTEN_OBSERVATION",
    "gymnasium.wrappers.FilterObservation": "wrappers.transforms:FILTER_OBSERVATION",
    "gymnasium.wrappers.ReshapeObservation": "wrappers.transforms:RESHAPE_OBSERVATION",
    "gymnasium.wrappers.RescaleObservation": "wrappers.transforms:RESCALE_OBSERVATION",
    "gymnasium.wrappers.DtypeObservation": "wrappers.transforms:DTYPE_OBSERVATION",
    "gymnasium.wrappers.NormalizeObservation": "wrappers.transforms:NORMALIZE_OBSERVATION",
    "gymnasium.wrappers.TransformReward": "wrappers.transforms:TRANSFORM_REWARD",
    "gymnasium.wrappers.ClipReward": "wrappers.transforms:CLIP_REWARD",
    "gymnasium.wrappers.NormalizeReward": "wrappers.transforms:NORMALIZE_REWARD",
    "stable_baselines3.common.atari_wrappers.ClipRewardEnv": "wrappers.transforms:SB3_CLIP_REWARD",
    "stable_baselines3.common.monitor.Monitor": "kernel:OWN_STEP",
    "deeprl_tasks.tasks.gym.repeats.ActionRepeat": "kernel:OWN_STEP",
    "deeprl_tasks.tasks.gym.repeats.Pixels": "kernel:OWN_STEP",
    "deeprl_tasks.tasks.families.metaworld.Attempts": "kernel:OWN_STEP",
    "deeprl_tasks.monitor.wrapper.Monitor": "wrappers.episodes:MONITOR",
}

#: For other classes, kernels that run the class's own code: a base, the class's package, and the kernel.
BY_BASE = (
    ("metaworld.sawyer_xyz_env.SawyerXYZEnv", "metaworld.", "metaworld.sawyer:SAWYER"),
    ("gymnasium.envs.mujoco.mujoco_env.MujocoEnv", "", "mujoco.simulation:UNTIMED"),
    ("gymnasium_robotics.core.GoalEnv", "gymnasium_robotics.", "mujoco.simulation:UNTIMED"),
)


def place_of(kind: type) -> str:
    """The class's entry in `KERNELS` or `BY_BASE`, or "" if it has none."""
    paths = (path for path in KERNELS if path.endswith(kind.__name__) and class_at(path) is kind)
    inherited = (place for base, package, place in BY_BASE if derives(kind, base, package))
    return KERNELS.get(next(paths, "")) or next(inherited, "")


def kernel_for(kind: type) -> Kernel:
    """Imports the kernel, and no simulator that is not loaded. Raises ``Unsupported`` if there is none."""
    module, _, name = place_of(kind).partition(":")
    if not module:
        raise Unsupported("there is none for its class")
    try:
        kernel: Kernel = getattr(import_module(f"{__package__}.{module}"), name)
    except ImportError as error:
        raise Unsupported(f"its kernel cannot be imported ({error})") from error
    return kernel
