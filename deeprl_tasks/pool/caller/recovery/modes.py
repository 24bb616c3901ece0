"""The class for each value of ``on_failure``."""

from collections.abc import Callable

from deeprl_tasks.pool.caller.recovery.base import Recovery
from deeprl_tasks.pool.caller.recovery.restart import Restarting
from deeprl_tasks.pool.caller.recovery.resume import Resuming
from deeprl_tasks.pool.caller.startup import Builder
from deeprl_tasks.pool.caller.task_table import TaskTable
from deeprl_tasks.pool.settings import Settings


def recovery_for(
    settings: Settings, table: TaskTable, builder: Builder, is_playing: Callable[[int], bool]
) -> Recovery:
    kind = {"raise": Recovery, "restart": Restarting, "resume": Resuming}[settings.on_failure]
    return kind(table, builder, is_playing, settings.max_restarts)
