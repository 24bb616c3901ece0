"""The interface of an engine, which steps all the tasks of one process. ``docs/families.rst`` has an example.

The pool's own engine calls each task's ``step`` in turn. A family may offer a faster one, which keeps the
tasks' state in a form of its own between ``restore`` and ``save``. The pool carries out every other command,
such as a reset, a call or a snapshot, on the tasks themselves: it has the engine ``save`` them first and
``restore`` them afterwards. So an engine needs to know nothing of those commands.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import IntFlag
from typing import Any

import numpy as np
from numpy.typing import NDArray


class End(IntFlag):
    """How a step ended for one task. An episode may both terminate and be truncated."""

    NONE = 0
    TERMINATED = 1
    TRUNCATED = 2
    #: The game goes on after the reset, so no episode has ended. The pool adds this.
    LOST_LIFE = 4
    #: The task failed and was built anew. The pool adds this.
    RESTARTED = 8
    #: The step was a reset, since the one before it had ended an episode. The pool sets this alone.
    BEGAN = 16


class Outputs(ABC):
    """Where an engine writes a step's results. Each array has one row for each of the engine's tasks."""

    #: An array, or a dict or tuple of arrays, as the observation space is nested.
    states: Any
    rewards: NDArray[np.float64]
    #: An `End` for each task.
    ends: NDArray[np.uint8]

    # Only an engine that `resets_tasks` uses the fields below.

    #: Whether a task is reset in the step that ends its episode.
    autoreset: bool
    #: The return and the length so far of each task's episode.
    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]
    #: The last state, the return and the length of an episode that this step ended.
    terminal_states: Any
    final_returns: NDArray[np.float64]
    final_lengths: NDArray[np.int64]

    @abstractmethod
    def set_info(self, row: int, info: Mapping[str, Any]) -> None:
        """Give one task's info for this step."""

    @abstractmethod
    def info_columns(self, types: Mapping[str, type]) -> dict[str, NDArray[Any]]:
        """Declare that every info has these keys, with numbers of these types. Returns a column for each.

        Call it once, when the engine is built, and fill the columns in each step.
        """

    @abstractmethod
    def fail(self, row: int, error: BaseException, activity: str = "step") -> None:
        """Report that one task failed. The engine goes on with the others."""


class Engine(ABC):
    """Steps the tasks of one process. It is built as ``engine(tasks, outputs)``; see ``PoolHooks.engine``."""

    #: If False, the pool counts the episodes, and resets each task whose step ended one. If True, the engine
    #: does both itself, which is faster. Its tasks must then be saved by their own state, not by a replay.
    resets_tasks = False

    @abstractmethod
    def step(self, rows: Sequence[int] | None, actions: Any) -> None:
        """Step the tasks in ``rows``, or all if None, and write their states, rewards, ends and infos.

        ``actions`` has one checked action for each of these tasks, and must be left unchanged.
        """

    @abstractmethod
    def restore(self, rows: Sequence[int], options: Sequence[Any]) -> bool:
        """Take over the state of tasks that have been reset. Each has ``options`` for its automatic resets.

        Return False if the engine cannot play one of them exactly. The pool then steps the tasks themselves.
        """

    @abstractmethod
    def save(self, rows: Sequence[int]) -> None:
        """Write these tasks' state back into them, as if they had taken the steps themselves."""
