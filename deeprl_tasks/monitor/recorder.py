"""Adds up a task's episodes and reports each finished one: to a file, or to the pool that runs the task."""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.monitor.writer import EpisodeFile, EvaluationSwitch, LogDir, log_folder

# How many finished episodes a lone task remembers.
RECENT_EPISODES = 10_000
#: The key of a last step's info that keeps what the env itself had under "episode".
ENV_EPISODE = "env_episode"
#: The key of a last step's info with further sums over the episode. `add_episode` moves them into "episode".
EPISODE_SUMS = "episode_sums"

#: Inside `pooled_recorders`, the list that new recorders join.
POOLED: ContextVar[list["EpisodeRecorder"] | None] = ContextVar("pooled_recorders", default=None)

_NUMBERS = (float, int, np.floating, np.integer)


@contextmanager
def pooled_recorders() -> Iterator[list["EpisodeRecorder"]]:
    """Collect the recorders made in this block, and keep them from writing files."""
    recorders: list[EpisodeRecorder] = []
    token = POOLED.set(recorders)
    try:
        yield recorders
    finally:
        POOLED.reset(token)


def as_reward(reward: Any, what: str = "reward") -> float:
    """``reward`` as a float. An array of one number passes."""
    if isinstance(reward, _NUMBERS):
        return float(reward)
    array = np.asarray(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"Expected one number as the {what}, but found {reward!r}.")
    return float(array.item())


def part_keys(names: Sequence[Any]) -> tuple[str, ...]:
    """What an episode's record and its file call the returns of these agents, or parts of a reward."""
    return tuple(f"r/{name}" for name in names)


def reported_episode(info: Mapping[str, Any]) -> tuple[float, int] | None:
    """The return and length in ``info["episode"]``; None if that is absent or is no episode record."""
    episode = info.get("episode")
    if not isinstance(episode, Mapping):
        return None
    total, length = episode.get("r"), episode.get("l")
    if type(total) is float and type(length) is int:
        return (total, length) if length >= 1 else None
    try:
        total, length = as_reward(total), as_reward(length)
    except ValueError:
        return None
    return (total, int(length)) if length >= 1 and length.is_integer() else None


def add_episode(info: dict[str, Any], episode: dict[str, Any]) -> None:
    """Set ``info["episode"]``, unless it has a record already. Any other value moves to ``ENV_EPISODE``."""
    if "episode" not in info:
        info["episode"] = episode
    elif not reported_episode(info):
        info[ENV_EPISODE], info["episode"] = info["episode"], episode
    if EPISODE_SUMS in info:
        info["episode"] = {**info["episode"], **info.pop(EPISODE_SUMS)}


def is_episode_sum(key: object) -> bool:
    """Whether this key of ``info["episode"]`` holds the cost, the success, or a part of the return."""
    return key in ("cost", "success") or str(key).startswith("r/")


def logged_value(info: Mapping[str, Any], keyword: str) -> Any:
    """What an episode's last info has for a keyword, or None. A cost is that of the whole episode."""
    episode = info.get("episode")
    has_sum = is_episode_sum(keyword) and isinstance(episode, Mapping) and keyword in episode
    return info["episode"][keyword] if has_sum else info.get(keyword)


class EpisodeCounter:
    """Adds up the return and the length of one task's episodes, and remembers the latest."""

    #: The names of the reward's parts. Without them, the parts are numbered.
    part_names: Sequence[Any] = ()

    def __init__(self) -> None:
        self.total = 0.0
        self.length = 0
        #: If the reward has several parts, the sum of each.
        self.parts: NDArray[np.float64] | None = None
        #: True from an episode's end to the next reset, so that steps past the end make no second episode.
        self.finished = False
        #: The return, length and time of the latest finished episodes.
        self.recent: deque[tuple[float, int, float]] = deque(maxlen=RECENT_EPISODES)
        self._started = time.monotonic()

    def count_reset(self, game_goes_on: bool = False, info: Mapping[str, Any] | None = None) -> None:
        """After a lost life the game goes on, unless ``info`` says that it ended in the reset's own steps."""
        if not game_goes_on:
            self.begin()
        elif info and reported_episode(info):
            self.finish(info)
        self.finished = False

    def count_step(self, reward: Any, game_ended: bool, info: Any) -> Any:
        """Returns ``info``. At the episode's end that is a copy, with ``episode`` added."""
        self.add(reward)
        if game_ended and not self.finished:
            self.finished = True
            return self.finish(info or {})
        return info

    def begin(self) -> None:
        """Start an episode. One that was under way is dropped."""
        self.total = 0.0
        self.length = 0
        self.parts = None

    def add(self, reward: Any) -> None:
        """Count one step."""
        if not isinstance(reward, _NUMBERS) and np.ndim(reward) == 1 and len(reward) > 1:
            return self.add_parts(np.array(reward, np.float64))
        self.total += reward if type(reward) is float else as_reward(reward)
        self.length += 1

    def add_parts(self, parts: NDArray[np.float64]) -> None:
        """Count one step whose reward has several parts. Their sum counts towards the return."""
        self.parts = parts.copy() if self.parts is None else self.parts + parts
        self.add(float(parts.sum()))

    def finish(self, info: Mapping[str, Any]) -> dict[str, Any]:
        """End the episode, and return ``info`` with its ``episode``. A record that is already there stays."""
        total, length = reported_episode(info) or (self.total, self.length)
        episode = {"r": total, "l": length, "t": round(time.monotonic() - self._started, 6)}
        episode |= self.part_returns() | info.get(EPISODE_SUMS, {})
        self._report(episode)
        self.begin()
        finished = dict(info)
        add_episode(finished, episode)
        return finished

    def part_returns(self) -> dict[str, float]:
        """The sums of the reward's parts so far, under their keys in an episode's record."""
        if self.parts is None:
            return {}
        return dict(
            zip(part_keys(self.part_names or range(len(self.parts))), self.parts.tolist(), strict=True)
        )

    def _report(self, episode: dict[str, Any]) -> None:
        self.recent.append((episode["r"], episode["l"], episode["t"]))


class EpisodeRecorder(EpisodeCounter, EvaluationSwitch):
    """A counter that also logs each finished episode to a file in ``log_dir``, if there is one.

    Made inside ``pooled_recorders``, it only puts them in ``unclaimed``, and the pool writes the rows.
    """

    def __init__(self, name: str, log_dir: LogDir = None) -> None:
        super().__init__()
        self.name = name
        self.folder = log_folder(log_dir)
        self.unclaimed: list[dict[str, Any]] = []
        pool = POOLED.get()
        self.in_pool = pool is not None
        self._file = None
        if pool is not None:
            pool.append(self)
        elif self.folder is not None:
            self._file = EpisodeFile(self.folder, name)

    def keep_to_itself(self) -> None:
        """For a recorder in a pool: hand the pool no episodes, and only remember the latest."""
        self.in_pool = False

    def _report(self, episode: dict[str, Any]) -> None:
        if self.in_pool:
            self.unclaimed.append(episode)
            return
        if self._file is not None:
            file = self._file.for_evaluation(start) if (start := self.evaluation_start) else self._file
            file.add_columns([key for key in episode if is_episode_sum(key)])
            file.write([episode["r"]], [episode["l"]], [[episode.get(key) for key in file.keywords]])
        super()._report(episode)  # after the write, which may fail
