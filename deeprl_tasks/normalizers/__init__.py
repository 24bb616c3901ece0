"""Normalisers for states, goals and rewards, and ``normalize``, which puts them on a task or a pool."""

from typing import overload

from deeprl_tasks.normalizers.base import Normalizer
from deeprl_tasks.normalizers.bounded import EqualWidthBinner, MinMaxNormalizer
from deeprl_tasks.normalizers.normalization import Normalization
from deeprl_tasks.normalizers.pool import NormalizedPool
from deeprl_tasks.normalizers.returns import ReturnNormalizer
from deeprl_tasks.normalizers.running import RunningStatsNormalizer
from deeprl_tasks.normalizers.scaling import ImageNormalizer, RescaleNormalizer, SignNormalizer
from deeprl_tasks.normalizers.shapes import ExpandDims, Reshape
from deeprl_tasks.normalizers.task import NormalizedTask, SavingNormalizedTask
from deeprl_tasks.normalizers.transform import Choice
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.tasks.agents import MultiAgentTask
from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.rewards import reward_parts

__all__ = [
    "EqualWidthBinner",
    "ExpandDims",
    "ImageNormalizer",
    "MinMaxNormalizer",
    "Normalizer",
    "RescaleNormalizer",
    "Reshape",
    "ReturnNormalizer",
    "RunningStatsNormalizer",
    "SignNormalizer",
    "normalize",
]


@overload
def normalize(
    task_or_pool: ParallelizedTask,
    states: Choice = None,
    goals: Choice = None,
    rewards: Choice = None,
    global_states: Choice = None,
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
    global_states: Choice = None,
) -> NormalizedPool | NormalizedTask:
    """A task or a pool like the one given, whose states, goals and rewards pass through normalisers.

    Each choice is a normaliser, a function on batches, a list of these to apply in turn, or a dict by the
    keys of a Dict state. Spaces and terminal observations change to match. Episodes keep their raw returns.
    A pool's ``global_states`` get the choice for ``states``, unless they have their own.
    """
    if isinstance(task_or_pool, ParallelizedTask):
        pool = task_or_pool
        form = len(pool), pool.reward_parts, pool.observation_spaces
        return NormalizedPool(pool, Normalization(states, goals, rewards, *form, global_states))
    if isinstance(task_or_pool, MultiAgentTask):
        raise TypeError(
            f"Expected a pool or a task with one agent, but found a {type(task_or_pool).__name__}. Normalise "
            "a pool of it, such as ParallelizedTask(task_fn, 1, processes=0), or each of a MultiTask's tasks."
        )
    if not isinstance(task_or_pool, BaseTask):
        raise TypeError(f"Expected a pool or a task, such as GymTask(env), but found {task_or_pool!r}.")
    normalization = Normalization(states, goals, rewards, 1, reward_parts(task_or_pool))
    saves = type(task_or_pool).get_state is not BaseTask.get_state
    return (SavingNormalizedTask if saves else NormalizedTask)(task_or_pool, normalization)
