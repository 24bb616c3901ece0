"""The path of one step: how short it is, and that its compiled and its Python form give the same."""

import gc
import logging
import os
import sys
import time
import tracemalloc
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import deeprl_tasks
from deeprl_tasks import NotReady, TaskError
from deeprl_tasks.pool.protocol import compiled
from tests.pool.conftest import on_transports
from tests.pool.oracle import assert_same

BOX = spaces.Box(-np.inf, np.inf, (2,), np.float32)
STATE = np.array([1, 2], np.float32)


class Scripted(gymnasium.Env):
    """Returns each of ``results`` three times."""

    action_space = spaces.Discrete(2)

    def __init__(self, results, space=BOX):
        self.observation_space, self.results, self.time = space, results, 0
        space.seed(0)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        state, reward, info = self.results[self.time // 3 % len(self.results)]
        self.time += 1
        return state, reward, self.time % 7 == 0, False, info


def described(value):
    """``value`` with the types of all its parts."""
    if isinstance(value, dict):
        return [(key, described(part)) for key, part in value.items() if key != "t"]
    if isinstance(value, tuple | list):
        return list(map(described, value))
    return type(value), str(getattr(value, "dtype", "")), repr(np.asarray(value).tolist())


def on_both_paths(open_pool, monkeypatch, results, space=BOX):
    outcomes = []
    for setting in ("1", "0"):
        monkeypatch.setenv(compiled.VARIABLE, setting)
        pool = open_pool(lambda: Scripted(results, space), 2, processes=0)
        pool.reset()
        try:
            steps = [pool.step(np.zeros(2, int)) for _ in range(3 * len(results))]
            outcomes.append(described([(*step[:3], list(step[3])) for step in steps]))
        except TaskError as error:
            outcomes.append(error.summary)
    assert outcomes[0] == outcomes[1]
    return outcomes[0]


def test_the_extension_is_built():
    assert compiled.step_path() == "compiled"


def test_both_paths_give_the_same_results_with_the_same_types(open_pool, monkeypatch):
    states = [STATE, STATE.astype(float), np.array([np.inf, np.nan]), np.arange(4, dtype="f")[::2], [3, 4]]
    states += [STATE.astype(">f4"), STATE.astype(np.int8)]
    rewards = [1.5, 2, True, np.float32(0.1), np.float64(0.2), np.int64(3), np.array([4.0]), 2**70]
    infos = [
        None,
        {"a": 1, "b": 0.5, "c": True},
        {"a": 2**63, "b": 0.5, "c": False},
        {"b": 0.5, "a": 1, "c": True},
        {"a": np.int8(-1), "b": np.float32(0.1), "c": np.True_},
        {"a": np.uint32(2**32 - 1), "b": np.float64("nan"), "c": np.False_},
        {"a": "text", 1: 2},
        {str(key): key for key in range(40)},
    ]
    results = [(each, 0.0, {}) for each in states] + [(STATE, each, {}) for each in rewards]
    played = on_both_paths(open_pool, monkeypatch, results + [(STATE, 0.0, each) for each in infos])
    assert len(played) == 3 * (len(results) + len(infos))


def test_both_paths_copy_nested_states_alike(open_pool, monkeypatch):
    space = spaces.Dict(arm=spaces.Tuple([BOX, spaces.Discrete(9)]), goal=BOX)
    states = [{"arm": (STATE, 3), "goal": -STATE}, {"goal": STATE, "arm": [-STATE, np.int64(4)]}]
    assert len(on_both_paths(open_pool, monkeypatch, [(each, 0.0, {}) for each in states], space)) == 6


@pytest.mark.parametrize(
    ("state", "reward", "words"),
    [
        (np.zeros(3, np.float32), 0.0, "shape (3,)"),
        (np.array([1e300, 0]), 0.0, "to fit float32"),
        (5, 0.0, "shape ()"),
        (STATE, "one", "one number as the reward"),
    ],
)
def test_both_paths_refuse_a_misfit_in_the_same_words(open_pool, monkeypatch, state, reward, words):
    assert words in on_both_paths(open_pool, monkeypatch, [(STATE, 0.0, {}), (state, reward, {})])


def test_numeric_infos_come_as_an_array_of_their_own_type(make_pool):
    pool = make_pool(lambda: Scripted([(STATE, 0.0, {"cost": np.float32(0.5), "lives": 3})]), 3)
    pool.reset()
    infos = pool.step([0, 0, 0])[3]
    assert described(infos.array("cost")) == described(np.full(3, 0.5, np.float32))
    assert infos.array("lives").tolist() == [3, 3, 3]


def test_the_pools_own_keys_are_always_there_for_array(open_pool):
    pool = open_pool("FrozenLake-v1", 2, processes=0)
    pool.reset()
    infos = pool.step([0, 0])[3]
    for key in ("restarted", "TimeLimit.truncated"):
        assert infos.array(key).tolist() == [False, False]
    for key in ("episode", "reset_info", "game"):
        assert infos.array(key).tolist() == [None, None]
    assert np.isnan(infos.array("terminal_observation")).all()


def test_a_step_and_an_episodes_end_run_in_at_most_eleven_files(open_pool):
    pool = open_pool("CartPole-v1", 2, processes=0, kernels=False)
    pool.reset()
    actions, package, files = np.ones(2, int), str(Path(deeprl_tasks.__file__).parent), set()
    for _ in range(60):
        pool.step(actions)
    gc.collect()  # or the finalizers of earlier tests' pools and tasks could count
    sys.setprofile(lambda frame, event, argument: files.add(frame.f_code.co_filename))
    try:
        ends = sum(pool.step(actions)[2].sum() for _ in range(30))
    finally:
        sys.setprofile(None)
    assert ends
    assert 5 <= len({file for file in files if file.startswith(package)}) <= 11


@pytest.mark.parametrize("processes", [0, 1])
def test_steps_leak_neither_references_nor_memory(open_pool, processes):
    info, reward = {"cost": 0.125}, 0.375
    pool = open_pool(lambda: Scripted([(STATE, reward, info)]), 2, processes=processes, on_failure="restart")
    pool.reset()
    actions, ids = np.zeros(2, int), [1, 0]

    def usage(steps):
        for step in range(steps):
            pool.step(actions, ids if step % 2 else None)
        pool.reset()
        gc.collect()
        return tracemalloc.get_traced_memory()[0], [
            sys.getrefcount(each) for each in (STATE, info, reward, actions)
        ]

    tracemalloc.start()
    try:
        (memory, references), (later_memory, later_references) = usage(1023), usage(8191)
    finally:
        tracemalloc.stop()
    assert np.less_equal(later_references, references).all()  # earlier tests may let go of theirs meanwhile
    assert (
        later_memory - memory < 8191 * 24
    )  # the log of episodes takes 9 bytes a step; any object takes more


def test_without_the_extension_a_pool_says_so_once(open_pool, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "deeprl_tasks.pool.protocol.compiled._compiled", None)
    with caplog.at_level(logging.WARNING):
        pools = [open_pool("FrozenLake-v1", 2, seed=0, processes=processes) for processes in (0, 1)]
    assert caplog.text.count("without its C extension") == 1
    first, second = ((pool.reset().tolist(), pool.step([1, 2])[0].tolist()) for pool in pools)
    assert first == second


@on_transports("inline", "pipes")
def test_a_fork_of_the_caller_cannot_step(make_pool):
    pool = make_pool("FrozenLake-v1", 2)
    pool.reset()
    if (pid := os.fork()) == 0:
        try:
            pool.step([0, 0])
        except NotReady:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    pool.step([0, 0])


class FiveLives(Scripted):
    def __init__(self):
        super().__init__([])
        self.was_real_done = True

    def reset(self, *, seed=None, options=None):
        self.lives = 5 if self.was_real_done else self.lives
        return STATE, {}

    def step(self, action):
        self.lives -= 1
        self.was_real_done = not self.lives
        return STATE, 1.0, True, False, {}


def test_lost_lives_do_not_count_against_the_episodes_that_are_kept(open_pool):
    pool = open_pool(FiveLives, 50, processes=0)
    pool.reset()
    for _ in range(1100):
        pool.step(np.zeros(50, int))
    assert pool.episode_results().lengths.tolist() == [5] * 10_000


@on_transports("python", "sockets")
def test_no_reply_is_lost_if_a_step_through_the_pipes_is_slow_in_one_worker(make_pool):
    class Uneven(gymnasium.Wrapper):
        def step(self, action):
            time.sleep(0.12 * action)  # longer than the caller waits before it divides the step
            return self.env.step(action)

    pool, twin = (
        make_pool(lambda: Uneven(gymnasium.make("CartPole-v1")), 2, seed=0, **each)
        for each in ({}, {"processes": 0})
    )
    assert_same(pool.reset(), twin.reset())
    for actions in np.array([[0, 0], [0, 1], [0, 0], [1, 0], [0, 0]]):
        assert_same(pool.step(actions)[:3], twin.step(actions)[:3])
