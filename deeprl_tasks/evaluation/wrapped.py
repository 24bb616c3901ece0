"""Shows a policy the states as Stable-Baselines3's ``VecEnv`` wrappers would, and leaves those untouched."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, TypeAlias

from deeprl_tasks.common.layers import class_at

#: Gives what the policy sees, from a batch of states and the mask of those that begin an episode.
View: TypeAlias = Callable[[Any, Any], Any]


def unwrap(given: Any) -> tuple[Any, View]:
    """What is inside the known wrappers of ``given``, and their view. A subclass might change the actions."""
    known = (name for name in _VIEWS if type(given) is class_at(f"stable_baselines3.common.vec_env.{name}"))
    if (name := next(known, None)) is None:
        return given, unchanged
    (inner, inner_view), view = unwrap(given.venv), _VIEWS[name](given)
    return inner, lambda states, starts: view(inner_view(states, starts), starts)


def unchanged(states: Any, _starts: Any) -> Any:
    return states


def _stacked(stack: Any, states: Any, starts: Any) -> Any:
    for part in getattr(stack, "sub_stacked_observations", {None: stack}).values():
        part.stacked_obs[starts] = 0
    return stack.update(states, (), [])[0]


_VIEWS: dict[str, Callable[[Any], View]] = {
    "VecNormalize": lambda wrapper: lambda states, _: wrapper.normalize_obs(states),
    "VecFrameStack": lambda wrapper: partial(_stacked, deepcopy(wrapper.stacked_obs)),
    "VecTransposeImage": lambda wrapper: lambda states, _: wrapper.transpose_observations(states),
    "VecExtractDictObs": lambda wrapper: lambda states, _: states[wrapper.key],
    **dict.fromkeys(("VecMonitor", "VecCheckNan", "VecVideoRecorder"), lambda _: unchanged),
}
