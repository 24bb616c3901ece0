"""Envs as training scripts build them: under their libraries' wrappers, or with code of the user's own."""

import enum

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.envs.box2d import LunarLander
from gymnasium.envs.classic_control import CartPoleEnv

ACTION_REPEAT = 2


def cleanrl_discrete(env_id):
    return wrappers.RecordEpisodeStatistics(gym.make(env_id))


def cleanrl_continuous(env_id):
    env = wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(gym.make(env_id)))
    env = wrappers.NormalizeObservation(wrappers.ClipAction(env))
    env = wrappers.TransformObservation(env, lambda state: np.clip(state, -10, 10), env.observation_space)
    env = wrappers.NormalizeReward(env, gamma=0.99)
    return wrappers.TransformReward(env, lambda reward: np.clip(reward, -10, 10))


def cleanrl_atari(env_id):
    from stable_baselines3.common import atari_wrappers as atari

    env = atari.NoopResetEnv(wrappers.RecordEpisodeStatistics(gym.make(env_id)), noop_max=30)
    env = atari.EpisodicLifeEnv(atari.MaxAndSkipEnv(env, skip=4))
    env = atari.ClipRewardEnv(atari.FireResetEnv(env))
    env = wrappers.GrayscaleObservation(wrappers.ResizeObservation(env, (84, 84)))
    return wrappers.FrameStackObservation(env, 4)


class ActionRepeat(gym.Wrapper):
    def step(self, action):
        total = 0.0
        for _ in range(ACTION_REPEAT):
            state, reward, terminated, truncated, info = self.env.step(action)
            total += reward
            if terminated or truncated:
                break
        return state, total, terminated, truncated, info


def dm_control(domain, task):
    from dm_control import suite
    from shimmy import DmControlCompatibilityV0

    env = wrappers.FlattenObservation(DmControlCompatibilityV0(suite.load(domain, task)))
    return ActionRepeat(wrappers.TimeLimit(wrappers.RescaleAction(env, -1.0, 1.0), 1000))


class HeightBonus(gym.Wrapper):
    def step(self, action):
        state, reward, terminated, truncated, info = self.env.step(action)
        return state, reward + 0.1 * state[0], terminated, truncated, info


def under_own_wrapper(env_id):
    return HeightBonus(gym.make(env_id))


class Contact(enum.Enum):
    FLYING = 0
    ONE_LEG = 1
    STANDING = 2


class OwnLander(LunarLander):
    """A subclass has no kernel. This one has text, an enum and a dict in its infos."""

    def step(self, action):
        state, reward, terminated, truncated, info = super().step(action)
        info["phase"] = "descent" if state[1] > 0.5 else "approach"
        info["contact"] = Contact(int(state[6] + state[7]))
        info["speed"] = {"x": float(state[2]), "y": float(state[3])}
        return state, reward, terminated, truncated, info


class OwnCartPole(CartPoleEnv):
    """A subclass has no kernel."""


gym.register("OwnLander-v0", OwnLander, max_episode_steps=1000)
gym.register("OwnCartPole-v0", OwnCartPole, max_episode_steps=500)


def own(env_id):
    """A worker that loads this function imports this module, and so knows the ids above."""
    return gym.make(env_id)
