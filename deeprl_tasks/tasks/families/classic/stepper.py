"""The compiled loop over a batch: time limits, episode statistics and resets around any env's physics."""

import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.extending import register_jitable

from deeprl_tasks.tasks.compiling import compiled
from deeprl_tasks.tasks.engine import End
from deeprl_tasks.tasks.families.classic.physics.arithmetic import clipped
from deeprl_tasks.tasks.families.classic.physics.model import COMPILABLE, Physics

_NONE, _TERMINATED, _TRUNCATED = map(int, (End.NONE, End.TERMINATED, End.TRUNCATED))

for _function in COMPILABLE:
    # Division by zero gives infinity, as in numpy, and costs no check.
    register_jitable(error_model="numpy")(_function)


def machine_code(physics: Physics, *arguments: Any) -> Callable[..., bool]:
    """The step for arguments of exactly these types. It checks none, which halves the cost of a call."""
    code: Callable[..., bool] = _step_of(physics).compile(tuple(map(numba.typeof, arguments)))
    return code


@cache
def _step_of(physics: Physics) -> Any:
    advance, restart, observe = physics.advance, physics.restart, physics.observe
    # numba's cache watches only this file, and the closure's values. So one of those covers the rest.
    sources = _checksum_of_physics()

    def step(
        episodes: Any,
        bodies: Any,
        actions: Any,
        states: Any,
        rewards: Any,
        ends: Any,
        returns: Any,
        lengths: Any,
        terminal_states: Any,
        final_returns: Any,
        final_lengths: Any,
        rows: Any,
        action_bits: int,
        autoreset: bool,
    ) -> bool:
        _ = sources
        any_done = False
        for position, row in enumerate(rows):
            episode, body, action = episodes[row], bodies[row], actions[position]
            if episode.doubles_actions:
                action = clipped(2 * action, -2.0, 2.0)
            reward, terminated = advance(body, episode, action, action_bits)
            episode.moved = True
            episode.elapsed += 1
            lengths[row] += 1
            returns[row] += reward
            rewards[row] = reward
            done = terminated or episode.elapsed >= episode.time_limit
            ends[row] = _TERMINATED if terminated else _TRUNCATED if done else _NONE
            state = observe(body)
            if done:
                any_done = True
                for column, value in enumerate(state):
                    terminal_states[row, column] = value
                final_returns[row], final_lengths[row] = returns[row], lengths[row]
                returns[row] = lengths[row] = 0
                episode.finished = not autoreset
                if autoreset:
                    episode.elapsed = 0
                    restart(body, episode)
                    state = observe(body)
            for column, value in enumerate(state):
                states[row, column] = value
        return any_done

    # Cache files go by this name. Sharing them, two envs compiled at once could swap their code.
    step.__qualname__ = physics.env_class.partition(".")[0]
    return compiled(step)


def _checksum_of_physics() -> int:
    files = sorted(Path(__file__).with_name("physics").glob("*.py"))
    return zlib.crc32(b"".join(file.read_bytes() for file in files))
