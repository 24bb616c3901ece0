"""The Procgen kernel: an ordinary step in as few lines as possible, and every other through the env.

A game's step pushes the interpreter out of the processor's caches, so each line of Python between two games
costs several times its usual price.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from deeprl_tasks.tasks.base import TRUNCATED, Info
from deeprl_tasks.tasks.engine import Engine, Outputs, PerTaskEngine
from deeprl_tasks.tasks.families.procgen.env import ProcgenEnv
from deeprl_tasks.tasks.gym.stack import Step, is_untouched, plain_stack
from deeprl_tasks.tasks.trial import passes_trial

_ENV_METHODS = ("step", "reset", "finish_step")
_TRIAL_STEPS = 40


def can_play(task: Any) -> bool:
    """Whether the kernel would play ``task`` exactly."""
    env = task.env
    return (
        type(env) is ProcgenEnv
        and plain_stack(task, _ENV_METHODS) is not None
        and env.engine is not None
        and not env.render_human
        and is_untouched(env.recorder, ("add",))
    )


def tried_kernel(tasks: Sequence[Any], outputs: Outputs) -> Engine:
    """A kernel for ``tasks``. If it fails its trial, its ``restore`` refuses them."""
    passed = passes_trial("Procgen", ProcgenEnv, lambda: _fault(tasks[0]))
    return PerTaskEngine(lambda task: _faster_step(task) if passed else None, tasks, outputs)


def _faster_step(task: Any) -> Step:
    env, recorder, game = task.env, task.env.recorder, task.env.engine
    cell, act, first, rewards, won = game.action, game.act, game.first, game.reward, game.prev_level_complete
    level_seed, prev_level_seed, last_step = game.level_seed, game.prev_level_seed, env.time_limit - 1
    # The game draws over an episode's last frame, so each is kept, always in the same array.
    frame = np.empty_like(game.frame)
    drawn, kept = game.frame.data.cast("B"), frame.data.cast("B")

    def step(action: Any) -> tuple[Any, Any, Any, Info]:
        if env.engine is not game or env.level_steps >= last_step or not env.playing:
            result: tuple[Any, Any, Any, Info] = task._advance(action)
            return result
        cell[0] = action
        act()
        if first[0] or won[0]:
            state, reward, done, _, info = env.finish_step(None)
            return state, reward, done, {**info, TRUNCATED: False} if done else info
        kept[:] = drawn
        env.frame = frame
        env.level_steps += 1
        recorder.total += (reward := rewards[0])
        recorder.length += 1
        info = {"level_seed": level_seed[0], "prev_level_seed": prev_level_seed[0], "prev_level_complete": 0}
        return frame, reward, False, info

    return step


def _fault(task: Any) -> str | None:
    game = task.env.settings.game
    with type(task)(game) as real, type(task)(game) as twin:
        real.reset(seed=0)
        twin.reset(seed=0)
        step = _faster_step(twin)
        for action in np.random.default_rng(0).integers(real.action_dim, size=_TRIAL_STEPS).tolist():
            (state, reward, done, info), found = real.step(action), step(action)
            if not np.array_equal(state, found[0]) or (reward, done) != found[1:3]:
                return "it plays the installed game differently"
            if done:
                break
            if info != found[3]:
                return "it gives other infos than the installed game"
    return None
