"""A step's infos, built only when somebody reads them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.monitor.recorder import add_episode
from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.buffers import state_of
from deeprl_tasks.pool.protocol.info_columns import InfoForm
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.pool.protocol.messages import Reply
from deeprl_tasks.tasks.base import TRUNCATED, Info
from deeprl_tasks.tasks.engine import End

UNSET: Any = object()
#: The keys that the pool adds at an end, and what a task without one gets in ``Infos.array``.
_POOL_KEYS = {
    TRUNCATED: False,
    "restarted": False,
    **dict.fromkeys(("terminal_observation", "reset_info", "episode", "game")),
}


class Endings(NamedTuple):
    """The tasks that were done in one step, and all that their infos must say about it."""

    tasks: NDArray[np.intp]
    #: Copies of their rows of `Buffers.end_arrays`.
    rows: Sequence[NDArray[Any]]
    layout: Layout
    #: Seconds since the pool started.
    time: float
    autoreset: bool
    #: Each task's name, if the pool has several games.
    games: Sequence[str] | None


class Infos(Sequence[Info]):
    """One dict per task. Slices, masks and lists of positions give lists of the same dicts."""

    __slots__ = ("_built", "_endings", "_forms", "_numbers", "_reply", "_tasks")

    def __init__(
        self,
        tasks: Sequence[int],
        numbers: Sequence[NDArray[Any]],
        forms: Mapping[int, InfoForm],
        reply: Reply[Any] | None,
        endings: Endings | None,
    ) -> None:
        """``numbers`` is empty, or has the tasks' rows of ``Buffers.info_ids`` and ``info_numbers``."""
        self._tasks = tasks
        self._numbers = numbers
        self._forms = forms
        self._reply = reply
        self._endings = endings
        self._built: list[Info] | None = None

    @classmethod
    def of(cls, infos: Sequence[Info]) -> "Infos":
        """Infos over dicts that exist already."""
        wrapped = cls(range(len(infos)), (), {}, None, None)
        wrapped._built = list(infos)
        return wrapped

    def array(self, key: str, default: Any = UNSET) -> NDArray[Any]:
        """Each task's value for ``key``.

        Tasks without one get ``default``, or else False among bools, NaN among numbers and None otherwise.
        """
        if (column := self._column(key)) is not None:
            return column
        present = [info[key] for info in self if key in info]
        if default is UNSET:
            if not present and key not in _POOL_KEYS:
                keys = sorted({repr(key) for info in self for key in info})
                raise KeyError(f"No info has {key!r}; their keys are [{', '.join(keys)}]. Pass default=.")
            default = _gap_among(present) if present else _POOL_KEYS[key]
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

    def _column(self, key: str) -> NDArray[Any] | None:
        """The numbers for ``key`` straight from the columns, if every info has them in the same form."""
        if self._built is not None or not self._numbers or not self._tasks or key in _POOL_KEYS:
            return None
        ids, numbers = self._numbers
        first, *others = set(ids.tolist())
        form = self._forms.get(first)
        if others or form is None or key not in form.keys:
            return None
        return form.array(numbers, key)

    def _dicts(self) -> list[Info]:
        if self._built is None:
            by_task = self._task_infos()
            if self._endings is not None:
                self._add_endings(by_task, self._endings)
            self._built = [by_task.get(task) or {} for task in self._tasks]
            self._numbers, self._reply, self._endings = (), None, None
        return self._built

    def _task_infos(self) -> dict[int, Info]:
        by_task = (
            {task: pickling.load(info) for task, info in self._reply.infos.items()} if self._reply else {}
        )
        if self._numbers:
            ids, numbers = self._numbers
            for task, form_id, row in zip(self._tasks, ids.tolist(), numbers, strict=True):
                if form_id:
                    by_task[task] = self._forms[form_id].read(row)
        return by_task

    def _add_endings(self, by_task: dict[int, Info], endings: Endings) -> None:
        kinds, returns, lengths, *terminal_states = endings.rows
        reset_infos = self._reply.reset_infos if self._reply else {}
        for row, (task, kind) in enumerate(zip(endings.tasks.tolist(), kinds.tolist(), strict=True)):
            info = by_task.setdefault(task, {})
            if kind & End.RESTARTED.value:
                info["restarted"] = True
            info[TRUNCATED] = bool(kind & End.TRUNCATED.value)
            info["terminal_observation"] = state_of(endings.layout, terminal_states, row)
            if endings.autoreset:
                info["reset_info"] = pickling.load(reset_infos[task]) if task in reset_infos else {}
            if lengths[row]:
                add_episode(
                    info, {"r": returns.item(row), "l": lengths.item(row), "t": round(endings.time, 6)}
                )
            if endings.games:
                info.setdefault("game", endings.games[task])


def _numbers(values: list[Any]) -> NDArray[Any] | None:
    try:
        array = np.array(values)
    except ValueError:
        return None
    return array if array.dtype.kind in "biufc" else None


def _gap_among(values: list[Any]) -> Any:
    numbers = _numbers(values)
    if numbers is None:
        return None
    return np.full(numbers.shape[1:], False if numbers.dtype == bool else np.nan)
