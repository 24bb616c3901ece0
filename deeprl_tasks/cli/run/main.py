"""The options of ``deeprl-tasks run``, and what it prints at its end."""

import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from deeprl_tasks.cli.options import (
    cores,
    count,
    json_option,
    print_json,
    some_tasks,
    stdout_to_stderr,
    time_limit,
)
from deeprl_tasks.cli.policy import policy_options
from deeprl_tasks.cli.run.game import RECENT
from deeprl_tasks.cli.run.record import Record, open_record
from deeprl_tasks.cli.run.runner import play_run
from deeprl_tasks.cli.run.settings import CHECKPOINT_SECONDS, Settings
from deeprl_tasks.cli.run.signals import StopRequest
from deeprl_tasks.common.extras import require
from deeprl_tasks.common.text import counted
from deeprl_tasks.report.runs import MANY_UNFINISHED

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
    callback=lambda _context, _option, path: path and path.expanduser(),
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
def command(arguments: Sequence[str], seed: int | None, video: bool, as_json: bool, **given: Any) -> None:
    """Play each NAME in turn, in a pool of its own, for --steps or --episodes.

    This plays a policy as it is, and does not train it. KEY=VALUE arguments are options of the tasks.
    Ctrl-C and SIGTERM keep what was logged, and with --resume the same command goes on from there.

    \b
      deeprl-tasks run CartPole-v1 --episodes 100
      deeprl-tasks run Pong Breakout frame_skip=4 --steps 1M --seed 0 \\
          --policy agent:act --log-dir runs/0 --resume
    """
    given["video"] = given.pop("video_episodes") or ("cubic" if video else None)
    settings = Settings(
        *some_tasks(arguments), seed=secrets.randbelow(_SEEDS) if seed is None else seed, **given
    )
    cores()  # so that a wrong figure is not blamed on the task
    if settings.video:
        require("av", "video")
    with open_record(settings, seed_is_given=seed is not None) as record:
        try:
            with stdout_to_stderr(), StopRequest() as stop:
                play_run(record, stop)
        except click.UsageError:
            raise
        except click.ClickException:
            _print_outcome(record, as_json)
            raise
    _print_outcome(record, as_json)
    if record.status == "interrupted":
        raise SystemExit(1)


def _print_outcome(record: Record, as_json: bool) -> None:
    """The results go to stdout, and warnings about them to stderr."""
    settings, games = record.settings, record.games.values()
    if as_json:
        print_json({**record.summary(), "record": record.path if games else None})
    elif games:
        for game in games:
            click.echo(_line(game))
            if game["videos"]:
                click.echo(f"  {counted(len(game['videos']), 'video')} in {Path(game['videos'][0]).parent}")
        logs = f"Logs are in {settings.log_dir}." if settings.log_dir else "--log-dir would keep logs."
        click.echo(f"Seed {settings.seed}. {logs}")
    if record.status == "finished" and settings.steps:
        for game in games:
            _warn_of_unfinished_episodes(game)
    elif record.status == "interrupted":
        kept = f" What was played is logged in {settings.log_dir}." if record.path and games else ""
        again = " The same command continues the run." if settings.resume else ""
        click.echo(f"Stopped by {record.reason}.{kept}{again}", err=True)


def _line(game: dict[str, Any]) -> str:
    parts = [f"{game['name']}: {counted(game['steps'], 'step')} in {game['seconds']:,.1f} s"]
    if game["steps_per_second"] is not None:
        parts[0] += f" ({game['steps_per_second']:,.0f}/s)"
    parts.append(counted(game["episodes"], "episode"))
    if game["episodes"]:
        recent = f" (last {RECENT}: {_score(game['recent_return'])})" if game["episodes"] > RECENT else ""
        parts.append(f"mean return {_score(game['mean_return'])}{recent}")
    if game["restarts"]:
        parts.append(counted(game["restarts"], "restart"))
    return ", ".join(parts)


def _warn_of_unfinished_episodes(game: dict[str, Any]) -> None:
    share = 1 - game["episodes"] * (game["mean_length"] or 0) / game["steps"]
    if share > MANY_UNFINISHED:
        click.echo(
            f"Warning: {share:.0%} of the steps of {game['name']} are in episodes that did not finish. Long "
            "episodes are cut off more often, so the mean return favours short ones. For a score, use "
            "--episodes instead of --steps.",
            err=True,
        )


def _score(value: float | None) -> str:
    return "not finite" if value is None else f"{value:,.2f}"
