"""A step's infos, built only when somebody reads them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.monitor.recorder import add_episode
from deeprl_tasks.pool.data import pickling
from deeprl_tasks.pool.data.buffers import Columns, state_of
from deeprl_tasks.pool.data.layout import Layout
from deeprl_tasks.pool.protocol import Reply
from deeprl_tasks.tasks.base import TRUNCATED, Info

_UNSET: Any = object()


class Endings(NamedTuple):
    """The tasks that were done in one step, with copies of their rows of the buffers."""

    tasks: NDArray[np.intp]
    ends: NDArray[np.float64]
    terminal_states: Columns
    layout: Layout
    #: Seconds since the pool started.
    time: float
    autoreset: bool
    #: Each task's name, if the pool has several games.
    games: Sequence[str] | None


class Infos(Sequence[Info]):
    """One dict per task. Slices, masks and lists of positions give lists of the same dicts."""

    __slots__ = ("_built", "_endings", "_replies", "_tasks")

    def __init__(self, tasks: Sequence[int], replies: Sequence[Reply], endings: Endings | None) -> None:
        self._tasks = tasks
        self._replies = replies
        self._endings = endings
        self._built: list[Info] | None = None

    @classmethod
    def of(cls, infos: Sequence[Info]) -> "Infos":
        """Infos over dicts that exist already."""
        wrapped = cls(range(len(infos)), (), None)
        wrapped._built = list(infos)
        return wrapped

    def array(self, key: str, default: Any = _UNSET) -> NDArray[Any]:
        """Each task's value for ``key``.

        Tasks without one get ``default``, or else False among bools, NaN among numbers and None otherwise.
        """
        present = [info[key] for info in self if key in info]
        if default is _UNSET:
            if not present and key != TRUNCATED:
                keys = sorted({repr(key) for info in self for key in info})
                raise KeyError(f"No info has {key!r}; their keys are [{', '.join(keys)}]. Pass default=.")
            default = _gap_among(present)
        values = [info.get(key, default) for info in self]
        numbers = _numbers(values)
        return np.fromiter(values, object, len(values)) if numbers is None else numbers

    def __len__(self) -> int:
        return len(self._tasks)

    def __iter__(self) -> Iterator[Info]:
        return iter(self._dicts())

    @overload
    def __getitem__(self, index: int) -> Info: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | NDArray[Any]) -> list[Info]: ...
    def __getitem__(self, index: Any) -> Info | list[Info]:
        dicts = self._dicts()
        if isinstance(index, int | np.integer | slice):
            return dicts[index]
        if isinstance(index, str):
            raise TypeError(
                f"Infos are one dict per task. Use infos[task][{index!r}] or infos.array({index!r})."
            )
        return [dicts[position] for position in np.arange(len(dicts))[index].tolist()]

    def __setitem__(self, index: int, info: Info) -> None:
        self._dicts()[index] = info

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Infos | list | tuple) and self._dicts() == list(other)

    def __reduce__(self) -> tuple[Any, ...]:
        return Infos.of, (self._dicts(),)

    def __repr__(self) -> str:
        return f"Infos({self._dicts()!r})"

    def _dicts(self) -> list[Info]:
        if self._built is None:
            by_task = self._build()
            self._built = [by_task.get(task) or {} for task in self._tasks]
            self._replies, self._endings = (), None
        return self._built

    def _build(self) -> dict[int, Info]:
        by_task: dict[int, Info] = {}
        reset_infos: dict[int, bytes] = {}
        for reply in self._replies:
            if reply.infos:
                by_task.update(
                    {task: pickling.load_info(info) for task, info in pickling.load(reply.infos).items()}
                )
            reset_infos.update(reply.reset_infos)
        endings = self._endings
        if endings is None:
            return by_task
        for row, (task, end) in enumerate(zip(endings.tasks.tolist(), endings.ends.tolist(), strict=True)):
            total, length, cut_short = end
            info = by_task.setdefault(task, {})
            info[TRUNCATED] = bool(cut_short)
            info["terminal_observation"] = state_of(endings.layout, endings.terminal_states, row)
            if endings.autoreset:
                info["reset_info"] = pickling.load(reset_infos[task]) if task in reset_infos else {}
            if length:
                add_episode(info, {"r": total, "l": int(length), "t": round(endings.time, 6)})
            if endings.games:
                info.setdefault("game", endings.games[task])
        return by_task


def _numbers(values: list[Any]) -> NDArray[Any] | None:
    try:
        array = np.array(values)
    except ValueError:
        return None
    return array if array.dtype.kind in "biufc" else None


def _gap_among(values: list[Any]) -> Any:
    numbers = _numbers(values) if values else np.zeros(0, bool)
    if numbers is None:
        return None
    return np.full(numbers.shape[1:], False if numbers.dtype == bool else np.nan)
