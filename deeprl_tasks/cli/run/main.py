"""The options of ``deeprl-tasks run``."""

import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from deeprl_tasks.cli.options import json_option, stdout_to_stderr
from deeprl_tasks.cli.policy import policy_options
from deeprl_tasks.cli.run import log_folder
from deeprl_tasks.cli.run.output import print_outcome
from deeprl_tasks.cli.run.record import Record
from deeprl_tasks.cli.run.runner import Runner
from deeprl_tasks.cli.run.settings import CHECKPOINT_SECONDS, Settings
from deeprl_tasks.cli.run.signals import StopRequest
from deeprl_tasks.cli.values import cores, count, some_tasks, time_limit
from deeprl_tasks.common.extras import require
from deeprl_tasks.monitor.video import Episodes

_SEEDS = 2**32


def _video_episodes(_context: click.Context, _option: click.Parameter, text: str | None) -> Any:
    if text in (None, "all", "cubic"):
        return text
    if not (text and text.isdecimal() and int(text)):
        raise click.BadParameter(f"expected all, cubic, or n for every n-th, but found {text!r}.")
    return int(text)


@click.command("run", short_help="Play tasks with a policy, and log their episodes.")
@click.argument("arguments", nargs=-1, metavar="NAME... [KEY=VALUE]...")
@click.option(
    "-n", "--tasks", type=click.IntRange(1), default=8, show_default=True, help="Tasks in the pool."
)
@click.option("--steps", metavar="N", callback=count, help="Steps of all tasks together, such as 1M.")
@click.option("--episodes", metavar="N", callback=count, help="Whole episodes, shared among the tasks.")
@click.option(
    "--seed", type=click.IntRange(0, _SEEDS - 1), metavar="S", help="[default: drawn, and reported]"
)
@policy_options
@click.option(
    "--log-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write episode files and a record of the run here.",
)
@click.option("--resume", is_flag=True, help="Keep checkpoints, and continue the run in the log folder.")
@click.option(
    "--checkpoint-every",
    type=float,
    metavar="SECONDS",
    callback=time_limit,
    help=f"The time between the checkpoints of --resume.  [default: {CHECKPOINT_SECONDS}]",
)
@click.option("--video", is_flag=True, help="Film the first task, to videos/ in the log folder.")
@click.option(
    "--video-episodes",
    metavar="all|cubic|N",
    callback=_video_episodes,
    help="Which episodes to film. Implies --video.  [default: cubic]",
)
@click.option(
    "--processes",
    type=click.IntRange(0),
    metavar="N",
    help="Worker processes; 0 runs the tasks in this one.  [default: up to one per core]",
)
@click.option("--backend", type=click.Choice(["process", "ray"]), default="process", show_default=True)
@click.option(
    "--on-failure",
    type=click.Choice(["raise", "restart", "resume"]),
    default="raise",
    show_default=True,
    help="What follows when a task raises, crashes or hangs.",
)
@click.option("--timeout", type=float, metavar="SECONDS", callback=time_limit, help="For a step or a reset.")
@click.option("--start-timeout", type=float, metavar="SECONDS", callback=time_limit, help="To build a task.")
@json_option
def command(
    arguments: Sequence[str],
    seed: int | None,
    log_dir: Path | None,
    video: bool,
    video_episodes: Episodes | None,
    as_json: bool,
    **others: Any,
) -> None:
    """Play each NAME in turn, in a pool of its own, for --steps or --episodes.

    This plays a policy as it is, and does not train it. KEY=VALUE arguments are options of the tasks.
    Ctrl-C and SIGTERM keep what was logged, and with --resume the same command goes on from there.

    \b
      deeprl-tasks run CartPole-v1 --episodes 100
      deeprl-tasks run Pong Breakout frame_skip=4 --steps 1M --seed 0 \\
          --policy agent:act --log-dir runs/0 --resume
    """
    settings = Settings(
        *some_tasks(arguments),
        seed=secrets.randbelow(_SEEDS) if seed is None else seed,
        log_dir=log_dir and log_dir.expanduser(),
        video=video_episodes or ("cubic" if video else None),
        **others,
    )
    cores()  # so that a wrong figure is not blamed on the task
    if settings.video:
        require("av", "video")
    with ExitStack() as held:
        if settings.log_dir and settings.resume:
            held.enter_context(log_folder.locked(settings.log_dir))
            record = log_folder.record_to_resume(settings.log_dir, settings, seed_is_given=seed is not None)
        else:
            record = Record(settings)
            if settings.log_dir:
                log_folder.warn_if_used(settings.log_dir)
        try:
            with stdout_to_stderr(), StopRequest() as stop:
                Runner(record, stop).run()
        except click.UsageError:
            raise
        except click.ClickException:
            print_outcome(record, as_json)
            raise
    print_outcome(record, as_json)
    if record.status == "interrupted":
        raise SystemExit(1)
