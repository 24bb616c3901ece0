"""The episode files of one pool: which rows go where and at which step, and going on from a snapshot."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from deeprl_tasks.monitor.recorder import is_episode_sum, logged_value
from deeprl_tasks.monitor.writer import EpisodeFile, EvaluationSwitch, FileEnd


class Place(NamedTuple):
    """Where a pool logs a task's episodes. Tasks with equal places share a file."""

    folder: str
    game: str
    #: Whether Stable-Baselines3's monitor logs the training there, which leaves only the evaluations.
    has_monitor: bool = False


class PoolFiles(EvaluationSwitch):
    """One file for each of the tasks' ``places``, with a column for each of ``keywords``. False if none.

    ``part_keys`` become columns too, if the first episode has these parts of its return.
    """

    def __init__(
        self, places: Sequence[Sequence[Place]], keywords: Sequence[str], part_keys: Sequence[str] = ()
    ) -> None:
        #: The steps of training that the caller has received, over all tasks.
        self.steps = 0
        self._places, self._keywords, self._part_keys = places, [*dict.fromkeys(keywords)], part_keys
        self.all_alike = all(each == places[0] for each in places)
        #: The keys that ``write`` reads from an info. If there are none, it needs no infos.
        self.info_keys = (
            (*keywords, "episode") if part_keys or any(map(is_episode_sum, keywords)) else keywords
        )
        self._task_counts = Counter(place for each in places for place in each)
        # If the places differ, a file's steps are those of its tasks in the steps of all, plus the others.
        self._steps_of_all, self._other_steps = 0, Counter[Place]()
        self._files = {place: self._file_at(place, None, 0) for place in self._task_counts}
        #: Files that no snapshot or evaluation refers to, and that refer to none.
        self._unreferenced = set(self._files.values())
        self._committed: dict[EpisodeFile, FileEnd] = {}

    def __bool__(self) -> bool:
        return bool(self._files)

    def count(self, tasks: Sequence[int], times: int = 1) -> None:
        """Note that the caller gets so many steps of each of ``tasks``."""
        if self.evaluation_start is None:
            self.steps += len(tasks) * times
            if not self.all_alike:
                if len(tasks) == len(self._places):
                    self._steps_of_all += times
                else:
                    self._other_steps.update(
                        [place for task in tasks for place in self._places[task]] * times
                    )

    def write(
        self,
        tasks: Sequence[int],
        returns: Sequence[float],
        lengths: Sequence[int],
        infos: Sequence[Mapping[str, Any]] = (),
        ago: Sequence[int] = (),
    ) -> None:
        """Log one episode of each of ``tasks``. A failure takes back all rows since the last ``commit``.

        In a rollout, ``ago`` says how many of its steps came after each episode's end.
        """
        try:
            for place, rows in self._rows_by_place(tasks).items():
                file, steps = self._files[place], self._steps_at(place)
                each = None
                if self.evaluation_start:
                    self._unreferenced.discard(file)
                    file = file.for_evaluation(self.evaluation_start)
                elif place.has_monitor:
                    continue
                elif ago:
                    each = [steps - ago[row] * self._task_counts[place] for row in rows]
                self._committed.setdefault(file, file.end)
                if self._part_keys and infos and self._part_keys[0] in infos[rows[0]].get("episode", ()):
                    file.add_columns(self._part_keys)
                extras = [
                    [logged_value(infos[row] if infos else {}, keyword) for keyword in file.keywords]
                    for row in (rows if file.keywords else ())
                ]
                if len(rows) == len(tasks):
                    file.write(returns, lengths, extras, each or steps)
                else:
                    own: list[Any] = [[column[row] for row in rows] for column in (returns, lengths)]
                    file.write(own[0], own[1], extras, each or steps)
        except BaseException:
            self.roll_back()
            raise

    def commit(self) -> None:
        """Keep the rows so far, because the caller has received their episodes."""
        self._committed.clear()

    def roll_back(self) -> None:
        """Remove the rows since the last ``commit``, because the caller will not receive their episodes."""
        for file, end in self._committed.items():
            file.roll_back(end)

    def position(self) -> list[dict[str, Any]]:
        """Where each file stands, for a snapshot."""
        self._unreferenced.clear()
        return [
            {"game": place.game, "file": file.path.name, "rows": file.rows, "t": file.elapsed}
            | {"steps": self._steps_at(place)}
            for place, file in self._files.items()
        ]

    def resume(self, position: Sequence[Mapping[str, Any]], steps: int) -> None:
        """Go on from ``position``, in new files that say which rows of the earlier ones they follow."""
        self.commit()
        self.record_steps()
        files, first_steps = {}, Counter[Place]()
        for place in self._files:
            of_game = [entry for entry in position if entry["game"] == place.game]
            here = [entry for entry in of_game if Path(place.folder, entry["file"]).is_file()]
            resumes = {key: here[0][key] for key in ("file", "rows", "t")} if here else None
            first_steps[place] = steps if self.all_alike else [*here, *of_game, {}][0].get("steps", 0)
            files[place] = self._file_at(place, resumes, first_steps[place])
        self._files, self.steps, self._steps_of_all, self._other_steps = files, steps, 0, first_steps
        while self._unreferenced:
            if not (file := self._unreferenced.pop()).rows:
                file.path.unlink(missing_ok=True)

    def record_steps(self) -> None:
        """Have each file say at which step it ends."""
        for place, file in self._files.items():
            file.record_last_step(self._steps_at(place))

    def _file_at(self, place: Place, resumes: Mapping[str, Any] | None, step: int) -> EpisodeFile:
        return EpisodeFile(*place[:2], self._keywords, resumes, first_step=step, lazy=place.has_monitor)

    def _steps_at(self, place: Place) -> int:
        if self.all_alike:
            return self.steps
        return self._steps_of_all * self._task_counts[place] + self._other_steps[place]

    def _rows_by_place(self, tasks: Sequence[int]) -> Mapping[Place, Sequence[int]]:
        if self.all_alike:
            return dict.fromkeys(self._places[0], range(len(tasks)))
        rows: dict[Place, list[int]] = {}
        for row, task in enumerate(tasks):
            for place in self._places[task]:
                rows.setdefault(place, []).append(row)
        return rows
