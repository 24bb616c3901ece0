"""A pool as a Gymnasium vector env, and a task as a Gymnasium env."""

from typing import overload

from gymnasium.vector import AutoresetMode

from deeprl_tasks.adapters.gymnasium.agents import AgentsVectorEnv
from deeprl_tasks.adapters.gymnasium.env import TaskEnv
from deeprl_tasks.adapters.gymnasium.vector import PoolVectorEnv
from deeprl_tasks.adapters.rows import AgentRows, Rows
from deeprl_tasks.common.arguments import one_of
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.tasks.agents import MultiAgentTask
from deeprl_tasks.tasks.base import BaseTask


@overload
def to_gymnasium(
    tasks: ParallelizedTask, autoreset_mode: AutoresetMode | str = ..., *, render_mode: str | None = None
) -> PoolVectorEnv: ...
@overload
def to_gymnasium(tasks: BaseTask, *, render_mode: str | None = None) -> TaskEnv: ...
def to_gymnasium(
    tasks: ParallelizedTask | BaseTask,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    *,
    render_mode: str | None = None,
) -> PoolVectorEnv | TaskEnv:
    """A pool as a ``VectorEnv`` that plays like ``SyncVectorEnv``, or one task as an ``Env``.

    A multi-agent pool has a row for each agent. One task never resets by itself.
    ``render_mode="rgb_array"`` is for wrappers that record videos.
    """
    modes = [mode.value for mode in AutoresetMode]
    one_of("autoreset_mode", getattr(autoreset_mode, "value", autoreset_mode), modes)
    if isinstance(tasks, ParallelizedTask):
        kind, rows = (AgentsVectorEnv, AgentRows(tasks)) if tasks.agents else (PoolVectorEnv, Rows(tasks))
        return kind(rows, AutoresetMode(autoreset_mode), render_mode)
    if isinstance(tasks, MultiAgentTask):
        raise TypeError(
            f"A gymnasium.Env has one agent, but {tasks.name} has several. Put it in a pool, which gives "
            "each agent a row. For a MultiTask there are also to_pettingzoo and to_rllib."
        )
    if not isinstance(tasks, BaseTask):
        raise TypeError(f"Expected a pool or a task, such as make('CartPole-v1'), but found {tasks!r}.")
    return TaskEnv(tasks, render_mode)
