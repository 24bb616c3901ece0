"""Runs the scripts that print the manual's tables, as briefly as they allow."""

import subprocess
import sys
from pathlib import Path

from docutils import nodes
from docutils.core import publish_doctree

ROOT = Path(__file__).parents[1]
BRIEF = ["--window", "0.02", "--rounds", "2"]


def tables(script, *arguments):
    """Each table that the script prints, as rows that map a heading to a cell."""
    command = [sys.executable, ROOT / "benchmarks" / f"{script}.py", *arguments]
    tree = publish_doctree(subprocess.check_output(command, text=True), settings_overrides={"halt_level": 2})
    for table in tree.findall(nodes.table):
        heading, *rows = ([entry.astext() for entry in row] for row in table.findall(nodes.row))
        yield [dict(zip(heading, row, strict=True)) for row in rows]


def test_the_table_of_tasks_by_name_has_a_chart(tmp_path):
    chart = tmp_path / "speed.png"
    ((row,),) = tables("table", "--only", "Hopper", *BRIEF, "--chart", chart)
    assert row["Path"] == "kernel" and float(row["EnvPool"]) > 0 and not row["Bare"]
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_scripts_race_in_both_classes_and_are_held_against_their_targets():
    speeds, targets = tables("scripts", "--only", "CleanRL: CartPole", "SB3: Hopper", "64", *BRIEF)
    classes = ["SyncVectorEnv", "AsyncVectorEnv", "DummyVecEnv", "SubprocVecEnv", "ParallelizedTask"]
    assert [row["Our class"] for row in speeds] == classes
    assert all(row["EnvPool"] and row["In process"] and row["Subprocess"] for row in speeds[:4])
    assert [row["Over"] for row in targets] == ["EnvPool", "In process", "EnvPool", "Limit"]


def test_the_pool_races_a_checkout_of_another_version():
    ((row,),) = tables("baseline", ROOT, "--only", "Hopper", *BRIEF)
    assert float(row["Ratio (quartiles)"].split()[0]) > 0


def test_the_pool_races_its_other_modes():
    ((row,),) = tables("step_path", "--only", "1,024", *BRIEF)
    assert float(row["Resume"]) > 0 and not row["Python path"]


def test_waiting_envs_race_on_threads_and_in_processes():
    steps, uneven = tables("waiting", "--tasks", "4", "--wait", "0.005", *BRIEF)
    assert len(steps) == 3 and all(float(row["Seconds a step"]) >= 0.005 and int(row["MiB"]) for row in steps)
    assert len(uneven) == 3 and all(0 < int(row["Busy"].rstrip("%")) <= 100 for row in uneven)


def test_a_training_is_timed_in_each_class():
    (rows,) = tables("trainings", "--only", "HalfCheetah", "--updates", "1", "--rounds", "1")
    classes = [
        f"{owner} {kind}VectorEnv" for kind in ("Sync", "Async") for owner in ("gymnasium", "deeprl_tasks")
    ]
    assert [row["Vector class"] for row in rows] == classes
