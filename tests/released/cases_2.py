"""The pools, vector envs and runs whose files of format version 2 are kept.

The release that wrote them runs this module too, so it may use only that release's public names.
"""

from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import gymnasium
import numpy as np
from gymnasium import wrappers

from deeprl_tasks import MultiTask, adapters
from tests.released import cases
from tests.released.cases import Case, described, pool_of

FILES = Path(__file__).with_name("format-2")


def monitored(name, folder=None, **options):
    from stable_baselines3.common.monitor import Monitor

    return Monitor(gymnasium.make(name, **options), folder)


@contextmanager
def pool_with_monitor_file(**keywords):
    with (
        TemporaryDirectory() as folder,
        pool_of(partial(monitored, "CartPole-v1", folder))(**keywords) as pool,
    ):
        yield pool


POOLS = {
    **{
        name: cases.CASES[name]
        for name in (
            *("atari-ram", "bipedal-walker", "cartpole", "finished-without-autoreset", "lunar-lander"),
            *("mujoco", "normalized-pool", "normalized-task", "normalized-task-under-a-monitor", "pendulum"),
            *("replayed-with-changes", "tuple-option", "wrapped"),
        )
    },
    "multi-task": Case(pool_of(partial(MultiTask, {"a": "CartPole-v1", "b": "CartPole-v1"}))),
    "sb3-monitor": Case(pool_with_monitor_file),
}
#: The pools whose captures are kept too.
CAPTURED = ("cartpole", "lunar-lander", "mujoco", "normalized-task", "replayed-with-changes", "wrapped")


def counted(name, **options):
    return wrappers.RecordEpisodeStatistics(gymnasium.make(name, **options))


def normalized_hopper():
    env = wrappers.ClipAction(counted("Hopper-v4", max_episode_steps=12))
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(env))


@dataclass
class VectorCase:
    """Two envs in a drop-in class, saved after ``steps``. With None, that is right after an episode's end."""

    env_fn: object
    steps: int | None = None
    options: dict | None = None
    keywords: dict = field(default_factory=dict)
    kind: str = "AsyncVectorEnv"

    def open(self, processes=0):
        return closing(getattr(adapters, self.kind)([self.env_fn] * 2, processes=processes, **self.keywords))

    def reset(self, envs):
        if self.kind == "AsyncVectorEnv":
            envs.reset(seed=3, options=self.options)
        else:
            envs.seed(3)
            envs.set_options(self.options)
            envs.reset()


def vector_step(envs, actions):
    """Rewards and flags are described by their values alone."""
    states, rewards, *flags, infos = envs.step(actions)
    return {
        "states": described(states),
        "rewards": np.float32(rewards).tolist(),
        "flags": [each.tolist() for each in flags],
        "infos": described(infos),
    }


POLE = partial(counted, "CartPole-v1")
LANDER = partial(counted, "LunarLander-v3", max_episode_steps=12)
BOUNDS = {"low": -0.2, "high": 0.2}
SAME_STEP = {"autoreset_mode": "SameStep"}

VECTOR_ENVS = {
    "async-cartpole-after-an-end": VectorCase(POLE),
    "async-cartpole-with-options": VectorCase(POLE, 2, BOUNDS),
    "async-cartpole-same-step": VectorCase(POLE, keywords=SAME_STEP),
    "async-lander-after-an-end": VectorCase(LANDER),
    "async-lander-in-its-first-episode": VectorCase(LANDER, 5, {"unused": 1}),
    "async-lander-in-its-second-episode": VectorCase(LANDER, 17),
    "async-continuous-lander": VectorCase(partial(LANDER, continuous=True), 17, keywords=SAME_STEP),
    "async-replayed-with-options": VectorCase(cases.Drift, 5, {"start": 4.0}),
    "async-hopper": VectorCase(normalized_hopper, 17),
    "subproc-cartpole": VectorCase(partial(monitored, "CartPole-v1"), 2, BOUNDS, kind="SubprocVecEnv"),
    "subproc-lander": VectorCase(
        partial(monitored, "LunarLander-v3", max_episode_steps=12), 17, kind="SubprocVecEnv"
    ),
}

#: What follows `deeprl-tasks run`, for runs that stopped after `STEPS` and are then extended.
RUNS = {
    "run-random": "Taxi-v4 max_episode_steps=9",
    "run-actor": "CartPole-v1 --policy tests.cli.policies:Remembers",
    "run-closure": "CartPole-v1 --policy tests.cli.policies:closure",
    "run-late-generator": "CartPole-v1 --policy tests.cli.policies:LateGenerator",
}
STEPS, EXTENDED_STEPS = 80, 240


def run_arguments(name, steps):
    return ["run", *RUNS[name].split(), *f"-n 2 --seed 3 --processes 0 --resume --steps {steps}".split()]
