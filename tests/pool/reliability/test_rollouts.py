"""Failure modes and timeouts hold inside a rollout."""

import dataclasses
import os

import numpy as np
import pytest

from deeprl_tasks import NotReady, PolicyOutput, TaskError, TaskTimeout, WorkerDied, load_results
from tests.pool.reliability.conftest import on_workers
from tests.pool.reliability.faulty import DIGEST, TIME, Walk, segfault, sleep_for_ever
from tests.pool.reliability.watching import kill


def by_digest(states):
    return states[:, DIGEST].astype(int) % 4


class Moody:
    """A policy with a generator and a memory."""

    def __init__(self):
        self.generator, self.memory = np.random.default_rng(), 0

    def __call__(self, states):
        self.memory = self.memory + states[:, DIGEST]
        return PolicyOutput(self.generator.integers(4, size=len(states)), {"memory": self.memory})


def check_same_rollout(pool, twin, policy, steps):
    found, expected = (dataclasses.asdict(each.rollout(policy, steps)) for each in (pool, twin))
    for episode in (*found["episodes"], *expected["episodes"]):
        del episode["t"]
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize(
    ("fault", "error", "workers"),
    [
        ("raise", TaskError, "inline"),
        ("misfit", TaskError, "fork"),
        ("segfault", WorkerDied, "fork"),
        ("sleep", TaskTimeout, "fork"),
    ],
)
def test_a_failure_names_the_task_and_logs_nothing_unseen(walks, traps, tmp_path, fault, error):
    pool = walks(length=2, log_dir=tmp_path / "log", timeout=1 if fault == "sleep" else None)
    pool.reset()
    traps.set(3, "step", *["pass"] * 5, fault)
    with pytest.raises(error, match="Task 3"):
        pool.rollout(by_digest, 10)
    with pytest.raises(NotReady):
        pool.rollout(by_digest, 10)
    pool.reset()
    assert pool.rollout(by_digest, 4).states[:, 3, TIME].tolist() == [0, 1, 0, 1]
    assert len(load_results(tmp_path / "log")) == 8


def test_the_timeout_is_per_step(walks, traps):
    pool = walks(timeout=1.4)
    pool.reset()
    traps.set(0, "step", *["dawdle"] * 5)
    assert pool.rollout(by_digest, 5).next_states[0, TIME] == 5


@pytest.mark.parametrize(
    ("fault", "lost", "workers"),
    [("raise", [0, 1, 2, 3], "inline"), ("raise", [2, 3], "fork"), ("kill", [2, 3], "spawn")],
)
def test_a_restart_ends_the_episodes_at_the_first_step(walks, traps, tmp_path, fault, lost):
    pool = walks(length=4, on_failure="restart", log_dir=tmp_path / "log")
    first = pool.reset()
    traps.set(3, "step", *["pass"] * 5, fault)
    rollout = pool.rollout(by_digest, 10)

    assert np.argwhere(rollout.restarted).tolist() == [[0, task] for task in lost]
    assert rollout.truncated[0, lost].all()
    assert not rollout.rewards[0, lost].any()
    np.testing.assert_array_equal(rollout.states[0], first)
    np.testing.assert_array_equal(rollout.terminal_observations[: len(lost)], first[lost])
    assert rollout.states[:, 3, TIME].tolist() == [0, 0, 1, 2, 3, 0, 1, 2, 3, 0]
    assert load_results(tmp_path / "log").lengths.tolist() == [4] * len(rollout.episodes) == [4] * 8
    assert traps.events() == ([f"closed {task}" for task in lost] if fault == "raise" else [])


@on_workers("inline", "fork")
def test_a_task_that_keeps_failing_is_given_up(walks, traps):
    pool = walks(on_failure="restart", max_restarts=2)
    pool.reset()
    traps.set(1, "step", *["raise"] * 3)
    with pytest.raises(TaskError, match=r"(?s)Task 1 .*Giving up"):
        pool.rollout(by_digest, 10)


@pytest.mark.parametrize(
    ("fault", "workers"), [("raise", "inline"), ("raise", "fork"), ("kill", "fork"), ("sleep", "fork")]
)
@pytest.mark.sweep(at_most=3)
def test_a_resumed_rollout_is_the_undisturbed_one(walks, open_pool, traps, tmp_path, workers, fault):
    limit = 1 if fault == "sleep" else None
    pool = walks(length=None, on_failure="resume", log_dir=tmp_path / "pool", timeout=limit)
    layout = {"processes": 0} if workers == "inline" else {"processes": 2, "start_method": "fork"}
    twin = open_pool(lambda rank: Walk(rank), 4, tmp_path / "twin", seed=0, **layout)
    np.testing.assert_equal(pool.reset(), twin.reset())
    # The second fault comes while the rollout is being played again.
    traps.set(1, "step", *["pass"] * 20, fault, *["pass"] * 30, fault)
    for steps in (60, 500, 20):
        check_same_rollout(pool, twin, Moody(), steps)
        if workers != "inline":
            kill(pool.pids[2])
    assert not traps.left()
    found, expected = load_results(tmp_path / "pool"), load_results(tmp_path / "twin")
    assert sorted(found.returns) == sorted(expected.returns)


@on_workers("spawn")
def test_a_resumed_torch_policy_draws_the_same_actions(walks, traps):
    import torch

    def policy(states):
        return torch.randint(4, (len(states),))

    pool, generator = walks(on_failure="resume", processes=1), torch.get_rng_state()
    pool.reset()
    snapshot = pool.state_dict()
    expected = pool.rollout(policy, 20)
    pool.load_state_dict(snapshot)
    traps.set(1, "step", *["pass"] * 10, "raise")
    np.testing.assert_array_equal(pool.rollout(policy, 20).actions, expected.actions)
    assert not traps.left()
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("mode", ["raise", "restart", "resume"])
@pytest.mark.parametrize("policy", [lambda states: 1 // 0, lambda states: [9] * len(states)])
@pytest.mark.sweep
def test_a_policy_that_fails_is_raised_in_every_mode(walks, traps, mode, policy):
    pool = walks(on_failure=mode)
    for dead in (False, mode != "raise"):
        pool.reset()
        if dead:
            kill(pool.pids[0])
            kill(pool.pids[2])
        with pytest.raises(TaskError, match="policy"):
            pool.rollout(policy, 3)


@pytest.mark.parametrize(
    ("mode", "fault", "error"),
    [
        ("raise", sleep_for_ever, TaskTimeout),
        ("resume", sleep_for_ever, TaskTimeout),
        ("restart", segfault, WorkerDied),
        ("resume", segfault, WorkerDied),
    ],
)
@pytest.mark.sweep(at_most=2)
def test_a_policy_that_hangs_or_crashes_spares_the_caller(walks, mode, fault, error):
    caller = os.getpid()

    def policy(states):
        return by_digest(states) if os.getpid() == caller else fault()

    pool = walks(on_failure=mode, timeout=1 if fault is sleep_for_ever else None, processes=1)
    pool.reset()
    with pytest.raises(error, match=fault.__name__):
        pool.rollout(policy, 3)
    pool.reset()
    assert pool.rollout(by_digest, 3).next_states[:, TIME].tolist() == [3] * 4
