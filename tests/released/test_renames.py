"""Renaming the classes, attributes and fields that snapshots hold does not break the released files."""

import io
import shutil
import subprocess
import sys
import tokenize
from pathlib import Path

import pytest

import deeprl_tasks

RENAMED = {"AtariEnv", "ProcgenEnv", "_CleanWorld", "_Statistics", "_next_seed", "reward_scale"}
CASES = ["atari-ram", "procgen", "roboschool", "normalized-atari-task"]
SCRIPT = f"""
import deeprl_tasks
from tests.released.test_released import assert_goes_on_exactly

assert type(deeprl_tasks.RamAtari("Pong").env).__name__ == "AtariEnv_renamed"
for name in {CASES}:
    assert_goes_on_exactly(name)
"""


def rename_in(path):
    """Rename identifiers as an editor does, which leaves strings alone. Returns those that were found."""
    source = path.read_text()
    lines, found = source.splitlines(keepends=True), set()
    for token in reversed(list(tokenize.generate_tokens(io.StringIO(source).readline))):
        if token.type == tokenize.NAME and token.string in RENAMED:
            row, column = token.end
            lines[row - 1] = f"{lines[row - 1][:column]}_renamed{lines[row - 1][column:]}"
            found.add(token.string)
    path.write_text("".join(lines))
    return found


@pytest.mark.needs("glib")
@pytest.mark.slow
def test_released_snapshots_load_into_a_renamed_copy_of_the_package(tmp_path):
    shutil.copytree(Path(deeprl_tasks.__file__).parent, tmp_path / "deeprl_tasks")
    (tmp_path / "tests").symlink_to(Path(__file__).parents[1])
    assert set().union(*map(rename_in, (tmp_path / "deeprl_tasks").rglob("*.py"))) == RENAMED
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, check=True)
