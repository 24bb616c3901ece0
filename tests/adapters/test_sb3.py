import warnings
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.wrappers import ClipAction, TimeLimit
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from deeprl_tasks import ParallelizedTask, make
from deeprl_tasks.adapters import to_sb3
from deeprl_tasks.normalizers import RescaleNormalizer, normalize
from tests.adapters.envs import Bare, Counter, Lives

COUNT = 3


@pytest.fixture
def pool():
    pools = []

    def start(task_fn, processes=0, **settings):
        pools.append(ParallelizedTask(task_fn, COUNT, processes=processes, **settings))
        return pools[-1]

    yield start
    for each in pools:
        each.close()


def dummy(env_fn):
    return DummyVecEnv([lambda: Monitor(env_fn())] * COUNT)


# Not a function of this module, which each worker would then import, and torch with it.
cart_pole = partial(gymnasium.make, "CartPole-v1", max_episode_steps=20)


class Still:
    def predict(self, states, **_):
        return np.zeros(len(states), int), None


@pytest.mark.parametrize("wrap", [lambda envs: envs, VecNormalize, lambda envs: VecFrameStack(envs, 3)])
@pytest.mark.parametrize("settings", [{"processes": 2}, {"copy": False, "autoreset": False}], ids=str)
def test_it_equals_dummy_vec_env(pool, wrap, settings):
    played = []
    for envs in (wrap(to_sb3(pool(cart_pole, **settings))), wrap(dummy(cart_pole))):
        envs.seed(4)
        envs.set_options({"low": -0.1, "high": 0.1})
        generator = np.random.default_rng(0)
        results = [envs.reset(), *(envs.step(generator.integers(2, size=COUNT)) for _ in range(100))]
        ends = [info for *_, infos in results[1:] for info in infos if "episode" in info]
        assert {info["TimeLimit.truncated"] for info in ends} == {False, True}
        for info in ends:
            del info["episode"]["t"]
        played.append([*results, envs.reset()])
    assert data_equivalence(*played, exact=True)


def test_ppo_learns_the_same_weights_as_on_dummy_vec_env(pool):
    torch.set_num_threads(1)
    models = []
    for envs in (to_sb3(pool(cart_pole, processes=2)), dummy(cart_pole)):
        envs = VecNormalize(VecFrameStack(envs, 2))
        models.append(
            PPO("MlpPolicy", envs, n_steps=64, n_epochs=2, seed=1, device="cpu").learn(3 * 64 * COUNT)
        )
    ours, theirs = (model.policy.parameters_to_vector() for model in models)
    np.testing.assert_array_equal(ours, theirs)
    ours, theirs = ([episode["r"] for episode in model.ep_info_buffer] for model in models)
    assert ours and ours == theirs


def test_evaluate_policy_counts_whole_games_with_raw_returns(pool):
    envs = VecNormalize(to_sb3(normalize(pool(Lives), rewards=RescaleNormalizer(0.1))))
    with warnings.catch_warnings(action="error"):
        assert evaluate_policy(Still(), envs, 5, return_episode_rewards=True) == ([18] * 5, [6] * 5)


def test_options_are_used_once_and_reset_infos_follow(pool):
    envs = to_sb3(pool(lambda: Counter(1)))
    envs.set_options([{"start": 5}, {}, {"start": 7}])
    assert envs.reset()[:, 0].tolist() == [5, 0, 7]
    assert envs.reset_infos == [{"start": 5}, {"start": 0}, {"start": 7}]
    assert envs.step(np.zeros(COUNT, int))[0][:, 0].tolist() == [0, 0, 0]
    assert envs.reset_infos == [{"start": 0}] * COUNT


def test_attributes_methods_and_wrappers(pool):
    envs = to_sb3(pool(lambda: TimeLimit(Counter(), 9), processes=2))
    envs.set_attr("length", 2, indices=[-1])
    assert envs.get_attr("length") == [4, 4, 2] and envs.get_attr("length", 2) == [2]
    assert envs.env_method("get_wrapper_attr", "length", indices=range(1, 3)) == [4, 2]
    assert envs.has_attr("length") and envs.has_attr("step") and not envs.has_attr("absent")
    with pytest.raises(AttributeError, match="absent"):
        envs.get_attr("absent")
    assert envs.env_is_wrapped(TimeLimit) == [True] * COUNT and envs.env_is_wrapped(ClipAction, 1) == [False]


def test_rendering(pool):
    envs = to_sb3(pool("CartPole-v1"), render_mode="rgb_array")
    envs.reset()
    assert envs.render().shape == (800, 1200, 3)


def test_a_task_without_a_space_gets_that_of_its_first_state(pool):
    envs = to_sb3(pool(Bare))
    assert envs.reset()[0] in envs.observation_space


def test_misuse(pool):
    with pytest.raises(TypeError, match="to_gymnasium"):
        to_sb3(make("CartPole-v1"))
    envs = to_sb3(pool(Counter))
    with pytest.raises(RuntimeError, match="step_async"):
        envs.step_wait()
    envs.close()
    with pytest.raises(RuntimeError, match="closed"):
        envs.reset()
