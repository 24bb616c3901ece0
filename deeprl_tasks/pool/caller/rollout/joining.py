"""Puts the workers' trajectories side by side, as one rollout that waits for its delivery."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.pool.caller.agents.rollout import unpacked
from deeprl_tasks.pool.caller.episode_log import EpisodeLog, keyword_value
from deeprl_tasks.pool.caller.rollout.result import Rollout
from deeprl_tasks.pool.caller.snapshots import codec
from deeprl_tasks.pool.protocol.actions import ActionChecker
from deeprl_tasks.pool.protocol.buffers import MIXED_REWARDS, Columns, batch_of
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.pool.protocol.messages import Play
from deeprl_tasks.pool.protocol.rollout import info_values
from deeprl_tasks.pool.protocol.rollout.memory import map_memory
from deeprl_tasks.pool.protocol.rollout.trajectory import Trajectory
from deeprl_tasks.pool.protocol.specs import TaskSpecs
from deeprl_tasks.tasks.base import Info
from deeprl_tasks.tasks.engine import End


class Part(NamedTuple):
    """One worker's part of a rollout."""

    request: Play
    trajectory: Trajectory
    next_states: Columns
    extra_episodes: list[tuple[int, float, int]]


class Undelivered(NamedTuple):
    """A rollout that has been played, and whose episodes are not logged yet."""

    rollout: Rollout
    #: For each of its episodes, what the log needs of the last info. Empty if it needs nothing.
    last_infos: list[Info]
    extra_episodes: list[tuple[int, float, int]]
    #: What the collector's filters noted when the rollout was ordered.
    notes: list[Any]

    def log(self, log: EpisodeLog) -> None:
        if self.extra_episodes:
            log.record_extra(self.extra_episodes)
        steps, count = self.rollout.dones.shape
        log.files.count(range(count), steps)
        if episodes := self.rollout.episodes:
            now = log.elapsed
            tasks, returns, lengths, ends = (
                np.array([each[key] for each in episodes]) for key in ("task", "r", "l", "step")
            )
            log.record(tasks, returns, lengths, now, self.last_infos, steps - 1 - ends.astype(np.int64))
            for episode in episodes:
                episode["t"] = round(now, 6)

    def saved(self) -> dict[str, Any]:
        """As plain data, for a snapshot."""
        rollout = vars(self.rollout) | {
            "memory": map_memory(np.asarray, self.rollout.memory, plain=True),
            "episodes": list(map(_plain_values, self.rollout.episodes)),
            "infos": {
                key: array.ravel().tolist() if array.dtype == object else array
                for key, array in self.rollout.infos.items()
            },
        }
        return {
            "rollout": rollout,
            "last_infos": list(map(_plain_values, self.last_infos)),
            "stray_episodes": self.extra_episodes,
            "notes": self.notes,
        }

    @classmethod
    def loaded(cls, saved: Mapping[str, Any]) -> Self:
        names = {field.name for field in dataclasses.fields(Rollout)}
        rollout = Rollout(**{name: value for name, value in saved["rollout"].items() if name in names})
        for key, values in rollout.infos.items():
            if isinstance(values, list):
                rollout.infos[key] = np.fromiter(values, object).reshape(rollout.dones.shape)
        return cls(rollout, saved["last_infos"], saved["stray_episodes"], saved["notes"])


def join(
    parts: Sequence[Part],
    history: Columns | None,
    layout: Layout,
    specs: TaskSpecs,
    log: EpisodeLog,
    notes: list[Any],
    info_keys: Mapping[str, bool],
) -> Undelivered:
    """A trajectory that has no states of its own has left them in ``history``."""
    request, trajectories = parts[0].request, [part.trajectory for part in parts]
    shares = [range(part.request.tasks[0], part.request.tasks[-1] + 1) for part in parts]
    ends = _side_by_side([each.ends for each in trajectories])
    # The parts list their ends one worker after another; this puts them in the order of time.
    order = np.argsort(np.concatenate([each.ends.nonzero()[0] for each in trajectories]), kind="stable")
    _, returns, lengths, *terminal_states = (
        column[order] for column in _one_below_another([each.endings for each in trajectories])
    )
    (episodes,) = lengths.nonzero()  # a lost life and a restart end none
    listed = [info for each in trajectories for info in each.last_infos]
    last_infos = [listed[position] for position in order[episodes].tolist()] if listed else []
    memory = _one_below_another([each.memory for each in trajectories])
    rollout = Rollout(
        states=batch_of(layout, _joined_states(shares, trajectories, history)),
        actions=_joined_actions(
            ActionChecker(specs.action_space).layout, [each.actions for each in trajectories]
        ),
        rewards=_joined_rewards(trajectories),
        dones=ends.astype(bool),
        truncated=ends & (End.TERMINATED | End.TRUNCATED) == End.TRUNCATED,
        restarted=(ends & End.RESTARTED).astype(bool),
        extras={
            key: _side_by_side([each.extras[key] for each in trajectories]) for key in trajectories[0].extras
        },
        next_states=batch_of(layout, _one_below_another([part.next_states for part in parts])),
        terminal_observations=batch_of(layout, terminal_states),
        episodes=_episodes([each[episodes] for each in (returns, lengths, *ends.nonzero())], last_infos, log),
        memory=request.actor and request.actor.first_memory.nest(memory),
        infos={
            key: info_values.joined([each.infos[key] for each in trajectories], as_objects)
            for key, as_objects in info_keys.items()
        },
        loose_parts=layout.loose_paths,
    )
    if specs.agents:
        rollout = unpacked(rollout, specs.agents)
    return Undelivered(rollout, last_infos, [each for part in parts for each in part.extra_episodes], notes)


def _episodes(columns: Columns, last_infos: Sequence[Info], log: EpisodeLog) -> list[dict[str, Any]]:
    episodes = [
        {"r": total, "l": length, "t": 0.0, "step": step, "task": task}
        | ({"game": log.games[task]} if log.games else {})
        for total, length, step, task in zip(*(column.tolist() for column in columns), strict=True)
    ]
    for episode, info in zip(episodes, last_infos, strict=False):
        for keyword in log.info_keywords:
            episode.setdefault(keyword, keyword_value(info, keyword))
        episode |= {key: info["episode"][key] for key in log.part_keys if key in info["episode"]}
    return episodes


def _joined_states(shares: Sequence[range], parts: Sequence[Trajectory], history: Columns | None) -> Columns:
    if history is None:
        # What came through Ray's object store is read-only.
        if len(parts) == 1 and all(column.flags.writeable for column in parts[0].states):
            return parts[0].states
        return [_side_by_side(columns) for columns in zip(*(part.states for part in parts), strict=True)]
    for share, part in zip(shares, parts, strict=True):
        for leaf, column in enumerate(part.states):
            history[leaf][:, share.start : share.stop] = column
    return history


def _joined_rewards(trajectories: Sequence[Trajectory]) -> NDArray[np.float64]:
    parts = [each.part_rewards for each in trajectories if each.part_rewards is not None]
    if 0 < len(parts) < len(trajectories):
        raise ValueError(MIXED_REWARDS)
    return _side_by_side(parts or [each.rewards for each in trajectories])


def _side_by_side(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate(arrays, axis=1)


def _one_below_another(parts: Sequence[Sequence[NDArray[Any]]]) -> Columns:
    return [np.concatenate(columns) for columns in zip(*parts, strict=True)]


def _joined_actions(layout: Layout, parts: Sequence[Any]) -> Any:
    if layout.flat:
        return _side_by_side(list(map(np.asarray, parts)))
    steps = [
        [layout.split(action, "actions") for actions in step for action in actions]
        for step in zip(*parts, strict=True)
    ]
    columns: list[Any] = []
    for position, leaf in enumerate(layout.leaves):
        column = tuple(tuple(action[position] for action in step) for step in steps)
        numeric = not leaf.loose or all(
            isinstance(action, int | float | np.generic | np.ndarray) for action in column[0]
        )
        columns.append(np.array(column) if numeric else column)
    return layout.join(columns)


def _plain_values(info: Mapping[str, Any]) -> dict[str, Any]:
    """A value that a snapshot cannot hold becomes text, as it would in an episode file."""
    plain = dict(info)
    for key, value in info.items():
        try:
            codec.encode(value)
        except codec.NotPlainData:
            plain[key] = str.__str__(value) if isinstance(value, str) else str(value)
    return plain
