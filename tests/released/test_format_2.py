"""Snapshots, captures and checkpoints of format version 2 load, and go on exactly. See ``write_2.py``."""

import json
import shutil

import numpy as np
import pytest

from deeprl_tasks import load_results
from tests.cli.commands import invoke
from tests.released import cases_2
from tests.released.cases import transition
from tests.released.cases_2 import FILES, POOLS, VECTOR_ENVS, vector_step


def assert_steps_are_those_stored(name, take_step):
    for number, step in enumerate(json.loads((FILES / f"{name}.json").read_text())):
        actions = np.array(step["actions"], step["dtype"])
        assert take_step(actions, step.get("finished")) == step["result"], f"{name}, step {number}"


@pytest.mark.parametrize("name", POOLS)
def test_a_snapshot_gives_the_transitions_that_followed_it(name):
    with POOLS[name].pool() as pool:
        pool.load(FILES / f"{name}.snapshot")
        assert_steps_are_those_stored(name, lambda actions, finished: transition(pool, actions, finished))


@pytest.mark.parametrize("name", cases_2.CAPTURED)
def test_captures_give_them_too(name):
    with POOLS[name].pool() as pool:
        pool.reset()
        pool.restore([path.read_bytes() for path in sorted(FILES.glob(f"{name}-?.capture"))])
        assert_steps_are_those_stored(name, lambda actions, finished: transition(pool, actions, finished))


@pytest.mark.parametrize(
    ("name", "processes"), [*((name, 0) for name in VECTOR_ENVS), ("async-lander-after-an-end", 2)]
)
def test_a_vector_envs_snapshot_gives_the_steps_that_followed_it(name, processes):
    with VECTOR_ENVS[name].open(processes) as envs:
        envs.tasks.load(FILES / f"{name}.snapshot")
        assert_steps_are_those_stored(name, lambda actions, _: vector_step(envs, actions))


@pytest.mark.parametrize("name", cases_2.RUNS)
def test_a_run_goes_on_from_its_checkpoint_as_an_unbroken_one(name, tmp_path):
    folder = shutil.copytree(FILES / name, tmp_path / name)
    result = invoke(*cases_2.run_arguments(name, cases_2.EXTENDED_STEPS), "--log-dir", folder)
    assert result.exit_code == 0 and "Resuming" in result.stderr
    results, expected = load_results(folder), json.loads((FILES / f"{name}.json").read_text())
    assert [results.returns.tolist(), results.lengths.tolist()] == expected
