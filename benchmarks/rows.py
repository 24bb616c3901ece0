"""What the benchmarks that print a table share: their arguments, and the table."""

import argparse
import sys
import time

TIMES = "\N{MULTIPLICATION SIGN}"
STARTED = time.monotonic()


def row_parser(doc, rounds, window=None):
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="the rows whose labels contain any of these"
    )
    parser.add_argument("--rounds", type=positive(int), default=rounds, help="turns for each contender")
    if window:
        parser.add_argument(
            "--window", type=positive(float), default=window, metavar="SECONDS", help="the length of a turn"
        )
    return parser


def positive(kind):
    def number(text):
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"expected a number above 0, but found {text}")
        return kind(text)

    return number


def chosen(parser, options, labels):
    """The labels that ``--only`` selects."""
    for text in options.only:
        if not any(text.lower() in label.lower() for label in labels):
            parser.error(f"no row contains {text!r}; they are {'; '.join(labels)}")
    return [label for label in labels if any(text.lower() in label.lower() for text in options.only)]


def ratio_text(value):
    return "" if value is None else f"{value:.2f}" if value < 10 else f"{value:.1f}"


def spread_text(spread):
    return f"{ratio_text(spread.median)} ({ratio_text(spread.low)} to {ratio_text(spread.high)})"


def speed_text(rate):
    """With two digits, since the others are noise."""
    return f"{float(f'{rate:.2g}'):,.0f}"


def print_table(heading, rows):
    """As reStructuredText. Rows take long to come, so each shows on stderr at once."""
    done = []
    try:
        for row in rows:
            done.append(row)
            cells = (f"{title} {cell}" for title, cell in zip(heading[1:], row[1:], strict=True) if cell)
            print(f"{time.monotonic() - STARTED:4.0f} s  {row[0]}: {'; '.join(cells)}", file=sys.stderr)
    finally:  # after an error or Ctrl-C, the rows so far are still worth having
        widths = [max(map(len, column)) for column in zip(heading, *done, strict=True)]
        rule = ["=" * width for width in widths]
        for line in [rule, heading, rule, *done, rule, []] if done else ():
            print(" ".join(map(str.ljust, line, widths)).rstrip(), flush=True)
