"""Meta-World's 50 tasks for a robot arm."""

import math
import re
import sys
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.wrappers import TimeLimit, TransformObservation

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.common.extras import missing_command, require
from deeprl_tasks.monitor.recorder import EPISODE_SUMS
from deeprl_tasks.monitor.writer import LogDir
from deeprl_tasks.tasks.base import BaseTask, Info
from deeprl_tasks.tasks.family import Family
from deeprl_tasks.tasks.gym.ids import unknown_name
from deeprl_tasks.tasks.gym.repeats import frame_size, with_repeats_and_pixels
from deeprl_tasks.tasks.state.formats import saved_as

PREFIX = "metaworld:"
# In the order of Meta-World's own one-hot vectors.
_MT10 = """reach push pick-place door-open drawer-open drawer-close button-press-topdown peg-insert-side
    window-open window-close"""
_MT50 = """assembly basketball bin-picking box-close button-press-topdown button-press-topdown-wall
    button-press button-press-wall coffee-button coffee-pull coffee-push dial-turn disassemble
    door-close door-lock door-open door-unlock hand-insert drawer-close drawer-open faucet-open
    faucet-close hammer handle-press-side handle-press handle-pull-side handle-pull lever-pull
    pick-place-wall pick-out-of-hole pick-place plate-slide plate-slide-side plate-slide-back
    plate-slide-back-side peg-insert-side peg-unplug-side soccer stick-push stick-pull push push-wall
    push-back reach reach-wall shelf-place sweep-into sweep window-open window-close"""


@saved_as(
    "MetaWorld",
    arguments=["action_repeat", "pixels", "size", "camera", "frame_stack", "one_hot", "reward_version"],
)
class MetaWorld(BaseTask):
    """One of Meta-World's tasks, such as "pick-place", with a new goal in each episode. The state shows it.

    An episode is truncated after ``max_steps`` actions, by default after 500 of Meta-World's steps. Its
    record has ``success``. ``one_hot``, "MT10" or "MT50", appends the task's place in that set to the state.
    """

    #: The names of the multi-task sets, as a pool takes them.
    MT10 = tuple(PREFIX + name for name in _MT10.split())
    MT50 = tuple(PREFIX + name for name in _MT50.split())

    logged_keys = ("success",)

    def __init__(
        self,
        name: str,
        log_dir: LogDir = None,
        *,
        action_repeat: int = 1,
        max_steps: int | None = None,
        pixels: bool = False,
        size: int | tuple[int, int] | None = None,
        camera: str = "corner2",
        frame_stack: int = 1,
        one_hot: str | None = None,
        reward_version: str = "v2",
    ) -> None:
        super().__init__()
        name = str(name).removeprefix(PREFIX).removesuffix("-v3")
        if PREFIX + name not in self.MT50:
            raise unknown_name(PREFIX + name, self.MT50)
        members = {"MT10": self.MT10, "MT50": self.MT50}.get(str(one_hot), ())
        if one_hot is not None and (pixels or PREFIX + name not in members):
            raise ValueError(
                f"Expected 'MT10' or 'MT50' as one_hot, with {name} in that set and without pixels, "
                f"but found {one_hot!r} and pixels={pixels}."
            )
        if reward_version not in ("v1", "v2"):
            raise ValueError(f"reward_version must be 'v1' or 'v2', but is {reward_version!r}.")
        if max_steps is None:
            max_steps = math.ceil(500 / whole_number("action_repeat", action_repeat, minimum=1))
        shape = frame_size((84 if pixels else 480) if size is None else size)
        env = _env(name, shape, camera, reward_version)
        if members:
            place = np.eye(len(members))[members.index(PREFIX + name)]
            env = TransformObservation(env, lambda state: np.concatenate((state, place)), _states(len(place)))
        env = with_repeats_and_pixels(env, action_repeat, shape if pixels else None, frame_stack)
        self.name = f"metaworld-{name}"
        self.env = self.set_monitor(
            Attempts(TimeLimit(env, whole_number("max_steps", max_steps, minimum=1))), log_dir
        )


def _env(name: str, shape: tuple[int, int], camera: str, reward_version: str) -> Any:
    kind = require("metaworld", "metaworld").ALL_V3_ENVIRONMENTS[f"{name}-v3"]
    env = kind("rgb_array", camera, reward_function_version=reward_version, height=shape[0], width=shape[1])
    if camera not in (cameras := [env.model.camera(each).name for each in range(env.model.ncam)]):
        raise ValueError(f"Expected one of the cameras {', '.join(cameras)}, but found {camera!r}.")
    # Meta-World has no public way to draw each goal afresh, from the env's own generator.
    env._set_task_called, env._freeze_rand_vec, env.seeded_rand_vec = True, False, True
    env._partially_observable, env.max_path_length = False, sys.maxsize
    del env.sawyer_observation_space
    # Its own bounds differ between the tasks, and a first state need not keep them.
    env.observation_space = _states(0)
    return env


def _states(extra: int) -> Box:
    return Box(-np.inf, np.inf, (39 + extra,), np.float64)


@saved_as("MetaWorldAttempts")
class Attempts(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Seeds the env, which ignores a reset's seed, and records whether any step of an episode succeeded."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._success, self._sites = 0.0, env.unwrapped.model.site_pos.copy()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        if seed is not None:
            core: Any = self.unwrapped
            # Basketball places each goal relative to the one before.
            core.np_random, core.model.site_pos = np.random.default_rng(seed), self._sites
        self._success = 0.0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Info]:
        state, reward, terminated, truncated, info = self.env.step(action)
        self._success = max(self._success, float(info["success"]))
        if terminated or truncated:
            info[EPISODE_SUMS] = {"success": self._success}
        return state, reward, terminated, truncated, info

    def get_state(self) -> float:
        return self._success

    def set_state(self, success: float) -> None:
        self._success = success


FAMILY = Family(
    title="Meta-World",
    names=lambda: MetaWorld.MT50,
    # Not "metaworld:Meta-World/MT1" or "metaworld:make_mt_envs", which name that module's id and function.
    claims=lambda name: bool(re.fullmatch(PREFIX + "[a-z0-9-]*", name)),
    build=MetaWorld,
    missing=lambda: missing_command("metaworld", "metaworld"),
)
