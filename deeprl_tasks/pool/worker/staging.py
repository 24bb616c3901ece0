"""A worker's side of a load: the saved tasks that wait between ``Stage`` and ``Commit``."""

from collections.abc import Callable, Sequence
from typing import Any

from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.messages import Access, Stage
from deeprl_tasks.pool.protocol.progress import running
from deeprl_tasks.pool.worker.batch import Batch
from deeprl_tasks.pool.worker.pooled_task import PooledTask
from deeprl_tasks.pool.worker.replayer import Replayer, set_native
from deeprl_tasks.tasks.state.options import difference


class Staging:
    """Gets the saved tasks of ``request`` ready, without touching those of ``batch``.

    A task with a state of its own is only checked, and overwritten at the commit. For any other, ``build``
    makes a new task, which is restored now.
    """

    def __init__(self, batch: Batch, request: Stage, build: Callable[[int, int], PooledTask]) -> None:
        self._batch, self._changes = batch, request.in_place
        #: The checkpoints of the tasks that will be overwritten.
        self._trees: dict[int, dict[str, Any]] = {}
        #: The tasks that will replace present ones.
        self.new_tasks: list[PooledTask] = []
        self.replayer: Replayer | None = None
        reply = batch.out.reply
        batch.engine.save(batch.rows(list(request.in_place)))
        for task in request.tasks:
            present = batch.tasks[batch.row_of[task]]
            with running(batch.progress, reply, task, "its constructor"):
                tree = pickling.load(request.saved[task].checkpoint or b"")
                seed = tree.get("built", present.seed)
                if task not in request.in_place or seed != present.seed or not self._keeps(present, tree):
                    self.new_tasks.append(present if request.use_present else build(task, seed))
        if self.new_tasks and not reply.failures:
            self.replayer = Replayer(self.new_tasks, batch.buffers.layout, batch.progress)
            self.replayer.restore(request.saved)
            reply.values |= self.replayer.mismatches

    def overwrite(self, accepted: Sequence[int]) -> None:
        """Write the saved state into those of these tasks that stay."""
        batch, tasks = self._batch, [task for task in accepted if task in self._trees]
        if not tasks:
            return
        for task in tasks:
            for change in self._changes[task]:
                batch.access(Access([task], change))
        with batch.opened(tasks) as opened:
            for row, pooled in opened:
                tree = self._trees[pooled.index]
                with running(batch.progress, batch.out.reply, pooled.index, "restoring its state"):
                    if self._changes[pooled.index] and (
                        how := difference(tree["settings"], pooled.state.settings())
                    ):
                        raise ValueError(how)
                    set_native(batch, row, tree)
                    pooled.options = tree["options"]
                    pooled.skips_inspection = not pooled.state.calls_set_state  # which may replace parts

    def _keeps(self, present: PooledTask, tree: dict[str, Any]) -> bool:
        """Whether the present task can stay, and take the checkpoint's state."""
        if not (present.started and _is_native(present) and "native" in tree):
            return False
        # With changes still to be made, the constants can be compared only at the commit.
        if not self._changes[present.index] and difference(tree["settings"], present.state.settings()):
            return False
        self._trees[present.index] = tree
        return True


def _is_native(pooled: PooledTask) -> bool:
    if not pooled.state.surely_native:
        pooled.inspect()  # a wrapper that seemed stateless may have set an attribute since
    return pooled.state.native
