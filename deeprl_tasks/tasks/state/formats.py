"""The names under which snapshots store a family's classes and their arguments.

These names are part of the file format, so they never change, even if the class or the parameter does.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from deeprl_tasks.tasks.gym.envs import signature_of

C = TypeVar("C", bound=type)

#: The key of a record of options under which lie those that are not Python's own scalars. Format 1 lacks it.
OTHER_OPTIONS = "other options"

_TAG = "_snapshot_tag"
_ARGUMENTS = "_snapshot_arguments"


def saved_as(tag: str, *, arguments: Iterable[str] | Mapping[str, str] = ()) -> Callable[[C], C]:
    """Declare a task, env or wrapper class as part of a family. Subclasses do not inherit this.

    Snapshots call the class ``tag``. A declared task keeps no state outside its env and its ``get_state``.
    That method, if it has one, also covers the innermost env and all declared wrappers.

    ``arguments`` names the parameters of a task's constructor that must agree between the saved task and
    the loading one. Naming a ``**kwargs`` parameter includes all its keywords. After renaming a
    parameter, give a dict from each stored name to the present one.
    """
    parameters = dict(arguments) if isinstance(arguments, Mapping) else {name: name for name in arguments}

    def declare(kind: Any) -> Any:
        setattr(kind, _TAG, tag)
        if parameters:
            kind.__init__ = _keeping_arguments(kind.__init__, parameters)
        return kind

    return declare


def is_declared(kind: type) -> bool:
    """Whether ``saved_as`` was applied to this very class."""
    return _TAG in vars(kind)


def tag_of(kind: type) -> str:
    """What snapshots call the class: its declared tag, or else its name."""
    tag: str = vars(kind).get(_TAG, kind.__name__)
    return tag


def arguments_of(task: Any) -> dict[str, Any]:
    """The declared arguments that ``task`` was built with, by their stored names."""
    return getattr(task, _ARGUMENTS, {})


def _keeping_arguments(constructor: Callable[..., None], parameters: dict[str, str]) -> Callable[..., None]:
    signature = signature_of(constructor)
    if unknown := [name for name in parameters.values() if name not in signature.parameters]:
        raise TypeError(
            f"saved_as names the arguments {unknown}, which {constructor.__qualname__} does not take. "
            "If one was renamed, give a dict from each stored name to the present one."
        )

    @functools.wraps(constructor)
    def construct(task: Any, /, *args: Any, **kwargs: Any) -> None:
        constructor(task, *args, **kwargs)
        bound = signature.bind(task, *args, **kwargs)
        bound.apply_defaults()
        kept = dict(arguments_of(task))
        for stored, name in parameters.items():
            if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
                kept.update(bound.arguments[name])
            else:
                kept[stored] = bound.arguments[name]
        setattr(task, _ARGUMENTS, kept)

    return construct
