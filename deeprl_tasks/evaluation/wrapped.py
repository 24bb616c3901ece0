"""Does for a policy what the wrappers of a vector env would, and leaves those wrappers as they were."""

from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from deeprl_tasks.common.layers import derives, library_of
from deeprl_tasks.tasks.gym.spaces import copy_of

_SB3, _GYMNASIUM = "stable_baselines3.common.vec_env", "gymnasium.wrappers.vector"


class View(NamedTuple):
    """What some wrappers do to the states on their way out, and to the actions on their way in."""

    #: It also gets the mask of the states that begin an episode.
    states: Callable[[Any, Any], Any] = lambda states, _: states
    actions: Callable[[Any], Any] = lambda actions: actions


def unwrap(given: Any, afterwards: ExitStack) -> tuple[Any, View]:
    """What is inside the known wrappers of ``given``, and their view. A user's subclass might do anything."""
    kind = type(given)
    path = next(
        (path for path in _VIEWS if derives(kind, path) and path.startswith(f"{library_of(kind)}.")), None
    )
    if path is None:
        return given, View()
    if getattr(kind, "update_running_mean", None) and given.update_running_mean:
        afterwards.callback(setattr, given, "update_running_mean", True)
        given.update_running_mean = False
    inside, inner = unwrap(given.venv if path.startswith(_SB3) else given.env, afterwards)
    outer = _VIEWS[path](given)
    return inside, View(
        lambda states, starts: outer.states(inner.states(states, starts), starts),
        lambda actions: inner.actions(outer.actions(actions)),
    )


def _stacked(stack: Any, states: Any, starts: Any) -> Any:
    for part in getattr(stack, "sub_stacked_observations", {None: stack}).values():
        part.stacked_obs[starts] = 0
    return stack.update(states, (), [])[0]


# Returns stay raw, so the wrappers of rewards have nothing to do.
_IDLE = (
    *(f"{_SB3}.{name}" for name in ("VecMonitor", "VecCheckNan", "VecVideoRecorder")),
    *(f"{_GYMNASIUM}.{name}" for name in ("RecordEpisodeStatistics", "DictInfoToList", "RecordVideo")),
    f"{_GYMNASIUM}.NormalizeReward",
    "gymnasium.vector.VectorRewardWrapper",
)
_VIEWS: dict[str, Callable[[Any], View]] = {
    f"{_SB3}.VecNormalize": lambda env: View(lambda states, _: env.normalize_obs(states)),
    f"{_SB3}.VecFrameStack": lambda env: View(partial(_stacked, deepcopy(env.stacked_obs))),
    f"{_SB3}.VecTransposeImage": lambda env: View(lambda states, _: env.transpose_observations(states)),
    f"{_SB3}.VecExtractDictObs": lambda env: View(lambda states, _: states[env.key]),
    # Some of these write into the batch that they get.
    "gymnasium.vector.VectorObservationWrapper": lambda env: View(
        lambda states, _: env.observations(copy_of(states))
    ),
    "gymnasium.vector.VectorActionWrapper": lambda env: View(actions=lambda each: env.actions(copy_of(each))),
    **dict.fromkeys(_IDLE, lambda _: View()),
}
