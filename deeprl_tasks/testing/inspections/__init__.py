"""The searches for faults that give a warning, and fail only a strict check.

``interface`` and ``parts`` look at what a task returns while the checks play it, through
``watcher``. ``seeding``, ``leaks`` and ``rendering`` have plays of their own.
"""

from typing import Literal, NamedTuple, TypeAlias, get_args

Kind: TypeAlias = Literal["interface", "aliasing", "leaks", "render", "ignored-seed", "kept-state", "infos"]
KINDS: tuple[Kind, ...] = get_args(Kind)

#: The pickled states of the random generators that a task may draw from, by their names.
Generators: TypeAlias = dict[str, bytes | None]
#: The name of the one that ``gymnasium.Env.reset`` seeds.
MAIN_GENERATOR = "self.np_random"


class Finding(NamedTuple):
    """One warning. A user who has accepted a fault can skip its kind."""

    kind: Kind
    text: str
