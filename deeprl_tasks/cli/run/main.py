"""The options of ``deeprl-tasks run``, its loop over the games, and what it prints."""

import math
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click

from deeprl_tasks.cli.options import json_option, print_json, progress, stdout_to_stderr
from deeprl_tasks.cli.policy import import_policy, policy_option
from deeprl_tasks.cli.run.game import RECENT, Game
from deeprl_tasks.cli.run.record import Record
from deeprl_tasks.cli.run.signals import StopRequest
from deeprl_tasks.cli.values import count, some_tasks, time_limit
from deeprl_tasks.common.cores import usable_cores
from deeprl_tasks.common.extras import require
from deeprl_tasks.errors import MissingDependency, TaskError, UnknownTask
from deeprl_tasks.evaluation import Policy
from deeprl_tasks.monitor.video import Episodes
from deeprl_tasks.pool.data.seeds import seed_global_generators
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.tasks.registry import make
from deeprl_tasks.testing.reports import explained, traced

_SEEDS = 2**32


@dataclass(frozen=True)
class Settings:
    """The options from the command line, as the run's record stores them."""

    names: list[str]
    options: dict[str, Any]
    tasks: int
    steps: int | None
    episodes: int | None
    seed: int
    policy: str | None
    log_dir: Path | None
    video: Episodes | None
    processes: int | None
    backend: str
    on_failure: str
    timeout: float | None
    start_timeout: float | None

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.episodes is None):
            raise click.UsageError("Say how long to play with one of --steps N and --episodes N.")
        if self.video and not self.log_dir:
            raise click.UsageError("Videos go beside the logs, so --video needs --log-dir.")
        if self.processes == 0 and (self.timeout or self.start_timeout or self.backend == "ray"):
            raise click.UsageError(
                "--processes 0 starts no worker, so it goes with neither a timeout nor --backend ray."
            )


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
@policy_option
@click.option(
    "--log-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write episode files and a record of the run here.",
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

    KEY=VALUE arguments are options of the tasks. Ctrl-C and SIGTERM keep what was logged.

    \b
      deeprl-tasks run CartPole-v1 --episodes 100
      deeprl-tasks run Pong Breakout frame_skip=4 --steps 1M --seed 0 \\
          --policy agent:act --log-dir runs/0 --video
    """
    settings = Settings(
        *some_tasks(arguments),
        seed=secrets.randbelow(_SEEDS) if seed is None else seed,
        log_dir=log_dir and log_dir.expanduser(),
        video=video_episodes or ("cubic" if video else None),
        **others,
    )
    try:
        usable_cores()
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    if settings.video:
        require("av", "video")
    record = Record(asdict(settings), settings.log_dir)
    try:
        with stdout_to_stderr(), StopRequest() as stop:
            _run(settings, record, stop)
    except click.UsageError:
        raise
    except click.ClickException:
        _report(record, settings, as_json)
        raise
    _report(record, settings, as_json)
    if record.status == "interrupted":
        kept = f" What was played is logged in {settings.log_dir}." if record.path and record.games else ""
        click.echo(f"Stopped by {record.reason}.{kept}", err=True)
        raise SystemExit(1)


def _run(settings: Settings, record: Record, stop: StopRequest) -> None:
    """Play the games. However that ends, the record is written with its status."""
    try:
        seed_global_generators(settings.seed)  # the policy's module may draw its weights
        policy = None if settings.policy is None else import_policy(settings.policy)
        # Build the later games once now, so that a mistyped name fails before the first game is played.
        for name in settings.names[1:]:
            with _building(name, settings):
                make(name, **settings.options).close()
        finished = all(
            not stop.signal and _play(name, policy, settings, record, stop) for name in settings.names
        )
        record.status, record.reason = ("finished", None) if finished else ("interrupted", stop.signal)
    except KeyboardInterrupt:
        record.status, record.reason = "interrupted", stop.signal or "KeyboardInterrupt"
    except Exception as error:
        record.status, record.reason = "failed", explained(error)
        if isinstance(error, TaskError | OSError | MissingDependency):
            raise click.ClickException(record.reason) from error
        raise
    finally:
        stop.acknowledge()
        record.write()


def _play(name: str, policy: Policy | None, settings: Settings, record: Record, stop: StopRequest) -> bool:
    """Returns whether the game was played to its end."""
    with _building(name, settings):
        pool = ParallelizedTask(
            partial(make, name, **settings.options),
            settings.tasks,
            settings.log_dir,
            seed=settings.seed,
            processes=settings.processes,
            backend=settings.backend,
            on_failure=settings.on_failure,
            timeout=settings.timeout,
            start_timeout=settings.start_timeout,
        )
    budget, in_episodes = settings.episodes or settings.steps or 0, bool(settings.episodes)
    with pool, progress(name, budget) as update:
        game = Game(name, pool)
        record.games.append(game)
        record.write()
        if settings.video and settings.log_dir:
            pool.record_video(settings.log_dir / "videos", settings.video, ids=[0])
        seed_global_generators(settings.seed)  # so that a game does not depend on those before it
        note, noted = "", 0
        for _ in game.play(policy, settings.seed, budget, in_episodes):
            if stop.signal:
                stop.acknowledge()
                return False
            if game.episodes != noted:
                note, noted = f"return {game.recent_return:,.2f}", game.episodes
            update(game.episodes if in_episodes else game.steps, note)
    return True


@contextmanager
def _building(name: str, settings: Settings) -> Iterator[None]:
    """Report a wrong name or option as wrong usage, and any other failure to build as a failed job."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, TaskError) else error
        if isinstance(cause, UnknownTask):
            raise click.UsageError(str(cause)) from error
        if isinstance(cause, TypeError | ValueError) and settings.options:
            raise click.UsageError(f"Cannot build {name} with these options: {cause}") from error
        if isinstance(cause, MissingDependency):
            raise click.ClickException(f"Cannot build {name}. {cause}") from error
        if isinstance(error, TaskError | OSError):
            raise
        raise click.ClickException(f"Building {name} raised {traced(error)}") from error


def _report(record: Record, settings: Settings, as_json: bool) -> None:
    summary = record.summary()
    if as_json:
        print_json({**summary, "record": record.path if record.games else None})
        return
    for game in summary["games"]:
        click.echo(_line(game))
        if game["videos"]:
            click.echo(f"  {_counted(len(game['videos']), 'video')} in {Path(game['videos'][0]).parent}")
    if record.games:
        logs = f"Logs are in {settings.log_dir}." if settings.log_dir else "--log-dir would keep logs."
        click.echo(f"Seed {settings.seed}. {logs}")


def _line(game: dict[str, Any]) -> str:
    parts = [f"{game['name']}: {_counted(game['steps'], 'step')} in {game['seconds']:,.1f} s"]
    if not math.isnan(game["steps_per_second"]):
        parts[0] += f" ({game['steps_per_second']:,.0f}/s)"
    parts.append(_counted(game["episodes"], "episode"))
    if game["episodes"]:
        recent = f" (last {RECENT}: {game['recent_return']:,.2f})" if game["episodes"] > RECENT else ""
        parts.append(f"mean return {game['mean_return']:,.2f}{recent}")
    if game["restarts"]:
        parts.append(_counted(game["restarts"], "restart"))
    return ", ".join(parts)


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
