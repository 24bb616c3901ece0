"""What ``deeprl-tasks run`` prints at its end."""

from pathlib import Path
from typing import Any

import click

from deeprl_tasks.cli.options import print_json
from deeprl_tasks.cli.run.record import Record
from deeprl_tasks.cli.run.totals import RECENT
from deeprl_tasks.common.text import counted
from deeprl_tasks.report.runs import MANY_UNFINISHED


def print_outcome(record: Record, as_json: bool) -> None:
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
