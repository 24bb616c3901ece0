"""Episode statistics and files in a pool."""

import json
import signal
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeReward, RecordEpisodeStatistics, TransformReward

from deeprl_tasks import BaseTask, GymTask, load_results
from tests.pool.conftest import on_transports
from tests.pool.envs import Counter, EpisodicLife, Lives, Scripted
from tests.pool.scripts import run_script


def play(pool, steps):
    """The (return, length) of each episode that the infos report."""
    pool.reset()
    infos = [info for _ in range(steps) for info in pool.step([0] * len(pool))[3]]
    return [(info["episode"]["r"], info["episode"]["l"]) for info in infos if "episode" in info]


def rows(folder):
    results = load_results(folder)
    return list(zip(results.returns, results.lengths, strict=True))


def monitored_inside(wrap, env_fn=Counter):
    """A user's task that calls ``set_monitor``, and then puts ``wrap`` around the env."""

    class Task(BaseTask):
        def __init__(self, log_dir):
            BaseTask.__init__(self)
            self.env = wrap(self.set_monitor(env_fn(), log_dir))

    return Task


def test_the_parent_writes_one_file_that_sb3_reads(make_pool, tmp_path):
    from stable_baselines3.common.monitor import load_results as sb3_results

    folder = tmp_path / "not yet" / "there"
    pool = make_pool(lambda log_dir, rank: GymTask(Counter(1 + rank % 2 * 2), log_dir), 8, folder)
    episodes = play(pool, 6)
    assert sorted(episodes) == [(1, 1)] * 24 + [(3, 3)] * 8
    (file,) = folder.iterdir()
    header, columns, *_ = file.read_text().splitlines()
    assert (json.loads(header[1:])["env_id"], columns) == ("Counter", "r,l,t,global_step")
    assert rows(folder) == episodes
    frame = sb3_results(str(folder))
    assert sorted(zip(frame.r, frame.l, strict=True)) == sorted(episodes)


@on_transports("inline", "fork")
@pytest.mark.parametrize("autoreset", [True, False])
@pytest.mark.parametrize(
    "task_fn", [Counter, lambda log_dir: GymTask(Counter(), log_dir)], ids=["env", "task"]
)
def test_only_whole_episodes_are_logged(make_pool, tmp_path, task_fn, autoreset):
    pool = make_pool(task_fn, 2, tmp_path, autoreset=autoreset)
    pool.reset()
    pool.step([0, 0])
    pool.reset(0)
    for _ in range(8):
        dones = pool.step([0, 0])[2]
        if not autoreset:
            pool.reset(dones)
    pool.close()
    assert rows(tmp_path) == [(3, 3)] * 5


@on_transports("inline", "fork")
def test_an_episode_is_logged_when_recv_delivers_it(make_pool, tmp_path):
    pool = make_pool(partial(Counter, 1), 2, tmp_path)
    pool.reset()
    pool.send([0], ids=[0])
    pool.step([0], ids=[1])
    assert len(rows(tmp_path)) == 1
    pool.recv()
    assert len(rows(tmp_path)) == 2


def test_a_second_run_overwrites_nothing(open_pool, tmp_path):
    play(open_pool(partial(Counter, 1), 2, tmp_path, processes=0), 1)
    (first,) = tmp_path.iterdir()
    content = first.read_bytes()
    play(open_pool(partial(Counter, 2), 2, tmp_path, processes=0), 2)
    assert first.read_bytes() == content
    assert rows(tmp_path) == [(1, 1), (1, 1), (2, 2), (2, 2)]


def test_returned_episodes_outlive_a_killed_parent(tmp_path):
    source = """
        import os, signal
        from deeprl_tasks import ParallelizedTask
        from tests.pool.envs import Counter

        pool = ParallelizedTask(Counter, 4, "logs", processes=2, start_method="fork")
        pool.reset()
        for _ in range(9):
            pool.step([0] * 4)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    run_script(tmp_path, source, status=-signal.SIGKILL)
    assert rows(tmp_path / "logs") == [(3, 3)] * 12


@pytest.mark.slow
def test_1024_monitored_tasks_need_few_descriptors(tmp_path):
    source = """
        import resource
        from deeprl_tasks import GymTask, ParallelizedTask
        from tests.pool.envs import Counter

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        task_fn = lambda log_dir, rank: GymTask(Counter(), f"{log_dir}/{rank}" if rank % 2 else log_dir)
        with ParallelizedTask(task_fn, 1024, "logs", processes=2) as pool:
            pool.reset()
            for _ in range(3):
                pool.step([0] * 1024)
    """
    run_script(tmp_path, source)
    assert rows(tmp_path / "logs") == [(3, 3)] * 512
    assert len(list(tmp_path.glob("logs/*/*.csv"))) == 512
    assert rows(tmp_path / "logs" / "1023") == [(3, 3)]


def test_info_keywords_add_columns(make_pool, tmp_path):
    pool = make_pool(partial(Scripted, 1), 3, tmp_path, info_keywords=("level", "note"))
    notes = ['=SUM(1), "quoted"\nline', "é"]
    pool.set_attr("info", {"level": np.int32(4), "note": notes[0], "other": 1}, ids=[0])
    pool.set_attr("info", {"note": notes[1]}, ids=[1])
    pool.set_attr("info", {"level": 2.5, "note": "last"}, ids=[2])
    pool.reset()
    pool.step([0, 0, 0], ids=[2, 0, 1])
    pool.rollout(lambda states: [0] * len(states), 1)
    columns = load_results(tmp_path).columns
    assert list(columns) == ["level", "note"]
    np.testing.assert_array_equal(columns["level"], [2.5, 4, np.nan, 4, np.nan, 2.5])
    assert columns["note"].tolist() == ["last", *notes, *notes, "last"]


@on_transports("inline", "fork")
@pytest.mark.parametrize(
    "task_fn",
    [
        lambda: NormalizeReward(RecordEpisodeStatistics(Counter())),
        lambda log_dir: GymTask(NormalizeReward(RecordEpisodeStatistics(Counter())), log_dir),
        monitored_inside(lambda env: TransformReward(env, lambda reward: reward / 10)),
    ],
    ids=["env", "task", "set_monitor"],
)
def test_statistics_from_inside_reward_scaling_win(make_pool, tmp_path, task_fn):
    pool = make_pool(task_fn, 2, tmp_path)
    assert play(pool, 6) == rows(tmp_path) == [(3, 3)] * 4
    assert 1 not in pool.step([0, 0])[1]


def test_a_monitor_inside_reward_scaling_also_wins_at_an_outer_time_limit(open_pool, tmp_path):
    task_fn = monitored_inside(lambda env: gymnasium.wrappers.TimeLimit(TransformReward(env, np.negative), 2))
    assert play(open_pool(task_fn, 1, tmp_path, processes=0), 4) == rows(tmp_path) == [(2, 2)] * 2


@on_transports("inline", "fork")
@pytest.mark.parametrize(
    "task_fn",
    [
        lambda: EpisodicLife(Lives()),
        lambda: EpisodicLife(RecordEpisodeStatistics(Lives())),
        lambda log_dir: GymTask(EpisodicLife(Lives()), log_dir),
        monitored_inside(EpisodicLife, Lives),
    ],
    ids=["env", "statistics", "task", "set_monitor"],
)
def test_a_lost_life_ends_no_episode(make_pool, tmp_path, task_fn):
    pool = make_pool(task_fn, 2, tmp_path)
    assert play(pool, 14) == rows(tmp_path) == [(6, 6)] * 4
    assert play(pool, 6) == [(6, 6)] * 2


def test_without_autoreset_the_caller_chooses_between_a_life_and_a_game(open_pool):
    pool = open_pool(lambda: EpisodicLife(Lives()), 2, processes=0, autoreset=False)
    assert play(pool, 2) == []
    assert (pool.reset(0, new_game=False)[1], pool.reset(1)[1]) == (2, 0)


def test_sb3s_own_wrappers_count_whole_games(open_pool, tmp_path):
    from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
    from stable_baselines3.common.monitor import Monitor

    pool = open_pool(lambda: EpisodicLifeEnv(Monitor(Lives())), 1, tmp_path, processes=0)
    # Each reset after a lost life takes a step, which only the inner monitor sees.
    assert play(pool, 8) == rows(tmp_path) == [(6, 6)] * 2


def test_a_foreign_monitor_that_writes_to_log_dir_is_not_doubled(open_pool, tmp_path):
    from stable_baselines3.common.monitor import Monitor

    pool = open_pool(lambda log_dir, rank: Monitor(Counter(), f"{log_dir}/{rank}"), 2, tmp_path, processes=0)
    assert play(pool, 3) == rows(tmp_path) == [(3, 3)] * 2


def test_a_tasks_own_folder_is_written_without_a_log_dir(open_pool, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert play(open_pool(Counter, 2, processes=0), 3) and not list(tmp_path.iterdir())
    pool = open_pool(lambda: GymTask(Counter(), "mine"), 2, processes=0)
    monkeypatch.chdir(tmp_path / "mine")
    assert play(pool, 3) == rows(tmp_path / "mine") == [(3, 3)] * 2


def test_a_log_dir_that_is_a_file_is_an_error_at_start(open_pool, tmp_path):
    (tmp_path / "taken").write_text("kept")
    with pytest.raises(OSError, match="log_dir"):
        open_pool(Counter, 2, tmp_path / "taken", processes=0)
    assert (tmp_path / "taken").read_text() == "kept"
