"""The options of ``deeprl-tasks report``, and which tables and pictures they ask for."""

import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click

from deeprl_tasks.cli.options import count, json_option, print_json
from deeprl_tasks.cli.report import sheets
from deeprl_tasks.cli.report.formats import as_csv, as_latex, as_markdown, print_sentence, print_sheet
from deeprl_tasks.cli.report.sheets import Rows, Sheet
from deeprl_tasks.common.extras import require
from deeprl_tasks.common.notices import holding_notices, notice
from deeprl_tasks.common.text import first_few, printable
from deeprl_tasks.report.curves import AXES, BANDS, plot_curves
from deeprl_tasks.report.figures import FORMATS
from deeprl_tasks.report.patterns import Pattern
from deeprl_tasks.report.runs import RERUNS, load_runs
from deeprl_tasks.report.scores.aggregates import aggregate_table, plot_aggregates
from deeprl_tasks.report.scores.normalizing import PUBLISHED, normalize_scores
from deeprl_tasks.report.scoring import ScoringStep, column_title
from deeprl_tasks.report.tables import paper_table, summary_table

_FILE = click.Path(dir_okay=False, path_type=Path)
_STDOUT = Path("-")

# Each of these options adds the table of groups.
_COMPARING = ("pattern", "step", "column", "evaluation", "normalize", "aggregate", "strict")


def _pattern(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    try:
        return None if text is None else Pattern(text).text
    except ValueError as error:
        raise click.BadParameter(str(error)) from error


def _step(context: click.Context, option: click.Parameter, text: str | None) -> ScoringStep:
    return "end" if text == "end" else count(context, option, text)


def _ranges(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    if text is None or text in PUBLISHED or os.path.exists(text):
        return text
    raise click.BadParameter(f"expected {', '.join(PUBLISHED)} or a CSV file, but found {text!r}.")


@click.command("report", short_help="Print tables and draw learning curves from logs.")
@click.argument("folders", metavar="DIR...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--pattern", callback=_pattern, help="Group folders by their paths: '{algo}/{game}/{seed}'.")
@click.option(
    "--step", metavar="N|end", callback=_step, help="Score at this step, such as 1M, or each run at its end."
)
@click.option("--column", help="Compare and draw this logged column, or l for lengths.  [default: r]")
@click.option(
    "--window", type=click.IntRange(1), default=100, show_default=True, help="Episodes in a trailing mean."
)
@click.option(
    "--evaluation", is_flag=True, help="Score and draw what evaluate played, by the step of training."
)
@click.option(
    "--normalize",
    metavar="NAME|FILE",
    callback=_ranges,
    help=f"Rescale scores by {', '.join(PUBLISHED)}, or a CSV file of game, low and high.",
)
@click.option("--aggregate", is_flag=True, help="Add the IQM, median, mean and optimality gap across games.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="Seeds their intervals.")
@click.option("--reruns", type=click.Choice(RERUNS), help="What counts of several runs in one folder.")
@click.option(
    "--frames-per-step",
    type=click.IntRange(1),
    metavar="N",
    help="Convert the frames in Stable-Baselines3's Atari logs to steps, usually with 4.",
)
@click.option("--strict", is_flag=True, help="Exit with 1 if a run is unfinished.")
@click.option(
    "--plot", type=_FILE, help="Draw learning curves, or the aggregates, to this PNG, SVG or PDF file."
)
@click.option(
    "-x", "--x", type=click.Choice(AXES), default="steps", show_default=True, help="The curves' axis."
)
@click.option(
    "--band", type=click.Choice(list(BANDS)), default="std", show_default=True, help="The curves' band."
)
@click.option("--csv", type=_FILE, help="Write the last table to this file, or to stdout with -.")
@click.option("--markdown", type=_FILE, help="Likewise, as Markdown.")
@click.option("--latex", type=_FILE, help="Likewise, as LaTeX.")
@json_option
def command(**options: Any) -> None:
    """Print a row for each run and game in or below DIR.

    With --pattern, --step, --column, --evaluation, --normalize or --strict, a second table has a row for each
    group of seeds: the mean, its 95% confidence interval, the number of seeds, and the unfinished runs.
    --aggregate adds a third, with a row for each algorithm.

    \b
      deeprl-tasks report runs --plot curves.png
      deeprl-tasks report runs --pattern '{algo}/{game}/{seed}' --step 1M \\
          --normalize atari --aggregate --latex table.tex
    """
    settings = SimpleNamespace(**options)
    _check_files(settings)
    with holding_notices() as notices:
        try:
            unfinished = _report(settings)
        except ValueError as error:
            raise click.ClickException(printable(str(error))) from error
        finally:
            # Last, where a long table does not push them off the screen.
            for message in dict.fromkeys(notices):
                print_sentence(f"Warning: {message}", err=True)
    if settings.strict and unfinished:
        print_sentence(f"Error: Some runs are unfinished: {first_few(unfinished)}.", err=True)
        raise SystemExit(1)


def _check_files(settings: SimpleNamespace) -> None:
    files = [path for path in (settings.csv, settings.markdown, settings.latex) if path]
    for path in files:
        if path.name.lower().endswith("monitor.csv"):
            raise click.UsageError(f"{path} has the name of an episode file. Choose another.")
        if settings.normalize and os.path.realpath(path) == os.path.realpath(settings.normalize):
            raise click.UsageError(f"A table would overwrite the scores in {path}. Choose another name.")
    if len(set(files)) < len(files) or (settings.as_json and _STDOUT in files):
        raise click.UsageError("Two formats would be written to the same place. Give each its own file.")
    if plot := settings.plot:
        if plot.suffix.lower() not in FORMATS:
            raise click.UsageError(f"--plot must end in one of {', '.join(FORMATS)}, but is {plot}.")
        require("matplotlib", "plot")


def _report(settings: SimpleNamespace) -> list[str]:
    """Print and write all that ``settings`` ask for. Returns the unfinished runs."""
    column = settings.column or "r"
    loading = {key: vars(settings)[key] for key in ("pattern", "reruns", "frames_per_step", "evaluation")}
    runs = load_runs(*settings.folders, **loading)
    scored = normalize_scores(runs, settings.normalize, column=column) if settings.normalize else runs
    parts = [name for run in runs for name in run.results.columns if name.startswith("r/")]
    if parts and not settings.column:  # where one agent wins what another loses, the sum says nothing
        notice(f"The return is the sum of {first_few(parts)}. For one of them, use --column {parts[0]}.")
    scoring: dict[str, Any] = {"column": column, "window": settings.window}
    title = column_title(scored, column)

    tables: dict[str, Rows] = {"runs": summary_table(runs, window=settings.window).to_dict("records")}
    shown = [sheets.runs_sheet(tables["runs"], settings.window, settings.evaluation)]
    if any(vars(settings)[option] for option in _COMPARING):
        tables["groups"] = paper_table(scored, settings.step, **scoring).to_dict("records")
        shown.append(sheets.groups_sheet(tables["groups"], title, settings.window, settings.evaluation))
    last = shown[-1]
    if settings.aggregate:
        scoring |= {"step": settings.step, "seed": settings.seed}
        tables["aggregates"] = aggregate_table(scored, **scoring).to_dict("records")
        shown.append(sheets.aggregates_sheet(tables["aggregates"], title, narrow=True))
        last = sheets.aggregates_sheet(tables["aggregates"], title, narrow=False)
    unfinished = [run for row in tables.get("groups", []) for run in row["unfinished"]]

    if settings.plot and settings.aggregate:
        plot_aggregates(scored, settings.plot, **scoring)
    elif settings.plot:
        plot_curves(scored, settings.plot, x=settings.x, band=settings.band, **scoring)
    written = _write(settings, list(tables.values())[-1], last)
    if settings.as_json:
        print_json(tables)
    elif _STDOUT not in written:
        for sheet in shown:
            print_sheet(sheet)
        if unfinished:
            click.echo("\nUnfinished runs:")
        for run in unfinished:
            print_sentence(run, "  ")
    for path in (settings.plot, *written):
        if path not in (None, _STDOUT):
            print_sentence(f"Wrote {path}", err=True)
    return unfinished


def _write(settings: SimpleNamespace, rows: Rows, sheet: Sheet) -> list[Path]:
    texts = {
        settings.csv: as_csv(rows),
        settings.markdown: as_markdown(sheet),
        settings.latex: as_latex(sheet),
    }
    for path, text in texts.items():
        if path == _STDOUT:
            click.echo(text.replace("\r\n", "\n"), nl=False)
        elif path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
    return [path for path in texts if path]
