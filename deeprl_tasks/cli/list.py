"""``deeprl-tasks list``: the families, their names, and what each still needs."""

import shutil
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

import click

from deeprl_tasks.cli.options import json_option, print_json
from deeprl_tasks.cli.values import step_path_line
from deeprl_tasks.pool.protocol.compiled import step_path
from deeprl_tasks.tasks.registry import families


class _Entry(NamedTuple):
    family: str
    names: list[str]
    #: How to get what is missing, or None if the family is ready.
    missing: str | None
    #: For a family that has no names: how one of its tasks is built.
    constructor: str | None = None


def _entries() -> Iterator[_Entry]:
    for family in sorted(families(), key=lambda family: (family.constructor is not None, family.title)):
        yield _Entry(family.title, list(family.names()), family.missing(), family.constructor)


@click.command("list", short_help="Show the families, their names and what is missing.")
@click.argument("text", default="")
@json_option
def command(text: str, as_json: bool) -> None:
    """Show the families of tasks, their names, and what each still needs.

    With TEXT, show only the families and names that contain it, in any case.
    """
    wanted, entries = text.lower(), []
    for entry in _entries():
        if wanted in entry.family.lower():
            entries.append(entry)
        elif names := [name for name in entry.names if wanted in name.lower()]:
            entries.append(entry._replace(names=names))
    if as_json:
        print_json({"families": [entry._asdict() for entry in entries], "step_path": step_path()})
    if not entries:
        raise click.ClickException(f"No family or name contains {text!r}.")
    if not as_json:
        click.echo("\n\n".join(map(_paragraph, entries)))
    if not (as_json or text):
        click.echo(
            '\nAny registered Gymnasium id is a name too, as are "module:Id-v0" and "module:function".'
        )
        click.echo(step_path_line(step_path()))


def _paragraph(entry: _Entry) -> str:
    state = click.style("ready", "green") if entry.missing is None else click.style("missing", "yellow")
    heading = (
        f"{click.style(entry.family, bold=True)} ({state}{f': {entry.missing}' if entry.missing else ''})"
    )
    body = f"deeprl_tasks.{entry.constructor}, in Python" if entry.constructor else "  ".join(entry.names)
    width = min(shutil.get_terminal_size().columns, 120) - 2
    lines = textwrap.wrap(body, max(width, 1), break_long_words=False, break_on_hyphens=False)
    return "\n  ".join([heading, *lines])
