"""``ReturnNormalizer``, against Stable-Baselines3's ``VecNormalize`` on the same envs."""

import io

import gymnasium
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from deeprl_tasks import GymTask, SnapshotError, evaluate
from deeprl_tasks.normalizers import RescaleNormalizer, ReturnNormalizer, RunningStatsNormalizer, normalize
from tests.adapters.envs import Counter

SEEDS = [5, 6, 7]
# Stable-Baselines3 rounds rewards to float32.
PRECISION = 1e-5


def hopper():
    """Its episodes are short and of different lengths."""
    return gymnasium.make("Hopper-v5")


def policy(states):
    return (100 * states[:, :3]) % 2 - 1


def expected_rewards(steps, count=3, **settings):
    envs = VecNormalize(DummyVecEnv([hopper] * count), norm_obs=False, **settings)
    envs.seed(SEEDS[0])
    states, rewards, ends = envs.reset(), [], 0
    for _ in range(steps):
        states, reward, dones, _ = envs.step(policy(states))
        rewards.append(reward)
        ends += dones.sum()
    assert ends > count
    return np.array(rewards)


def stepped(tasks, states, steps):
    rewards = []
    for _ in range(steps):
        states, reward, _, _ = tasks.step(policy(states))
        rewards.append(reward)
    return rewards


@pytest.fixture(scope="module")
def expected():
    return expected_rewards(120)


@pytest.fixture
def hoppers(pool):
    return lambda **settings: normalize(pool(hopper, seed=SEEDS, **settings), rewards=ReturnNormalizer())


def test_steps(hoppers, expected):
    tasks = hoppers()
    assert_allclose(stepped(tasks, tasks.reset(), 120), expected, PRECISION)


def test_other_settings(pool):
    tasks = normalize(pool(hopper, seed=SEEDS), rewards=ReturnNormalizer(gamma=0.5, clip=1.5))
    rewards = stepped(tasks, tasks.reset(), 80)
    assert_allclose(rewards, expected_rewards(80, gamma=0.5, clip_reward=1.5), PRECISION)
    assert 0 < np.mean(np.equal(rewards, 1.5)) < 1


def test_rollouts_between_steps_give_the_bits_of_steps(hoppers, expected):
    tasks, looped = hoppers(), hoppers()
    rewards = stepped(tasks, tasks.reset(), 10)
    for _ in range(2):
        rollout = tasks.rollout(policy, 50)
        rewards += list(rollout.rewards)
    rewards += stepped(tasks, rollout.next_states, 10)
    assert_allclose(rewards, expected, PRECISION)
    assert_array_equal(rewards, stepped(looped, looped.reset(), 120))


@pytest.mark.parametrize(("processes", "ahead"), [(0, 0), (0, 2), (2, 1)])
@pytest.mark.sweep(at_most=1)
def test_a_collector_through_a_checkpoint(hoppers, expected, processes, ahead):
    first, second = hoppers(processes=processes), hoppers()
    first.reset()
    with first.collect(policy, 20, ahead=ahead) as rollouts:
        rewards = [next(rollouts).rewards for _ in range(2)]
        second.load_state_dict(first.state_dict())
    with second.collect(policy, 20, ahead=ahead) as rollouts:
        rewards += [next(rollouts).rewards for _ in range(4)]
    assert_allclose(np.concatenate(rewards), expected, PRECISION)


def test_a_checkpoint_in_mid_episode(hoppers, expected):
    first, second = hoppers(), hoppers()
    rewards = stepped(first, first.reset(), 45)
    torch.save(first.state_dict(), file := io.BytesIO())
    rewards += stepped(second, second.load_state_dict(torch.load(io.BytesIO(file.getvalue()))), 75)
    assert_allclose(rewards, expected, PRECISION)


def test_inside_a_task_and_through_its_snapshot(pool):
    first, second = (
        pool(lambda: normalize(GymTask(hopper()), rewards=ReturnNormalizer()), 1, seed=SEEDS[:1])
        for _ in range(2)
    )
    rewards = stepped(first, first.reset(), 45)
    rewards += stepped(second, second.load_state_dict(first.state_dict()), 55)
    assert_allclose(rewards, expected_rewards(100, count=1), PRECISION)


def test_direct_calls_and_their_state(pool, expected):
    tasks, normalizer = pool(hopper, seed=SEEDS), ReturnNormalizer()
    states = tasks.reset()
    for step in range(120):
        states, rewards, dones, _ = tasks.step(policy(states))
        assert_allclose(normalizer(rewards, dones), expected[step], PRECISION)
        state, normalizer = normalizer.state_dict(), ReturnNormalizer()
        normalizer.load_state_dict(state)


def returns_seen(normalizer):
    """The number and the sum of the discounted returns that were learnt from."""
    state = normalizer.state_dict()
    return round(state["count"]), round(state["count"] * state["mean"], 6)


def test_each_task_keeps_its_return_through_subsets_resets_and_restores(pool):
    normalizer = ReturnNormalizer(gamma=1)
    tasks = normalize(pool(lambda: Counter(9)), rewards=[RescaleNormalizer(1 / 3), normalizer])
    tasks.reset()
    tasks.step([0, 0], [2, 0])
    tasks.send([0], 2)
    tasks.recv()
    tasks.step([], [])
    assert returns_seen(normalizer) == (3, 1 + 1 + 2)
    tasks.reset(0)
    tasks.step([0, 0, 0])
    assert returns_seen(normalizer) == (6, 4 + 1 + 1 + 3)
    tasks.clone(2, [1])
    tasks.step([0, 0, 0])
    assert returns_seen(normalizer) == (9, 9 + 2 + 1 + 4)


def test_pools_that_share_it_keep_their_returns_apart_and_evaluation_teaches_nothing(pool):
    normalizer = ReturnNormalizer(gamma=1)
    first, second = (normalize(pool(Counter, count), rewards=normalizer) for count in (1, 2))
    first.reset()
    first.step([0])
    assert evaluate(second, lambda states: [0, 0], 2).returns.tolist() == [12, 12]
    second.reset()
    second.step([0, 0])
    first.step([0])
    assert returns_seen(normalizer) == (4, 3 + 3 + 3 + 6)


def test_bad_input(pool):
    for settings in ({"gamma": 1.1}, {"gamma": "0.9"}, {"gamma": np.nan}, {"clip": 0}):
        with pytest.raises(ValueError, match=f"{next(iter(settings))} must be"):
            ReturnNormalizer(**settings)
    with pytest.raises(ValueError, match="rewards="):
        normalize(pool(), ReturnNormalizer())
    normalizer = ReturnNormalizer()
    normalizer([1, 2])
    with pytest.raises(ValueError, match="as in the calls before"):
        normalizer([1, 2, 3])
    with pytest.raises(ValueError, match="2 dones"):
        normalizer([1, 2], [True])
    with pytest.raises(ValueError, match=r"ReturnNormalizer\.state_dict"):
        normalizer.load_state_dict(RunningStatsNormalizer(shape=2).state_dict())
    tasks, other = (normalize(pool(count=count), rewards=ReturnNormalizer()) for count in (2, 3))
    with pytest.raises(SnapshotError, match="a row per task"):
        tasks.load_state_dict(other.state_dict())
