"""The ``--policy module:function`` option."""

from collections.abc import Callable
from typing import Any

import click

from deeprl_tasks.errors import UnknownTask
from deeprl_tasks.tasks.gym.ids import import_named_module
from deeprl_tasks.testing.reports import traced

policy_option = click.option(
    "--policy",
    metavar="MODULE:FUNCTION",
    help="A function from a batch of states to a batch of actions.  [default: random legal actions]",
)


def import_policy(reference: str) -> Callable[[Any], Any]:
    """What ``reference`` names. The part after the colon may have dots, as in ``agent:model.act``."""
    module, _, path = reference.partition(":")
    if not all(part.isidentifier() for part in f"{module}.{path}".split(".")) or module.endswith(".py"):
        raise _bad(f"Expected module:function, such as agent:act for agent.py, but found {reference!r}.")
    try:
        found = import_named_module(module)
    except UnknownTask as error:
        raise _bad(str(error)) from error
    except Exception as error:
        raise click.ClickException(f"Importing {module} for the policy raised {traced(error)}") from error
    for attribute in path.split("."):
        if not hasattr(found, attribute):
            raise _bad(f"The module {module!r} has no {path!r}.")
        found = getattr(found, attribute)
    if not callable(found) or isinstance(found, type):
        raise _bad(f"Expected a function from states to actions, but {reference} is {found!r:.80}.")
    policy: Callable[[Any], Any] = found
    return policy


def _bad(message: str) -> click.BadParameter:
    return click.BadParameter(message, param_hint="--policy")
