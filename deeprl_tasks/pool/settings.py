"""A pool's arguments, checked."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from deeprl_tasks.common.arguments import one_of, seconds, whole_number
from deeprl_tasks.pool.protocol.seeds import task_seeds
from deeprl_tasks.pool.protocol.shipping import TaskRecipe
from deeprl_tasks.tasks.gym.envs import signature_of
from deeprl_tasks.tasks.registry import task_keywords

CAN_FORK = hasattr(os, "fork")
#: "forkserver" means "spawn": both give a worker that inherits nothing from the caller.
START_METHODS = (None, "spawn", "forkserver", "fork") if CAN_FORK else (None, "spawn", "forkserver")


@dataclass
class Settings:
    """The arguments of ``ParallelizedTask``. The recipe has those that the workers need."""

    recipe: TaskRecipe
    num_workers: int
    processes: int | None
    start_method: str | None
    backend: str
    ray_options: dict[str, Any]
    seed: Any
    autoreset: Any
    copy: bool
    info_keywords: tuple[str, ...]
    timeout: float | None
    start_timeout: float | None
    on_failure: str
    max_restarts: int

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        """Each field, also of the recipe, takes the argument of its name."""

        def taken_by(kind: type[Any]) -> dict[str, Any]:
            return {each.name: arguments[each.name] for each in fields(kind) if each.name in arguments}

        count = whole_number("num_workers", arguments["num_workers"], minimum=1)
        recipe = TaskRecipe(checked_task_fns(arguments["task_fn"], count), **taken_by(TaskRecipe))
        return cls(recipe, **taken_by(cls))

    def __post_init__(self) -> None:
        self.num_workers = int(self.num_workers)
        self.ray_options = dict(self.ray_options or {})
        self.info_keywords = checked_keywords(self.info_keywords)
        task_seeds(self.seed, range(self.num_workers))
        seconds("timeout", self.timeout)
        seconds("start_timeout", self.start_timeout)
        seconds("close_timeout", self.recipe.close_timeout)
        whole_number("max_restarts", self.max_restarts)
        one_of("on_failure", self.on_failure, ("raise", "restart", "resume"))
        one_of("backend", self.backend, ("process", "ray"))
        one_of("start_method", self.start_method, START_METHODS)
        if not (self.recipe.initializer is None or callable(self.recipe.initializer)):
            raise TypeError(
                f"initializer must be a function without arguments, but is {self.recipe.initializer!r}."
            )
        if self.processes is not None:
            whole_number("processes", self.processes)
        if self.processes == 0 and (self.timeout or self.start_timeout):
            raise ValueError(
                "A timeout needs a worker that can be stopped. Drop it, or pass processes=1 or more."
            )
        if self.backend == "ray" and (self.processes == 0 or self.start_method):
            raise ValueError('With backend="ray" the workers are actors. Drop processes=0 and start_method.')
        if self.recipe.threads and (self.processes == 0 or self.backend == "ray"):
            raise ValueError('threads=True needs local workers. Drop it, or processes=0 and backend="ray".')
        if self.backend != "ray" and self.ray_options:
            raise ValueError('ray_options has no effect on local processes. Pass backend="ray" with it.')
        if not isinstance(self.recipe.log_dir, str | os.PathLike | None):
            raise TypeError(f"log_dir must be a path or None, but is {self.recipe.log_dir!r}.")


def checked_task_fns(task_fn: Any, num_workers: int) -> list[Any]:
    task_fns = list(task_fn) if isinstance(task_fn, list | tuple) else [task_fn]
    if not 0 < len(task_fns) <= num_workers:
        raise ValueError(
            f"Expected from 1 to num_workers={num_workers} entries in task_fn, but found {len(task_fns)}."
        )
    for each in task_fns:
        if isinstance(each, str):
            continue
        if not callable(each):
            raise TypeError(f"task_fn must be a name, or a function that builds a task, but is {each!r}.")
        try:
            signature = signature_of(each)
        except ValueError:  # compiled callables may have none
            continue
        try:
            signature.bind(**task_keywords(each, None, 0))
        except TypeError as error:
            raise TypeError(
                f"task_fn can be given only log_dir and rank, but is {signature} ({error}). "
                "Bind the rest with a lambda or functools.partial."
            ) from None
    return task_fns


def checked_keywords(keywords: Any) -> tuple[str, ...]:
    listed = (keywords,) if isinstance(keywords, str) else tuple(keywords)
    if not all(isinstance(keyword, str) for keyword in listed):
        raise TypeError(f"info_keywords must be strings, but is {keywords!r}.")
    if len({*listed, "r", "l", "t"}) != len(listed) + 3:
        raise ValueError(
            f"info_keywords must differ from each other and from r, l and t, but is {keywords!r}."
        )
    return listed
