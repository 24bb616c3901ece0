"""``deeprl-tasks install``: simulators that pip cannot install."""

from pathlib import Path

import click

from deeprl_tasks.cli.options import json_option, print_json
from deeprl_tasks.tasks.families.procgen import engine, install


@click.command("install")
@click.argument("simulator", type=click.Choice(["procgen"]))
@click.option(
    "--wheel",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Use this copy of the official wheel instead of downloading it.",
)
@json_option
def command(simulator: str, wheel: Path | None, as_json: bool) -> None:
    """Install the Procgen engine.

    Gets the makers' wheel from your package index, checks its hash, and unpacks the engine to your cache
    ($XDG_CACHE_HOME, or ~/.cache). Does nothing if there is an engine already.
    """
    if wheel is None and install.find_engine() is None:
        click.echo(f"Getting procgen {install.VERSION} (36 MB) from your package index...", err=True)
    found, unpacked = install.install(wheel)
    engine.load()  # so that a missing system library shows now
    if as_json:
        print_json({"simulator": simulator, "unpacked": unpacked, **found._asdict()})
    else:
        click.echo(f"The Procgen engine is {'now' if unpacked else 'already'} installed: {found.library}")
