"""``capture``, ``restore`` and ``clone``."""

import os
import signal
import sys

import gymnasium
import numpy as np
import pytest

from deeprl_tasks import NotReady, PixelAtari, SnapshotError, TaskError, load_results, make
from deeprl_tasks.normalizers import RescaleNormalizer, normalize
from tests.pool.conftest import on_transports


def actions_for(pool, steps):
    """The same actions for every task."""
    pool.action_space.seed(1)
    return [np.array([pool.action_space.sample()] * len(pool)) for _ in range(steps)]


def play(pool, steps):
    """For each task, everything that it returned."""
    played = [[] for _ in range(len(pool))]
    for actions in actions_for(pool, steps):
        states, rewards, dones, infos = pool.step(actions)
        for task, record in enumerate(played):
            episode = infos[task].get("episode", {})
            record.append(
                (states[task].tobytes(), rewards[task], dones[task], episode.get("r"), episode.get("l"))
            )
    return played


def warmed_up(pool, steps=15):
    pool.reset()
    for _ in range(steps):
        pool.step(pool.sample_actions())
    return pool


def identities(pool):
    return pool.apply(lambda task: id(task))


@on_transports("inline", "pipes", "ray")
@pytest.mark.parametrize("name", ["CartPole-v1", "LunarLander-v3"])
@pytest.mark.sweep
def test_clones_play_as_their_source_does_past_the_ends_of_episodes(make_pool, name):
    pool, untouched = (warmed_up(make_pool(name, 4, seed=0)) for _ in range(2))
    states = pool.clone(2)
    assert (states == untouched.latest_states()[2]).all()
    expected = play(untouched, 150)[2]
    assert any(done for _, _, done, _, _ in expected)
    assert play(pool, 150) == [expected] * 4


@pytest.mark.parametrize("name", ["Pendulum-v1", "Hopper-v5", "Pong", "procgen:coinrun"])
def test_a_task_with_a_state_of_its_own_is_restored_in_place(open_pool, name):
    pool = warmed_up(open_pool(name, 2, seed=0, processes=0))
    before, saved = identities(pool), pool.capture(0)
    expected = play(pool, 60)[0]
    pool.restore(saved[0])
    assert identities(pool) == before
    assert play(pool, 60) == [expected] * 2


@pytest.mark.parametrize("name", ["CartPole-v1", "LunarLander-v3"])
def test_a_capture_moves_to_a_pool_that_was_never_reset(open_pool, name):
    source = warmed_up(open_pool(name, 3, seed=0, processes=0))
    target = open_pool(name, 2, seed=5, processes=1)
    target.restore(source.capture([2, 0]))
    first, _, last = play(source, 120)
    assert play(target, 120) == [last, first]


@pytest.mark.parametrize(
    ("task_fn", "steps"),
    [("CartPole-v1", 60), ("LunarLander-v3", 30), (lambda: PixelAtari("Pong", sticky_actions=0.25), 60)],
    ids=["kernel", "replayed", "sticky"],
)
def test_with_a_seed_each_clone_draws_its_own_future_and_repeats_it(open_pool, task_fn, steps):
    pool = warmed_up(open_pool(task_fn, 2, seed=0, processes=0))
    saved = pool.capture(0)
    states = pool.restore(saved, seed=7)
    assert (states[0] == states[1]).all()
    futures = play(pool, steps)
    assert futures[0] != futures[1]
    pool.restore(saved, seed=7)
    assert play(pool, steps) == futures


@pytest.mark.parametrize("name", ["CartPole-v1", "LunarLander-v3"])
def test_clones_survive_a_snapshot_and_a_killed_worker(open_pool, name):
    pool = warmed_up(open_pool(name, 2, seed=0, processes=2, on_failure="resume", start_method="fork"))
    pool.clone(0, seed=3)
    play(pool, 5)
    loaded = open_pool(name, 2, processes=0)
    loaded.load_state_dict(pool.state_dict())
    os.kill(pool.pids[1], signal.SIGKILL)
    assert play(pool, 100) == play(loaded, 100)


@pytest.mark.parametrize(("target_has", "in_place"), [("gravity", True), ("force_mag", False), (None, True)])
def test_attributes_and_options_follow_and_the_targets_own_go(open_pool, target_has, in_place):
    pool = warmed_up(open_pool("CartPole-v1", 2, seed=0, processes=0), 2)
    pool.set_attr("gravity", 3.7, ids=0)
    pool.set_options({"low": 0.1, "high": 0.11}, ids=0)
    if target_has:
        pool.set_attr(target_has, 20.0, ids=1)
    before = identities(pool)
    pool.clone(0, 1)
    assert (identities(pool) == before) == in_place
    assert pool.get_attr("gravity") == [3.7, 3.7] and pool.get_attr("force_mag") == [10.0, 10.0]
    source, copy = play(pool, 80)
    assert source == copy
    assert (pool.reset() >= 0.1).all()


def test_the_abandoned_episode_is_not_logged_and_the_clones_is_whole(open_pool, tmp_path):
    pool = open_pool(lambda: make("Pendulum-v1", max_steps=10), 2, tmp_path, seed=0, processes=0)
    pool.reset()
    for _ in range(4):
        pool.step(np.zeros((1, 1)), ids=[0])
    pool.step(np.zeros((1, 1)), ids=[1])
    pool.clone(0, 1)
    play(pool, 6)
    results = load_results(tmp_path)
    assert results.lengths.tolist() == [10, 10] and results.returns[0] == results.returns[1]


def test_a_finished_task_is_restored_as_finished(open_pool):
    pool = open_pool(lambda: make("CartPole-v1", max_steps=1), 2, processes=0, autoreset=False)
    pool.reset()
    pool.step([0], ids=[0])
    pool.clone(0, 1)
    assert pool.finished == [0, 1]


def test_a_capture_of_another_kind_is_refused_and_nothing_moves(open_pool):
    pool, untouched = (warmed_up(open_pool("CartPole-v1", 2, seed=0, processes=0)) for _ in range(2))
    (other,) = warmed_up(open_pool("Acrobot-v1", 1, processes=0)).capture()
    with pytest.raises(SnapshotError, match=r"Task 1.*its name is 'CartPole-v1'.*'Acrobot-v1'"):
        pool.restore([pool.capture(1)[0], other])
    assert play(pool, 30) == play(untouched, 30)


def test_bad_captures_are_named(open_pool):
    pool = open_pool("CartPole-v1", 3, processes=0)
    with pytest.raises(NotReady, match="has not been reset"):
        pool.capture()
    (good,) = warmed_up(pool).capture(0)
    for saved, error, words in [
        (b"junk", SnapshotError, "bytes that capture"),
        (good[:-1], SnapshotError, "truncated or damaged"),
        (good[:25], SnapshotError, "truncated or damaged"),
        (good[:21] + b"\x09" + good[22:], SnapshotError, "version 9"),
        (pool.state_dict(), TypeError, "bytes that capture"),
        ([good, good], ValueError, "one capture or 3"),
    ]:
        with pytest.raises(error, match=words):
            pool.restore(saved)
    pool.step([0, 0, 0])


def test_a_normalised_pool_returns_normalised_states(open_pool):
    pool = warmed_up(open_pool("CartPole-v1", 2, seed=0, processes=0))
    view = normalize(pool, states=RescaleNormalizer(3.0))
    assert (view.clone(0) == view.latest_states()).all()
    assert (view.latest_states() != pool.latest_states()).any()


class OncePerProcess(gymnasium.Wrapper):
    """Like an emulator that can be open only once in a process."""

    def __init__(self, name="FrozenLake-v1"):
        if getattr(sys, "emulator_is_open", False):
            raise RuntimeError("the emulator is open already")
        sys.emulator_is_open = True
        super().__init__(gymnasium.make(name))

    def close(self):
        sys.emulator_is_open = False


@on_transports("pipes", "ray")
@pytest.mark.slow
def test_a_simulator_that_opens_once_per_process_loads_in_new_workers(make_pool, open_pool):
    pool = warmed_up(make_pool(OncePerProcess, 2, seed=0))
    saved, first_pids = pool.state_dict(), pool.pids
    expected = play(pool, 30)
    pool.load_state_dict(saved)
    assert pool.pids != first_pids

    other = warmed_up(open_pool(lambda: OncePerProcess("FrozenLake8x8-v1"), 2, processes=2)).state_dict()
    pids = pool.pids
    with pytest.raises(SnapshotError, match="does not come back"):
        pool.load_state_dict(other)
    assert pool.pids == pids
    assert play(pool, 30) == expected


def test_without_processes_such_a_simulator_says_why_it_cannot_load(open_pool):
    pool = warmed_up(open_pool(OncePerProcess, 1, processes=0))
    with pytest.raises(TaskError, match=r"(?s)open already.*only once in a process.*processes=0"):
        pool.load_state_dict(pool.state_dict())
    pool.step([0])
