"""Infos as Gymnasium has them: without the keys that this library adds, and batched into arrays."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.adapters.inspection import Traits
from deeprl_tasks.monitor.recorder import ENV_EPISODE, reported_episode
from deeprl_tasks.pool.protocol import compiled
from deeprl_tasks.tasks.base import Info

GAME = "whole_game"
AGENT_EPISODE = "agent_episode"

_extension = compiled.extension()


def drop_episode(info: Info, traits: Traits) -> Info:
    """Remove our own ``episode``, since Gymnasium's ``RecordEpisodeStatistics`` fails if it finds one.

    That wrapper would count lives and clipped rewards, so an Atari game's score stays, as ``GAME``.
    """
    episode = info.get("episode")
    if traits.is_atari and (game := reported_episode(info)):
        info[GAME] = {"r": game[0], "l": game[1]}
    if isinstance(episode, Mapping) and _is_ours(episode) and not traits.reports_episodes:
        del info["episode"]
    if ENV_EPISODE in info:
        info["episode"] = info.pop(ENV_EPISODE)
    return info


def rename_agents_episode(info: Info) -> None:
    """Likewise for the info of an agent that has ended, whose return and length stay as ``AGENT_EPISODE``."""
    if "episode" in info:
        info[AGENT_EPISODE] = info.pop("episode")
    if ENV_EPISODE in info:
        info["episode"] = info.pop(ENV_EPISODE)


def batched(infos: Sequence[Mapping[Any, Any] | None]) -> Info:
    """Each key of the rows' infos as an array with a row for each, beside a mask of who has it."""
    if _extension and (batch := _extension.batch_infos(_column, infos)) is not NotImplemented:
        return batch  # type: ignore[no-any-return]
    batch = {}
    for key in dict.fromkeys(key for info in infos if info for key in info):
        mask = np.array([info is not None and key in info for info in infos])
        values = [info.get(key) if info else None for info in infos]
        batch[key], batch[f"_{key}"] = _column(key, values, mask), mask
    return batch


def _is_ours(episode: Mapping[Any, Any]) -> bool:
    return {key for key in episode if key != "cost" and not str(key).startswith("r/")} == {"r", "l", "t"}


def _is_number(value: Any) -> bool:
    return type(value) in (bool, int, float, np.bool_) or isinstance(value, np.number)


def _column(key: Any, values: list[Any], mask: NDArray[np.bool_]) -> Any:
    """In a dtype that holds every value. Gymnasium takes the first one's, and so turns 0.7 into 0."""
    given: list[Any] = list(compress(values, mask.tolist())) if key != "final_obs" else [None]
    if all(isinstance(value, dict) for value in given):
        return batched(values)
    if not (
        (type(given[0]) is not np.bool_ and all(map(_is_number, given)))  # as in Gymnasium, the first decides
        or all(isinstance(value, np.ndarray) and value.shape == given[0].shape for value in given)
    ):
        return np.fromiter(values, object, len(values))
    numbers = np.array(given)
    if len(given) == len(values):
        return numbers
    spread = np.zeros((len(values), *numbers.shape[1:]), numbers.dtype)
    spread[mask] = numbers
    return spread
