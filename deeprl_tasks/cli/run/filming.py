"""The videos of a game's first task, numbered as in an unbroken run."""

from pathlib import Path
from typing import Any

from deeprl_tasks.evaluation.scoring import PlayedStep
from deeprl_tasks.monitor.video import Episodes, Series
from deeprl_tasks.pool.parallelized import ParallelizedTask


class Filming:
    """Counts the first task's episodes, and films the ``chosen`` ones to ``log_dir``, if any are chosen.

    After a resume, filming starts with the next episode, so that no video begins in the middle of one.
    """

    def __init__(self, pool: ParallelizedTask, log_dir: Path | None, chosen: Episodes | None) -> None:
        self._pool, self._chosen = pool, chosen
        self._series = Series.create(log_dir / "videos") if log_dir and chosen else None
        self._tag = self._series and self._series.tag
        self._episodes, self._in_episode, self._is_on = 0, False, False

    def paths(self) -> list[str]:
        return [str(file.path) for file in (self._series.files() if self._series else ()) if not file.writer]

    def observe(self, step: PlayedStep) -> None:
        if step.tasks[0] == 0:
            self._in_episode = not (step.episodes and step.episodes[0][0] == 0)
            if not self._in_episode:
                self._episodes += 1
                self.start()

    def start(self) -> None:
        """Begin to film, unless the task is in the middle of an episode."""
        if self._series is None or self._is_on or self._in_episode:
            return
        for file in self._series.files():
            if file.episode >= self._episodes:  # it is from after the checkpoint, and will be played again
                file.path.unlink()
        # A camera goes on with the episode whose draft it finds, as it does after a worker's death.
        self._series.place(self._pool.name, 0, self._episodes)[1].touch()
        self._pool.call_lasting("start_filming", *self._series, self._chosen, 0, ids=[0])
        self._is_on = True

    def get_state(self) -> Any:
        return self._tag, self._episodes, self._in_episode

    def set_state(self, state: Any) -> None:
        tag, self._episodes, self._in_episode = state
        self._tag = tag or self._tag
        if self._series and tag:
            self._series = self._series._replace(tag=tag)
