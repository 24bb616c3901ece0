"""The tasks of dm_control's suite."""

import math
import re
from importlib.util import find_spec
from typing import Any

import numpy as np
from gymnasium import Env, spaces
from gymnasium.wrappers import TimeLimit

from deeprl_tasks.common.arguments import one_of, whole_number
from deeprl_tasks.common.extras import missing_command, require
from deeprl_tasks.monitor.writer import LogDir
from deeprl_tasks.tasks.base import BaseTask, Info
from deeprl_tasks.tasks.family import Family
from deeprl_tasks.tasks.gym.ids import unknown_name
from deeprl_tasks.tasks.gym.repeats import frame_size, with_repeats_and_pixels
from deeprl_tasks.tasks.state.formats import saved_as

PREFIX = "dmc:"
_DOMAINS = """acrobot swingup swingup_sparse, ball_in_cup catch,
    cartpole balance balance_sparse swingup swingup_sparse two_poles three_poles, cheetah run,
    dog stand walk trot run fetch, finger spin turn_easy turn_hard, fish upright swim, hopper stand hop,
    humanoid stand walk run run_pure_state, humanoid_CMU stand walk run, lqr lqr_2_1 lqr_6_2,
    manipulator bring_ball bring_peg insert_ball insert_peg, pendulum swingup, point_mass easy hard,
    quadruped walk run escape fetch, reacher easy hard, stacker stack_2 stack_4,
    swimmer swimmer6 swimmer15, walker stand walk run"""
NAMES = [
    f"{PREFIX}{domain}-{task}" for domain, *tasks in map(str.split, _DOMAINS.split(",")) for task in tasks
]
_USUAL_STEPS = 1000


@saved_as(
    "DMControl", arguments=["action_repeat", "flatten", "pixels", "size", "camera", "frame_stack", "options"]
)
class DMControl(BaseTask):
    """A task of the DeepMind Control Suite, such as "walker-walk". ``options`` are its ``task_kwargs``.

    The state is the observation's parts in their order, as one vector unless ``flatten`` is false. An episode
    is truncated after ``max_steps`` actions, by default after 1,000 of dm_control's steps.
    """

    def __init__(
        self,
        name: str,
        log_dir: LogDir = None,
        *,
        action_repeat: int = 1,
        max_steps: int | None = None,
        flatten: bool = True,
        pixels: bool = False,
        size: int | tuple[int, int] | None = None,
        camera: int | str | None = None,
        frame_stack: int = 1,
        **options: Any,
    ) -> None:
        super().__init__()
        if (known := _spelled_out(str(name))) is None:
            raise unknown_name(PREFIX + str(name).removeprefix(PREFIX), NAMES)
        domain, task = known.removeprefix(PREFIX).split("-")
        one_of("render_mode", options.pop("render_mode", None), (None, "rgb_array"))
        repeat = whole_number("action_repeat", action_repeat, minimum=1)
        shape = frame_size((84 if pixels else (240, 320)) if size is None else size)
        if max_steps is not None:
            options["time_limit"] = math.inf
        # The lqr tasks draw their model as they are built. All copies must have the same.
        inner = require("dm_control.suite", "dmc").load(domain, task, {"random": 0} | options)
        if "random" not in options:
            inner.task.random.seed()
        if max_steps is None:
            max_steps = math.ceil(
                (_USUAL_STEPS if math.isinf(inner._step_limit) else inner._step_limit) / repeat
            )
        if camera is None:
            camera = 2 if domain == "quadruped" else 0  # its first camera is far away
        env: Any = SuiteEnv(inner, flatten, shape, camera, fps=1 / (inner.control_timestep() * repeat))
        env = with_repeats_and_pixels(env, repeat, shape if pixels else None, frame_stack)
        self.name = f"dmc-{domain}-{task}"
        self.env = self.set_monitor(TimeLimit(env, whole_number("max_steps", max_steps, minimum=1)), log_dir)


@saved_as("DMControlEnv")
class SuiteEnv(Env[Any, Any]):
    """Gymnasium's interface to the ``Environment`` in ``_env``."""

    render_mode = "rgb_array"

    def __init__(self, env: Any, flatten: bool, size: tuple[int, int], camera: int | str, fps: float) -> None:
        self._env, self._flatten, self._view = env, flatten, (*size, camera)
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": fps}
        model, actions = env.physics.model, env.action_spec()
        one_of(
            "camera",
            camera,
            [*range(-1, model.ncam), *(model.camera(each).name for each in range(model.ncam))],
        )
        buffer = model.vis.global_
        buffer.offheight, buffer.offwidth = map(max, size, (buffer.offheight, buffer.offwidth))
        self.action_space = spaces.Box(actions.minimum, actions.maximum, actions.shape, np.float64)
        parts = [
            (key, spaces.Box(-np.inf, np.inf, part.shape, np.float64))
            for key, part in env.observation_spec().items()
        ]
        self.observation_space = spaces.flatten_space(spaces.Dict(parts)) if flatten else spaces.Dict(parts)

    @property
    def physics(self) -> Any:
        return self._env.physics

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        return self._env.task.random

    def seed(self, seed: int) -> None:
        self.np_random.seed(seed if seed < 2**32 else np.random.SeedSequence(seed).generate_state(4))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        if seed is not None:
            self.seed(seed)
        return self._state(self._env.reset().observation), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        result = self._env.step(action)
        ended, terminated = result.last(), result.discount == 0
        return (
            self._state(result.observation),
            float(result.reward or 0),
            terminated,
            ended and not terminated,
            {},
        )

    def render(self) -> Any:
        return self.physics.render(*self._view).copy()

    def close(self) -> None:
        self.physics.free()

    def _state(self, observation: Any) -> Any:
        if self._flatten:
            return np.concatenate(tuple(observation.values()), axis=None)
        return {key: np.asarray(value) for key, value in observation.items()}


def _spelled_out(name: str) -> str | None:
    """Papers join the words in many ways, and shorten ball_in_cup to cup."""
    letters = re.compile("dmc:|ball.in.|[-_/]")
    return next((each for each in NAMES if letters.sub("", each) == letters.sub("", name)), None)


FAMILY = Family(
    title="dm_control",
    names=lambda: NAMES,
    # Any other such name is mistyped, unless the user has a module of that name.
    claims=lambda name: name.startswith(PREFIX) and bool(_spelled_out(name) or not find_spec("dmc")),
    build=DMControl,
    missing=lambda: missing_command("dmc", "dm_control"),
)
