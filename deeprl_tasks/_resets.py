"""Resetting a user's task, whose ``reset`` may take a seed, options, both or neither."""

from typing import Any

from deeprl_tasks.tasks import envs
from deeprl_tasks.tasks.base import BaseTask, Options


def reset_task(task: BaseTask, seed: int | None = None, options: Options = None) -> Any:
    """Reset ``task`` and return its first state. With a seed, that starts a new game."""
    arguments: dict[str, Any] = {}
    if seed is not None:
        task.abandon_game()
        task.seed(seed)
        if envs.accepts(task.reset, "seed"):
            arguments["seed"] = seed
    if options is not None:
        if envs.accepts(task.reset, "options"):
            arguments["options"] = options
        else:
            task._next_options = options  # BaseTask.reset takes them up, if the override calls it
    state = task.reset(**arguments)
    unused, task._next_options = task._next_options, None
    if unused:
        raise TypeError(f"{type(task).__name__}.reset takes no options. Give it an `options` parameter.")
    return state
