"""``normalize``: puts normalisers on a task or a pool."""

from typing import overload

from deeprl_tasks.normalizers.normalization import Normalization
from deeprl_tasks.normalizers.pool import NormalizedPool
from deeprl_tasks.normalizers.task import NormalizedTask, SavingNormalizedTask
from deeprl_tasks.normalizers.transform import Choice
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.multi import MultiTask


@overload
def normalize(
    task_or_pool: ParallelizedTask, states: Choice = None, goals: Choice = None, rewards: Choice = None
) -> NormalizedPool: ...
@overload
def normalize(
    task_or_pool: BaseTask, states: Choice = None, goals: Choice = None, rewards: Choice = None
) -> NormalizedTask: ...
def normalize(
    task_or_pool: ParallelizedTask | BaseTask,
    states: Choice = None,
    goals: Choice = None,
    rewards: Choice = None,
) -> NormalizedPool | NormalizedTask:
    """A task or a pool like the one given, whose states, goals and rewards pass through normalisers.

    Each choice is a normaliser, a function on batches, a list of these to apply in turn, or a dict by the
    keys of a Dict state. Spaces and terminal observations change to match. Episodes keep their raw returns.
    """
    if isinstance(task_or_pool, ParallelizedTask):
        return NormalizedPool(task_or_pool, Normalization(states, goals, rewards, len(task_or_pool)))
    if isinstance(task_or_pool, MultiTask):
        raise TypeError("Normalise each of a MultiTask's tasks, in the function that builds it.")
    if not isinstance(task_or_pool, BaseTask):
        raise TypeError(f"Expected a pool or a task, such as GymTask(env), but found {task_or_pool!r}.")
    normalization = Normalization(states, goals, rewards, 1)
    saves = type(task_or_pool).get_state is not BaseTask.get_state
    return (SavingNormalizedTask if saves else NormalizedTask)(task_or_pool, normalization)
