"""Explains why the replay of an episode did not bring a task back."""

from collections.abc import Mapping, Sequence
from typing import Any

from deeprl_tasks.tasks.gym.task import GymTask
from deeprl_tasks.tasks.state import simulators

_MOST_NAMES = 4


def explanation(parts: Sequence[Any], unknown: Sequence[int], differing: Mapping[int, list[str]]) -> str:
    """The likely cause and its remedy.

    ``unknown`` has the positions of the parts whose state is not saved, and ``differing`` the names of
    the attributes that came back different, by position.
    """
    core = parts[-1]
    engine = simulators.reused_world(core)
    if engine and any(type(part) is GymTask for part in parts):
        name = getattr(core.spec, "id", type(core).__name__)
        return (
            f"{type(core).__name__} keeps one {engine} world, in which earlier episodes leave traces. Build "
            f"the task with deeprl_tasks.make({name!r}), which clears them, and put any wrappers on its `env`"
        )
    if differing:
        # Innermost first, since a difference there spreads to the layers around it.
        layers = [
            f"{type(parts[position]).__name__} differs in {', '.join(differing[position][:_MOST_NAMES])}"
            for position in sorted(differing, reverse=True)
        ]
        cause = f"{'; '.join(layers)}. An episode there depends"
    else:
        suspects = " or ".join(type(parts[position]).__name__ for position in reversed(unknown))
        cause = f"{suspects or 'It'} depends"
    return f"{cause} on more than generators, actions and plain data. Define get_state and set_state"
