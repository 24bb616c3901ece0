"""``check_task`` on tasks with several agents, and on rewards with several parts."""

import numpy as np
import pytest

from deeprl_tasks import Actor, MultiTask
from tests import faulty
from tests.pool.agents import envs
from tests.testing.test_checks import failures, statuses
from tests.testing.test_warnings import warnings_of


def two_walks():
    return MultiTask({"short": faulty.Walk, "long": lambda: faulty.Walk(length=20)})


@pytest.mark.usefixtures("without_workers")
@pytest.mark.parametrize(
    "task_fn",
    [envs.spread, envs.connect_four, envs.UnevenRelay, two_walks, envs.TwoGoals, envs.Costly],
    ids=["parallel", "turns and masks", "uneven spaces", "MultiTask", "vector rewards", "six values"],
)
@pytest.mark.slow
def test_no_false_alarm(task_fn):
    # The last two never seed their np_random.
    skip = ["leaks", *["ignored-seed"] * (task_fn in (envs.TwoGoals, envs.Costly))]
    assert set(statuses(task_fn, strict=True, resume=True, skip=skip).values()) == {"passed"}


class OutOfBounds(envs.Relay):
    def observe(self, agent):
        return super().observe(agent) + 10 * (agent == "b")


class Noisy(envs.TwoGoals):
    def step(self, action):
        state, reward, *rest = super().step(action)
        return state, reward + np.array([0, np.random.rand()]), *rest


class Careless(envs.Relay):
    array = np.zeros(2, np.float32)

    def step(self, actions):
        states, rewards, terminations, *rest = super().step(actions)
        terminations = {agent: int(flag) for agent, flag in terminations.items()}
        return states | {"c": self.array}, rewards, terminations, *rest


@pytest.mark.usefixtures("without_workers")
def test_a_fault_names_the_agent_or_the_part_of_the_reward():
    assert "the state of 'b'[0] from 0.0 to 9.0" in failures(OutOfBounds, skip=["seed", "worker"])["spaces"]
    assert "the reward[1] is" in failures(Noisy, skip="worker")["seed"]


@pytest.mark.usefixtures("without_workers")
def test_a_task_that_is_built_but_cannot_be_inspected_is_closed():
    class Unfinished(faulty.Walk):
        @property
        def reward_space(self):
            raise NotImplementedError("no rewards yet")

        def close(self):
            closed.append(self)

    closed = []
    assert "no rewards yet" in failures(Unfinished)["build"]
    assert len(closed) == 1


@pytest.mark.usefixtures("without_workers")
def test_a_parallel_env_gets_warnings():
    flags, aliasing = warnings_of(Careless, skip=["seed", "leaks"])
    assert "a bool as terminated" in flags
    assert "the state['c'] shares" in aliasing


@pytest.mark.slow
def test_an_actor_sees_whose_turn_it_is():
    class FirstFreeColumn(Actor):
        def act(self, seen, memory):
            assert seen.acting.sum() == 1 and seen.present.all() and seen.rewards.shape == (1, 2)
            return np.where(seen.acting, seen.action_mask.argmax(2), -1), memory

    assert set(statuses(envs.connect_four, policy=FirstFreeColumn(), strict=True).values()) == {"passed"}
