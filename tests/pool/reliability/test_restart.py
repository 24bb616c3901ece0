"""``on_failure="restart"`` rebuilds what was lost, and says so."""

import numpy as np
import pytest

from deeprl_tasks import TaskError, WorkerDied, load_results
from tests.pool.reliability.conftest import on_workers
from tests.pool.reliability.faulty import KEY, LEVEL, TIME, key_from
from tests.pool.reliability.watching import kill, wait_until

ACTIONS = [0, 1, 2, 3]


def restarted(infos):
    return [position for position, info in enumerate(infos) if info.get("restarted")]


@pytest.mark.parametrize(
    ("fault", "lost", "workers"),
    [
        ("raise", [3], "inline"),
        ("misfit", [3], "inline"),
        ("raise", [3], "fork"),
        ("segfault", [2, 3], "fork"),
        ("sleep", [2, 3], "fork"),
        ("kill", [2, 3], "spawn"),
    ],
)
def test_lost_tasks_end_truncated_and_the_others_go_on(walks, traps, caplog, fault, lost):
    pool = walks(on_failure="restart", timeout=1 if fault == "sleep" else None)
    pool.reset()
    before, pids = pool.step(ACTIONS)[0], pool.pids
    traps.set(3, "step", fault)
    states, rewards, dones, infos = pool.step(ACTIONS)

    assert restarted(infos) == dones.nonzero()[0].tolist() == lost
    assert states[:, TIME].tolist() == [0 if task in lost else 2 for task in range(4)]
    for task in lost:
        assert (rewards[task], infos[task]["TimeLimit.truncated"]) == (0, True)
        assert "episode" not in infos[task]
        assert infos[task]["reset_info"] == pool.reset_infos[task] == {"key": states[task, KEY]}
        np.testing.assert_array_equal(infos[task]["terminal_observation"], before[task])
    assert pool.pids[0] == pids[0]
    assert (pool.pids[3] == pids[3]) == (lost == [3])
    (message,) = [message for message in caplog.messages if "Restarting" in message]
    assert message.startswith("Task 3 (Walk)")
    assert not pool.step(ACTIONS)[2].any()


def test_the_last_good_state_is_intact_though_views_were_overwritten(walks, traps):
    pool = walks(on_failure="restart", copy=False)
    before = pool.reset().copy()
    traps.set(1, "step", "kill")  # task 0 has written its next state by then
    np.testing.assert_array_equal(pool.step(ACTIONS)[3][0]["terminal_observation"], before[0])


def test_seeds_after_restarts_are_fresh_and_reproducible(walks, traps):
    def keys(seed):
        pool = walks(on_failure="restart", seed=seed)
        seen = pool.reset()[:, KEY].tolist()
        for _ in range(2):
            traps.set(1, "step", "kill")
            seen += pool.step(ACTIONS)[0][:2, KEY].tolist()
        return seen

    first = keys(0)
    assert first == keys(0)
    assert len({*first, *keys(1), *map(key_from, map(int, first))}) == 3 * len(first)


@pytest.mark.parametrize(("fault", "workers"), [("raise", "inline"), ("kill", "fork"), ("kill", "spawn")])
def test_a_curriculum_does_not_revert(walks, traps, fault):
    pool = walks(on_failure="restart")
    pool.reset(options={"level": 2})
    pool.set_options({"level": 5}, ids=[1])
    pool.set_attr("gain", 4)
    pool.set_attr("gain", 10, ids=[1])
    pool.call_lasting("raise_gain", 1)
    pool.call("raise_gain", 100, ids=[1])
    for _ in range(2):
        traps.set(1, "step", fault)
        assert pool.step(ACTIONS)[0][:, LEVEL].tolist() == [2, 5, 2, 2]
        assert pool.get_attr("gain") == [5, 111, 5, 5]


@pytest.mark.parametrize(("fault", "workers"), [("raise", "inline"), ("exit", "fork")])
@pytest.mark.parametrize("allowed", [0, 2])
def test_it_gives_up_with_the_cause(walks, traps, fault, allowed):
    pool = walks(on_failure="restart", max_restarts=allowed)
    pool.reset()
    traps.set(1, "step", *[fault] * (allowed + 1))
    for _ in range(allowed):
        assert 1 in restarted(pool.step(ACTIONS)[3])
    with pytest.raises(TaskError, match=rf"(?s)Task 1 .*(sprung|code 7).*max_restarts={allowed}"):
        pool.step(ACTIONS)
    pool.reset()
    assert pool.step(ACTIONS)[0][:, TIME].tolist() == [1] * 4


@pytest.mark.parametrize("place", ["build", "reset"])
@pytest.mark.parametrize("fault", ["raise", "kill"])
def test_failures_during_a_restart_count_too(walks, traps, place, fault):
    pool = walks(on_failure="restart", max_restarts=3)
    pool.reset()
    traps.set(1, "step", "raise")
    traps.set(1, place, fault, fault)
    assert restarted(pool.step(ACTIONS)[3]) == ([0, 1] if fault == "kill" else [1])
    traps.set(3, "step", "raise")
    traps.set(3, place, *[fault] * 3)
    with pytest.raises(TaskError, match=r"(?s)Task 3 .*Giving up"):
        pool.step(ACTIONS)


def test_a_finished_episode_clears_the_count(walks, traps):
    pool = walks(length=2, on_failure="restart", max_restarts=1)
    pool.reset()
    traps.set(1, "step", *["kill", "pass", "pass"] * 3)
    assert sum(1 in restarted(pool.step(ACTIONS)[3]) for _ in range(9)) == 3


def test_only_the_culprit_is_charged(walks, traps):
    pool = walks(on_failure="restart", max_restarts=1, processes=1)
    pool.reset()
    for task in range(4):
        traps.set(task, "step", "kill")
        assert restarted(pool.step(ACTIONS)[3]) == [0, 1, 2, 3]


def test_monitor_files_hold_no_half_episode(walks, traps, tmp_path):
    pool = walks(length=5, on_failure="restart", log_dir=tmp_path / "log")
    pool.reset()
    traps.set(1, "step", *["pass"] * 4, "kill", *["pass"] * 7, "raise")
    infos = [info for _ in range(20) for info in pool.step(ACTIONS)[3]]
    returns = [info["episode"]["r"] for info in infos if "episode" in info]
    results = load_results(tmp_path / "log")
    assert results.lengths.tolist() == [5] * (3 + 2 + 4 + 4)
    assert results.returns.tolist() == returns


def test_a_reset_that_loses_its_worker_still_plays_its_seed(walks, traps):
    pool = walks(on_failure="restart")
    before = pool.reset()
    traps.set(1, "reset", "kill")
    assert pool.reset(1, seed=77)[KEY] == key_from(77)
    infos = pool.step(ACTIONS)[3]
    assert restarted(infos) == [0]
    np.testing.assert_array_equal(infos[0]["terminal_observation"], before[0])


def test_a_result_that_is_lost_before_recv_is_never_half_delivered(walks, traps):
    pool = walks(on_failure="restart")
    before = pool.reset()
    pool.send([1], ids=[0])
    traps.set(1, "step", "kill")
    assert restarted(pool.step([1], ids=[1])[3]) == [0]
    _, (states, rewards, dones, infos) = pool.recv()
    assert (states[0, TIME], rewards[0], dones[0], infos[0]["restarted"]) == (0, 0, True, True)
    np.testing.assert_array_equal(infos[0]["terminal_observation"], before[0])


def test_steps_that_are_queued_behind_a_crash_are_answered(walks, traps):
    pool = walks(on_failure="restart", processes=1)
    pool.reset()
    traps.set(0, "step", "kill")
    for task in range(3):
        pool.send([1], ids=[task])
    wait_until(lambda: not traps.left())
    assert restarted(pool.recv()[1][3]) == [0, 1, 2]
    assert restarted(pool.step(ACTIONS)[3]) == [3]


def test_a_call_that_kills_its_worker_fails_and_the_pool_goes_on(walks, traps):
    pool = walks(on_failure="restart")
    pool.reset()
    traps.set(3, "call", "segfault")
    with pytest.raises(WorkerDied, match="Task 3"):
        pool.call("poke")
    assert restarted(pool.step(ACTIONS)[3]) == [2, 3]


def test_a_call_that_finds_a_dead_worker_is_made_on_the_new_one(walks):
    pool = walks(on_failure="restart")
    pool.reset()
    kill(pool.pids[0])
    pool.set_attr("gain", 2)
    assert pool.get_attr("gain") == [2] * 4
    assert restarted(pool.step(ACTIONS)[3]) == [0, 1]


@on_workers("inline", "fork")
def test_without_autoreset_the_caller_resets(walks, traps):
    pool = walks(on_failure="restart", autoreset=False)
    before = pool.reset()
    traps.set(1, "step", "raise")
    states, _, dones, infos = pool.step(ACTIONS)
    assert restarted(infos) == dones.nonzero()[0].tolist() == [1]
    np.testing.assert_array_equal(states[1], before[1])
    assert pool.reset(1)[KEY] != before[1, KEY]
    assert pool.step(ACTIONS)[0][:, TIME].tolist() == [2, 1, 2, 2]


def test_autoreset_may_be_turned_on_before_the_restart_is_heard_of(walks):
    pool = walks(on_failure="restart", autoreset=False)
    before = pool.reset()
    kill(pool.pids[0])
    pool.call("poke")
    pool.autoreset = True
    states, _, _, infos = pool.step(ACTIONS)
    assert restarted(infos) == [0, 1]
    assert states[0, KEY] != before[0, KEY]
    assert pool.step(ACTIONS)[0][0, [KEY, TIME]].tolist() == [states[0, KEY], 1]


def test_a_kernel_is_restarted_as_a_kernel(open_pool):
    pool = open_pool("CartPole-v1", 4, processes=2, on_failure="restart", seed=0)
    pool.reset()
    kill(pool.pids[0])
    assert restarted(pool.step([0] * 4)[3]) == [0, 1]
    assert pool.paths == ["kernel"] * 4


def test_a_task_whose_reset_is_lost_with_a_neighbours_second_failure_is_reset_again(walks, traps):
    pool = walks(on_failure="restart")
    traps.set(1, "reset", "raise", "kill")
    first = pool.reset()
    states, _, dones, _ = pool.step([0] * 4)
    assert not dones.any() and (states[:, KEY] == first[:, KEY]).all() and states[:, KEY].all()
