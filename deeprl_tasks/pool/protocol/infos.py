"""A step's infos, built only when somebody reads them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.monitor.recorder import add_episode
from deeprl_tasks.pool.protocol.batches import stacked, with_rows
from deeprl_tasks.pool.protocol.buffers import batch_of, state_of
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.pool.protocol.packed import unpack
from deeprl_tasks.tasks.base import TRUNCATED, Info
from deeprl_tasks.tasks.engine import End
from deeprl_tasks.tasks.gym.spaces import copy_of

UNSET: Any = object()
#: The keys that the pool adds at an end, and what a task without one gets in ``Infos.array``.
_POOL_KEYS = {
    TRUNCATED: False,
    "restarted": False,
    **dict.fromkeys(("terminal_observation", "reset_info", "episode", "game")),
}
_TERMINATED, _TRUNCATED = int(End.TERMINATED), int(End.TRUNCATED)
_OBJECTS = np.empty(0, object)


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


class View(NamedTuple):
    """How a pool, or a wrapper of one, shows the infos of all its steps."""

    #: That of the states.
    layout: Layout
    #: What `Infos.array` gave last for each key and type of default, without its rows.
    forms: dict[tuple[str, type], NDArray[Any]]
    #: Applied to the flags and to the successors.
    convert: Callable[[Any], Any] = lambda value: value


class Infos(Sequence[Info]):
    """One dict per task. Slices, masks and lists of positions give lists of the same dicts."""

    __slots__ = ("_began", "_built", "_ended", "_endings", "_packed", "_tasks", "states", "view")

    def __init__(
        self,
        tasks: Sequence[int],
        packed: Sequence[bytes] | None,
        endings: Endings | None,
        began: Any = None,
        states: Any = None,
        view: Any = None,
    ) -> None:
        """``began`` has the tasks whose step was a reset, if there are any."""
        self._began = began
        self._tasks = tasks
        self._packed = packed
        self._endings = endings
        self._ended: list[Ending] | None = None
        self._built: list[Info] | None = None
        #: The successors of the tasks that are not done. A wrapper of the pool replaces these two.
        self.states = states
        self.view: View = view

    @classmethod
    def of(
        cls, infos: Sequence[Info], ends: Any = None, began: Any = None, successors: Any = None
    ) -> "Infos":
        """Infos over dicts that exist already. Without each task's ``End``, the dicts say how it ended."""
        if ends is None:
            ends = [
                ("terminal_observation" in info) * (_TRUNCATED if info.get(TRUNCATED) else _TERMINATED)
                for info in infos
            ]
        unknown: Any = None
        endings = Endings(np.arange(len(infos)), [np.array(ends, int)], False, None, None, unknown, 0, None)
        wrapped = cls(range(len(infos)), None, endings, began, successors, View(unknown, {}))
        wrapped._built, wrapped._ended = list(infos), []
        return wrapped

    @property
    def terminated(self) -> NDArray[np.bool_]:
        """For each task, whether this step ended its episode by the rules of the game."""
        return self.view.convert(self._flags_of(_TERMINATED))  # type: ignore[no-any-return]

    @property
    def truncated(self) -> NDArray[np.bool_]:
        """For each task, whether this step cut its episode short. As in Gymnasium, both may be true."""
        return self.view.convert(self._flags_of(_TRUNCATED))  # type: ignore[no-any-return]

    @property
    def successors(self) -> Any:
        """A new batch of the states that the actions led to. A task that is done has its last state here."""
        layout = self.view.layout
        if self._endings and self._ended is None:  # no wrapper has changed the last states
            rows, last = self._positions(self._endings), batch_of(layout, self._endings.rows[3:])
        elif endings := self.endings():
            rows, last = (
                [each.position for each in endings],
                stacked(layout, [each.last_state for each in endings]),
            )
        else:
            return self.view.convert(copy_of(self.states))
        return self.view.convert(with_rows(layout, self.states, rows, last))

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
        The shape and the dtype are those of the earlier steps, unless this step's values need others.
        """
        rows = {row: info[key] for row, info in enumerate(self) if key in info}
        name, has_gaps = (key, type(default)), len(rows) < len(self)
        form = self.view.forms.get(name)
        if key == "terminal_observation" and self.states is not None:
            form, has_gaps = self.states[:0] if isinstance(self.states, np.ndarray) else _OBJECTS, True
        if form is None and has_gaps and not rows and default is UNSET:
            if key not in _POOL_KEYS:
                keys = sorted({repr(key) for info in self for key in info})
                raise KeyError(f"No info has {key!r}; their keys are [{', '.join(keys)}]. Pass default=.")
            return np.full(len(self), _POOL_KEYS[key])
        form = self.view.forms[name] = _form_for(form, list(rows.values()), default, has_gaps)
        gap = {"b": False, "O": None}.get(form.dtype.kind, np.nan) if default is UNSET else default
        if form.dtype == object:
            return np.fromiter((rows.get(row, gap) for row in range(len(self))), object, len(self))
        array = np.full((len(self), *form.shape[1:]), gap if has_gaps else 0, form.dtype)
        if rows:
            array[list(rows)] = list(rows.values())
        return array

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
        ends = self._flags_of(_TERMINATED) * _TERMINATED | self._flags_of(_TRUNCATED) * _TRUNCATED
        return Infos.of, (self._dicts(), ends, self.began.nonzero()[0], self.successors)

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


def _form_for(earlier: NDArray[Any] | None, values: list[Any], default: Any, has_gaps: bool) -> NDArray[Any]:
    """An array without rows that can hold ``values``, the gaps between them, and what ``earlier`` could."""
    given = [] if default is UNSET else [default]
    form = _numbers(values or given) if values or earlier is None else earlier
    dtype = form.dtype
    if earlier is not None and (earlier is _OBJECTS or earlier.shape[1:] == form.shape[1:]):
        dtype = np.promote_types(earlier.dtype, dtype)
    if given:
        gap = _numbers(given)
        if gap.dtype == object or gap.shape[1:] not in ((), form.shape[1:]):
            return _OBJECTS
        with np.errstate(invalid="ignore"):
            fits = dtype.kind == "O" or np.array_equal(gap.astype(dtype), gap, equal_nan=True)
        dtype = dtype if fits else np.promote_types(dtype, gap.dtype)
    elif has_gaps and dtype.kind in "iu":
        dtype = np.promote_types(dtype, np.float32)  # for NaN
    return _OBJECTS if dtype.kind == "O" else np.empty((0, *form.shape[1:]), dtype)


def _numbers(values: list[Any]) -> NDArray[Any]:
    """``values`` as one array of numbers, or else ``_OBJECTS``."""
    try:
        array = np.array(values)
    except ValueError:
        return _OBJECTS
    return array if array.dtype.kind in "biufc" else _OBJECTS
