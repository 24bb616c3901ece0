"""``deeprl-tasks list``: the families, their names, and what each still needs."""

import shutil
import textwrap
from typing import Any

import click

from deeprl_tasks.cli.options import json_option, print_json, step_path_line
from deeprl_tasks.pool.protocol.compiled import step_path
from deeprl_tasks.tasks.registry import families


@click.command("list", short_help="Show the families, their names and what is missing.")
@click.argument("text", default="")
@json_option
def command(text: str, as_json: bool) -> None:
    """Show the families of tasks, their names, and what each still needs.

    With TEXT, show only the families and names that contain it, in any case.
    """
    wanted = text.lower()
    entries: list[dict[str, Any]] = []
    for family in sorted(families(), key=lambda family: (family.constructor is not None, family.title)):
        is_wanted = wanted in family.title.lower()
        if (names := [name for name in family.names() if is_wanted or wanted in name.lower()]) or is_wanted:
            needs = {"missing": family.missing(), "constructor": family.constructor}
            entries.append({"family": family.title, "names": names, **needs})
    if as_json:
        print_json({"families": entries, "step_path": step_path()})
    if not entries:
        raise click.ClickException(f"No family or name contains {text!r}.")
    if not as_json:
        click.echo("\n\n".join(_paragraph(**entry) for entry in entries))
    if not (as_json or text):
        click.echo(
            '\nAny registered Gymnasium id is a name too, as are "module:Id-v0" and "module:function".'
        )
        click.echo(step_path_line(step_path()))


def _paragraph(family: str, names: list[str], missing: str | None, constructor: str | None) -> str:
    state = (
        click.style("ready", "green") if missing is None else f"{click.style('missing', 'yellow')}: {missing}"
    )
    body = f"deeprl_tasks.{constructor}, in Python" if constructor else "  ".join(names)
    width = min(shutil.get_terminal_size().columns, 120) - 2
    lines = textwrap.wrap(body, max(width, 1), break_long_words=False, break_on_hyphens=False)
    return "\n  ".join([f"{click.style(family, bold=True)} ({state})", *lines])
