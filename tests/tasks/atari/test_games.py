"""Lives, games, monitors, rewards, seeds and arguments of a lone task."""

import gymnasium
import numpy as np
import pytest
from stable_baselines3.common import atari_wrappers as sb3
from stable_baselines3.common.monitor import Monitor

from deeprl_tasks import PixelAtari, RamAtari, load_results
from deeprl_tasks.tasks.registry import build_task
from tests.tasks.atari.playing import plain_env, play, play_to_done, random_actions


def frames_played(task):
    return task.env.ale.getEpisodeFrameNumber()


def test_only_an_unseeded_reset_after_a_lost_life_goes_on():
    task = RamAtari("Breakout", seed=0)

    def lives_after_reset(**seed):
        task.reset(**seed)
        return task.reset_info["lives"]

    assert lives_after_reset() == 5
    info = play_to_done(task)[3]
    assert (task.game_continues, info["TimeLimit.truncated"], "episode" in info) == (True, False, False)
    before = frames_played(task)
    assert lives_after_reset() == 4
    assert frames_played(task) - before == 12  # one no-op, FIRE and action 2; no random no-ops
    task.step(0)
    assert lives_after_reset() == 5
    play_to_done(task)
    assert lives_after_reset(seed=1) == 5
    play_to_done(task)
    task.abandon_game()
    assert lives_after_reset() == 5


def test_no_ops_are_from_one_to_the_maximum():
    task = RamAtari("Freeway", no_op=0)
    task.reset()
    without = frames_played(task)
    task = RamAtari("Freeway", no_op=3, seed=0)
    counts = set()
    for _ in range(20):
        task.reset()
        counts.add(frames_played(task) - without)
    assert counts == {1, 2, 3}


@pytest.mark.parametrize("logged", [True, False])
@pytest.mark.parametrize("max_frames", [108_000, 900])
@pytest.mark.sweep(at_most=1)
def test_episodes_are_whole_unclipped_games(tmp_path, logged, max_frames):
    env = plain_env("Qbert", max_num_frames_per_episode=max_frames)
    monitor = Monitor(sb3.MaxAndSkipEnv(sb3.NoopResetEnv(env)))
    oracle = sb3.FireResetEnv(sb3.EpisodicLifeEnv(monitor))
    task = PixelAtari("Qbert", 2, tmp_path if logged else None, clip_rewards=True, max_frames=max_frames)
    task.reset()
    oracle.reset(seed=2)
    episodes, dones, rewards = [], 0, set()
    for action in random_actions(task, 800):
        _, reward, done, info = task.step(action)
        assert info["reward"] == oracle.step(action)[1]
        rewards.add(reward)
        if "episode" in info:
            episodes.append((info["episode"]["r"], info["episode"]["l"]))
            assert info["TimeLimit.truncated"] == (max_frames == 900)
        if done:
            dones += 1
            task.reset()
            oracle.reset()
    assert rewards == {0.0, 1.0}
    assert dones > len(episodes) >= 2
    assert episodes == list(zip(monitor.episode_returns, monitor.episode_lengths, strict=True))
    assert task.episode_results().returns.tolist() == monitor.episode_returns
    if logged:
        results = load_results(tmp_path)
        assert list(zip(results.returns, results.lengths, strict=True)) == episodes


@pytest.mark.parametrize("frames_left", [2, 6, 10])  # in the no-op, in FIRE, in action 2
def test_a_game_that_ends_inside_a_reset_is_logged_and_a_new_one_starts(tmp_path, frames_left):
    scout = PixelAtari("Breakout", noop_max=0)
    first = scout.reset()
    start = frames_played(scout)
    play_to_done(scout)
    task = PixelAtari("Breakout", log_dir=tmp_path, noop_max=0, max_frames=frames_played(scout) + frames_left)
    task.reset()
    play_to_done(task)
    assert task.game_continues
    assert np.array_equal(task.reset(), first)
    assert (task.reset_info["lives"], frames_played(task)) == (5, start)
    assert load_results(tmp_path).lengths.tolist() == [task.reset_info["episode"]["l"]]
    assert not task.step(0)[2]


def test_a_limit_too_short_for_any_step_is_an_error_not_a_hang():
    with pytest.raises(RuntimeError, match="max_frames"):
        RamAtari("Pong", max_frames=5).reset()


def test_steps_before_the_start_and_past_the_end(tmp_path):
    task = RamAtari("Pong", log_dir=tmp_path, max_frames=100)
    for too_early in (lambda: task.step(0), task.render):
        with pytest.raises(gymnasium.error.ResetNeeded):
            too_early()
    task.reset()
    play_to_done(task)
    assert task.step(0)[1:3] == (0.0, True)
    assert len(load_results(tmp_path).returns) == 1


def test_a_monitor_attached_later_also_logs_games_not_lives(tmp_path):
    task = build_task(lambda: RamAtari("Breakout", seed=0), tmp_path)
    task.reset()
    while "episode" not in (info := play_to_done(task)[3]):
        task.reset()
    assert load_results(tmp_path).lengths.tolist() == [info["episode"]["l"]]


@pytest.mark.parametrize("name", ["ALE/Qbert-v5", "ALE/Tetris-v5", "ALE/Amidar-v5", "Breakout"])
def test_a_seeded_reset_does_not_depend_on_earlier_play(name):
    fresh, used = PixelAtari(name, seed=7), PixelAtari(name, seed=8)
    actions = random_actions(fresh, 150)
    expected = (fresh.reset().tobytes(), play(fresh, actions))
    assert (used.reset().tobytes(), play(used, actions)) != expected
    assert (used.reset(seed=7).tobytes(), play(used, actions)) == expected
    used.reset()
    used.seed(np.int64(7))
    assert (used.reset().tobytes(), play(used, actions)) == expected


def test_sticky_actions_overrides_the_name():
    def game(name, **options):
        task = RamAtari(name, seed=0, **options)
        task.reset()
        return play(task, random_actions(task, 50))

    assert game("ALE/Pong-v5", sticky_actions=False) == game("Pong")
    assert game("Pong", sticky_actions=True) == game("ALE/Pong-v5") != game("Pong")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"frame_skip": 0}, ValueError, "frame_skip"),
        ({"frame_skip": (2, 5)}, TypeError, "frame_skip"),
        ({"history_length": 0}, ValueError, "history_length"),
        ({"noop_max": -1}, ValueError, "noop_max"),
        ({"seed": "runs/pong"}, TypeError, "seed"),
        ({"max_frames": 0}, ValueError, "max_frames"),
        ({"frame_size": 161}, ValueError, "210, 160"),
        ({"frame_size": (84, 84, 1)}, ValueError, "frame_size"),
        ({"sticky_actions": 25}, ValueError, "probability"),
        ({"sticky_actions": "yes"}, TypeError, "probability"),
        ({"episode_life": "false"}, TypeError, "episode_life"),
        ({"mode": 9}, ValueError, "0, 1"),
        ({"difficulty": 9}, ValueError, "0, 1, 2, 3"),
        ({"scale_rewards": True}, ValueError, "AirRaid"),
        ({"scale_rewards": True, "clip_rewards": True}, ValueError, "Choose one"),
    ],
)
def test_bad_arguments_are_named_and_leave_no_file(tmp_path, options, error, words):
    with pytest.raises(error, match=words):
        PixelAtari("Pong", log_dir=tmp_path, **options)
    assert not list(tmp_path.iterdir())
