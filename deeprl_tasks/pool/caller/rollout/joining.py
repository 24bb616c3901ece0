"""Puts the workers' trajectories side by side, as one rollout that waits for its delivery."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.pool.caller.agents import unpacked_rollout
from deeprl_tasks.pool.caller.episode_log import EpisodeLog, keyword_value
from deeprl_tasks.pool.caller.rollout.result import Rollout
from deeprl_tasks.pool.caller.snapshots import codec
from deeprl_tasks.pool.protocol.actions import ActionChecker
from deeprl_tasks.pool.protocol.buffers import MIXED_REWARDS, Columns, Slot, batch_of
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.pool.protocol.packed import unpack
from deeprl_tasks.pool.protocol.rollout.memory import FirstMemory, map_memory
from deeprl_tasks.pool.protocol.rollout.packing import PackedPolicy
from deeprl_tasks.pool.protocol.rollout.trajectory import Trajectory
from deeprl_tasks.pool.protocol.specs import TaskSpecs
from deeprl_tasks.tasks.base import Info
from deeprl_tasks.tasks.engine import End


@dataclass(eq=False)
class Order:
    """A rollout that not all workers have played yet."""

    policy: PackedPolicy
    #: None for a plain policy.
    first_memory: FirstMemory | None
    notes: list[Any]
    #: Its place among the pool's rollouts, from which the policy's seed is derived.
    number: int
    #: Each of `info_keys`, and whether its values must be objects.
    info_keys: Mapping[str, bool]
    slot: Slot | None
    parts: dict[range, Trajectory] = field(default_factory=dict)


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
        names = {each.name for each in fields(Rollout)}
        rollout = Rollout(**{name: value for name, value in saved["rollout"].items() if name in names})
        for key, values in rollout.infos.items():
            if isinstance(values, list):
                rollout.infos[key] = np.fromiter(values, object).reshape(rollout.dones.shape)
        return cls(rollout, saved["last_infos"], saved["stray_episodes"], saved["notes"])


def join(
    order: Order, shared: Columns | None, layout: Layout, specs: TaskSpecs, log: EpisodeLog
) -> Undelivered:
    """A trajectory that has no states of its own has left them in ``shared``."""
    parts = [order.parts[share] for share in sorted(order.parts, key=min)]
    ends = _side_by_side([each.ends for each in parts])
    # The parts list their ends one worker after another; this puts them in the order of time.
    by_time = np.argsort(np.concatenate([each.ends.nonzero()[0] for each in parts]), kind="stable")
    _, returns, lengths, *terminal_states = (
        column[by_time] for column in _one_below_another([each.endings for each in parts])
    )
    (episodes,) = lengths.nonzero()  # a lost life and a restart end none
    listed = [info for each in parts for info in each.last_infos]
    last_infos = [listed[position] for position in by_time[episodes].tolist()] if listed else []
    for share, part in order.parts.items():
        for whole, column in zip(shared or (), part.states, strict=False):
            whole[:, share.start : share.stop] = column
    rollout = Rollout(
        states=batch_of(layout, shared or _joined_states([each.states for each in parts])),
        actions=_joined_actions(ActionChecker(specs.action_space).layout, [each.actions for each in parts]),
        rewards=_joined_rewards(parts),
        dones=ends.astype(bool),
        truncated=ends & (End.TERMINATED | End.TRUNCATED) == End.TRUNCATED,
        restarted=(ends & End.RESTARTED).astype(bool),
        extras={key: _side_by_side([each.extras[key] for each in parts]) for key in parts[0].extras},
        next_states=batch_of(layout, _one_below_another([each.next_states for each in parts])),
        terminal_observations=batch_of(layout, terminal_states),
        episodes=_episodes([each[episodes] for each in (returns, lengths, *ends.nonzero())], last_infos, log),
        memory=order.first_memory
        and order.first_memory.nest(_one_below_another([each.memory for each in parts])),
        infos={key: _joined_infos(parts, key, as_objects) for key, as_objects in order.info_keys.items()},
        loose_parts=layout.loose_paths,
    )
    if specs.agents:
        rollout = unpacked_rollout(rollout, specs.agents)
    extra = [episode for each in parts for episode in each.extra_episodes]
    return Undelivered(rollout, last_infos, extra, order.notes)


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


def _joined_states(parts: Sequence[Columns]) -> Columns:
    # What came through Ray's object store is read-only.
    if len(parts) == 1 and all(column.flags.writeable for column in parts[0]):
        return parts[0]
    return list(map(_side_by_side, zip(*parts, strict=True)))


def _joined_infos(parts: Sequence[Trajectory], key: str, as_objects: bool) -> NDArray[Any]:
    """Floats with NaN for each None, if the other values are numbers of one shape. Otherwise objects."""
    steps = list(zip(*(each.infos[key] for each in parts), strict=True))
    values = [value for step in steps for packed in step for value in unpack(packed)]
    array, present = np.fromiter(values, object), [value for value in values if value is not None]
    with suppress(ValueError, TypeError):  # as when lists differ in length
        # The first goes alone, since an array of texts would make each as long as the longest.
        is_numbers = not as_objects and np.array(present[:1]).dtype.kind in "biuf"
        if is_numbers and (numbers := np.array(present)).dtype.kind in "biuf":
            array = np.full((len(values), *numbers.shape[1:]), np.nan)
            has_all = len(present) == len(values)
            array[slice(None) if has_all else [value is not None for value in values]] = numbers
    return array.reshape(len(steps), len(values) // len(steps), *array.shape[1:])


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
