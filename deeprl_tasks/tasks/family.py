"""What the registry needs to know of a family of tasks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from deeprl_tasks.tasks.base import BaseTask


@dataclass(frozen=True)
class Family:
    """Each family's module has one of these as ``FAMILY``. Only ``build`` may import the simulator."""

    title: str
    #: The names to list and to suggest.
    names: Callable[[], Sequence[str]]
    #: Whether a name, in any spelling that the family takes, is one of its own.
    claims: Callable[[str], bool]
    #: Called as ``build(name, log_dir, **options)``.
    build: Callable[..., BaseTask]
    #: The command that installs what is missing, or None if the family is ready.
    missing: Callable[[], str | None] = lambda: None
