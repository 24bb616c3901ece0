"""The pipeline against Stable-Baselines3's wrappers on ale-py's own env."""

import numpy as np
import pytest
from stable_baselines3.common import atari_wrappers as sb3

from deeprl_tasks import PixelAtari, RamAtari
from tests.tasks.atari.playing import plain_env, random_actions

GAMES = (
    *("AirRaid", "Carnival", "Pong", "Breakout", "Qbert", "Assault"),
    *("BeamRider", "Riverraid", "SpaceInvaders", "MsPacman", "Freeway", "Phoenix"),
)


def compare(task, oracle, steps, seed=3):
    """Play both. Returns the differences between their newest frames, and what the game brought."""
    differences, events = [], set()

    def note(state, frame):
        differences.append(np.abs(state[-1].astype(int) - frame[..., 0]))

    note(task.reset(seed=seed), oracle.reset(seed=seed)[0])
    for action in random_actions(task, steps):
        state, reward, done, info = task.step(action)
        frame, expected_reward, terminated, truncated, expected_info = oracle.step(action)
        assert (reward, done) == (expected_reward, terminated or truncated)
        assert info["lives"] == expected_info["lives"]
        if reward:
            events.add("reward")
        # When a game ends inside a skip, SB3 returns screens of the step before.
        if "episode" not in info:
            note(state, frame)
        if done:
            assert info["TimeLimit.truncated"] == (not terminated)
            events.add("game" if "episode" in info else "life")
            note(task.reset(), oracle.reset()[0])
    return np.array(differences), events


@pytest.mark.parametrize("game", GAMES)
@pytest.mark.sweep(at_most=4)
def test_frames_rewards_and_dones_are_the_same(game):
    oracle = sb3.AtariWrapper(plain_env(game), clip_reward=False)
    differences, events = compare(PixelAtari(game), oracle, 600)
    assert differences.max() <= 1
    assert (differences == 0).mean() >= 0.999
    assert events or game == "Freeway"  # where a random chicken never arrives


@pytest.mark.parametrize(
    ("ours", "wrapper", "env"),
    [
        ({"clip_rewards": True, "noop_max": 0}, {"clip_reward": True, "noop_max": 0}, {}),
        ({"frame_skip": 1, "max_frames": 150}, {"frame_skip": 1}, {"max_num_frames_per_episode": 150}),
        ({"frame_skip": 7, "episode_life": False}, {"frame_skip": 7, "terminal_on_life_loss": False}, {}),
        ({"frame_size": 64, "full_action_space": True}, {"screen_size": 64}, {"full_action_space": True}),
        ({"mode": 4, "difficulty": 1}, {}, {"mode": 4, "difficulty": 1}),
        ({"sticky_actions": 0.6}, {}, {"repeat_action_probability": 0.6}),
    ],
)
@pytest.mark.sweep(at_most=3)
def test_options_mean_the_same(ours, wrapper, env):
    oracle = sb3.AtariWrapper(plain_env("SpaceInvaders", **env), **{"clip_reward": False, **wrapper})
    differences, events = compare(PixelAtari("SpaceInvaders", **ours), oracle, 400)
    assert differences.max() <= 1
    assert (differences == 0).mean() >= 0.999
    assert events


def test_v5_sticks_on_the_same_frames_as_ale_across_games():
    oracle = sb3.AtariWrapper(plain_env("Breakout", repeat_action_probability=0.25), clip_reward=False)
    differences, events = compare(PixelAtari("ALE/Breakout-v5"), oracle, 600)
    assert differences.max() <= 1
    assert {"life", "game"} <= events


def test_ram_is_that_of_the_last_frame():
    env = plain_env("Breakout", obs_type="ram")
    oracle = sb3.FireResetEnv(sb3.EpisodicLifeEnv(sb3.MaxAndSkipEnv(sb3.NoopResetEnv(env, 9), 3)))
    task = RamAtari("Breakout-ramNoFrameskip-v4", 9, 3)
    oracle.reset(seed=5)
    assert (task.reset(seed=5) == env.unwrapped.ale.getRAM()).all()
    games = 0
    for action in random_actions(task, 600):
        state, reward, done, info = task.step(action)
        assert (reward, done) == oracle.step(action)[1:3]
        assert (state == env.unwrapped.ale.getRAM()).all()
        games += "episode" in info
        if done:
            oracle.reset()
            assert (task.reset() == env.unwrapped.ale.getRAM()).all()
    assert games
