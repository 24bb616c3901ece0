"""Peers that have rewritten the envs, in C++ or over numpy arrays, and a task's settings in their words."""

import os
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

import gymnasium
import numpy as np

from deeprl_tasks import PixelAtari, Procgen
from deeprl_tasks.cli.bench.race import CannotRun, Started, fastest, library, windows_of
from deeprl_tasks.cli.bench.work import Work
from deeprl_tasks.common.text import counted
from deeprl_tasks.tasks.families.atari import names
from deeprl_tasks.tasks.gym import ids as gym_ids

_NO_FRAME_LIMIT = 2**31 - 1


def numpy_cartpole(work: Work, stack: ExitStack) -> Started:
    spec = gym_ids.find_spec(work.name)
    if spec is None or spec.name != "CartPole":
        raise CannotRun("it plays only CartPole")
    vector = gymnasium.make_vec(spec, work.count, "vector_entry_point", **_time_limit(work))
    stack.enter_context(closing(vector)).reset(seed=0)
    return windows_of(vector.step, work.batches, work.count), "in the caller"


def atari_vector_env(work: Work, stack: ExitStack) -> Started:
    arguments, module = ale_arguments(work), library("ale_py.vector_env", "ale-py")
    vector = module.AtariVectorEnv(num_envs=work.count, num_threads=work.busy_cores, **arguments)
    stack.enter_context(closing(vector)).reset()
    return windows_of(vector.step, _converted(work.batches), work.count), counted(work.busy_cores, "thread")


def env_pool(work: Work, stack: ExitStack) -> Started:
    task_id, settings = envpool_arguments(work)
    envpool = library("envpool", "envpool")
    if task_id not in envpool.list_all_envs():
        raise CannotRun(f"it has no {task_id}")
    ours, theirs = work.sample.observation_space, envpool.make_spec(task_id, **settings).observation_space
    if ours.shape is not None and np.prod(ours.shape) != np.prod(theirs.shape):
        raise CannotRun(f"its states have the shape {theirs.shape}, not {ours.shape}")
    return fastest_env_pool(task_id, settings, work.batches, work.cores, stack)


def fastest_env_pool(
    task_id: str, settings: dict[str, Any], batches: list[Any], cores: int, stack: ExitStack
) -> Started:
    """With one thread, or one for each core. If it may use all cores, also pinned, and with up to four."""
    count, envpool = len(batches[0]), library("envpool", "envpool")
    tried = {(1, False), (min(cores, count), False)}
    if cores == os.cpu_count():
        tried |= {(min(cores, count), True), (min(4 * cores, count), False)}
    layouts = {}
    for threads, pinned in sorted(tried):
        layout = {"num_envs": count, "num_threads": threads, "thread_affinity_offset": 0 if pinned else -1}
        vector = stack.enter_context(closing(envpool.make_gymnasium(task_id, **layout, **settings)))
        vector.reset()
        window = windows_of(vector.step, _converted(batches, vector.action_space.dtype), count)
        layouts[counted(threads, "pinned thread" if pinned else "thread")] = window
    return fastest(layouts)


def _converted(batches: list[Any], floats: Any = None) -> list[Any]:
    """The batches in the types that the C++ side takes, which would otherwise convert each one."""
    return [batch.astype(np.int32 if batch.dtype.kind == "i" else floats) for batch in batches]


def envpool_arguments(work: Work) -> tuple[str, dict[str, Any]]:
    """EnvPool's id and arguments for ``work``'s tasks."""
    if isinstance(work.sample, PixelAtari):
        ours, shared = _pixel_pipeline(work)
        return f"{ours.game}-v5", {
            **shared,
            "frame_skip": ours.frame_skip,
            "gray_scale": ours.grayscale,
            "reward_clip": ours.clip_rewards,
            "max_episode_steps": _frame_limit(ours) // ours.frame_skip,
            **{key: work.options[key] for key in ("mode", "difficulty") if work.options.get(key) is not None},
        }
    if isinstance(work.sample, Procgen):
        settings = asdict(work.sample.env.unwrapped.settings)
        if settings.pop("debug_mode"):
            raise CannotRun("it does not take our option debug_mode")
        game, mode = settings.pop("game"), settings.pop("distribution_mode")
        # Turning the frames channels first is extra work that we do not do.
        return f"{game.title()}{mode.title()}-v0", {**settings, "channel_first": False}
    spec = gym_ids.find_spec(work.name)
    if spec is None or not gym_ids.package_of(spec.id):
        raise CannotRun(f"it has no {work.name}")
    return spec.id, _time_limit(work)


def ale_arguments(work: Work) -> dict[str, Any]:
    """``AtariVectorEnv``'s arguments for ``work``'s tasks."""
    if not isinstance(work.sample, PixelAtari):
        raise CannotRun("it plays only Atari games, from pixels")
    if work.options.get("mode") is not None or work.options.get("difficulty") is not None:
        raise CannotRun("it has no modes and difficulties")
    ours, shared = _pixel_pipeline(work)
    return {
        **shared,
        "game": names.parse(ours.game).rom,
        "frameskip": ours.frame_skip,
        "grayscale": ours.grayscale,
        "maxpool": ours.frame_skip > 1,
        "reward_clipping": ours.clip_rewards,
        "max_num_frames_per_episode": _frame_limit(ours),
    }


def _pixel_pipeline(work: Work) -> tuple[Any, dict[str, Any]]:
    """The task's own settings, and the arguments that both libraries spell alike."""
    ours, shape = work.sample.env.unwrapped.settings, work.sample.observation_space.shape
    planes, height, width = (shape[2], *shape[:2]) if work.options.get("channels_last") else shape
    return ours, {
        "img_height": height,
        "img_width": width,
        "stack_num": planes if ours.grayscale else planes // 3,
        "noop_max": ours.noop_max,
        "episodic_life": ours.episode_life,
        "full_action_space": ours.full_action_space,
        "repeat_action_probability": ours.sticky_actions,
        "use_fire_reset": ours.fire_on_reset,
    }


def _frame_limit(settings: Any) -> int:
    return int(min(settings.max_frames or _NO_FRAME_LIMIT, _NO_FRAME_LIMIT))


def _time_limit(work: Work) -> dict[str, Any]:
    """The one task option that a port of a Gymnasium env is sure to share."""
    if others := set(work.options) - {"max_steps", "max_episode_steps"}:
        raise CannotRun(f"it does not take our option {min(others)}")
    return {} if work.sample.max_steps is None else {"max_episode_steps": work.sample.max_steps}
