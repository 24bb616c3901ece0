"""A worker's side of snapshots: describing where a task is, and bringing a new task there."""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.pool.batch import Batch
from deeprl_tasks.pool.data import pickling
from deeprl_tasks.pool.data.actions import Actions, take
from deeprl_tasks.pool.data.buffers import Buffers, state_of
from deeprl_tasks.pool.journal import LIMIT_BYTES
from deeprl_tasks.pool.protocol import RUNNING, TICK, Access, Command, Progress, Request, load_options
from deeprl_tasks.pool.slot import Slot
from deeprl_tasks.tasks.state.identity import version_changes, versions_of

_UNRECORDED = (
    f"its episode is not on record: it has over {LIMIT_BYTES >> 20} MiB of actions, or its env was replaced. "
    "Define get_state and set_state to save it anyway"
)


class Mismatch(Exception):
    """A task did not come back exactly. The message says how."""


class OtherTask(Mismatch):
    """The snapshot is of another kind of task, or of one with other options."""


class LoggedRequest(NamedTuple):
    """A request that ``tasks`` carried out since their last checkpoint."""

    tasks: Sequence[int]
    request: Request
    #: What a STEP of "all" tasks meant.
    all_tasks: range
    autoreset: bool
    #: Of a STEP, one for each of `tasks`.
    rewards: NDArray[np.float64] | None

    def without(self, tasks: Sequence[int]) -> "LoggedRequest":
        kept = [position for position, task in enumerate(self.tasks) if task not in tasks]
        rewards = None if self.rewards is None else self.rewards[kept]
        return self._replace(tasks=[self.tasks[position] for position in kept], rewards=rewards)


def capture(slot: Slot, buffers: Buffers | None) -> dict[str, Any]:
    """Where the task is, as a tree of data."""
    journal = slot.journal
    journal.inspect()
    journal.compact()
    saved: dict[str, Any] = {
        "identity": slot.identity,
        "versions": versions_of(slot.task),
        "changes": [_unpack(change) for change in journal.settled],
        "options": slot.options,
    }
    if not slot.started or buffers is None:
        return saved
    saved["state"] = state_of(buffers.layout, buffers.states, slot.index)
    saved["episode"] = (float(slot.total), slot.length)
    saved["monitors"] = [(recorder.total, recorder.length) for recorder in slot.recorders]
    if journal.state.native:
        saved["changes"] += [_unpack(event) for kind, event in journal.events if kind == "change"]
        saved["native"] = journal.state.get()
        saved["settings"] = journal.state.settings()
    elif journal.origin is None:
        saved["unsaved"] = _UNRECORDED
    else:
        saved["origin"] = journal.origin
        saved["events"] = [
            (kind, _unpack(event) if kind == "change" else event) for kind, event in journal.events
        ]
        saved["carried"] = journal.state.get_carried()
    return saved


def changes_in(saved: dict[str, Any]) -> list[Access]:
    """All lasting changes of a captured task, in order."""
    during = [event for kind, event in saved.get("events", ()) if kind == "change"]
    return [_pack(change) for change in (*saved["changes"], *during)]


class Replayer:
    """Plays on buffers of its own, so that a task which comes back different spoils nothing."""

    def __init__(self, slot: Slot, scratch: Buffers, progress: Progress) -> None:
        self._slot = slot
        self._scratch = scratch
        self._progress = progress
        self._batch = Batch({slot.index: slot}, scratch, progress, check_finite=False)

    @property
    def state(self) -> Any:
        return state_of(self._scratch.layout, self._scratch.states, self._slot.index)

    def restore(self, saved: dict[str, Any]) -> None:
        """Bring a task that has just been built to where ``saved`` was captured, or raise ``Mismatch``."""
        slot = self._slot
        self._progress[RUNNING] = slot.index
        if "identity" not in saved:
            raise Mismatch(saved["unsaved"])
        _compare(saved["identity"], slot.identity)
        if "unsaved" in saved:
            raise Mismatch(saved["unsaved"])
        for change in saved["changes"]:
            self._change(_pack(change))
        try:
            if "native" in saved:
                self._set_native(saved)
            elif "origin" in saved:
                self._play_again(saved)
        except OtherTask:
            raise
        except Exception as error:
            raise Mismatch(f"{describe(error)}{version_changes(saved['versions'], slot.task)}") from error
        slot.options = saved["options"]

    def catch_up(self, log: Iterable[LoggedRequest]) -> None:
        """Carry out the task's part of these requests again."""
        slot, task = self._slot, self._slot.index
        for entry in log:
            if task not in entry.tasks:
                continue
            command, argument, *rest = entry.request
            if command == Command.STEP and entry.rewards is not None:
                position = (entry.all_tasks if argument is None else argument).index(task)
                self._step(take(rest[0], [position]), entry.autoreset)
                if not same(self._scratch.rewards[task], entry.rewards[entry.tasks.index(task)]):
                    raise Mismatch("the same actions gave other rewards")
            elif command == Command.RESET:
                seed, options = argument[task]
                self._reset(seed, load_options(options), rest[0])
            elif command == Command.ACCESS:
                self._change(rest[0])
            elif task in argument:
                slot.options = load_options(argument[task])

    def _set_native(self, saved: dict[str, Any]) -> None:
        slot = self._slot
        self._reset(0, saved["options"], True)  # many envs are whole only after one
        slot.journal.state.set(saved["native"])
        slot.journal.forget()  # that reset is not how this episode began
        _compare(saved["settings"], slot.journal.state.settings())
        slot.bind()
        slot.total, slot.length = saved["episode"]
        # The snapshot's task may have had fewer monitors, for lack of a log_dir.
        for recorder, counters in zip(
            slot.recorders, chain(saved["monitors"], repeat(saved["episode"])), strict=False
        ):
            recorder.total, recorder.length = counters
        self._batch.write(self._scratch.states, slot.index, saved["state"])

    def _play_again(self, saved: dict[str, Any]) -> None:
        slot, origin = self._slot, saved["origin"]
        slot.journal.state.set(origin["carried"])
        slot.bind()
        self._reset(origin["seed"], origin["options"], True)
        for kind, event in saved["events"]:
            if kind == "actions":
                for position in range(len(event)):
                    self._step(event[position : position + 1], autoreset=False)
            elif kind == "reset":
                self._reset(None, event, False)
            elif kind == "seed":
                self._change(Access("call", "seed", pickling.dump_code(event)))
            else:
                self._change(_pack(event))
        checks = {
            "state": (saved["state"], self.state),
            "return and length": (saved["episode"], (float(slot.total), slot.length)),
            "random generator": (saved["carried"]["generators"], slot.journal.state.generators()),
        }
        for what, (expected, found) in checks.items():
            if not same(expected, found):
                raise Mismatch(
                    f"replaying its episode gave another {what}, so it depends on more than its generator, "
                    "actions and attributes. Define get_state and set_state on the task, env or wrapper"
                )
        slot.journal.state.set(saved["carried"])

    def _reset(self, seed: int | None, options: Any, new_game: bool) -> None:
        slot = self._slot
        self._progress[TICK] += 1
        slot.options = options
        self._batch.write(self._scratch.states, slot.index, slot.reset(seed, new_game))
        slot.claim_episodes()
        slot.bind()

    def _step(self, actions: Actions, autoreset: bool) -> None:
        self._progress[TICK] += 1
        self._batch.autoreset = autoreset
        for failure in self._batch.step(None, actions).failures:
            raise Mismatch(f"it {failure.problem}") from failure.cause

    def _change(self, change: Access) -> None:
        self._slot.access(change)
        self._slot.bind()


def describe(error: Exception) -> str:
    return (
        str(error) if isinstance(error, Mismatch) else f"restoring it raised {type(error).__name__}: {error}"
    )


def same(one: Any, other: Any) -> bool:
    """Whether two trees of data are equal bit for bit, NaNs included."""
    if isinstance(one, dict):
        return (
            isinstance(other, dict)
            and one.keys() == other.keys()
            and all(same(one[k], other[k]) for k in one)
        )
    if isinstance(one, list | tuple):
        return isinstance(other, list | tuple) and len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, np.ndarray | np.generic | float):
        left, right = np.asarray(one), np.asarray(other)
        return bool(np.array_equal(left, right, equal_nan=left.dtype.kind == right.dtype.kind == "f"))
    return bool(one == other)


def _compare(saved: dict[str, Any], current: dict[str, Any]) -> None:
    for key in {**saved, **current}:
        was, now = saved.get(key), current.get(key)
        if not same(was, now):
            raise OtherTask(f"its {key} is {now!r}, but the snapshot is of a task whose {key} is {was!r}")


def _unpack(change: Access) -> tuple[str, str, Any]:
    return change.kind, change.name, pickling.load(change.payload)


def _pack(change: tuple[Any, str, Any]) -> Access:
    kind, name, value = change
    return Access(kind, name, pickling.dump_code(value), lasting=True)
