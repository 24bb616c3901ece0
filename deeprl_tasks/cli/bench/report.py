"""A race's results, as data and as a table."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import click

from deeprl_tasks.cli.bench.peers import PEERS
from deeprl_tasks.cli.bench.pools import Pool
from deeprl_tasks.cli.bench.race import Contender, Spread, ratio
from deeprl_tasks.cli.bench.work import Work
from deeprl_tasks.cli.options import step_path_line
from deeprl_tasks.common.text import counted
from deeprl_tasks.pool.protocol.compiled import step_path


def summary(
    work: Work, window: float, pools: list[Pool], peers: list[Contender], absent: dict[str, str]
) -> Any:
    contenders = [*pools, *peers]
    return {
        "task": work.name,
        "options": work.options,
        "tasks": work.count,
        "cores": work.cores,
        "step_path": step_path(),
        "window": window,
        "rounds": len(contenders[0].rates),
        "contenders": {
            contender.name: {
                "setup": contender.setup,
                **getattr(contender, "layout", {}),
                "steps_per_second": Spread.of(contender.rates)._asdict(),
                "rates": contender.rates,
            }
            for contender in contenders
        },
        "ratios": {
            pool.name: {other.name: ratio(pool, other)._asdict() for other in contenders if other is not pool}
            for pool in pools
        },
        "profiles": {pool.name: asdict(pool.profile) for pool in pools},
        "absent": absent,
    }


def print_table(results: Mapping[str, Any]) -> None:
    """Print a ``summary``."""
    task = " ".join([results["task"], *(f"{key}={value}" for key, value in results["options"].items())])
    sizes = ", ".join(counted(results[f"{noun}s"], noun) for noun in ("task", "core", "round"))
    click.echo(f"{task}: {sizes} of {results['window']:g} s")
    click.echo(f"{step_path_line(results['step_path'])}\n")
    rows = [["", "", "steps/s", *(f"{pool} / this" for pool in results["ratios"])]]
    for name, contender in results["contenders"].items():
        speed = f"{contender['steps_per_second']['median']:,.0f}"
        ratios = [_ratio_text(column.get(name)) for column in results["ratios"].values()]
        rows.append([PEERS[name].title if name in PEERS else name, contender["setup"], speed, *ratios])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{cell:{'<' if index < 2 else '>'}{widths[index]}}" for index, cell in enumerate(row))
        click.echo("   ".join(cells).rstrip())
    if len(rows) > 2:
        click.echo("\nRatios are medians over the rounds, with quartiles. Above 1, the pool is faster.")
    for name, reason in results["absent"].items():
        click.echo(f"Without {PEERS[name].title}: {reason}.")


def _ratio_text(spread: Mapping[str, float] | None) -> str:
    if spread is None:
        return ""
    decimals = 2 if spread["median"] < 10 else 1
    median, low, high = (f"{spread[key]:.{decimals}f}" for key in ("median", "low", "high"))
    return f"{median}x ({low}-{high})"
