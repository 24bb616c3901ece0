"""Failures and interrupts while a collector's workers play ahead."""

import random
import signal
import threading
import time

import numpy as np
import pytest

from deeprl_tasks import Actor, NotReady, PolicyOutput, TaskError, TaskTimeout, WorkerDied, load_results
from tests.pool.reliability.conftest import on_workers
from tests.pool.reliability.faulty import DIGEST, TIME, SavedWalk, Walk
from tests.pool.reliability.watching import kill, wait_until
from tests.pool.test_actors import fields


class Learner(Actor):
    """Its actions depend on its memory, the last rewards, its weights and its generator."""

    def __init__(self):
        self.weights, self.generator = np.zeros(1), np.random.default_rng()

    def start(self, observation_space, action_space):
        return {"steps": 0, "total": 0.0}

    def act(self, seen, memory):
        total = memory["total"] + seen.states[:, DIGEST] + seen.rewards + self.weights
        actions = (total + self.generator.integers(4, size=len(total))).astype(int) % 4
        return PolicyOutput(actions, memory), {"steps": memory["steps"] + 1, "total": total}


def train(pool, ahead, between=lambda place: None):
    learner, found = Learner(), []
    pool.reset()
    with pool.collect(learner, 40, ahead=ahead, info_keys=["time"]) as rollouts:
        for place in range(8):
            found.append(fields(rollout := next(rollouts)))
            learner.weights += rollout.rewards.sum()
            between(place)
    return found


@pytest.mark.parametrize(
    ("ahead", "env", "fault", "workers"),
    [
        (1, Walk, "raise", "inline"),
        (1, Walk, "kill", "spawn"),
        (1, SavedWalk, "sleep", "fork"),
        (3, Walk, "kill", "fork"),
        (3, SavedWalk, "raise", "fork"),
    ],
)
@pytest.mark.sweep(at_most=3)
def test_a_resumed_stream_is_the_undisturbed_one(walks, traps, tmp_path, ahead, env, fault, workers):
    settings = {"length": None, "info_keywords": ["key"]}
    expected = train(walks(env, log_dir=tmp_path / "calm", **settings), ahead)
    limit = 1 if fault == "sleep" else None
    pool = walks(env, log_dir=tmp_path / "pool", on_failure="resume", timeout=limit, **settings)
    # The second fault comes after the replay that follows the first.
    traps.set(1, "step", *["pass"] * 70, fault, *["pass"] * 55, fault)

    def between(place):
        # More than `ahead` places apart, so that the first victim has been replaced before the second kill.
        if place in (1, 5) and workers != "inline":
            kill(pool.pids[2])
        if place == 5:
            pool.state_dict()

    np.testing.assert_equal(train(pool, ahead, between), expected)
    assert not traps.left()
    found, calm = load_results(tmp_path / "pool"), load_results(tmp_path / "calm")
    np.testing.assert_equal((found.returns, found.columns), (calm.returns, calm.columns))


def test_a_policy_that_draws_from_the_global_generators_is_resumed_too(walks):
    def policy(states):
        return np.random.randint(4, size=len(states)) if random.random() < 0.2 else [0] * len(states)

    pool = walks(on_failure="resume")
    pool.reset()
    saved, expected = pool.state_dict(), [pool.rollout(policy, 20).actions for _ in range(3)]
    pool.load_state_dict(saved)
    for actions in expected:
        np.testing.assert_equal(pool.rollout(policy, 20).actions, actions)
        kill(pool.pids[0])


def test_tasks_that_draw_from_the_global_generators_get_what_they_would_under_step(walks):
    class Drawing(Walk):
        def observe(self):
            return super().observe() + np.random.randn() ** 2 + random.random()

    pool = walks(Drawing)
    pool.reset(seed=1)
    expected = [pool.step([0] * 4)[0] for _ in range(3)]
    pool.reset(seed=1)
    np.testing.assert_equal([pool.rollout(lambda states: [0, 0], 1).next_states for _ in range(3)], expected)


@on_workers("inline", "fork")
@pytest.mark.parametrize("ahead", [1, 3])
def test_a_restart_is_in_its_own_rollout_and_sets_the_memory_back(walks, traps, ahead):
    traps.set(3, "step", *["pass"] * 50, "raise")
    found = train(walks(length=1000, on_failure="restart"), ahead)
    assert [np.argwhere(each["restarted"][:, 3]).tolist() for each in found[:3]] == [[], [[0]], []]
    assert found[1]["memory"]["steps"].tolist() == [40] * 4
    for each in found:
        np.testing.assert_equal(each["extras"]["steps"], each["states"][:, :, TIME])


def test_a_task_that_was_restarted_between_two_calls_gets_the_first_memory(walks):
    pool = walks(length=1000, on_failure="restart")
    pool.reset()
    pool.rollout(Learner(), 5)
    kill(pool.pids[2])
    pool.get_attr("gain")
    saved = pool.state_dict()
    assert pool.rollout(Learner(), 3).extras["steps"][1:].tolist() == [[6, 6, 0, 0], [7, 7, 1, 1]]
    pool.load_state_dict(saved)
    assert pool.rollout(Learner(), 1).memory["steps"].tolist() == [5, 5, 0, 0]


@pytest.mark.parametrize(
    ("fault", "error", "workers"),
    [("raise", TaskError, "inline"), ("segfault", WorkerDied, "fork"), ("sleep", TaskTimeout, "fork")],
)
def test_an_error_comes_at_the_next_that_would_deliver_its_rollout(walks, traps, tmp_path, fault, error):
    pool = walks(length=2, log_dir=tmp_path / "log", timeout=1 if fault == "sleep" else None)
    pool.reset()
    traps.set(0, "step", "dawdle")
    traps.set(3, "step", *["pass"] * 9, fault)
    with pool.collect(Learner(), 4, ahead=3) as rollouts:
        assert [len(next(rollouts).episodes) for _ in range(2)] == [8, 8]
        with pytest.raises(error, match="Task 3"):
            next(rollouts)
        with pytest.raises(NotReady):
            next(rollouts)
        pool.reset()
    assert len(load_results(tmp_path / "log")) == len(pool.episode_results()) == 16
    assert pool.rollout(Learner(), 2).dones[1].all()


def test_a_long_time_in_the_learner_is_no_timeout(walks, traps):
    pool = walks(timeout=1)
    pool.reset()
    with pool.collect(Learner(), 3000) as rollouts:
        next(rollouts)
        time.sleep(1.5)
        assert not next(rollouts).restarted.any()


@pytest.mark.parametrize("ahead", [1, 2])
def test_ctrl_c_in_next_stops_the_workers_and_logs_nothing_unseen(walks, traps, tmp_path, ahead):
    pool = walks(length=2, log_dir=tmp_path / "log")
    pool.reset()
    pids, main = pool.pids, threading.get_ident()
    traps.set(0, "step", *["pass"] * 400, *["dawdle"] * 400)
    trap = traps.folder / "0.step"

    def interrupt():
        wait_until(lambda: delivered and len(trap.read_text().split()) < 398)
        signal.pthread_kill(main, signal.SIGINT)

    delivered, thread = [], threading.Thread(target=interrupt)
    thread.start()
    with pytest.raises(KeyboardInterrupt), pool.collect(Learner(), 400, ahead=ahead) as rollouts:
        for rollout in rollouts:
            delivered.append(rollout)
    thread.join()
    pool.reset()
    assert pool.pids == pids
    assert len(load_results(tmp_path / "log")) == len(delivered[0].episodes) == 800
