"""Brings newly built tasks to where others were: for a snapshot, and after a failure."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, repeat
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.actions import Actions
from deeprl_tasks.pool.protocol.buffers import Buffers, state_of
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.pool.protocol.messages import (
    Access,
    Configure,
    Expect,
    Mismatch,
    Request,
    Reseed,
    Reset,
    Resume,
    SavedTask,
    Step,
    Steps,
)
from deeprl_tasks.pool.protocol.progress import RUNNING, TICK, Progress
from deeprl_tasks.pool.worker.batch import Batch
from deeprl_tasks.pool.worker.checkpoint import UNRECORDED, episode_so_far
from deeprl_tasks.pool.worker.pooled_task import PooledTask
from deeprl_tasks.tasks.state.identity import version_changes
from deeprl_tasks.tasks.state.layers import TaskState
from deeprl_tasks.tasks.state.options import difference, same
from deeprl_tasks.tasks.state.upgrade import monitor_counts


class _Differs(Exception):
    """A task did not come back exactly. The message says how."""


class _OtherTask(_Differs):
    """The saved task was of another kind, or had other options."""


class Replayer:
    """Plays on buffers of its own, so that a task which comes back different spoils nothing."""

    def __init__(self, tasks: Sequence[PooledTask], layout: Layout, progress: Progress) -> None:
        self.tasks = tasks
        self.buffers = Buffers(layout, len(tasks))
        #: The tasks that did not come back. They take no part in later requests.
        self.mismatches: dict[int, Mismatch] = {}
        self._progress = progress
        self._batch = Batch(tasks, self.buffers, progress, AutoresetMode.DISABLED)
        self._checksums = np.zeros(len(tasks), np.uint64)

    def restore(self, saved: dict[int, SavedTask]) -> None:
        """Bring each task to its checkpoint."""
        for row, pooled in enumerate(self.tasks):
            with self._checking(pooled.index), pooled.generators.in_use:
                self._restore(row, saved[pooled.index])

    def catch_up(self, resume: Resume, kernels: bool) -> None:
        """Carry out the requests that followed the checkpoints, and check where they lead."""
        self._batch = Batch(self.tasks, self.buffers, self._progress, resume.autoreset, kernels)
        self._checksums[:] = 0
        for request in resume.log:
            self._play(request.without(self.mismatches))
        self._batch.engine.save(range(len(self.tasks)))
        for row, pooled in enumerate(self.tasks):
            if pooled.started and pooled.index in resume.expected:
                state, checksum = resume.expected[pooled.index]
                if checksum != self._checksums.item(row):
                    self.mismatches.setdefault(pooled.index, Mismatch("the same actions gave other rewards"))
                elif not same(state, self._state(row)):
                    self.mismatches.setdefault(
                        pooled.index, Mismatch("the same actions led to another state")
                    )

    def _restore(self, row: int, saved: SavedTask) -> None:
        pooled = self.tasks[row]
        tree = pickling.load(saved.checkpoint) if saved.checkpoint else {}
        if "identity" in tree:
            _compare(tree["identity"], pooled.identity)
        if "unsaved" in tree or not (saved.complete or "native" in tree or "origin" not in tree):
            raise _Differs(tree.get("unsaved", UNRECORDED))
        if "born" in tree:
            TaskState.set(pooled.state, {"own": [], "fields": [], "generators": tree["born"]})
        tree.setdefault("globals", pooled.generators.get())  # older snapshots have none
        for change in saved.changes if "origin" in tree else saved.all_changes:
            self._play_alone(Access([pooled.index], change))
        try:
            if "state" in tree:
                self._restore_episode(row, tree, saved)
        except _OtherTask:
            raise
        except Exception as error:
            raise _Differs(f"{_describe(error)}{version_changes(tree['versions'], pooled.task)}") from error
        pooled.options = tree.get("options")
        pooled.generators.set(tree["globals"])

    def _restore_episode(self, row: int, tree: dict[str, Any], saved: SavedTask) -> None:
        pooled, origin = self.tasks[row], tree.get("origin", {})
        if first := origin.get("first", tree.get("first")):
            self._begin_at(row, first, tree)  # what it creates is there from then on, and is not saved
        elif not origin:
            self._start_episode(pooled.index, 0, tree["options"])  # many envs are whole only after a reset
        problem = None
        if origin and saved.complete:
            undo = pooled.tracker.write(origin.get("attributes", []))
            problem = self._replay_problem(row, tree, saved.episode)
            if problem and undo and "native" not in tree:
                # An attribute may stand for something that the new task lacks, such as an open connection.
                pooled.tracker.write(undo)
                problem = self._replay_problem(row, tree, saved.episode) and problem
            if problem is None:
                return
        if "native" not in tree:
            raise _Differs(problem)
        pooled.tracker.write(tree.get("attributes", []))
        set_native(self._batch, row, tree)
        _compare(tree["settings"], pooled.state.settings())
        self._batch.engine.restore([row])

    def _begin_at(self, row: int, origin: dict[str, Any], tree: dict[str, Any]) -> None:
        pooled = self.tasks[row]
        pooled.state.set(origin["carried"])
        pooled.generators.set(origin.get("globals", tree["globals"]))
        pooled.skips_inspection = not pooled.state.calls_set_state  # which may replace parts
        self._batch.engine.restore([row])
        self._batch.out.set_mode(AutoresetMode(origin["autoreset"]))
        pooled.tracker.next_origin = 0.0
        self._start_episode(pooled.index, origin["seed"], origin["options"], origin["automatic"])

    def _replay_problem(self, row: int, tree: dict[str, Any], episode: Sequence[Request[Any]]) -> str | None:
        try:
            self._replay_episode(row, tree, episode)
        except Exception as error:
            self.mismatches.pop(self.tasks[row].index, None)
            return _describe(error)
        return None

    def _replay_episode(self, row: int, tree: dict[str, Any], episode: Sequence[Request[Any]]) -> None:
        pooled = self.tasks[row]
        self._begin_at(row, tree["origin"], tree)
        for request in episode:
            self._play_alone(request)
        pooled.inspect()
        checks = {
            "state": (tree["state"], self._state(row)),
            "return and length": (tree["episode"], episode_so_far(pooled, self.buffers, row)),
        }
        symptom = next((what for what, pair in checks.items() if not same(*pair)), None)
        # Beside a simulator, a number that has come out differently may be a handle, and must then stay.
        compares = tree.get("attributes") and (symptom or tree["is_plain"])
        lacking = pooled.tracker.contents().lacking(tree["attributes"]) if compares else []
        if problem := pooled.state.replay_problem(tree["carried"], symptom, [each[0] for each in lacking]):
            raise _Differs(problem)
        pooled.tracker.write(lacking)
        pooled.state.set(tree["carried"])

    def _start_episode(self, task: int, seed: int | None, options: Any, automatic: bool = False) -> None:
        self._play_alone(
            Reset([task], {task: seed}, {task: pickling.dump_options(options)}, automatic=automatic)
        )

    def _play_alone(self, request: Request[Any]) -> None:
        """Carry out a request to one task, and raise if the task fails."""
        self._play(request)
        if mismatch := self.mismatches.get(request.tasks[0]):
            raise _Differs(mismatch.reason)

    def _play(self, request: Request[Any]) -> None:
        match request:
            case Step():
                self._step(Steps(request.tasks, [request.actions]))
            case Steps():
                self._step(request)
            case Reset():
                self._batch.reset(request)
            case Expect():
                for task in request.tasks:
                    if not same(request.states[task], self._state(self._batch.row_of[task])):
                        self.mismatches[task] = Mismatch("the same reset gave another state")
            case Access():
                self._batch.access(request)
            case Reseed():
                self._batch.reseed(request)
            case Configure():
                self._batch.configure(request)
        self._note_failures()

    def _step(self, steps: Steps) -> None:
        batch, reward_bits = self._batch, self.buffers.rewards.view(np.uint64)
        every_task = len(steps.tasks) == len(self.tasks) and list(steps.tasks) == batch.out.tasks
        rows = None if every_task else batch.rows(steps.tasks)
        as_given = self.tasks[0].hooks.as_given
        index = slice(None) if rows is None else np.array(rows)
        for taken, actions in enumerate(steps.actions if steps.tasks else (), 1):
            self._progress[TICK] += 1
            batch.engine.step(rows, actions if as_given else _as_sent(actions))
            self._checksums[index] += reward_bits[index]
            if batch.out.unsent and self._note_failures():
                return self._step(Steps(steps.tasks, steps.actions[taken:]).without(self.mismatches))

    def _note_failures(self) -> bool:
        failures = self._batch.out.take_reply().failures
        for failure in failures:
            self.mismatches.setdefault(failure.index, Mismatch(f"it {failure.problem}"))
        return bool(failures)

    def _state(self, row: int) -> Any:
        return state_of(self.buffers.layout, self.buffers.states, row)

    @contextmanager
    def _checking(self, task: int) -> Iterator[None]:
        self._progress[RUNNING] = task
        try:
            yield
        except Exception as error:
            self.mismatches[task] = Mismatch(_describe(error), isinstance(error, _OtherTask))


def set_native(batch: Batch, row: int, tree: dict[str, Any]) -> None:
    """Write a checkpoint into a task that has a state of its own, and has been reset at some time."""
    pooled, buffers = batch.tasks[row], batch.buffers
    with pooled.generators.in_use:
        pooled.state.set(tree["native"])
    if "globals" in tree:
        pooled.generators.set(tree["globals"])
    pooled.in_episode, pooled.origin = True, None
    buffers.returns[row], buffers.lengths[row] = tree["episode"]
    buffers.finished[row], buffers.earlier_steps[row] = tree.get("finished", False), 0
    if pooled.parts:
        pooled.parts.returns[:] = tree.get("part_returns", 0)
    # The saved task may have had fewer monitors, for lack of a log_dir.
    counts = chain(monitor_counts(tree, pooled.identity), repeat(tree["episode"]))
    for recorder, (total, length) in zip(pooled.recorders, counts, strict=False):
        recorder.total, recorder.length = total, length
    batch.loop.write(buffers.states, row, tree["state"])


def _as_sent(actions: Actions) -> Actions:
    """The history keeps small discrete actions in one byte each."""
    narrowed = isinstance(actions, np.ndarray) and actions.ndim == 1 and actions.dtype == np.int8
    return np.asarray(actions, np.int64) if narrowed else actions


def _describe(error: Exception) -> str:
    return (
        str(error) if isinstance(error, _Differs) else f"restoring it raised {type(error).__name__}: {error}"
    )


def _compare(saved: dict[str, Any], current: dict[str, Any]) -> None:
    if how := difference(saved, current):
        raise _OtherTask(how)
