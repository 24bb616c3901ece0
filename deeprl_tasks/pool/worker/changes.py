"""Follows what changes in a task beside its saved state: through calls, and from one episode to the next.

A call is recorded by its effect. The task's contents are compared before and after it, and each attribute
that has changed becomes a lasting change. So a rebuilt task needs neither the call nor its arguments.
"""

import pickle
import time
from collections.abc import Callable, Mapping
from typing import Any

from deeprl_tasks.common.notices import notice
from deeprl_tasks.common.own_generators import OwnGenerators
from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.messages import Operation
from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.state import contents
from deeprl_tasks.tasks.state.contents import Change, Contents, Mark, Path
from deeprl_tasks.tasks.state.layers import has_own_state, parts_of
from deeprl_tasks.tasks.state.options import same

#: The name of the write that sets a task's `random` and `np.random`.
GLOBALS = "global generators"
# Copying the attributes is followed by this many times its own duration without a copy.
_SPACING = 50
# A call that has changed nothing this many times in a row is then watched only at each power of two.
_QUIET_CALLS = 16
# Arguments of this size are worth forgetting once they have been overwritten.
_LARGE_BYTES = 1024
_FAILED = object()


class ChangeTracker:
    """For one task. Until ``begin``, it follows only the calls."""

    def __init__(self, task: BaseTask, generators: OwnGenerators) -> None:
        self._task, self._generators = task, generators
        #: The origin of the task's first episode. A new task that repeats this reset has the same baseline.
        self.first_origin: dict[str, Any] | None = None
        #: The marks after that reset, and those at the latest origin.
        self.baseline: Mapping[Path, Mark] = {}
        self.at_origin: Mapping[Path, Mark] = {}
        #: Until this time, replays go on from the latest origin, through the ends of episodes.
        self.next_origin = 0.0
        #: The names that lasting changes have written. For these, the baseline is not what a new task has.
        self.written: set[str] = set()
        self._quiet: dict[str, tuple[int, int]] = {}

    def contents(self) -> Contents:
        """Those of the parts that do not save themselves."""
        parts = parts_of(self._task)
        return Contents(parts, [position for position, part in enumerate(parts) if has_own_state(part)])

    def begin(self) -> None:
        self.baseline = self.at_origin = self.contents().marks
        self.written.clear()

    def for_origin(self, neighbours: int) -> dict[str, Any]:
        """What a new task needs to become like this one. So many tasks share this process's time."""
        began, now = time.thread_time(), self.contents()
        self.at_origin = now.marks
        changes = pickle.loads(pickle.dumps(now.since(self.baseline, self.written)[0]))
        self.next_origin = time.monotonic() + _SPACING * neighbours * (time.thread_time() - began)
        return {"first": self.first_origin, "attributes": changes}

    def write(self, changes: list[Change]) -> list[Change]:
        """Returns the changes that undo these."""
        return contents.write(parts_of(self._task), changes)

    def carry_out(
        self, operation: Operation, run: Callable[[Operation], Any], record: list[Operation]
    ) -> Any:
        """Return ``run(operation)``. If that changes the task, ``record`` gets what the history must hold."""
        if operation.kind in ("set", "write"):
            self._quiet.clear()
            self.written.add(operation.name.rpartition(".")[2])
        watches, result = self._watches(operation), _FAILED
        before = (Contents(parts_of(self._task)).marks, self._generators.get()) if watches else None
        try:
            result = run(operation)
        except Exception as error:
            if not (operation.lasting and operation.kind in ("recall", "apply")):
                raise
            notice(f"{self._task.name} is built anew without {operation.name!r}, which raised {error!r}.")
            return None
        finally:
            record += self._effects(operation, *before, result) if before else []
        return result

    def _watches(self, operation: Operation) -> bool:
        if operation.kind in ("get", "set", "write") or operation.is_move or operation.is_filming:
            return False
        if operation.lasting:
            return bool(self.baseline) or len(operation.payload) >= _LARGE_BYTES
        arguments, count = self._quiet.get(operation.name, (0, 0))
        count = count + 1 if arguments == hash(operation.payload) else 1
        self._quiet[operation.name] = hash(operation.payload), count
        return operation.name != "render" and (count < _QUIET_CALLS or count.bit_count() == 1)

    def _effects(
        self, operation: Operation, before: Mapping[Path, Mark], generators: Any, result: Any
    ) -> list[Operation]:
        after = Contents(parts := parts_of(self._task))
        changes, replaced = after.since(before)
        # An object that appears in a mere question is a cache or a window.
        has_arguments = replaced and operation.kind == "call" and any(pickling.load(operation.payload))
        replaced = replaced if result is not _FAILED and (result is None or has_arguments) else []
        named: dict[str, Any] = {".".join(map(str, change[0])): change for change in changes}
        if not same(generators, drawn := self._generators.get()):
            named[GLOBALS] = drawn
        if not (named or replaced):
            return []
        self._quiet.clear()
        self.written.update(str(path[-1]) for path, _, _ in changes)
        writes = [
            Operation("write", name, pickling.dump_data(each), lasting=True) for name, each in named.items()
        ]
        if result is _FAILED:
            return writes
        call, size = operation._replace(payload=b""), len(operation.payload)  # the caller has the payload
        if not (operation.lasting or replaced):
            return [call, *writes]
        if not operation.lasting:  # only the call itself can make the objects again
            covered = call.kind == "call" and all(has_own_state(parts[path[0]]) for path in replaced)
            call = call._replace(
                kind="apply" if call.kind == "apply" else "recall", lasting=True, covered=covered
            )
        if size < _LARGE_BYTES or not (replaced or size <= 2 * sum(len(each.payload) for each in writes)):
            return [call]
        # It has stored its arguments. A later call that stores as much in the same places replaces it.
        places = [(path, after.length(path)) for path in (*replaced, *(change[0] for change in changes))]
        return [call._replace(places=repr(places)), *writes]
