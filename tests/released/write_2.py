"""Writes the files that ``test_format_2.py`` loads.

Only commit 4dc7327 may write them. Copy ``tests/released`` into a checkout of it, and run::

    python -m tests.released.write_2
"""

import os
import shutil
import subprocess
import sys

import numpy as np

from deeprl_tasks import load_results
from tests.released import cases_2
from tests.released.cases_2 import FILES, vector_step
from tests.released.write import shorten_record, write_json, write_snapshot

STEPS_AFTER_THE_SAVE = 20


def write_vector_env(name, case):
    with case.open() as envs:
        space = getattr(envs, "single_action_space", envs.action_space)
        space.seed(3)

        def step():
            actions = np.array([space.sample(), space.sample()])
            given = {"actions": actions.tolist(), "dtype": str(actions.dtype)}
            return {**given, "result": vector_step(envs, actions)}

        case.reset(envs)
        for _ in range(case.steps or 0):
            step()
        while case.steps is None and not np.any(step()["result"]["flags"]):
            pass
        envs.tasks.save(FILES / f"{name}.snapshot")
        write_json(f"{name}.json", [step() for _ in range(STEPS_AFTER_THE_SAVE)], FILES)


def write_run(name):
    def run(folder, steps):
        command = [sys.executable, "-m", "deeprl_tasks", *cases_2.run_arguments(name, steps)]
        variables = {**os.environ, "PYTHONPATH": os.getcwd()}
        subprocess.run([*command, "--log-dir", folder], cwd=FILES, env=variables, check=True)

    run(name, cases_2.STEPS)
    shorten_record(FILES / name)
    run("unbroken", cases_2.EXTENDED_STEPS)
    results = load_results(FILES / "unbroken")
    write_json(f"{name}.json", [results.returns.tolist(), results.lengths.tolist()], FILES)
    shutil.rmtree(FILES / "unbroken")


if __name__ == "__main__":
    shutil.rmtree(FILES, ignore_errors=True)
    FILES.mkdir()
    for name, case in cases_2.POOLS.items():
        write_snapshot(name, case, FILES, with_captures=name in cases_2.CAPTURED)
    for name, case in cases_2.VECTOR_ENVS.items():
        write_vector_env(name, case)
    for name in cases_2.RUNS:
        write_run(name)
