"""Videos and episode results of a pool."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from deeprl_tasks.monitor.records import Records
from deeprl_tasks.monitor.video import Episodes, Series, checked_episodes


class PoolRecording(Records):
    """The part of ``ParallelizedTask`` that records. Each task encodes its videos in its own process."""

    if TYPE_CHECKING:

        def _tasks(self, ids: Any) -> Sequence[int]: ...
        def call_lasting(self, name: str, /, *args: Any, ids: Any = None, **kwargs: Any) -> list[Any]: ...

    def record_video(
        self, folder: str | os.PathLike[str], episodes: Episodes = "all", *, ids: Any = None
    ) -> None:
        """From the next step on, write an MP4 of each chosen episode of the tasks ``ids`` to ``folder``.

        ``episodes`` is "all", n for every n-th, or "cubic" for 0, 1, 8, 27 ... 1000 and every 1000th after.
        Each task counts its own.
        """
        episodes = checked_episodes(episodes)
        indices = self._tasks(ids)
        series = Series.create(folder)
        self.video_series.append(series)
        for index in indices:
            self.call_lasting("start_filming", *series, episodes, index, ids=[index])

    def stop_recording(self) -> None:
        """Finish the videos that are under way, and record no more. ``close`` does this too."""
        self.call_lasting("stop_recording")
