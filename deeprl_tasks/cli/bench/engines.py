"""Simulators with nothing around them, and an Atari or Procgen task's settings in other libraries' words."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from typing import Any

from deeprl_tasks import PixelAtari, Procgen, RamAtari, make
from deeprl_tasks.cli.bench.loops import side_by_side
from deeprl_tasks.cli.bench.race import CannotRun, Window, library, windows_of
from deeprl_tasks.cli.bench.work import Work
from deeprl_tasks.common.text import counted
from deeprl_tasks.tasks.families.atari import names
from deeprl_tasks.tasks.families.procgen.engine import Engine

_NO_FRAME_LIMIT = 2**31 - 1


def bare(work: Work, stack: ExitStack) -> tuple[Window, str]:
    """One engine on each core, which only simulates."""
    loop: Callable[..., Window]
    if isinstance(work.sample, PixelAtari | RamAtari):
        loop = partial(_emulator_loop, _atari_settings(work))
    elif isinstance(work.sample, Procgen):
        loop = partial(_procgen_loop, work.sample.env.unwrapped.settings)
    else:
        raise CannotRun("only Atari and Procgen have one")
    loops = [
        partial(loop, [int(batch[core]) for batch in work.batches], core) for core in range(work.busy_cores)
    ]
    return side_by_side(loops, stack), f"one on each of {counted(len(loops), 'core')}"


def _emulator_loop(settings: dict[str, Any], actions: list[int], seed: int, stack: ExitStack) -> Window:
    ale_py = library("ale_py", "ale-py")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    ale = ale_py.ALEInterface()
    ale.setInt("random_seed", seed)
    ale.setInt("frame_skip", settings["frame_skip"])
    ale.setInt("max_num_frames_per_episode", _frame_limit(settings))
    ale.setFloat("repeat_action_probability", settings["sticky_actions"])
    ale.loadROM(library("ale_py.roms", "ale-py").get_rom_path(names.parse(settings["game"]).rom))
    ale.setMode(settings["mode"])
    ale.setDifficulty(settings["difficulty"])
    ale.reset_game()
    buttons = ale.getLegalActionSet() if settings["full_action_space"] else ale.getMinimalActionSet()

    def step(button: Any) -> None:
        ale.act(button)
        if ale.game_over():
            ale.reset_game()

    return windows_of(step, [buttons[action] for action in actions], 1)


def _procgen_loop(settings: Any, actions: list[int], seed: int, stack: ExitStack) -> Window:
    engine = stack.enter_context(closing(Engine(settings, seed)))
    return windows_of(engine.step, actions, 1)


def envpool_atari(work: Work) -> tuple[str, dict[str, Any]]:
    """EnvPool's id and arguments for the pipeline of ``work``'s PixelAtari tasks."""
    settings, arguments = _pixel_pipeline(work)
    return f"{settings['game']}-v5", {
        **arguments,
        "frame_skip": settings["frame_skip"],
        "reward_clip": settings["clip_rewards"],
        "max_episode_steps": _frame_limit(settings) // settings["frame_skip"],
        **{key: work.options[key] for key in ("mode", "difficulty") if work.options.get(key) is not None},
    }


def envpool_procgen(work: Work) -> tuple[str, dict[str, Any]]:
    """EnvPool's id and arguments for ``work``'s Procgen tasks."""
    settings = asdict(work.sample.env.unwrapped.settings)
    if settings.pop("debug_mode"):
        raise CannotRun("it does not take our option debug_mode")
    game, mode = settings.pop("game"), settings.pop("distribution_mode")
    # Turning the frames channels first is extra work that we do not do.
    return f"{game.title()}{mode.title()}-v0", {**settings, "channel_first": False}


def ale_arguments(work: Work) -> dict[str, Any]:
    """``AtariVectorEnv``'s arguments for the pipeline of ``work``'s PixelAtari tasks."""
    settings, arguments = _pixel_pipeline(work)
    if work.options.get("mode") is not None or work.options.get("difficulty") is not None:
        raise CannotRun("it has no modes and difficulties")
    return {
        **arguments,
        "game": names.parse(settings["game"]).rom,
        "frameskip": settings["frame_skip"],
        "maxpool": settings["frame_skip"] > 1,
        "reward_clipping": settings["clip_rewards"],
        "max_num_frames_per_episode": _frame_limit(settings),
    }


def _pixel_pipeline(work: Work) -> tuple[dict[str, Any], dict[str, Any]]:
    """The task's own settings, and the arguments that both libraries spell alike."""
    task = work.sample
    if not isinstance(task, PixelAtari):
        raise CannotRun("it plays only Atari games, from pixels")
    settings, shape = _atari_settings(work), task.observation_space.shape
    history, height, width = (shape[2], *shape[:2]) if work.options.get("channels_last") else shape
    return settings, {
        "img_height": height,
        "img_width": width,
        "stack_num": history,
        "noop_max": settings["noop_max"],
        "episodic_life": settings["episode_life"],
        "full_action_space": settings["full_action_space"],
        "repeat_action_probability": settings["sticky_actions"],
        "use_fire_reset": True,
    }


def _atari_settings(work: Work) -> dict[str, Any]:
    with make(work.name, **work.options) as task:
        task.reset()
        return dict(task.get_state()["settings"])


def _frame_limit(settings: dict[str, Any]) -> int:
    return min(settings["max_frames"] or _NO_FRAME_LIMIT, _NO_FRAME_LIMIT)
