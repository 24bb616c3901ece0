"""``deeprl-tasks check``: smoke tests of tasks, with an exit status for CI."""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import Any

import click

from deeprl_tasks.cli.options import (
    count,
    json_option,
    list_of,
    print_json,
    some_tasks,
    stdout_to_stderr,
    time_limit,
)
from deeprl_tasks.cli.policy import import_policy, policy_options
from deeprl_tasks.errors import UnknownTask
from deeprl_tasks.tasks.registry import make
from deeprl_tasks.testing.checks import DEFAULT_MAX_STEPS, DEFAULT_TIMEOUT, SKIPPABLE, Outcome, TaskChecker

_COLOURS = {"passed": "green", "failed": "red", "skipped": "yellow", "warning": "yellow"}


@click.command("check", short_help="Verify that tasks build, repeat and work in a pool.")
@click.argument("arguments", nargs=-1, metavar="NAME... [KEY=VALUE]...")
@policy_options
@click.option("--resume", is_flag=True, help="Also check that a snapshot brings the task back exactly.")
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option(
    "--skip",
    multiple=True,
    metavar="CHECKS",
    callback=list_of(click.Choice(SKIPPABLE)),
    help=f"Checks or kinds of warnings, with commas: {', '.join(SKIPPABLE)}.",
)
@click.option(
    "--timeout",
    type=float,
    default=DEFAULT_TIMEOUT,
    show_default=True,
    metavar="SECONDS",
    callback=time_limit,
    help="The time limit for a build, a step or the first episode.",
)
@click.option(
    "--max-steps",
    default=str(DEFAULT_MAX_STEPS),
    show_default=True,
    metavar="N",
    callback=count,
    help="How long to wait for the first episode's end.",
)
@click.option("--seed", type=click.IntRange(0, 2**31 - 1), default=0, metavar="S", help="[default: 0]")
@json_option
def command(arguments: Sequence[str], policy: str | None, as_json: bool, **checking: Any) -> None:
    """Verify that each NAME builds, steps, keeps to its spaces, repeats under a seed, ends episodes and
    behaves the same in a worker.

    KEY=VALUE arguments are options of the tasks. The exit status is 1 if a check fails. Warnings, as of a
    leak or a reset that ignores its seed, fail a check only with --strict.

    \b
      deeprl-tasks check CartPole-v1 Pong
      deeprl-tasks check my_tasks:maze size=9 --policy agent:act --resume
    """
    names, options = some_tasks(arguments)
    with stdout_to_stderr():
        source = import_policy(policy, checking.pop("policy_args"))
    outcomes: dict[str, list[Outcome]] = {name: [] for name in names}
    unknown: list[str] = []
    for name in names:
        with stdout_to_stderr():
            act = source.policy_for(name) if source else None
        if not as_json:
            click.secho(name, bold=True)
        task_fn = partial(make, name, **options) if options else name
        try:
            checker = TaskChecker(task_fn, act, **checking)
        except (TypeError, ValueError) as error:
            raise click.UsageError(str(error)) from error
        for outcome in _outcomes(checker, unknown):
            outcomes[name].append(outcome)
            if not as_json:
                click.echo(_line(outcome.status, outcome.check, outcome.detail))
                for warning in outcome.warnings:
                    click.echo(_line("warning", outcome.check, warning))

    failed = [name for name in names if any(outcome.status == "failed" for outcome in outcomes[name])]
    warnings = {name: [each for outcome in outcomes[name] for each in outcome.warnings] for name in names}
    if as_json:
        tasks = [
            {
                "name": name,
                "passed": name not in failed,
                "checks": [*map(asdict, outcomes[name])],
                "warnings": warnings[name],
            }
            for name in names
        ]
        print_json({"passed": not failed, "tasks": tasks})
    else:
        if (warned := [name for name in names if warnings[name]]) and not checking["strict"]:
            click.echo(f"Warnings, on which --strict would fail: {', '.join(warned)}.")
        click.echo(f"Failed: {', '.join(failed)}." if failed else "No check failed.")
    if failed:
        raise SystemExit(2 if unknown else 1)


def _outcomes(checker: TaskChecker, unknown: list[str]) -> Iterator[Outcome]:
    """The outcomes, with the task's own prints kept off stdout. A wrong name is added to ``unknown``."""
    with closing(checker.outcomes()) as outcomes:
        while True:
            try:
                with stdout_to_stderr():
                    outcome = next(outcomes, None)
            except UnknownTask as error:
                unknown.append(checker.name)
                outcome = Outcome("build", "failed", str(error), 0.0)
            if outcome is None:
                return
            yield outcome


def _line(status: str, check: str, text: str) -> str:
    first, _, rest = text.partition("\n")
    coloured = click.style(f"{status:<7}", _COLOURS[status])
    return f"  {coloured} {check:<8}  {first}\n{textwrap.indent(rest, ' ' * 20)}".rstrip()
