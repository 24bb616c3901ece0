"""Runs a user's program in an interpreter of its own."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parents[2]


def run_script(folder, source, *, how="file", status=0):
    """Run ``source`` in ``folder``: as a "file", a "module", from "stdin", or typed into the "repl"."""
    source = dedent(source)
    (folder / "train.py").write_text(source)
    arguments = {"file": ["train.py"], "module": ["-m", "train"], "stdin": ["-"], "repl": ["-i"]}[how]
    result = subprocess.run(
        [sys.executable, *arguments],
        input=source if how in ("stdin", "repl") else "",
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
    return result
