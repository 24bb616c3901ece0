"""Finds the families, and builds a task from a name or from a user's function."""

import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium

from deeprl_tasks.common.notices import notice
from deeprl_tasks.common.opengl import allow_drawing_without_display
from deeprl_tasks.errors import UnknownTask
from deeprl_tasks.monitor.recorder import POOLED, EpisodeRecorder
from deeprl_tasks.monitor.writer import LogDir
from deeprl_tasks.tasks import families as built_in
from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.family import Family
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.gym import ids as gym_ids
from deeprl_tasks.tasks.gym.coroutines import run_coroutines_of
from deeprl_tasks.tasks.gym.pettingzoo import PettingZooTask, is_pettingzoo_env
from deeprl_tasks.tasks.gym.task import GymTask, is_env
from deeprl_tasks.tasks.recording import recorders_of

ENTRY_POINT_GROUP = "deeprl_tasks.families"

_BUILT_IN = [module.name for module in pkgutil.iter_modules(built_in.__path__)]


def families(first: str = "") -> Iterator[Family]:
    """The built-in families, then those of other packages. Each is imported only when it is reached.

    A family whose module's name begins ``first`` comes before the others.
    """
    for module in sorted(_BUILT_IN, key=lambda module: not first.startswith(module)):
        yield import_module(f"{built_in.__name__}.{module}").FAMILY
    yield from _installed_families(tuple(sys.path))


@lru_cache(maxsize=1)
def _installed_families(search_path: tuple[str, ...]) -> list[Family]:
    """The families behind entry points. They are looked up again only if ``search_path`` changes."""
    from importlib.metadata import entry_points  # slow to import, and built-in names do not need it

    found = []
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        try:
            found.append(_checked_family(entry.load()))
        except Exception as error:
            notice(
                f"The family {entry.name!r} is left out, because its entry point {entry.value} failed with "
                f"{type(error).__name__}: {str(error).rstrip('.')}. Update or uninstall its package."
            )
    return found


def _checked_family(family: Any) -> Family:
    if not isinstance(family, Family):
        raise TypeError(f"Expected a deeprl_tasks.Family, but found {family!r:.80}.")
    # Called once now, so that an error in one of these cannot stop the search for another family's name.
    family.names()
    family.claims("")
    family.missing()
    return family


def make(name: str | None = None, /, log_dir: LogDir = None, **kwargs: Any) -> BaseTask:
    """Build the task called ``name``, with its family's class. ``kwargs`` go to that class.

    A name is one that ``deeprl-tasks list`` shows, any registered Gymnasium id, "module:Id-v0" for an
    id that a module registers, or "module:function" for a function that returns a task or an env.
    The keyword ``name`` is the task's name if no other is given, and otherwise one of the ``kwargs``.
    """
    if name is None:
        name = kwargs.pop("name", None)
    if not isinstance(name, str):
        raise TypeError(f"Expected a task's name, such as 'CartPole-v1', but found {name!r}.")
    # Most names show their family, as "procgen:maze" does. Asking it first saves importing the others.
    for family in families(first=gym_ids.package_of(name) or name.lower()):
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


def build_task(task_fn: str | Callable[..., Any], log_dir: LogDir = None, /, **kwargs: Any) -> BaseTask:
    """Build a task from a name or a callable, with a monitor if there is a ``log_dir``."""
    if isinstance(task_fn, str):
        return make(task_fn, log_dir, **kwargs)
    allow_drawing_without_display()
    passed = takes_log_dir(task_fn)
    task = as_task(task_fn(log_dir=log_dir, **kwargs) if passed else task_fn(**kwargs))
    if log_dir is None or (passed and logs_to(task, log_dir, recorders_of(task))):
        return task
    if task.env is not None:
        task.env = task.set_monitor(task.env, log_dir)
    elif not passed and POOLED.get() is None:
        notice(f"{task.name} has no `env` to monitor, so nothing is logged. In a pool it would be.")
    return task


def call_task_fn(task_fn: Callable[..., Any], log_dir: LogDir, rank: int) -> BaseTask:
    """Build task number ``rank`` of a pool."""
    allow_drawing_without_display()
    return as_task(task_fn(**task_keywords(task_fn, log_dir, rank)))


def task_keywords(task_fn: Callable[..., Any], log_dir: LogDir, rank: int) -> dict[str, Any]:
    """The keywords that a pool passes to ``task_fn``: ``log_dir`` and ``rank``, if it takes them."""
    return {
        name: value for name, value in {"log_dir": log_dir, "rank": rank}.items() if _takes(task_fn, name)
    }


def takes_log_dir(task_fn: Callable[..., Any]) -> bool:
    return _takes(task_fn, "log_dir")


def _takes(task_fn: Callable[..., Any], name: str) -> bool:
    """Whether the function has a free parameter of this name. Its ``**kwargs`` may be meant for an env."""
    return envs.accepts(task_fn, name, by_name=True) and not _is_bound(task_fn, name)


def _is_bound(task_fn: Any, name: str) -> bool:
    return isinstance(task_fn, partial) and (name in task_fn.keywords or _is_bound(task_fn.func, name))


def logs_to(task: BaseTask, log_dir: LogDir, recorders: Iterable[EpisodeRecorder]) -> bool:
    """Whether one of the task's ``recorders`` logs in or below ``log_dir``, or another library logs it."""
    # The monitors of Baselines and Stable-Baselines3 have a `results_writer`.
    if any(getattr(layer, "__dict__", {}).get("results_writer") for layer in envs.layers(task.env)):
        return True
    folders = (Path(each.folder).resolve() for each in recorders if each.folder)
    root = None if log_dir is None else Path(log_dir).expanduser().resolve()
    return root is not None and any(folder.is_relative_to(root) for folder in folders)


def as_task(built: Any) -> BaseTask:
    """``built`` itself if it is a task, or a task over it if it is an env."""
    if isinstance(built, BaseTask):
        run_coroutines_of(built)
        return built
    if is_pettingzoo_env(built):
        return PettingZooTask(built)
    if not is_env(built):
        raise TypeError(f"Expected the function to return a task or an env, but it returned {built!r}.")
    return GymTask(built)
