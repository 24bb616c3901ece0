import numpy as np
import pytest
from absl.testing import absltest
from dm_env import specs, test_utils
from gymnasium import spaces

from deeprl_tasks import MultiTask, make
from deeprl_tasks.adapters import to_dm_env
from tests.server.envs import Echo


class TestDiscrete(test_utils.EnvironmentTestMixin, absltest.TestCase):
    def task(self):
        return make("CartPole-v1")

    def make_object_under_test(self):
        return to_dm_env(self.task())

    def make_action_sequence(self):
        return (self.make_action() for _ in range(40))


class TestContinuous(TestDiscrete):
    def task(self):
        return make("Pendulum-v1", max_steps=5)


class TestTabular(TestDiscrete):
    def task(self):
        return make("FrozenLake-v1", is_slippery=False, max_episode_steps=9)


class TestPixels(TestDiscrete):
    def task(self):
        return make("Breakout")


class TestNested(TestDiscrete):
    def task(self):
        return make("tests.server.envs:Echo")


@pytest.mark.parametrize(("max_steps", "last_discount"), [(4, 1.0), (500, 0.0)])
def test_time_steps_are_the_tasks_transitions(max_steps, last_discount):
    env, task = to_dm_env(make("CartPole-v1", max_steps=max_steps)), make("CartPole-v1", max_steps=max_steps)
    env.task.seed(1)
    assert env.action_spec() == specs.DiscreteArray(2, np.int64)
    np.testing.assert_array_equal(env.reset().observation, task.reset(seed=1))
    done = False
    while not done:
        step, (state, reward, done, info) = env.step(np.array(1)), task.step(1)
        np.testing.assert_array_equal(step.observation, state)
        assert (step.reward, step.last(), env.info) == (reward, done, info)
        assert step.discount == (last_discount if done else 1.0)
    np.testing.assert_array_equal(env.step(1).observation, task.reset())


def test_what_dm_env_cannot_describe_is_refused():
    with pytest.raises(TypeError, match="Expected one task"):
        to_dm_env(Echo())
    with pytest.raises(TypeError, match="to_pettingzoo"):
        to_dm_env(MultiTask({"pole": "CartPole-v1"}))
    task = make("CartPole-v1")
    task.observation_space = spaces.Sequence(spaces.Discrete(2))
    with pytest.raises(TypeError, match="observation space is Sequence"):
        to_dm_env(task)
