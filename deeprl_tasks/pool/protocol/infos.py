"""A step's infos, built only when somebody reads them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.monitor.recorder import add_episode
from deeprl_tasks.pool.protocol.buffers import state_of
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.pool.protocol.packed import unpack
from deeprl_tasks.tasks.base import TRUNCATED, Info
from deeprl_tasks.tasks.engine import End

UNSET: Any = object()
#: The keys that the pool adds at an end, and what a task without one gets in ``Infos.array``.
_POOL_KEYS = {
    TRUNCATED: False,
    "restarted": False,
    **dict.fromkeys(("terminal_observation", "reset_info", "episode", "game")),
}
_TERMINATED, _TRUNCATED = int(End.TERMINATED), int(End.TRUNCATED)


class Endings(NamedTuple):
    """The tasks that were done in one step, with copies of what the buffers had for them."""

    tasks: NDArray[np.intp]
    #: Their rows of `Buffers.end_arrays`.
    rows: Sequence[NDArray[Any]]
    #: Whether they were reset in the same step.
    were_reset: bool
    #: What `take` gave for these two columns.
    reset_infos: Sequence[bytes] | None
    given_last_states: Sequence[bytes] | None
    layout: Layout
    #: Seconds since the pool started.
    time: float
    #: Each task's name, if the pool has several games.
    games: Sequence[str] | None


@dataclass(slots=True)
class Ending:
    """How one task's step ended."""

    #: Among the tasks of the step.
    position: int
    terminated: bool
    last_state: Any
    #: None unless the task was reset in the same step.
    reset_info: Info | None
    #: The pool's record. None if only a life was lost.
    episode: dict[str, Any] | None
    #: The task's name, if the pool has several games.
    game: str | None


class Infos(Sequence[Info]):
    """One dict per task. Slices, masks and lists of positions give lists of the same dicts."""

    __slots__ = ("_began", "_built", "_ended", "_endings", "_packed", "_tasks")

    def __init__(
        self, tasks: Sequence[int], packed: Sequence[bytes] | None, endings: Endings | None, began: Any = None
    ) -> None:
        """``began`` has the tasks whose step was a reset, if there are any."""
        self._began = began
        self._tasks = tasks
        self._packed = packed
        self._endings = endings
        self._ended: list[Ending] | None = None
        self._built: list[Info] | None = None

    @classmethod
    def of(cls, infos: Sequence[Info]) -> "Infos":
        """Infos over dicts that exist already."""
        wrapped = cls(range(len(infos)), None, None)
        wrapped._built = list(infos)
        return wrapped

    @property
    def terminated(self) -> NDArray[np.bool_]:
        """For each task, whether this step ended its episode by the rules of the game."""
        return self._flags_of(_TERMINATED)

    @property
    def truncated(self) -> NDArray[np.bool_]:
        """For each task, whether this step cut its episode short. As in Gymnasium, both may be true."""
        return self._flags_of(_TRUNCATED)

    @property
    def began(self) -> NDArray[np.bool_]:
        """For each task, whether this step only reset it, as in the ``autoreset_mode`` ``NEXT_STEP``."""
        return np.isin(self._tasks, () if self._began is None else self._began)

    def own(self) -> list[Info] | None:
        """New copies of the infos as the envs gave them, or None if all are empty."""
        return None if self._packed is None else list(map(unpack, self._packed))

    def endings(self) -> list[Ending]:
        """One for each task that is done. The dicts are built from these."""
        if self._ended is None:
            self._ended = list(self._each_ending(self._endings)) if self._endings else []
        return self._ended

    def array(self, key: str, default: Any = UNSET) -> NDArray[Any]:
        """Each task's value for ``key``.

        Tasks without one get ``default``, or else False among bools, NaN among numbers and None otherwise.
        """
        present = [info[key] for info in self if key in info]
        if default is UNSET and len(present) < len(self):
            if not present and key not in _POOL_KEYS:
                keys = sorted({repr(key) for info in self for key in info})
                raise KeyError(f"No info has {key!r}; their keys are [{', '.join(keys)}]. Pass default=.")
            default = _gap_among(present) if present else _POOL_KEYS[key]
        values = present if len(present) == len(self) else [info.get(key, default) for info in self]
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

    def _positions(self, endings: Endings) -> Any:
        tasks = self._tasks
        if type(tasks) is range:
            return endings.tasks - tasks.start if tasks.start else endings.tasks
        return np.isin(tasks, endings.tasks).nonzero()[0]

    def _flags_of(self, flag: int) -> NDArray[np.bool_]:
        flags = np.zeros(len(self._tasks), bool)
        if endings := self._endings:
            flags[self._positions(endings)] = [end & flag for end in endings.rows[0].tolist()]
        elif self._packed is None and self._built:  # a copy, which has only the dicts
            done = np.array(["terminal_observation" in info for info in self._built])
            flags = done & (self.array(TRUNCATED) == (flag == _TRUNCATED))
        return flags

    def _each_ending(self, endings: Endings) -> Iterator[Ending]:
        ends, returns, lengths, *states = endings.rows
        reset_infos, given, time = endings.reset_infos, endings.given_last_states, round(endings.time, 6)
        for row, position in enumerate(self._positions(endings).tolist()):
            yield Ending(
                position,
                bool(ends.item(row) & _TERMINATED),
                unpack(given[row]) if given and given[row] else state_of(endings.layout, states, row),
                unpack(reset_infos[row] if reset_infos else b"") if endings.were_reset else None,
                {"r": returns.item(row), "l": length, "t": time} if (length := lengths.item(row)) else None,
                endings.games[self._tasks[position]] if endings.games else None,
            )

    def _dicts(self) -> list[Info]:
        if self._built is None:
            infos = self.own() or [{} for _ in self._tasks]
            for ending in self.endings():
                info = infos[ending.position]
                info[TRUNCATED], info["terminal_observation"] = not ending.terminated, ending.last_state
                if ending.reset_info is not None:
                    info["reset_info"] = ending.reset_info
                if ending.episode:
                    add_episode(info, ending.episode)
                if ending.game:
                    info.setdefault("game", ending.game)
            self._built = infos
        return self._built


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
