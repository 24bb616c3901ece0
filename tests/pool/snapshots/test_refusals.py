"""What cannot come back exactly is an error that says why, and that harms nothing."""

import os
import signal

import gymnasium
import numpy as np
import pytest

from deeprl_tasks import ClassicalControl, NotReady, ParallelizedTask, PixelAtari, SnapshotError
from deeprl_tasks.pool.caller.snapshots import codec, files
from tests.pool.snapshots.envs import HiddenCounter, Unrepeatable, Walk
from tests.pool.snapshots.runs import play
from tests.pool.snapshots.test_exact import inline


def snapshot_of(task_fn, count=2, steps=120):
    with inline(task_fn, count, seed=0) as pool:
        pool.reset()
        play(pool, steps)
        return pool.state_dict()


def one_bad_task(rank):
    return type("Walk", (Unrepeatable if rank == 1 else Walk,), {})(end_chance=0.0)


def heavy_cartpole():
    task = ClassicalControl()
    task.env.unwrapped.gravity = 20.0
    return task


def test_a_task_that_does_not_repeat_is_named_and_the_pool_is_as_it_was(make_pool):
    snapshot = snapshot_of(one_bad_task)
    pool = make_pool(one_bad_task, 2, seed=9)
    with inline(one_bad_task, seed=9) as untouched:
        pool.reset()
        untouched.reset()
        with pytest.raises(SnapshotError, match=r"Task 1 \(Walk\).*another state") as caught:
            pool.load_state_dict(snapshot)
        assert caught.value.index == 1
        actions = pool.sample_actions()
        np.testing.assert_array_equal(pool.step(actions)[0][0], untouched.step(actions)[0][0])


def test_state_that_shows_only_in_rewards_is_caught():
    with inline(HiddenCounter, 1, seed=0) as pool, pytest.raises(SnapshotError, match="return"):
        for _ in range(5):
            pool.reset()
        play(pool, 3)
        pool.load_state_dict(pool.state_dict())


def test_without_strict_such_tasks_start_anew_and_are_named(caplog):
    with inline(one_bad_task, seed=0) as pool, inline(one_bad_task) as other:
        pool.reset()
        pool.set_attr("drift", 0.5)
        play(pool, 9)
        saved_states = pool.step(pool.sample_actions())[0]
        states = other.load_state_dict(pool.state_dict(), strict=False)
        np.testing.assert_array_equal(states[0], saved_states[0])
        assert np.abs(states[1]).max() < 10
        assert [info.get("restarted", False) for info in other.reset_infos] == [False, True]
        assert "Task 1 (Walk) starts anew" in caplog.text
        assert other.get_attr("drift") == [0.5, 0.5]
        actions = pool.sample_actions()
        np.testing.assert_array_equal(other.step(actions)[0][0], pool.step(actions)[0][0])


@pytest.mark.parametrize(
    ("saved", "loading", "cause"),
    [
        ("CartPole-v1", "Acrobot-v1", "name"),
        (lambda: ClassicalControl(max_steps=50), lambda: ClassicalControl(max_steps=60), "time limit"),
        (ClassicalControl, heavy_cartpole, "gravity"),
        (
            lambda: gymnasium.make("LunarLander-v3"),
            lambda: gymnasium.make("LunarLander-v3", gravity=-5.0),
            "gravity",
        ),
        (lambda: PixelAtari("Pong"), lambda: PixelAtari("Pong", frame_skip=2), "frame_skip"),
        (Walk, lambda: gymnasium.wrappers.NormalizeReward(Walk()), "layers"),
    ],
)
def test_a_snapshot_of_other_tasks_or_options_is_refused(saved, loading, cause):
    with inline(loading, 1) as pool:
        with pytest.raises(SnapshotError, match=f"Task 0 .*{cause}"):
            pool.load_state_dict(snapshot_of(saved, 1, steps=3))
        pool.reset()
        play(pool, 2)


def test_another_number_of_tasks_is_refused():
    with inline(Walk, 3) as pool, pytest.raises(SnapshotError, match="num_workers=2"):
        pool.load_state_dict(snapshot_of(Walk))


def test_a_changed_version_is_given_as_a_likely_cause(monkeypatch):
    snapshot = snapshot_of(one_bad_task)
    monkeypatch.setattr(gymnasium, "__version__", "99.0")
    with inline(one_bad_task) as pool, pytest.raises(SnapshotError, match=r"gymnasium from .* to 99\.0"):
        pool.load_state_dict(snapshot)


@pytest.mark.sweep(at_most=2)
def test_save_keeps_the_old_file_if_the_new_one_would_not_load(make_pool, tmp_path):
    pool, path = make_pool(one_bad_task, 2, seed=0), tmp_path / "pool.snapshot"
    first_states, pids = pool.reset(), pool.pids
    pool.save(path)
    play(pool, 3)
    with pytest.raises(SnapshotError, match=r"(?s)Task 1 .*another state.*Nothing was written"):
        pool.save(path)
    assert pool.pids == pids
    play(pool, 3)
    pool.save(tmp_path / "anyway", strict=False)
    np.testing.assert_array_equal(pool.load(path), first_states)
    pool.load(tmp_path / "anyway", strict=False)


def test_save_refuses_what_is_too_large_to_load(monkeypatch, tmp_path):
    monkeypatch.setenv(files.LIMIT_VARIABLE, "1")
    with inline(Walk, 1) as pool, pytest.raises(SnapshotError, match=files.LIMIT_VARIABLE):
        pool.set_attr("drift", np.zeros(2**18))
        pool.save(tmp_path / "pool.snapshot")
    assert not list(tmp_path.iterdir())


def test_a_value_that_is_not_data_is_refused_when_saving():
    with inline(Walk) as pool:
        pool.reset()
        pool.set_attr("add_drift", lambda more: None, ids=[1])
        with pytest.raises(SnapshotError, match=r"Task 1 .*function"):
            pool.state_dict()
        play(pool, 2)


def test_pending_tasks_cannot_be_saved():
    with inline(Walk) as pool:
        pool.reset()
        pool.send(pool.sample_actions())
        with pytest.raises(NotReady, match="recv"):
            pool.state_dict()


def test_a_snapshot_cannot_reach_special_attributes():
    tree = files.unseal(snapshot_of(Walk, 1), "")
    task = codec.decode(tree["tasks"][0])
    task["changes"].append(("call", "__setattr__", (("name", "changed"), {})))
    tree["tasks"][0] = codec.encode(task)
    with inline(Walk, 1) as pool, pytest.raises(SnapshotError, match="special attribute"):
        pool.load_state_dict(files.seal(tree))


def test_a_task_that_was_restarted_while_saving_says_so_after_the_load():
    with ParallelizedTask("FrozenLake-v1", 1, processes=1, on_failure="restart") as pool:
        pool.reset()
        os.kill(pool.pids[0], signal.SIGKILL)
        snapshot = pool.state_dict()
    with ParallelizedTask("FrozenLake-v1", 1, processes=0) as other:
        other.load_state_dict(snapshot)
        assert other.reset_infos[0]["restarted"]
