"""What a task and a pool both offer about the episodes that they have played."""

from typing import TYPE_CHECKING

from deeprl_tasks.monitor.video import Series

if TYPE_CHECKING:
    from pathlib import Path

    from deeprl_tasks.monitor.results import Results


class Records:
    """Results and videos. All of these also work after ``close``."""

    _video_series: tuple[Series, ...] = ()

    def episode_results(self) -> "Results":
        """The latest 10,000 finished episodes. A game with several lives is one episode."""
        from deeprl_tasks.monitor.results import Results

        return Results(*self._recent_episodes())

    def average_return(self) -> float:
        """The mean return of ``episode_results``; NaN before the first episode ends."""
        return self.episode_results().mean_return

    def video_paths(self) -> "list[Path]":
        """The finished videos that this object has recorded, by task and episode."""
        return [file.path for series in self._video_series for file in series.files() if not file.writer]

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

        for series in self._video_series:
            for file in series.files():
                if not (file.writer and psutil.pid_exists(file.writer)):
                    file.path.unlink(missing_ok=True)

    def _recent_episodes(self) -> tuple[list[float], list[int], list[float], list[str]]:
        """Returns, lengths, seconds since the start, and task names."""
        raise NotImplementedError
