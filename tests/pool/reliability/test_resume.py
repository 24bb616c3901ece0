"""With ``on_failure="resume"`` the caller sees an unbroken run."""

import itertools
import os
import time

import numpy as np
import pytest
from gymnasium import spaces

from deeprl_tasks import TaskError, WorkerDied, load_results
from deeprl_tasks.pool.caller import checkpoints
from tests.pool.reliability.faulty import KEY, TIME, SavedWalk, Walk
from tests.pool.reliability.watching import kill

ACTIONS = [0, 1, 2, 3]


def check_same_step(pool, twin, actions):
    """Step both, and compare all but the episodes' times."""
    found, expected = pool.step(actions), twin.step(actions)
    for info in (*found[3], *expected[3]):
        info.get("episode", {}).pop("t", None)
    np.testing.assert_equal((*found[:3], list(found[3])), (*expected[:3], list(expected[3])))


@pytest.fixture
def twins(walks, open_pool):
    """Opens and resets a pool that resumes, and one like it that nothing disturbs."""

    def open_twins(env=Walk, length=None, **settings):
        pool = walks(env, length, on_failure="resume", **settings)
        shared = {key: settings[key] for key in settings.keys() & {"autoreset"}}
        twin = open_pool(lambda rank: env(rank, None, length), 4, processes=0, seed=0, **shared)
        np.testing.assert_equal(pool.reset(), twin.reset())
        return pool, twin

    return open_twins


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("CartPole-v1", {}),
        ("CartPole-v1", {"kernels": False}),
        ("LunarLander-v3", {}),
        ("Breakout", {}),
    ],
)
@pytest.mark.slow
def test_a_sigkill_every_few_hundred_steps_leaves_no_trace(open_pool, tmp_path, name, settings):
    pool = open_pool(name, 2, tmp_path / "pool", processes=2, seed=3, on_failure="resume", **settings)
    twin = open_pool(name, 2, tmp_path / "twin", processes=0, seed=3, **settings)
    np.testing.assert_equal(pool.reset(), twin.reset())
    for step in range(1, 800):
        if step % 300 == 0:  # before and after the first checkpoint
            kill(pool.pids[step // 300 % 2])
        check_same_step(pool, twin, twin.sample_actions())
    found, expected = load_results(tmp_path / "pool"), load_results(tmp_path / "twin")
    assert len(expected) > 2
    assert found.returns.tolist() == expected.returns.tolist()
    assert found.lengths.tolist() == expected.lengths.tolist()


@pytest.mark.parametrize("env", [Walk, SavedWalk])
@pytest.mark.parametrize(
    ("place", "fault", "workers"),
    [
        ("step", "raise", "inline"),
        ("reset", "raise", "fork"),
        ("step", "misfit", "fork"),
        ("reset", "segfault", "fork"),
        ("step", "native", "fork"),
    ],
)
@pytest.mark.sweep
def test_the_step_completes_with_every_change_in_place(twins, traps, caplog, env, place, fault):
    pool, twin = twins(env, timeout=1 if fault == "native" else None)
    for step in range(60):
        for each in (pool, twin) if step % 7 == 0 else ():
            each.set_attr("gain", step)
            each.call_lasting("raise_gain", 2, ids=[1])
            each.set_options({"level": step})
            each.reset(0, seed=step or None)
        if step == 30:
            traps.set(1, place, fault)
        check_same_step(pool, twin, ACTIONS)
    assert sum("Resumed it" in message for message in caplog.messages) == 1


def test_resumptions_are_not_charged_as_restarts(twins):
    pool, twin = twins(length=100, max_restarts=0)
    for _ in range(6):
        kill(pool.pids[0])
        check_same_step(pool, twin, ACTIONS)


@pytest.mark.parametrize(("place", "fault"), [("build", "raise"), ("build", "kill"), ("restore", "kill")])
def test_a_second_failure_on_the_way_back_leaves_no_trace(twins, traps, place, fault):
    pool, twin = twins(SavedWalk)
    for _ in range(510):
        check_same_step(pool, twin, ACTIONS)
    traps.set(1, "step", "raise")
    traps.set(1, place, fault)
    for _ in range(10):
        check_same_step(pool, twin, ACTIONS)
    assert not traps.left()


class Deadly(Walk):
    """Task 1 dies at the third step of its first episode, however often it gets there."""

    doomed = None

    def step(self, action):
        if (self.rank, self.time, self.key) == (1, 2, self.doomed):
            os._exit(3)
        return super().step(action)


class Unrepeatable(Walk):
    def step(self, action):
        self.digest += os.getpid() * (self.rank == 1)
        return super().step(action)


@pytest.mark.parametrize("env", [Deadly, Unrepeatable])
def test_a_task_that_cannot_go_on_is_restarted_and_its_neighbour_is_not(walks, caplog, env):
    pool = walks(env, on_failure="resume")
    first = pool.reset()
    pool.set_attr("doomed", first[1, KEY])
    pool.step(ACTIONS)
    before = pool.step(ACTIONS)[0]
    if env is Unrepeatable:
        kill(pool.pids[0])
    states, _, dones, infos = pool.step(ACTIONS)
    assert [info.get("restarted", False) for info in infos] == dones.tolist() == [False, True, False, False]
    assert states[:, TIME].tolist() == [3, 0, 3, 3]
    np.testing.assert_array_equal(infos[1]["terminal_observation"], before[1])
    assert ("cannot be resumed" if env is Unrepeatable else "Restarting it") in caplog.text


def test_a_restarted_task_is_resumed_the_next_time(walks):
    pool = walks(Deadly, on_failure="resume")
    pool.set_attr("doomed", pool.reset()[1, KEY])
    before = [pool.step(ACTIONS) for _ in range(4)][-1][0]
    kill(pool.pids[0])
    states, _, dones, _ = pool.step(ACTIONS)
    assert not dones.any()
    assert states[:, [KEY, TIME]].tolist() == (before[:, [KEY, TIME]] + [0, 1]).tolist()


def test_a_task_that_always_fails_is_given_up(walks):
    class Broken(Walk):
        def step(self, action):
            raise ZeroDivisionError

    pool = walks(Broken, on_failure="resume", max_restarts=2)
    pool.reset()
    with pytest.raises(TaskError, match="Giving up"):
        for _ in range(3):
            pool.step(ACTIONS)


def test_what_a_call_changed_in_a_native_state_survives(twins, traps):
    pool, twin = twins(SavedWalk)
    for fault in ("pass", "kill"):  # the second ends the worker before it has saved the change
        traps.set(1, "save", fault)
        for each in (pool, twin):
            each.call("raise_gain", 5)
        kill(pool.pids[0])
        check_same_step(pool, twin, ACTIONS)
        assert pool.get_attr("gain") == twin.get_attr("gain")


def test_a_slow_env_repeats_little_more_than_its_episode(open_pool, traps):
    class Paid(Walk):
        def step(self, action):
            traps.note("step")
            time.sleep(0.02)
            return super().step(action)

    pool = open_pool(lambda: Paid(0, length=3), 1, processes=1, on_failure="resume", start_method="fork")
    pool.reset()
    for _ in range(100):
        pool.step([0])
    kill(pool.pids[0])
    assert pool.step([0])[0][0, TIME] == 2
    assert len(traps.events()) < 101 + 60


def test_a_call_that_always_kills_its_worker_fails_alone(twins, traps):
    pool, twin = twins()
    traps.set(1, "call", "kill", "kill")
    with pytest.raises(WorkerDied, match="Task 1"):
        pool.call("poke")
    check_same_step(pool, twin, ACTIONS)


def test_a_get_state_that_crashes_does_not_cost_a_worker_each_step(twins, traps):
    pool, twin = twins(SavedWalk)
    traps.set(1, "save", *["segfault"] * 50)
    pids = set()
    for _ in range(540):
        check_same_step(pool, twin, ACTIONS)
        pids.add(pool.pids[0])
    assert len(pids) == 3


def test_finished_tasks_stay_finished_without_autoreset(twins):
    pool, twin = twins(length=1, autoreset=False)
    check_same_step(pool, twin, ACTIONS)
    kill(pool.pids[0])
    np.testing.assert_equal(pool.reset(), twin.reset())
    check_same_step(pool, twin, ACTIONS)


def test_a_terminal_text_waits_for_recv(walks, traps):
    class Wordy(Walk):
        observation_space = spaces.Text(40, charset="0123456789 ")

        def observe(self):
            return f"{self.key} {self.time}"

    pool = walks(Wordy, length=1, on_failure="resume")
    first = pool.reset()
    pool.send([0], ids=[0])
    traps.set(1, "step", "pass", "kill")
    for _ in range(2):
        pool.step([0], ids=[1])
    assert pool.recv()[1][3][0]["terminal_observation"] == f"{first[0][:-1]}1"


def test_a_loaded_snapshot_is_resumed_from(twins):
    pool, twin = twins()
    for _ in range(25):
        twin.step(ACTIONS)
    snapshot = twin.state_dict()
    kill(pool.pids[0])
    pool.load_state_dict(snapshot)
    for step, task in zip(range(9), itertools.cycle([0, 2])):
        if step % 3 == 0:
            kill(pool.pids[task])
        check_same_step(pool, twin, ACTIONS)


def test_tasks_can_be_resumed_after_an_error_and_a_reset(walks):
    pool = walks(length=None, on_failure="resume")
    pool.reset()
    calls = iter(range(40))
    with pytest.raises(TaskError, match="policy"):
        pool.rollout(lambda states: [1 // (next(calls) < 30)] * len(states), 40)
    pool.reset()
    kill(pool.pids[0])
    assert pool.step(ACTIONS)[0][:, TIME].tolist() == [1] * 4


def test_a_rollout_whose_actions_change_precision_is_resumed_and_saved(open_pool):
    def policy(states):
        return np.full((len(states), 2), 0.3, np.float32 if int(abs(states[0, 1]) * 1e5) % 2 else np.float64)

    pool = open_pool("LunarLanderContinuous-v3", 1, seed=0, processes=1, on_failure="resume")
    pool.reset()
    precisions = {policy(states).dtype for states in pool.rollout(policy, 60).states}
    assert len(precisions) == 2
    pool.load_state_dict(pool.state_dict())
    pool.rollout(policy, 5)
    kill(pool.pids[0])
    assert "restarted" not in pool.step(np.zeros((1, 2)))[3][0]


@pytest.mark.parametrize("autoreset", [True, False])
def test_a_change_of_autoreset_holds_if_a_worker_dies_in_the_next_checkpoint(
    walks, traps, monkeypatch, autoreset
):
    monkeypatch.setattr(checkpoints, "_SPACING", 0)
    pool = walks(SavedWalk, length=2, on_failure="resume", autoreset=not autoreset)
    pool.reset()
    traps.set(0, "save", "kill")
    pool.autoreset = autoreset
    assert not traps.left()
    pool.step(ACTIONS)
    assert pool.step(ACTIONS)[0][:, TIME].tolist() == [0 if autoreset else 2] * 4
