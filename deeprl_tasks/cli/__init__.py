"""The ``deeprl-tasks`` command. Each subcommand is the ``command`` of one module here."""

import io
import os
import sys
from importlib import import_module

import click

from deeprl_tasks import __version__
from deeprl_tasks.errors import MissingDependency, TaskError, UnknownTask
from deeprl_tasks.testing.reports import explained

_COMMANDS = ("run", "bench", "check", "report", "list", "serve", "install")


class _Commands(click.Group):
    """Imports a subcommand only when it is used, and turns known failures into exit statuses."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_COMMANDS]  # not list(): importing the `list` command hides the built-in here

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = import_module(f"{__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on this one, as `| head` expects
        except (UnknownTask, MissingDependency, TaskError, OSError) as error:
            cause = error.__cause__ if isinstance(error, TaskError) else error
            if isinstance(cause, UnknownTask):
                raise click.UsageError(str(cause)) from error
            raise click.ClickException(explained(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="deeprl-tasks")
def main() -> None:
    """Run, measure, check and serve reinforcement-learning tasks.

    Exit status: 0 fine, 1 the job failed, 2 wrong usage.
    """
    # A name may have characters that the encoding lacks, as a pipe's does on Windows.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # A console script lacks the working directory on its path, and `module:function` may live there.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
