"""The pool behind ``AsyncVectorEnv`` and ``SubprocVecEnv``, and its errors as their namesakes raise them."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from deeprl_tasks.adapters.drop_in.task import EnvBuilder
from deeprl_tasks.errors import TaskError
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.pool.protocol.failures import UnpicklableError

T = TypeVar("T")


def pool_of(env_fns: Iterable[Callable[[], Any]], sb3: bool, keywords: dict[str, Any]) -> ParallelizedTask:
    """One ``DropInTask`` for each of ``env_fns``. ``keywords`` are those of ``ParallelizedTask``."""
    functions = list(env_fns) if isinstance(env_fns, Iterable) else []
    if not functions or not all(map(callable, functions)):
        raise TypeError(f"Expected a list of functions that each build an env, but found {env_fns!r:.80}.")
    if "autoreset" in keywords:
        raise TypeError("This class decides when envs are reset. Drop autoreset=.")
    # The namesakes wait for ever, and an env may take long to write a video.
    keywords = {"close_timeout": 60.0, **keywords}
    builders = {id(each): EnvBuilder(each, sb3) for each in functions}
    task_fns = [builders[id(each)] for each in functions]
    return with_own_errors(ParallelizedTask, task_fns, len(task_fns), **keywords)


def with_own_errors(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call ``function``. If an env raises, raise its exception and not the pool's ``TaskError``."""
    try:
        return function(*args, **kwargs)
    except TaskError as error:
        own = error.__cause__
        if isinstance(own, UnpicklableError) and own.kind is not None:
            stand_in, own = own, own.kind.__new__(own.kind)
            own.args, own.__cause__ = stand_in.args, stand_in.__cause__
        if type(error) is not TaskError or not isinstance(own, Exception):
            raise
        note = "\n".join(filter(None, (error.summary, error.advice)))
    vars(own).setdefault("__notes__", []).append(note)  # `add_note` fails on a frozen dataclass
    raise own
