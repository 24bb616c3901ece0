"""Infos as Gymnasium has them: without the keys that this library adds, and batched into arrays."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.adapters.inspection import Traits
from deeprl_tasks.monitor.recorder import ENV_EPISODE, reported_episode
from deeprl_tasks.tasks.base import Info

GAME = "whole_game"
AGENT_EPISODE = "agent_episode"

_NUMBERS = (bool, int, float)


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


def batched(infos: Iterable[tuple[int, Mapping[str, Any]]], count: int) -> Info:
    """Each key of these (row, info) pairs as an array of ``count`` rows, beside a mask of who has it."""
    columns: dict[str, dict[int, Any]] = {}
    for row, info in infos:
        for key, value in info.items():
            columns.setdefault(key, {})[row] = value
    batch: Info = {}
    for key, column in columns.items():
        if key != "final_obs" and all(isinstance(value, dict) for value in column.values()):
            batch[key] = batched(column.items(), count)
        else:
            batch[key] = _array(column, count, as_objects=key == "final_obs")
        batch[f"_{key}"] = _spread(np.ones(len(column), bool), column, count)
    return batch


def _is_ours(episode: Mapping[Any, Any]) -> bool:
    return {key for key in episode if key != "cost" and not str(key).startswith("r/")} == {"r", "l", "t"}


def _array(column: dict[int, Any], count: int, as_objects: bool) -> NDArray[Any]:
    """In a dtype that holds every value. Gymnasium takes the first one's, and so turns 0.7 into 0."""
    values = list(column.values())
    if not as_objects and (
        all(type(value) in _NUMBERS or isinstance(value, np.number) for value in values)
        or all(isinstance(value, np.ndarray) and value.shape == values[0].shape for value in values)
    ):
        return _spread(np.array(values), column, count)
    objects = np.full(count, None, object)
    for row, value in column.items():
        objects[row] = value
    return objects


def _spread(values: NDArray[Any], rows: Iterable[int], count: int) -> NDArray[Any]:
    order = list(rows)
    if order == list(range(count)):
        return values
    spread = np.zeros((count, *values.shape[1:]), values.dtype)
    spread[order] = values
    return spread
