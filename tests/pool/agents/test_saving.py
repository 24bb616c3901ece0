"""Snapshots, clones, restarts and resuming of multi-agent tasks."""

from functools import partial

import numpy as np
import pytest

from deeprl_tasks import MultiTask, ParallelizedTask, SnapshotError, load_results
from tests.pool.agents.by_hand import legal_actions, play_beside
from tests.pool.agents.envs import KAZ, REAL, Relay, SavedRelay, UnevenRelay, real, spread, two_games
from tests.tasks.contract import same


def played(tasks, steps):
    """All that the caller sees, but for the times."""
    generator, states, seen = np.random.default_rng(0), tasks.latest_states(), []
    for _ in range(steps):
        seen.append((states, tasks.acting, tasks.global_states))
        states, rewards, dones, infos = tasks.step(legal_actions(tasks, states, generator))
        for own in (each for info in infos for each in (info, *info["agents"].values())):
            own.get("episode", {}).pop("t", None)
        seen.append((rewards, dones, list(infos)))
    return seen


def replayed_games():
    return MultiTask({"pole": "CartPole-v1", "lander": "LunarLander-v3"})


OTHERS = {
    # These two keep something from one episode to the next: a timer, and a seed.
    "zombie timer": (real(KAZ, max_cycles=7, spawn_delay=5), 8),
    "multiwalker": (real("pettingzoo.sisl.multiwalker.multiwalker", max_cycles=6), 8),
    "relay": (Relay, 6),
    "saved relay": (SavedRelay, 6),
    "uneven relay": (UnevenRelay, 6),
    "two games": (two_games, 55),
    "replayed games": (replayed_games, 150),
}


@pytest.mark.parametrize("name", REAL | OTHERS)
def test_a_snapshot_from_a_later_episode_goes_on_exactly_in_a_new_pool(name, tmp_path):
    build, steps = (REAL | OTHERS)[name]
    pool = partial(ParallelizedTask, build, 1, processes=0, global_state="relay" in name)
    with pool(seed=1) as tasks, pool(tmp_path) as other:
        tasks.reset()
        played(tasks, steps)
        assert len(tasks.episode_results())
        tasks.save(tmp_path / "saved")
        other.load(tmp_path / "saved")
        assert same(played(tasks, steps), played(other, steps))


@pytest.mark.parametrize("build", [SavedRelay, Relay])
def test_a_clone_has_the_originals_agents_and_returns(build):
    with ParallelizedTask(build, 2, processes=0, seed=0) as tasks:
        tasks.reset()
        for _ in range(2):
            tasks.step([[3, 2, 1]], [0])
        assert not tasks.clone(0, [1])[0, 0].any()
        assert tasks.acting.tolist() == [[False, True, True]] * 2
        states, _, _, infos = [tasks.step(np.ones((2, 3), int)) for _ in range(2)][-1]
    assert same(states[0], states[1])
    assert infos[0]["episode"] == infos[1]["episode"]
    assert infos[1]["episode"]["r/a"] == pytest.approx(6.3)


@pytest.mark.parametrize("build", [spread, lambda: MultiTask({"a": "Pendulum-v1", "b": "Taxi"})])
def test_clones_with_seeds_part_ways(build):
    with ParallelizedTask(build, 2, processes=0, seed=0) as tasks:
        tasks.reset()
        tasks.clone(0, seed=5)
        assert not same(tasks.reset(0), tasks.reset(1))


@pytest.mark.parametrize(
    ("saved", "other", "message"),
    [
        (spread, real("mpe2.simple_spread_v4", max_cycles=7), "max_cycles"),
        (lambda: MultiTask({"a": "CartPole-v1"}), lambda: MultiTask({"a": "CartPole-v0"}), "a's name"),
    ],
)
def test_a_capture_of_another_game_is_refused(saved, other, message):
    with ParallelizedTask(saved, 1, processes=0) as tasks, ParallelizedTask(other, 1, processes=0) as target:
        tasks.reset()
        with pytest.raises(SnapshotError, match=message):
            target.restore(tasks.capture())


@pytest.mark.parametrize("env", [Relay, SavedRelay])
def test_a_killed_worker_resumes_unnoticed(env, tmp_path):
    (fault := tmp_path / "fault").touch()
    options = {"processes": 1, "on_failure": "resume", "global_state": True}
    with ParallelizedTask(partial(env, str(fault)), 2, tmp_path, **options) as tasks:
        assert play_beside(tasks, env, 9) == (4, 4)
    assert not fault.exists()
    assert len(load_results(tmp_path).columns["r/b"]) == 4


def test_a_restart_cuts_short_the_agents_that_were_playing(tmp_path):
    (fault := tmp_path / "fault").touch()
    with ParallelizedTask(partial(Relay, str(fault)), 1, on_failure="restart") as tasks:
        tasks.reset()
        before = [tasks.step([[1, 1, 1]]) for _ in range(2)][-1][0]
        states, rewards, dones, (info,) = tasks.step([[1, 1, 1]])
        assert tasks.acting.tolist() == [[True, False, True]]
    assert (states[0, :, 0].tolist(), rewards.tolist(), dones.tolist()) == ([1, 0, 1], [[0, 0, 0]], [True])
    assert info["restarted"]
    assert (info["terminated"].tolist(), info["truncated"].tolist()) == ([False] * 3, [False, True, True])
    assert same(info["terminal_observation"], before[0])
    assert same(info["agents"]["b"]["terminal_observation"], before[0, 1])
    assert info["agents"]["a"] == {}
