"""The options ``--policy module:name`` and ``--policy-arg key=value``."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import click

from deeprl_tasks.cli.options import split_arguments
from deeprl_tasks.errors import UnknownTask
from deeprl_tasks.pool.protocol.rollout.actors import Actor
from deeprl_tasks.tasks.gym.ids import import_named_module
from deeprl_tasks.testing.reports import traced

Command = TypeVar("Command", bound=Callable[..., Any])

_GAME = "game"


def policy_options(command: Command) -> Command:
    """Gives a command the parameters ``policy`` and ``policy_args``."""
    reference = click.option(
        "--policy",
        metavar="MODULE:NAME",
        help="A function from a batch of states to a batch of actions, an Actor, or a class or function "
        "that builds one.  [default: random legal actions]",
    )
    arguments = click.option(
        "--policy-arg",
        "policy_args",
        multiple=True,
        metavar="KEY=VALUE",
        callback=_keywords,
        help="A keyword argument of the policy. May be repeated.",
    )
    return reference(arguments(command))


def _keywords(_context: click.Context, _option: click.Parameter, texts: Sequence[str]) -> dict[str, Any]:
    others, keywords = split_arguments(texts)
    if others:
        raise click.BadParameter(f"expected key=value, such as weights=best.npz, but found {others[0]!r}.")
    return keywords


class PolicySource:
    """What ``--policy`` names, with its arguments. It gives the policy for each game.

    The part of ``reference`` after the colon may have dots, as in ``agent:model.act``.
    """

    def __init__(self, reference: str, arguments: Mapping[str, Any]) -> None:
        self._reference, self._arguments = reference, arguments
        name, _, path = reference.partition(":")
        if not all(part.isidentifier() for part in f"{name}.{path}".split(".")) or name.endswith(".py"):
            raise _bad(f"Expected module:function, such as agent:act for agent.py, but found {reference!r}.")
        try:
            self.named = self.module = import_named_module(name)
        except UnknownTask as error:
            raise _bad(str(error)) from error
        except Exception as error:
            raise click.ClickException(f"Importing {name} for the policy raised {traced(error)}") from error
        for attribute in path.split("."):
            if not hasattr(self.named, attribute):
                raise _bad(f"The module {name!r} has no {path!r}.")
            self.named = getattr(self.named, attribute)

    def policy_for(self, game: str) -> Any:
        """The policy that plays ``game``, which is a task's name as the command line has it."""
        named, signature = self.named, _signature(self.named)
        keywords = {_GAME: game, **self._arguments} if _GAME in signature.parameters else self._arguments
        builds = isinstance(named, type) or not _takes_states(signature, keywords)
        try:
            if builds:
                signature.bind(**keywords)
            elif keywords:
                signature.bind("states", **keywords)
        except TypeError as error:
            raise click.BadParameter(
                f"Cannot call {self._reference}{signature}: {error}.", param_hint="--policy-arg"
            ) from None
        if not builds:
            return self._checked(partial(named, **keywords) if keywords else named, "is")
        try:
            built = named(**keywords)
        except Exception as error:
            raise click.ClickException(f"Building the policy for {game} raised {traced(error)}") from error
        return self._checked(built, "returned")

    def _checked(self, policy: Any, verb: str) -> Any:
        if isinstance(policy, type) or not (callable(policy) or isinstance(policy, Actor)):
            raise _bad(
                "Expected a function from states to actions, or an Actor, "
                f"but {self._reference} {verb} {policy!r:.80}."
            )
        return policy


def import_policy(reference: str | None, arguments: Mapping[str, Any]) -> PolicySource | None:
    """What the two options name, or None if actions are to be random."""
    if reference is None and arguments:
        raise click.UsageError("Random actions take no arguments, so --policy-arg needs --policy.")
    return None if reference is None else PolicySource(reference, arguments)


def _signature(named: Any) -> inspect.Signature:
    """A policy that is an object, such as a torch module, is taken to have only its states as parameters."""
    if isinstance(named, type | partial) or inspect.isfunction(named) or inspect.ismethod(named):
        with suppress(ValueError):  # a class that is written in C may have none
            return inspect.signature(named)
    return inspect.signature(lambda states: None)


def _takes_states(signature: inspect.Signature, keywords: Mapping[str, Any]) -> bool:
    """Whether the first parameter is left for the states. A function that has none left builds a policy."""
    first = next(iter(signature.parameters.values()), None)
    if first is None or first.name in keywords or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        return False
    return first.default is first.empty or not keywords


def _bad(message: str) -> click.BadParameter:
    return click.BadParameter(message, param_hint="--policy")
