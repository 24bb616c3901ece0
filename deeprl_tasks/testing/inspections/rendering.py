"""Whether a task draws what it declares. No window is opened, unless the task was built to have one."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from numbers import Real
from typing import Any

import gymnasium
import numpy as np
from gymnasium.error import DependencyNotInstalled

from deeprl_tasks.errors import MissingDependency
from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.gym.pettingzoo import PettingZooTask
from deeprl_tasks.tasks.gym.task import GymTask
from deeprl_tasks.testing.reports import traced
from deeprl_tasks.testing.time_steps import Inconclusive


def _is_array(frame: Any, axes: int) -> bool:
    return isinstance(frame, np.ndarray) and frame.ndim == axes


# By render mode, what a frame should be and the test of that.
_FRAMES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "human": ("None", lambda frame: frame is None),
    "rgb_array": (
        "a uint8 array of shape (height, width, 3)",
        lambda frame: _is_array(frame, 3) and frame.dtype == np.uint8 and frame.shape[2] == 3,
    ),
    "depth_array": ("an array of shape (height, width)", lambda frame: _is_array(frame, 2)),
    "ansi": ("a str", lambda frame: isinstance(frame, str)),
    "ascii": ("a str", lambda frame: isinstance(frame, str)),
}


def render_faults(task: BaseTask) -> Iterator[str]:
    """The faults of ``task.render``, which videos use, and of what its env declares about rendering."""
    core = None if task.env is None else envs.innermost(task.env)
    modes, mode = _declared_modes(task.env), getattr(task.env, "render_mode", None)
    if isinstance(core, gymnasium.Env):
        yield from _metadata_faults(core)
    if type(task).render not in (BaseTask.render, PettingZooTask.render):
        yield from _drawing_faults(task, task.render, None)
    elif mode is not None or "rgb_array" in modes:
        yield from _drawing_faults(task, task.render, mode or "rgb_array")
    elif not modes and hasattr(core, "render"):
        yield from _drawing_faults(task, task.render, None)


def other_mode_faults(task: BaseTask, seed: int) -> Iterator[str]:
    """The faults of the env in each mode that it declares. ``task`` is closed, so that these can be built."""
    core = envs.innermost(task.env) if isinstance(task, GymTask) else None
    if not isinstance(core, gymnasium.Env) or core.spec is None:
        return
    spec = core.spec

    def draw(mode: str) -> Any:
        with closing(gymnasium.make(spec, render_mode=mode, disable_env_checker=True)) as env:
            env.reset(seed=seed)
            return envs.render_env(env)

    for mode in _declared_modes(core):
        if mode not in ("human", core.render_mode):
            yield from _drawing_faults(task, partial(draw, mode), mode)


def _declared_modes(env: Any) -> list[str]:
    modes = getattr(env, "metadata", {}).get("render_modes")
    return [mode for mode in modes if isinstance(mode, str)] if isinstance(modes, list | tuple) else []


def _metadata_faults(core: gymnasium.Env[Any, Any]) -> Iterator[str]:
    modes, fps = core.metadata.get("render_modes", []), core.metadata.get("render_fps")
    if not isinstance(modes, list | tuple) or list(modes) != _declared_modes(core):
        yield f"Expected a list of names as metadata['render_modes'], but found {modes!r:.80}."
    elif core.render_mode not in (None, *modes):
        yield f"Its render_mode {core.render_mode!r} is not in metadata['render_modes'], {modes}. Add it."
    if fps is not None and not (isinstance(fps, Real) and float(fps) > 0):
        yield f"Expected a positive number as metadata['render_fps'], but found {fps!r:.80}."


def _drawing_faults(task: BaseTask, draw: Callable[[], Any], mode: str | None) -> Iterator[str]:
    """``mode`` is None for a task that has promised no frames."""
    in_mode = f" in the mode {mode!r}" if mode else ""
    try:
        frame = draw()
    except (DependencyNotInstalled, MissingDependency) as error:
        raise Inconclusive(str(error).rstrip(".")) from None
    except Exception as error:
        if mode or not isinstance(error, NotImplementedError):
            yield f"Its render{in_mode} raised {traced(error)}"
        return
    if mode and mode.endswith("_list"):
        if not isinstance(frame, list):
            yield f"Expected a list from render{in_mode}, but found {_described(frame)}."
        frames, mode = frame if isinstance(frame, list) else [], mode.removesuffix("_list")
    else:
        frames = [frame]
    if mode in _FRAMES:
        expected, fits = _FRAMES[mode]
        for frame in frames:
            if not fits(frame):
                yield f"Expected {expected} from render{in_mode}, but found {_described(frame)}."


def _described(frame: Any) -> str:
    if isinstance(frame, np.ndarray):
        return f"a {frame.dtype} array of shape {frame.shape}"
    return "None" if frame is None else f"the type {type(frame).__name__}"
