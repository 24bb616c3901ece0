"""Shared by the Atari tests: the oracle, and ways to play."""

import ale_py
import gymnasium
import numpy as np

gymnasium.register_envs(ale_py)


def plain_env(game, **options):
    """ale-py's own env, one frame a step."""
    options.setdefault("repeat_action_probability", 0.0)
    return gymnasium.make(f"ALE/{game}-v5", frameskip=1, disable_env_checker=True, **options)


def random_actions(task, count, seed=0):
    return np.random.default_rng(seed).integers(task.action_dim, size=count).tolist()


def play(task, actions):
    """All that an agent would see, resets included, in a form that `==` compares."""
    seen = []
    for action in actions:
        state, reward, done, info = task.step(action)
        episode = info.pop("episode", {})
        seen.append((state.tobytes(), reward, done, info, episode.get("r"), episode.get("l")))
        if done:
            seen.append(task.reset().tobytes())
    return seen


def play_to_done(task, action=0):
    """Hold one action until `done`; returns that step."""
    while not (step := task.step(action))[2]:
        pass
    return step
