"""What a task and a pool both offer about the episodes that they have played."""

import functools
from pathlib import Path

from deeprl_tasks.monitor.results import Results
from deeprl_tasks.monitor.video import Series


class Records:
    """Results and videos, which can also be read after ``close``.

    A subclass defines ``episode_results``, and appends to ``video_series`` when it starts to record.
    """

    @functools.cached_property
    def video_series(self) -> list[Series]:
        """The folder and the tag of the videos from each call of ``record_video``."""
        return []

    def episode_results(self) -> Results:
        """The latest 10,000 finished episodes. A game with several lives is one episode."""
        raise NotImplementedError

    def average_return(self) -> float:
        """The mean return of ``episode_results``; NaN before the first episode ends."""
        return self.episode_results().mean_return

    def video_paths(self) -> list[Path]:
        """The finished videos that this object has recorded, by task and episode."""
        return [file.path for series in self.video_series for file in series.files() if not file.writer]

    def open_videos(self) -> None:
        """Open each of ``video_paths`` in the system's player."""
        import click

        paths = self.video_paths()
        if not paths:
            raise FileNotFoundError("There is no video yet. Call record_video, then play an episode.")
        for path in paths:
            if click.launch(str(path)) != 0:
                raise OSError(f"Found no program that opens {path}. Copy it to a machine with a browser.")

    def delete_videos(self) -> None:
        """Delete ``video_paths`` and what killed workers left half written. Other files stay."""
        import psutil

        for series in self.video_series:
            for file in series.files():
                if not (file.writer and psutil.pid_exists(file.writer)):
                    file.path.unlink(missing_ok=True)
