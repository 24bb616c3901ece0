"""Gets a pool to play on from whatever is evaluated, and leaves that as it was found."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from deeprl_tasks.common.layers import class_at
from deeprl_tasks.common.notices import notice
from deeprl_tasks.errors import NotReady, TaskError
from deeprl_tasks.pool.parallelized import ParallelizedTask, Seed
from deeprl_tasks.pool.protocol.seeds import task_seeds
from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.gym.spaces import copy_of
from deeprl_tasks.tasks.gym.task import GymTask
from deeprl_tasks.tasks.recording import MethodHooks
from deeprl_tasks.tasks.state.in_place import SavedInPlace

#: The classes that have a pool, and the attribute that it is in. Wrappers would pass on such attributes.
_POOL_HOLDERS = {
    "deeprl_tasks.adapters.torch.TorchPool": "pool",
    "deeprl_tasks.adapters.sb3.PoolVecEnv": "tasks",
    "deeprl_tasks.adapters.gymnasium.vector.PoolVectorEnv": "tasks",
}


@contextmanager
def borrowed_pool(given: Any, seed: Seed) -> Iterator[tuple[ParallelizedTask, list[int]]]:
    """Gives the pool, and the seeds that its first reset will use."""
    pool = next((getattr(given, name) for path, name in _POOL_HOLDERS.items() if _is(given, path)), given)
    if isinstance(pool, ParallelizedTask):
        if pool.agents and hasattr(given, "num_envs"):
            raise TypeError(
                f"Expected one agent in each env, but {pool.name} has several. Pass the adapter's `tasks`."
            )
        with pool.evaluating(seed) as seeds:
            yield pool, seeds
        return
    if isinstance(given, BaseTask):
        players, chosen = [(given, given, None)], task_seeds([seed], [0])
    else:
        players = [(GymTask(env), env, copy_of(state)) for env, state in _envs_of(given)]
        chosen = task_seeds(seed, range(len(players)))
    with ExitStack() as undo:
        own = [undo.enter_context(_borrowed(*player)) for player in players]
        seeds = [other if one is None else one for one, other in zip(chosen, own, strict=True)]
        task_fns = [lambda task=task: task for task, _, _ in players]
        pool = ParallelizedTask(task_fns, len(task_fns), seed=seeds, processes=0, kernels=False)
        undo.callback(pool.terminate)  # which leaves the tasks open
        try:
            yield pool, seeds
        except TaskError as error:  # the caller knows of no pool
            raise error.__cause__ or error from None


def _envs_of(given: Any) -> Iterator[tuple[Any, Any]]:
    """Each env of a vector env that runs them in this process, with its latest state."""
    if _is(given, "gymnasium.vector.SyncVectorEnv"):
        return zip(given.envs, vars(given)["_env_obs"], strict=True)
    if _is(given, "stable_baselines3.common.vec_env.DummyVecEnv"):
        rows = [{key: batch[row] for key, batch in given.buf_obs.items()} for row in range(given.num_envs)]
        states = (row[None] if None in row else tuple(row.values()) if 0 in row else row for row in rows)
        return zip(given.envs, states, strict=True)
    raise TypeError(
        f"Expected a pool or a task, such as make('CartPole-v1'), or a drop-in class, but found {given!r}. "
        "If that is a wrapper, pass what it wraps, and have the policy do the wrapper's work."
    )


@contextmanager
def _borrowed(task: BaseTask, stepped: Any, state: Any) -> Iterator[int]:
    """Gives a new seed. The caller steps ``stepped``, the task or its env, and last got ``state``."""
    count, hooks = vars(stepped).pop("_evaluations", (0, None))
    if hooks:
        hooks.remove()
    task.inside_evaluate, saved = True, None
    try:
        saved = SavedInPlace(task)
        yield zlib.crc32(repr((count, saved.origin)).encode()) % 2**31
    finally:
        if saved:
            saved.put_back()
        task.inside_evaluate = False
        hooks = _cut_short(task, stepped, state) if saved and not saved.is_whole else None
        vars(stepped)["_evaluations"] = count + 1, hooks


def _cut_short(task: BaseTask, stepped: Any, state: Any) -> MethodHooks:
    """Until its next reset, an env's step says that its episode was truncated, and a task's step refuses."""

    def step(*_: object, **__: object) -> Any:
        problem = f"{task.name} cannot be saved outside a pool, so an evaluation ends its episode."
        if stepped is task:
            raise NotReady(f"{problem} Call reset() before it steps.")
        notice(problem)
        return state, 0.0, False, True, {"restarted": True}

    def reset(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        hooks.remove()
        return original(*args, **kwargs)

    task.abandon_game()
    hooks = MethodHooks(stepped, step=step, reset=reset)
    return hooks


def _is(value: Any, path: str) -> bool:
    return isinstance(value, class_at(path) or ())
