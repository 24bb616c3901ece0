"""The Atari kernel: the env's own rules, with no copy of the state, and a shorter way to start some games."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from deeprl_tasks.tasks.base import TRUNCATED, Info
from deeprl_tasks.tasks.engine import Engine, Outputs, PerTaskEngine
from deeprl_tasks.tasks.families.atari.env import AtariEnv
from deeprl_tasks.tasks.families.atari.starts import FORGETFUL_ROMS, Starts
from deeprl_tasks.tasks.gym.stack import Step, plain_stack

# All consoles of a process learn from each other's resets.
_starts_of = cache(Starts)


def can_play(task: Any) -> bool:
    """Whether the kernel would play ``task`` exactly."""
    return type(task.env) is AtariEnv and plain_stack(task, ("step", "reset")) is not None


def build_kernel(tasks: Sequence[Any], outputs: Outputs) -> Engine:
    return PerTaskEngine(_faster_step, tasks, outputs)


def _faster_step(task: Any) -> Step:
    emulator, step_in_place = task.env.emulator, task.env.step_in_place
    if emulator.rom in FORGETFUL_ROMS:
        emulator.starts = _starts_of(emulator.rom)

    def step(action: Any) -> tuple[Any, Any, Any, Info]:
        state, reward, terminated, truncated, info = step_in_place(action)
        if terminated or truncated:
            return state, reward, True, {**info, TRUNCATED: not terminated}
        return state, reward, False, info

    return step
