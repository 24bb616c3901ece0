"""How a family of tasks describes itself to ``make`` and to ``deeprl-tasks list``."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.gym.task import GymTask


@dataclass(frozen=True)
class Family:
    """A group of tasks on one simulator: their names, how to build them, and what they need installed.

    A built-in family is the ``FAMILY`` of a module in ``deeprl_tasks.tasks.families``. Another package
    points an entry point of the group ``deeprl_tasks.families`` at its own. Only ``build`` may import
    the simulator.
    """

    title: str
    #: The names to list, and to suggest after a mistyped one.
    names: Callable[[], Sequence[str]] = lambda: ()
    #: Whether a name, in any spelling that the family accepts, is one of its own. By default, `names` says.
    claims: Callable[[str], bool] = None  # type: ignore[assignment]
    #: Called as ``build(name, log_dir, **options)``, with a name that the family claims. By default, GymTask.
    build: Callable[..., BaseTask] = lambda *args, **options: GymTask(*args, **options)
    #: The command that installs the family's extra, or None if nothing is missing.
    missing: Callable[[], str | None] = lambda: None
    #: For tasks that need more than a name: the call that builds one, for ``list`` to show.
    constructor: str | None = None

    def __post_init__(self) -> None:
        if self.claims is None:
            object.__setattr__(self, "claims", lambda name: name in self.names())
