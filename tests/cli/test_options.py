import json
import subprocess
import sys

import click
import numpy as np
import pytest

from deeprl_tasks.cli import options


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("4", 4),
        ("-1e-3", -0.001),
        ("False", False),
        ("true", True),
        ("None", None),
        ("easy", "easy"),
        ("'4'", "4"),
        ("", ""),
        ("007", "007"),
        ("1#2", "1#2"),
        ("a=b", "a=b"),
        ("data/my city/", "data/my city/"),
        ("(84, 96)", (84, 96)),
        ("{'low': 1}", {"low": 1}),
        ("print(1)", "print(1)"),
    ],
)
def test_values_get_their_types(text, value):
    _, parsed = options.split_arguments([f"key={text}"])
    assert parsed == {"key": value}
    assert type(parsed["key"]) is type(value)


def test_names_and_options_mix_in_any_order():
    assert options.split_arguments(["Pong", "seed=1", "procgen:maze"]) == (
        ["Pong", "procgen:maze"],
        {"seed": 1},
    )


@pytest.mark.parametrize(
    "arguments", [[], ["a", "b"], ["a", "=1"], ["a", "frame-skip=1"], ["a", "seed=1", "seed=2"]]
)
def test_wrong_arguments_are_usage_errors(arguments):
    with pytest.raises(click.UsageError):
        options.one_task(arguments)


def test_json_is_strict(capsys):
    options.print_json({"mean": np.float32("nan"), "rows": np.array([1.0, np.inf]), "count": np.int64(3)})
    assert json.loads(capsys.readouterr().out) == {"mean": None, "rows": [1.0, None], "count": 3}


def test_progress_is_plain_lines_on_stderr_when_piped(capsys, monkeypatch):
    monkeypatch.setattr(options, "_SECONDS_BETWEEN_LINES", 0)
    with options.progress("Racing", 2000) as update:
        update(1000, "halfway")
    assert tuple(capsys.readouterr()) == ("", "Racing: 1,000 of 2,000  halfway\n")


def test_progress_is_a_bar_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with options.progress("[red]Pong", 2) as update:
        update(1)
    out, err = capsys.readouterr()
    assert not out
    assert "[red]Pong" in err
    assert "%" in err


def test_nothing_printed_by_tasks_reaches_stdout():
    script = """
import ctypes, subprocess
from deeprl_tasks.cli.options import stdout_to_stderr
print("before")
with stdout_to_stderr():
    print("python")
    ctypes.CDLL(None).puts(b"native")
    subprocess.run(["echo", "child"])
print("after")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["before", "after"]
    assert sorted(result.stderr.split()) == ["child", "native", "python"]
