"""The episode files of one pool: which rows go where, taking rows back, and going on from a snapshot."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from deeprl_tasks.monitor.pooled import Place
from deeprl_tasks.monitor.recorder import logged_value
from deeprl_tasks.monitor.writer import EpisodeFile, FileEnd


class PoolFiles:
    """One file for each of the tasks' ``places``, with a column for each of ``keywords``. False if none.

    ``part_keys`` become columns too, if the first episode has these parts of its return.
    """

    def __init__(
        self, places: Sequence[Sequence[Place]], keywords: Sequence[str], part_keys: Sequence[str] = ()
    ) -> None:
        #: While this is set, rows go to the files that are marked as evaluation.
        self.evaluating = False
        self._places, self._keywords, self._part_keys = places, keywords, part_keys
        self._all_alike = all(each == places[0] for each in places)
        distinct = dict.fromkeys(place for each in places for place in each)
        reads_episode = part_keys or "cost" in keywords or any(place.keywords for place in distinct)
        #: The keys that ``write`` reads from an info. If there are none, it needs no infos.
        self.info_keys = (*keywords, "episode") if reads_episode else keywords
        self._files: dict[Place, EpisodeFile] = {}
        taken = set()
        for place in distinct:
            path = Path(place.folder, place.name)
            # A random name keeps two games out of one file, and keeps an earlier file that is to stay.
            is_free = path not in taken and (place.replaces or not path.exists())
            self._files[place] = self._open(place, place.name if is_free else "")
            taken.add(path)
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
                extras = (
                    [_values(file, place, infos[row] if infos else {}) for row in rows]
                    if file.keywords
                    else ()
                )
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
            # A name that is not random may later be another run's. The start tells them apart.
            | ({"monitor": place.name, "t_start": file.t_start} if place.name else {})
            for place, file in self._files.items()
        ]

    def resume(self, position: Sequence[Mapping[str, Any]]) -> None:
        """Go on from ``position``, in new files that say which rows of the earlier ones they follow."""
        self.commit()
        entries: dict[tuple[str, str], list[Mapping[str, Any]]] = {}
        for entry in position:
            entries.setdefault((entry["game"], entry.get("monitor", "")), []).append(entry)
        for place, current in list(self._files.items()):
            own = entries.get((place.game, place.name), [])
            if found := [entry for entry in own if _is_in(place.folder, entry)]:
                resumes = {key: found[0][key] for key in ("file", "rows", "t", "t_start") if key in found[0]}
                self._files[place] = self._open(place, resumes=resumes)
                if current in self._unreferenced and current.created and not current.rows:
                    current.path.unlink()
            elif not own and not current.created:
                # Version 0.1.0 did not note a foreign monitor's file. Keep the one that is there.
                self._files[place] = self._open(place)

    def _open(self, place: Place, name: str = "", resumes: Mapping[str, Any] | None = None) -> EpisodeFile:
        columns = [*dict.fromkeys([*place.keywords, *self._keywords])]
        return EpisodeFile(place.folder, place.game, columns, resumes, name=name)

    def _rows_by_place(self, tasks: Sequence[int]) -> Mapping[Place, Sequence[int]]:
        if self._all_alike:
            return dict.fromkeys(self._places[0], range(len(tasks)))
        rows: dict[Place, list[int]] = {}
        for row, task in enumerate(tasks):
            for place in self._places[task]:
                rows.setdefault(place, []).append(row)
        return rows


def _values(file: EpisodeFile, place: Place, info: Mapping[str, Any]) -> list[Any]:
    """The values of a row's keyword columns. Stable-Baselines3's monitor has its own in ``episode``."""
    episode = info.get("episode") if place.keywords else None
    values = {**info, **episode} if isinstance(episode, Mapping) else info
    return [logged_value(values, keyword) for keyword in file.keywords]


def _is_in(folder: str, entry: Mapping[str, Any]) -> bool:
    """Whether ``folder`` still has the file that a snapshot noted."""
    path = Path(folder, entry["file"])
    if not path.is_file() or "t_start" not in entry:
        return path.is_file()
    with path.open("rb") as file:
        return json.dumps(entry["t_start"]).encode() in file.readline()
