"""``deeprl-tasks report``: tables and learning curves from episode files."""

import csv
import math
from pathlib import Path
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from deeprl_tasks.cli.options import json_option, print_json
from deeprl_tasks.cli.values import count
from deeprl_tasks.common.extras import require
from deeprl_tasks.monitor.cells import without_formula
from deeprl_tasks.monitor.patterns import Pattern
from deeprl_tasks.monitor.plots import AXES, FORMATS, plot_curves
from deeprl_tasks.monitor.runs import load_runs
from deeprl_tasks.monitor.tables import paper_table, summary_table

Rows = list[dict[str, Any]]

_FILE = click.Path(dir_okay=False, path_type=Path)


def _pattern(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    try:
        return None if text is None else Pattern(text).text
    except ValueError as error:
        raise click.BadParameter(str(error)) from error


@click.command("report", short_help="Print tables and draw learning curves from logs.")
@click.argument("folders", metavar="DIR...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--pattern", callback=_pattern, help="Group folders by their paths: '{algo}/{game}/{seed}'.")
@click.option("--step", metavar="N", callback=count, help="Compare the groups at this step, such as 1M.")
@click.option("--column", help="Compare and draw this logged column, or l for lengths.  [default: r]")
@click.option(
    "--window", type=click.IntRange(1), default=100, show_default=True, help="Episodes in a trailing mean."
)
@click.option("--plot", type=_FILE, help="Draw learning curves to this PNG, SVG or PDF file.")
@click.option(
    "-x", "--x", type=click.Choice(AXES), default="steps", show_default=True, help="The curves' axis."
)
@click.option("--csv", "csv_file", type=_FILE, help="Write the last table to this file.")
@json_option
def command(
    folders: tuple[Path, ...],
    pattern: str | None,
    step: int | None,
    column: str | None,
    window: int,
    plot: Path | None,
    x: str,
    csv_file: Path | None,
    as_json: bool,
) -> None:
    """Print a row for each run and game in or below DIR.

    With --pattern, --step or --column, a second table has a row for each group of seeds: the mean, its 95%
    confidence interval, the number of seeds, and the runs that are unfinished.

    \b
      deeprl-tasks report runs --plot curves.png
      deeprl-tasks report runs --pattern '{algo}/{game}/{seed}' --step 1M --csv table.csv
    """
    _check_outputs(plot, csv_file)
    try:
        runs = load_runs(*folders, pattern=pattern)
        tables = {"runs": summary_table(runs, window=window).to_dict("records")}
        if pattern or step or column:
            tables["groups"] = paper_table(runs, step, column=column or "r", window=window).to_dict("records")
        if plot:
            plot_curves(runs, plot, x=x, column=column or "r", window=window)
    except ValueError as error:
        raise click.ClickException(str(error)) from error
    if csv_file:
        _write_csv(csv_file, tables.get("groups", tables["runs"]))
    if as_json:
        print_json(tables)
    else:
        _print_runs(tables["runs"], window)
        if "groups" in tables:
            _print_groups(tables["groups"], column or "r", window)
    for path in filter(None, (plot, csv_file)):
        click.echo(f"Wrote {path}", err=True)


def _check_outputs(plot: Path | None, csv_file: Path | None) -> None:
    if csv_file and csv_file.name.lower().endswith("monitor.csv"):
        raise click.UsageError(f"--csv {csv_file} has the name of an episode file. Choose another.")
    if plot:
        if plot.suffix.lower() not in FORMATS:
            raise click.UsageError(f"--plot must end in one of {', '.join(FORMATS)}, but is {plot}.")
        require("matplotlib", "plot")


def _write_csv(path: Path, rows: Rows) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(rows[0])
        writer.writerows(map(_csv_cell, row.values()) for row in rows)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, float) and math.isnan(value):
        return ""
    return without_formula("; ".join(value) if isinstance(value, list) else value)


def _print_runs(rows: Rows, window: int) -> None:
    headings = {
        "run": "run",
        "game": "game",
        "episodes": "episodes",
        "steps": "steps",
        "seconds": "seconds",
        "mean_return": "mean\nreturn",
        "recent_return": f"last\n{window}",
        "best_return": "best",
        "mean_length": "mean\nlength",
    }
    if any(row["status"] for row in rows):
        headings["status"] = "status"
    _print_table([{heading: row[key] for key, heading in headings.items()} for row in rows])


def _print_groups(rows: Rows, column: str, window: int) -> None:
    measure = {"r": "Return", "l": "Episode length"}.get(column, column)
    click.echo(f"\n{measure} over the last {window} episodes up to the step, across seeds:\n")
    headings = {key: "± 95%" if key == "ci95" else key for key in rows[0]}
    counted = ({**row, "unfinished": len(row["unfinished"])} for row in rows)
    _print_table([{heading: row[key] for key, heading in headings.items()} for row in counted])
    if unfinished := [run for row in rows for run in row["unfinished"]]:
        click.echo("\n  ".join(["\nUnfinished runs:", *unfinished]))


def _print_table(rows: Rows) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading, value in rows[0].items():
        table.add_column(Text(heading), justify="left" if isinstance(value, str) else "right")
    for row in rows:
        table.add_row(*(Text(_shown(value)) for value in row.values()))
    # Wider than any table: on a narrow terminal, a wrapped line is better than a number cut short.
    Console(width=10_000).print(table)


def _shown(value: Any) -> str:
    if isinstance(value, float):
        if math.isnan(value):
            return "-"
        return f"{value:,.2f}" if abs(value) >= 1 or value == 0 else f"{value:#.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)
