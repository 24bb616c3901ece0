"""Seeded random stacks of known and unknown wrappers over real simulators, with and without kernels."""

import copy
import random
from functools import partial

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.spaces import Box
from stable_baselines3.common import atari_wrappers as sb3
from stable_baselines3.common.monitor import Monitor as SB3Monitor

from deeprl_tasks import accelerate
from deeprl_tasks.common.layers import layers
from deeprl_tasks.kernels import has_kernel
from deeprl_tasks.monitor.recorder import EpisodeCounter
from deeprl_tasks.monitor.wrapper import Monitor
from tests.kernels.foreign import FOREIGN, disturb
from tests.kernels.twins import Twins, layers_on_their_own_step

gymnasium.register_envs(ale_py)
# DtypeObservation gives this as it builds its space.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in cast")

ENVS = {
    "classic": ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"],
    "mujoco": ["Hopper-v4", "HalfCheetah-v4", "Ant-v5", "Reacher-v5", "InvertedPendulum-v5", "Humanoid-v5"],
    "box2d": ["LunarLander-v3", "BipedalWalker-v3", "LunarLanderContinuous-v3"],
    "ale": ["BreakoutNoFrameskip-v4", "ALE/Pong-v5"],
}


def _clipped(value):
    return np.clip(value, -10, 10)


def _statistics(env):
    return wrappers.RecordEpisodeStatistics(env, stats_key=f"episode {len(list(layers(env)))}")


def known_wrappers(env):
    """Functions that each put a wrapper with a kernel around this env."""
    states, actions = env.observation_space, env.action_space
    yield partial(wrappers.TimeLimit, max_episode_steps=11)
    yield from (wrappers.OrderEnforcing, _statistics, SB3Monitor, sb3.ClipRewardEnv, wrappers.NormalizeReward)
    yield lambda env: Monitor(env, EpisodeCounter())
    yield partial(wrappers.TransformReward, func=_clipped)
    yield partial(wrappers.ClipReward, min_reward=-0.5, max_reward=1)
    yield partial(wrappers.FrameStackObservation, stack_size=2)
    if isinstance(actions, Box):
        yield wrappers.ClipAction
        yield partial(wrappers.TransformAction, func=np.tanh, action_space=None)
        if actions.is_bounded():
            yield partial(wrappers.RescaleAction, min_action=np.float32(0), max_action=np.float32(2))
    if states.dtype != np.uint8:
        yield from (wrappers.FlattenObservation, wrappers.NormalizeObservation)
        yield partial(wrappers.TransformObservation, func=_clipped, observation_space=None)
        yield partial(wrappers.DtypeObservation, dtype=np.float64)
        yield partial(wrappers.ReshapeObservation, shape=(states.low.size, 1))
        if states.is_bounded() and states.high.max() < 1e6:
            yield partial(wrappers.RescaleObservation, min_obs=np.float32(-1), max_obs=np.float32(1))
    elif states.shape[:2] == (210, 160):
        yield from (sb3.MaxAndSkipEnv, sb3.EpisodicLifeEnv, partial(sb3.NoopResetEnv, noop_max=3))
        yield partial(wrappers.ResizeObservation, shape=(84, 84))
        if states.shape[2:] == (3,):
            yield from (wrappers.GrayscaleObservation, sb3.WarpFrame)


def random_stack(name, seed):
    choices = random.Random(seed)
    env = gymnasium.make(gymnasium.spec(name), max_episode_steps=choices.choice([15, 40, None]))
    for _ in range(choices.randint(3, 8)):
        known = list(known_wrappers(env))
        # The last ones fit only this kind of env, and so would be rare.
        env = choices.choice(choices.choice([FOREIGN, known, known[-6:]]))(env)
    return env


# What a user may do to one layer between two steps.


def replace_step(layer):
    step = layer.step

    def halved(action):
        state, reward, *rest = step(action)
        return state, reward / 2, *rest

    layer.step = halved


def replace_hooks(layer):
    if isinstance(layer, gymnasium.RewardWrapper):
        layer.reward = lambda reward: reward + 1
    elif isinstance(layer, gymnasium.ActionWrapper):
        layer.action = np.sin
    elif isinstance(layer, gymnasium.ObservationWrapper):
        observation = layer.observation
        layer.observation = lambda state: observation(state)[::-1]


def replace_func(layer):
    if func := vars(layer).get("func"):
        layer.func = lambda value: func(value) // 2


def change_attributes(layer):
    changes = {"_max_episode_steps": 7, "gamma": 0.5, "epsilon": 1e-3, "episode_returns": 3, "_skip": 3}
    changes |= {"gravity": 5.0, "force_mag": 4.0, "_ctrl_cost_weight": 0.3, "frame_skip": 2}
    numbers = {name for name, value in vars(layer).items() if np.isscalar(value)}
    vars(layer).update({name: value for name, value in changes.items() if name in numbers})


def toggle_updates(layer):
    if hasattr(layer, "update_running_mean"):
        layer.update_running_mean = not layer.update_running_mean


def copy_helpers(layer):
    for name in vars(layer).keys() & {"obs_rms", "return_rms", "recorder", "rewards", "obs_queue"}:
        setattr(layer, name, copy.deepcopy(getattr(layer, name)))


def insert_a_wrapper(layer):
    if isinstance(layer, gymnasium.Wrapper):
        layer.env = wrappers.TransformReward(layer.env, lambda reward: -reward)


def swap_the_env_below(layer):
    """For a shallow copy of the wrapper below, which has no kernel. A replaced step would not follow it."""
    if isinstance(getattr(layer, "env", None), gymnasium.Wrapper) and layer.env.step.__name__ == "step":
        layer.env = copy.copy(layer.env)


def reach_into_the_simulator(layer):
    disturb(layer.unwrapped)


MEDDLING = (
    replace_step,
    replace_hooks,
    replace_func,
    change_attributes,
    toggle_updates,
    copy_helpers,
    insert_a_wrapper,
    swap_the_env_below,
    reach_into_the_simulator,
)


def check_that_kernels_run(twins):
    def check(env, action):
        known = [layer for layer in layers(env) if not isinstance(layer, FOREIGN)]
        assert [layer for layer in known if not has_kernel(layer)] == []
        return [layer for layer in layers_on_their_own_step(env, action) if layer in known]

    # A kernel may leave an unusual step to the layer, but not every one.
    slow = []
    for _ in range(3):
        twins.reset()
        twins.play(1)
        slow.append(set(twins.observed(check)))
    assert not set.intersection(*slow)
    twins.reset()


def check_stack(simulator, seed, rounds):
    name = ENVS[simulator][seed % len(ENVS[simulator])]
    twins, choices = Twins(partial(random_stack, name, seed), seed), random.Random(seed)
    twins.reset(seed=seed)
    twins.play(12)
    check_that_kernels_run(twins)
    for _ in range(rounds):
        meddle, share = choices.choice(MEDDLING), choices.random()

        def meddle_with_some(env, meddle=meddle, share=share):
            for layer in list(layers(env))[int(share * 3) :: 3]:
                meddle(layer)

        twins.both(meddle_with_some)
        if choices.random() < 0.2:
            accelerate(twins.fast)
        twins.play(5)


def _cases(counts, start=0):
    return [(simulator, start + seed) for simulator, count in counts.items() for seed in range(count)]


@pytest.mark.parametrize(("simulator", "seed"), _cases({"classic": 10, "mujoco": 6, "box2d": 3, "ale": 2}))
def test_kernels_change_nothing_in_a_random_stack(simulator, seed):
    check_stack(simulator, seed, rounds=6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("simulator", "seed"), _cases({"classic": 50, "mujoco": 24, "box2d": 8, "ale": 8}, start=100)
)
def test_kernels_change_nothing_in_many_random_stacks(simulator, seed):
    check_stack(simulator, seed, rounds=15)
