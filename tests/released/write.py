"""Writes the files that ``test_released.py`` loads, with whichever deeprl_tasks is on ``sys.path``.

Only version 0.1.0 (commit b0ef612) may write them. Copy ``tests/released`` into a checkout of it, and run::

    python -m tests.released.write [CASE ...]

Naming cases writes only their snapshots, and leaves the other files as they are.
"""

import json
import pickle
import shutil
import subprocess
import sys

import numpy as np

from deeprl_tasks import PolicyOutput, load_results
from tests.released.cases import CASES, FILES, described, pool_of, transition

STEPS_PAST_THE_END = 5


def write_json(name, content, folder=FILES):
    """One entry a line."""
    lines = ",\n".join(json.dumps(entry) for entry in content)
    (folder / name).write_text(f"[\n{lines}\n]\n")


def write_snapshot(name, case, folder=FILES, with_captures=False):
    with case.pool(seed=3) as pool:
        pool.reset()
        finished = case.before(pool) or []
        pool.save(folder / f"{name}.snapshot")
        for task, capture in enumerate(pool.capture() if with_captures else ()):
            (folder / f"{name}-{task}.capture").write_bytes(capture)
        steps, end = [], None
        while end is None or len(steps) < end + STEPS_PAST_THE_END:
            actions = pool.sample_actions()
            result = transition(pool, actions, finished)
            given = {"finished": finished, "actions": actions.tolist(), "dtype": str(actions.dtype)}
            steps.append({**given, "result": result})
            finished = [] if pool.autoreset else np.flatnonzero(result["dones"]).tolist()
            if end is None and "episode" in result["infos"][0]:
                end = len(steps)
    write_json(f"{name}.json", steps, folder)


def write_pickles():
    def policy(states):
        return PolicyOutput((states[:, 2] < 0).astype(int), {"angle": states[:, 2]})

    with pool_of("CartPole-v1", 2, seed=3)() as pool:
        pool.reset()
        rollout = pool.rollout(policy, 20)
        while not (step := pool.step([1, 0]))[2].any():
            pass
    (FILES / "rollout.pickle").write_bytes(pickle.dumps(rollout))
    (FILES / "infos.pickle").write_bytes(pickle.dumps(step[3]))
    write_json("infos.json", described(list(step[3])))
    fields = ("states", "actions", "rewards", "dones", "truncated", "restarted", "extras", "next_states")
    content = {field: described(getattr(rollout, field)) for field in (*fields, "terminal_observations")}
    write_json("rollout.json", {**content, "episodes": described(rollout.episodes)}.items())


def shorten_record(folder):
    """The record describes the machine and lists every installed package. No reader needs that."""
    (path,) = folder.glob("run-*.json")
    record = json.loads(path.read_text())
    record["platform"] = "Linux"
    record["versions"] = {name: record["versions"][name] for name in ("python", "deeprl_tasks", "gymnasium")}
    path.write_text(json.dumps(record, indent=2) + "\n")


def write_run():
    shutil.rmtree(FILES / "run", ignore_errors=True)
    arguments = ["run", "CartPole-v1", "FrozenLake-v1", "-n", "2", "--episodes", "6", "--seed", "3"]
    command = [sys.executable, "-m", "deeprl_tasks", *arguments, "--processes", "0", "--log-dir", "run"]
    subprocess.run(command, cwd=FILES, check=True)
    shorten_record(FILES / "run")
    results = load_results(FILES / "run")
    columns = (results.games, results.returns, results.lengths, results.times)
    write_json("run.json", zip(*(np.asarray(column).tolist() for column in columns), strict=True))


if __name__ == "__main__":
    FILES.mkdir(exist_ok=True)
    for case in sys.argv[1:] or CASES:
        write_snapshot(case, CASES[case])
    if not sys.argv[1:]:
        write_pickles()
        write_run()
