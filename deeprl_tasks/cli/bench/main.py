"""The command: reads the arguments, starts the contenders, races them and reports."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import product
from typing import Any

import click

from deeprl_tasks.cli.bench import report
from deeprl_tasks.cli.bench.peers import PEERS, start_peers
from deeprl_tasks.cli.bench.pools import Pool, pool_contenders
from deeprl_tasks.cli.bench.race import race
from deeprl_tasks.cli.bench.work import Work
from deeprl_tasks.cli.options import (
    cores,
    json_option,
    list_of,
    one_task,
    print_json,
    progress,
    stdout_to_stderr,
    time_limit,
)


def _choice(*choices: str) -> Callable[[str], Any]:
    return click.Choice(choices, case_sensitive=False)


def _process_count(text: str) -> int | None:
    if text != "auto" and not text.isdecimal():
        raise click.BadParameter(f"Expected counts or auto, such as 0,2,auto, but found {text!r}.")
    return None if text == "auto" else int(text)


@click.command("bench")
@click.argument("arguments", nargs=-1, metavar="NAME [KEY=VALUE]...")
@click.option("-n", "--tasks", type=click.IntRange(1), default=8, show_default=True, help="How many tasks.")
@click.option(
    "--against",
    multiple=True,
    metavar="PEERS",
    callback=list_of(_choice(*PEERS, "none")),
    help=f"Any of {', '.join(PEERS)}, with commas; or none.  [default: all that can run the task]",
)
@click.option(
    "--processes",
    multiple=True,
    default=["auto"],
    metavar="COUNTS",
    callback=list_of(_process_count),
    help="Race a pool for each count, such as 0,1,2.  [default: auto]",
)
@click.option(
    "--backend",
    "backends",
    multiple=True,
    default=["process"],
    metavar="BACKENDS",
    callback=list_of(_choice("process", "ray")),
    help="Race a pool on each back end: process, ray or process,ray.  [default: process]",
)
@click.option(
    "--on-failure",
    "modes",
    multiple=True,
    default=["raise"],
    metavar="MODES",
    callback=list_of(_choice("raise", "restart", "resume")),
    help="Race a pool for each mode, such as raise,resume.  [default: raise]",
)
@click.option(
    "--timeout", type=float, metavar="SECONDS", callback=time_limit, help="For pools that restart or resume."
)
@click.option("--no-kernels", is_flag=True, help="Have the pool step plain Python envs.")
@click.option("--log-dir", type=click.Path(file_okay=False), help="Have the pool write episode files here.")
@click.option(
    "--rollout", type=click.IntRange(1), metavar="STEPS", help="Also race rollouts of this many steps."
)
@click.option(
    "--window",
    callback=time_limit,
    default=0.2,
    show_default=True,
    metavar="SECONDS",
    help="The length of a turn.",
)
@click.option("--rounds", type=click.IntRange(1), default=11, show_default=True, help="Turns for each.")
@json_option
def command(
    arguments: Sequence[str],
    tasks: int,
    against: list[str],
    processes: list[int | None],
    backends: list[str],
    modes: list[str],
    timeout: float | None,
    no_kernels: bool,
    log_dir: str | None,
    rollout: int | None,
    window: float,
    rounds: int,
    as_json: bool,
) -> None:
    """Race the pool against other ways to step the same tasks.

    Contenders take turns in short windows, with the same pre-drawn actions. For example:

    \b
      deeprl-tasks bench Pong -n 8
      deeprl-tasks bench CartPole-v1 --against gymnasium --processes 0,1,2
    """
    name, options = one_task(arguments)
    if "none" in against and len(against) > 1:
        raise click.BadParameter("Expected either peers or none, but found both.", param_hint="--against")
    if timeout is not None and modes == ["raise"]:
        raise click.UsageError("--timeout is for pools that restart or resume. Add --on-failure.")
    if "log_dir" in options:
        raise click.UsageError("Give the folder as --log-dir, so that only the pool writes to it.")

    with stdout_to_stderr(), ExitStack() as stack:
        work = Work.of(name, options, tasks, cores())
        # Peers first: some fork, and their children must not hold the pool's pipes.
        peers, absent = start_peers(work, against, stack)
        pools: list[Pool] = []
        for backend, count, mode in product(backends, processes, modes):
            label = "pool" if backend == "process" else backend
            label += ("" if count is None else f"({count})") + ("" if mode == "raise" else f" {mode}")
            settings = {"backend": backend, "processes": count, "kernels": not no_kernels}
            recovery = {"on_failure": mode, "timeout": None if mode == "raise" else timeout}
            pools += pool_contenders(work, stack, label, rollout, log_dir=log_dir, **settings, **recovery)
        with progress("Rounds", rounds) as update:
            race([*pools, *peers], window, rounds, update)
        for each in pools:
            with each.pool.profile() as each.profile:
                each.window(window)

    results = report.summary(work, window, pools, peers, absent)
    if as_json:
        print_json(results)
    else:
        report.print_table(results)
        for each in pools:
            click.echo(f"\nProfile of {each.name}. {each.profile}")
