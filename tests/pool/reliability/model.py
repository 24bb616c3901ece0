"""What a pool of ``Walk`` tasks must return and log, worked out with no pool."""

import copy
import csv
import json
from collections import Counter
from pathlib import Path

import numpy as np

from tests.pool.reliability.faulty import KEY, Walk, key_from

#: The pool's ``info_keywords``, by which its monitor rows are told apart.
KEYWORDS = ("rank", "key")


def training_files(log_dir):
    """From the oldest to the newest. Each load starts another."""
    paths = sorted(Path(log_dir).glob("*.monitor.csv"), key=lambda path: path.stat().st_mtime_ns)
    return [path for path in paths if not json.loads(path.read_text().splitlines()[0][1:]).get("evaluation")]


class Model:
    def __init__(self, count):
        self.envs = [Walk(rank) for rank in range(count)]
        self.levels = [0] * count
        #: Tasks that a fault may have made start over. Any other must go on exactly.
        self.exposed = set()
        self.counts = Counter()
        self._returns = [0.0] * count
        self._rows = [[] for _ in range(count)]
        self._keys = set()

    def get_state(self):
        return copy.deepcopy((self.envs, self.levels, self._returns, self._keys))

    def set_state(self, state):
        self.envs, self.levels, self._returns, self._keys = state

    def check_reset(self, task, state, seed=None):
        if seed is not None:
            self._begin(task, key_from(seed), state)
        elif task in self.exposed:
            self._begin_afresh(task, state)
        else:
            self._begin(task, key_from(self.envs[task].key), state)

    def check_step(self, task, action, state, reward, done, info):
        """``info`` has what a step's info would. Returns the return and length of an episode that ended."""
        env = self.envs[task]
        self.counts["transitions"] += 1
        assert "garbage" not in info
        if info.get("restarted"):
            assert task in self.exposed, f"task {task} was restarted for no reason"
            assert (reward, done, info["TimeLimit.truncated"], "episode" in info) == (0, True, True, False)
            np.testing.assert_array_equal(info["terminal_observation"], env.observe())
            self.counts["restarts"] += 1
            self._begin_afresh(task, state)
            return
        expected, expected_reward, terminated, truncated, expected_info = env.step(action)
        assert (reward, done) == (expected_reward, terminated or truncated), f"task {task}"
        if "time" in info:  # a rollout has no infos
            assert expected_info.items() <= info.items()
        self._returns[task] += reward
        if not done:
            assert "episode" not in info
            np.testing.assert_array_equal(state, expected)
            return
        np.testing.assert_array_equal(info["terminal_observation"], expected)
        assert info["TimeLimit.truncated"] == truncated
        assert (info["episode"]["r"], info["episode"]["l"]) == (self._returns[task], env.time)
        self._rows[task].append((self._returns[task], env.time, env.key))
        self._begin(task, key_from(env.key), state)

    def check_result(self, tasks, actions, result):
        for task, action, state, reward, done, info in zip(tasks, actions, *result, strict=True):
            assert info.get("restarted") or "time" in info
            if done:
                assert info["reset_info"] == {"key": state[KEY]}
            self.check_step(task, action, state, reward, done, info)

    def check_rollout(self, rollout):
        terminal_states = iter(rollout.terminal_observations)
        episodes = {(episode["step"], episode["task"]): episode for episode in rollout.episodes}
        following = np.concatenate([rollout.states[1:], rollout.next_states[None]])
        for at in np.ndindex(rollout.dones.shape):
            task, done = at[1], rollout.dones[at]
            np.testing.assert_array_equal(rollout.states[at], self.envs[task].observe())
            info = {"restarted": rollout.restarted[at], "TimeLimit.truncated": rollout.truncated[at]}
            if done:
                info["terminal_observation"] = next(terminal_states)
            if at in episodes:
                info["episode"] = episodes[at]
            self.check_step(task, rollout.actions[at], following[at], rollout.rewards[at], done, info)

    def check_rows(self, log_dir):
        """Each task has a row for every episode that it was seen to finish, in order, and no other."""
        found = [[] for _ in self.envs]
        for path in training_files(log_dir):
            for row in csv.DictReader(path.read_text().splitlines()[1:]):
                found[int(row["rank"])].append((float(row["r"]), int(row["l"]), int(row["key"])))
        assert found == self._rows
        self.counts["rows"] = sum(map(len, found))

    def _begin_afresh(self, task, state):
        key = int(state[KEY])
        assert key not in self._keys, f"task {task} repeats an episode"
        self._begin(task, key, state)

    def _begin(self, task, key, state):
        self._keys.add(key)
        self._returns[task] = 0.0
        np.testing.assert_array_equal(state, self.envs[task].begin(key, self.levels[task]))
