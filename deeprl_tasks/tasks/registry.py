"""From a name, or from whatever a user's function returns, to a task."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import gymnasium

from deeprl_tasks.common.extras import missing_command
from deeprl_tasks.common.notices import notice
from deeprl_tasks.errors import UnknownTask
from deeprl_tasks.monitor.writer import LogDir
from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.family import Family
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.gym import ids as gym_ids
from deeprl_tasks.tasks.gym.task import GymTask, is_env

_FAMILY_MODULES = ("classic", "box2d", "atari", "roboschool", "procgen")

_MUJOCO = Family(
    title="MuJoCo",
    names=lambda: gym_ids.ids_in("mujoco"),
    claims=lambda name: gym_ids.package_of(name) == "mujoco",
    build=GymTask,
    missing=lambda: missing_command("mujoco", *gym_ids.SIMULATORS["mujoco"]),
)
_TOY_TEXT = Family(
    title="Toy text",
    names=lambda: gym_ids.ids_in("toy_text"),
    claims=lambda name: gym_ids.package_of(name) == "toy_text",
    build=GymTask,
)


def families() -> Iterator[Family]:
    yield from (_MUJOCO, _TOY_TEXT)
    for module in _FAMILY_MODULES:
        yield import_module(f"{__package__}.families.{module}").FAMILY


def make(name: str, log_dir: LogDir = None, **kwargs: Any) -> BaseTask:
    """Build the task called ``name``, with its family's class. ``kwargs`` go to that class.

    A name is one that ``deeprl-tasks list`` shows, any registered Gymnasium id, "module:Id-v0" for an
    id that a module registers, or "module:function" for a function that returns a task or an env.
    """
    if not isinstance(name, str):
        raise TypeError(f"Expected a task's name, such as 'CartPole-v1', but found {name!r}.")
    for family in families():
        if family.claims(name):
            return family.build(name, log_dir, **kwargs)
    module_name, _, rest = name.rpartition(":")
    if module_name:
        module = gym_ids.import_named_module(module_name)
        if callable(getattr(module, rest, None)):
            return build_task(getattr(module, rest), log_dir, **kwargs)
        if not _is_registered(rest):
            raise UnknownTask(f"The module {module_name!r} neither defines nor registers {rest!r}.")
    elif not _is_registered(name):
        known = [known for family in families() for known in family.names()]
        raise gym_ids.unknown_name(name, [*known, *gymnasium.registry])
    return GymTask(name, log_dir, **kwargs)


def _is_registered(env_id: str) -> bool:
    return gym_ids.find_spec(env_id) is not None or env_id in gym_ids.old_gym_ids()


def build_task(task_fn: str | Callable[..., Any], log_dir: LogDir = None, **kwargs: Any) -> BaseTask:
    """Build a task from a name or a callable, with a monitor if there is a ``log_dir``."""
    if isinstance(task_fn, str):
        return make(task_fn, log_dir, **kwargs)
    if takes_log_dir(task_fn):
        return as_task(task_fn(log_dir=log_dir, **kwargs))
    task = as_task(task_fn(**kwargs))
    if task.env is not None:
        task.env = task.set_monitor(task.env, log_dir)
    elif log_dir is not None:
        notice(f"{task.name} has no `env` to monitor, so nothing is logged. In a pool it would be.")
    return task


def takes_log_dir(task_fn: Callable[..., Any]) -> bool:
    # `gymnasium.make` takes any keyword, but only to hand it to the env.
    if isinstance(task_fn, partial) and (task_fn.func is gymnasium.make or task_fn.keywords.get("log_dir")):
        return False
    return envs.accepts(task_fn, "log_dir")


def task_keywords(task_fn: Callable[..., Any], log_dir: LogDir, rank: int) -> dict[str, Any]:
    """What a pool passes to ``task_fn``."""
    keywords: dict[str, Any] = {"log_dir": log_dir} if takes_log_dir(task_fn) else {}
    return {**keywords, "rank": rank} if envs.accepts(task_fn, "rank", by_name=True) else keywords


def as_task(built: Any) -> BaseTask:
    """``built`` itself if it is a task, or a task over it if it is an env."""
    if isinstance(built, BaseTask):
        return built
    if not is_env(built):
        raise TypeError(f"Expected the function to return a task or an env, but it returned {built!r}.")
    return GymTask(built)
