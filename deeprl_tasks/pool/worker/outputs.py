"""Where a worker's engine writes: its rows of the buffers, and a reply for whatever those cannot hold."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from deeprl_tasks.pool.protocol.buffers import Buffers
from deeprl_tasks.pool.protocol.failures import Failure
from deeprl_tasks.pool.protocol.messages import Reply
from deeprl_tasks.pool.protocol.packed import PackedColumn, pack_info
from deeprl_tasks.pool.worker.pooled_task import PooledTask
from deeprl_tasks.tasks.engine import Outputs


class BatchOutputs(Outputs):
    """The ``Outputs`` of ``tasks``, which have one row each of ``buffers``."""

    def __init__(self, buffers: Buffers, tasks: Sequence[PooledTask], mode: AutoresetMode) -> None:
        self.buffers, self._pooled = buffers, tasks
        self.set_mode(mode)
        self.tasks = [pooled.index for pooled in tasks]
        self.states = buffers.layout.join(buffers.states)
        self.terminal_states = buffers.layout.join(buffers.terminal_states)
        self.rewards, self.ends = buffers.rewards, buffers.ends
        self.returns, self.lengths = buffers.returns, buffers.lengths
        self.final_returns, self.final_lengths = buffers.final_returns, buffers.final_lengths
        #: What the caller has yet to hear. Most steps leave this None.
        self.unsent: Reply[Any] | None = None
        #: Whether a value was too long for its row, so that the reply must carry it.
        self.has_long_value = False
        #: What `info_columns` gave the engine.
        self.columns: dict[str, NDArray[Any]] = {}

    def set_mode(self, mode: AutoresetMode) -> None:
        self.mode, self.autoreset = mode, mode is AutoresetMode.SAME_STEP

    @property
    def reply(self) -> Reply[Any]:
        if self.unsent is None:
            self.unsent = Reply()
        return self.unsent

    def put(self, column: PackedColumn, row: int, packed: bytes) -> None:
        if not column.put(row, packed):
            self.has_long_value = True

    def set_info(self, row: int, info: Mapping[str, Any] | None) -> None:
        self.put(self.buffers.infos, row, pack_info(info))

    def info_columns(self, types: Mapping[str, type]) -> dict[str, NDArray[Any]]:
        if not all(type(key) is str and np.dtype(kind).kind in "biuf" for key, kind in types.items()):
            raise TypeError(
                "Expected text keys, each with the type of a Python or numpy number, but "
                f"found {dict(types)}. Give other infos to set_info."
            )
        self._types = dict(types)
        self.columns = {key: np.zeros(len(self.tasks), kind) for key, kind in types.items()}
        return dict(self.columns)

    def store_columns(self, rows: Sequence[int]) -> None:
        """Make the infos of these rows from the columns, unless the engine has called ``set_info``."""
        for row in rows:
            if not self.buffers.infos.sizes[row]:
                self.set_info(row, {key: kind(self.columns[key][row]) for key, kind in self._types.items()})

    def fail(self, row: int, error: BaseException, activity: str = "step") -> None:
        if self._pooled[row].recorders:
            self._pooled[row].claim_episodes()  # one may have ended in this step, which the caller never gets
        self.reply.fail(Failure.caught(self.tasks[row], activity, error))

    def take_reply(self) -> Reply[Any]:
        reply, self.unsent = self.reply, None
        return reply
