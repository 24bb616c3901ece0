"""The episode files of one pool: which rows go where, taking rows back, and going on from a snapshot."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from deeprl_tasks.monitor.recorder import is_episode_sum, logged_value
from deeprl_tasks.monitor.writer import EpisodeFile, FileEnd


class Place(NamedTuple):
    """Where a pool logs a task's episodes. Tasks with equal places share a file."""

    folder: str
    game: str


class PoolFiles:
    """One file for each of the tasks' ``places``, with a column for each of ``keywords``. False if none.

    ``part_keys`` become columns too, if the first episode has these parts of its return.
    """

    def __init__(
        self, places: Sequence[Sequence[Place]], keywords: Sequence[str], part_keys: Sequence[str] = ()
    ) -> None:
        #: While this is set, rows go to the files that are marked as evaluation.
        self.evaluating = False
        self._places, self._keywords, self._part_keys = places, [*dict.fromkeys(keywords)], part_keys
        self._all_alike = all(each == places[0] for each in places)
        #: The keys that ``write`` reads from an info. If there are none, it needs no infos.
        self.info_keys = (
            (*keywords, "episode") if part_keys or any(map(is_episode_sum, keywords)) else keywords
        )
        distinct = dict.fromkeys(place for each in places for place in each)
        self._files = {place: EpisodeFile(*place, self._keywords) for place in distinct}
        #: Files that no snapshot refers to, and that refer to none.
        self._unreferenced = set(self._files.values())
        self._committed: dict[EpisodeFile, FileEnd] = {}

    def __bool__(self) -> bool:
        return bool(self._files)

    def write(
        self,
        tasks: Sequence[int],
        returns: Sequence[float],
        lengths: Sequence[int],
        infos: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """Log one episode of each of ``tasks``. A failure takes back all rows since the last ``commit``."""
        try:
            for place, rows in self._rows_by_place(tasks).items():
                file = self._files[place].for_evaluation if self.evaluating else self._files[place]
                self._committed.setdefault(file, file.end)
                if self._part_keys and infos and self._part_keys[0] in infos[rows[0]].get("episode", ()):
                    file.add_columns(self._part_keys)
                extras = [
                    [logged_value(infos[row] if infos else {}, keyword) for keyword in file.keywords]
                    for row in (rows if file.keywords else ())
                ]
                if len(rows) == len(tasks):
                    file.write(returns, lengths, extras)
                else:
                    file.write([returns[row] for row in rows], [lengths[row] for row in rows], extras)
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
            for place, file in self._files.items()
        ]

    def resume(self, position: Sequence[Mapping[str, Any]]) -> None:
        """Go on from ``position``, in new files that say which rows of the earlier ones they follow."""
        self.commit()
        for place, current in list(self._files.items()):
            for entry in position:
                if entry["game"] == place.game and Path(place.folder, entry["file"]).is_file():
                    resumes = {key: entry[key] for key in ("file", "rows", "t")}
                    self._files[place] = EpisodeFile(*place, self._keywords, resumes)
                    if current in self._unreferenced and not current.rows:
                        current.path.unlink()
                    break

    def _rows_by_place(self, tasks: Sequence[int]) -> Mapping[Place, Sequence[int]]:
        if self._all_alike:
            return dict.fromkeys(self._places[0], range(len(tasks)))
        rows: dict[Place, list[int]] = {}
        for row, task in enumerate(tasks):
            for place in self._places[task]:
                rows.setdefault(place, []).append(row)
        return rows
