"""The pools whose snapshots are kept, and how their steps are written down.

Version 0.1.0 runs this module too, so it may use only that version's public names.
"""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import gymnasium
import numpy as np
from gymnasium import wrappers

from deeprl_tasks import (
    ClassicalControl,
    GymTask,
    ParallelizedTask,
    Pendulum,
    PixelAtari,
    Procgen,
    RamAtari,
    make,
)
from deeprl_tasks.normalizers import RunningStatsNormalizer, SignNormalizer, normalize

FILES = Path(__file__).with_name("0.1.0")


class StepBonus(gymnasium.Wrapper):
    """Has state that no snapshot knows of, so that the task under it is replayed."""

    def reset(self, **kwargs):
        self.steps = 0
        return self.env.reset(**kwargs)

    def step(self, action):
        self.steps += 1
        state, reward, *rest = self.env.step(action)
        return state, reward + self.steps, *rest


class Drift(gymnasium.Env):
    """A random walk that shows every attribute, call and option that it was given."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)
    speed, wind = 1.0, 0.0

    def add_wind(self, wind, *, times=1):
        self.wind += wind * times

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps = (options or {}).get("start", 0.0), 0
        return np.array([self.position]), {"start": self.position}

    def step(self, action):
        self.position += self.speed * action + self.wind + self.np_random.normal()
        self.steps += 1
        return np.array([self.position]), self.position, self.steps == 12, False, {}


def wrapped_cartpole():
    env = wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))
    env = wrappers.NormalizeReward(wrappers.NormalizeObservation(env), gamma=0.9)
    return wrappers.FrameStackObservation(wrappers.ClipReward(env, -2, 2), 3)


def replayed_breakout():
    task = RamAtari("Breakout", sticky_actions=True)
    task.env = StepBonus(task.env)
    return task


def normalized(task_or_pool):
    return normalize(task_or_pool, states=RunningStatsNormalizer(), rewards=SignNormalizer())


def normalized_pong():
    return normalized(RamAtari("Pong", max_frames=320))


class SavingCartPole(GymTask):
    def get_state(self):
        return self.env.unwrapped.state, self.env.np_random

    def set_state(self, state):
        self.env.unwrapped.state, self.env.np_random = state


def normalized_saving_cartpole():
    return normalize(SavingCartPole("CartPole-v1"), states=RunningStatsNormalizer())


@contextmanager
def logged_pool_of(function, **keywords):
    """``make`` put its monitor around the function's task, even around a normalised one."""

    def task_fn(log_dir):
        return make(f"{__name__}:{function.__name__}", log_dir)

    with TemporaryDirectory() as folder, pool_of(task_fn, log_dir=folder)(**keywords) as pool:
        yield pool


def pool_of(task_fn, count=1, **defaults):
    return partial(ParallelizedTask, task_fn, count, processes=0, **defaults)


def short(name, **options):
    return pool_of(partial(make, name, max_episode_steps=25, **options))


def play(pool, steps=40):
    for _ in range(steps):
        pool.step(pool.sample_actions())


def play_until_done(pool):
    """Returns the tasks that are done."""
    while not (dones := pool.step(pool.sample_actions())[2]).any():
        pass
    return np.flatnonzero(dones).tolist()


def lose_a_life(pool):
    play_until_done(pool)
    play(pool, 5)


def change_before_and_during_an_episode(pool):
    pool.set_attr("speed", 2.0)
    pool.call_lasting("add_wind", 0.5)
    pool.set_options({"start": 3.0})
    play(pool, 15)
    pool.set_attr("speed", -1.5, ids=[0])
    play(pool, 2)
    pool.call_lasting("add_wind", 0.25, times=3)
    pool.set_options({"start": -7.0}, ids=[1])
    play(pool, 2)


def seed_the_next_episode(pool):
    play(pool)
    pool.call("seed", 7)


@dataclass
class Case:
    #: Takes the pool's keywords.
    pool: Callable
    #: What happens between the first reset and the snapshot. It returns the tasks that await a reset, if any.
    before: Callable = play


CASES = {
    "atari-pixels": Case(pool_of(partial(PixelAtari, "Pong", sticky_actions=True, max_frames=320))),
    "atari-ram": Case(pool_of(partial(RamAtari, "Breakout", max_frames=320)), seed_the_next_episode),
    "atari-replayed-after-a-lost-life": Case(pool_of(replayed_breakout), lose_a_life),
    "procgen": Case(pool_of(partial(Procgen, "bigfish", num_levels=5, use_backgrounds=False))),
    "lunar-lander": Case(short("LunarLander-v3", gravity=-9.0)),
    "bipedal-walker": Case(short("BipedalWalker-v3")),
    "mujoco": Case(short("Hopper-v5")),
    "roboschool": Case(short("RoboschoolHopper-v1")),
    "cartpole": Case(pool_of("CartPole-v1", 2)),
    "cartpole-with-a-pending-seed": Case(pool_of("CartPole-v1"), seed_the_next_episode),
    "acrobot": Case(pool_of(partial(ClassicalControl, "Acrobot-v1", 25))),
    "mountain-car": Case(short("MountainCar-v0")),
    "mountain-car-continuous": Case(short("MountainCarContinuous-v0")),
    "pendulum": Case(pool_of(partial(Pendulum, g=9.0, max_episode_steps=25))),
    # That version recorded neither these options nor dm_control's generator.
    "numpy-option": Case(short("Pendulum-v1", g=np.float64(2))),
    "tuple-option": Case(short("Hopper-v5", healthy_z_range=(0.5, 9.0))),
    "dm-control": Case(short("shimmy:dm_control/cartpole-swingup-v0"), partial(play, steps=10)),
    "toy-text": Case(pool_of("FrozenLake-v1", 2)),
    "wrapped": Case(pool_of(wrapped_cartpole)),
    "replayed-with-changes": Case(pool_of(Drift, 2), change_before_and_during_an_episode),
    "finished-without-autoreset": Case(pool_of("CartPole-v1", 3, autoreset=False), play_until_done),
    "normalized-pool": Case(lambda **keywords: normalized(pool_of("CartPole-v1", 2)(**keywords))),
    "normalized-task": Case(pool_of(lambda: normalized(make("CartPole-v1")))),
    "normalized-atari-task": Case(pool_of(normalized_pong)),
    "normalized-atari-task-under-a-monitor": Case(partial(logged_pool_of, normalized_pong)),
    "normalized-task-under-a-monitor": Case(
        partial(logged_pool_of, normalized_saving_cartpole), partial(play, steps=5)
    ),
}


def transition(pool, actions, finished):
    """Reset the ``finished`` tasks of a pool without autoreset, take a step, and describe the results."""
    restarted = [described(pool.reset(task)) for task in finished]
    states, rewards, dones, infos = pool.step(actions)
    return {
        "restarted": restarted,
        "states": described(states),
        "rewards": rewards.tolist(),
        "dones": dones.tolist(),
        "infos": described(list(infos)),
    }


def described(value):
    """``value`` as JSON data that shows its types. Arrays are hashed, and an episode's time is left out."""
    if isinstance(value, Mapping):
        return {key: described(part) for key, part in value.items() if key != "t"}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        return [described(part) for part in value]
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)} {hashlib.sha256(value.tobytes()).hexdigest()[:12]}"
    return f"{value.dtype} {value.item()!r}" if isinstance(value, np.generic) else repr(value)
