"""``adapters.SyncVectorEnv`` and ``adapters.DummyVecEnv`` against their namesakes."""

import copy
import pickle
import random
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common import vec_env

from deeprl_tasks.adapters import DummyVecEnv, SyncVectorEnv
from deeprl_tasks.kernels import has_kernel
from tests.adapters import test_async_vector_env, test_subproc_vec_env
from tests.adapters.drop_in_envs import SPACES, Fragile, Witness, assert_same


def witnesses(seed):
    names = list(SPACES)
    return [lambda rank=rank: TimeLimit(Witness(names[seed - 1], names[seed], rank), 5) for rank in range(3)]


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("seed", range(len(SPACES)))
def test_any_calls_give_what_gymnasium_gives(mode, seed):
    kinds, chance = (SyncVectorEnv, gymnasium.vector.SyncVectorEnv), random.Random(seed)
    ours, theirs = (kind(witnesses(seed), autoreset_mode=mode) for kind in kinds)
    theirs.action_space.seed(seed)
    assert_same(ours.reset(), theirs.reset())
    for _ in range(100):
        name, args, keywords = test_async_vector_env.random_call(chance, theirs)
        found = getattr(ours, name)(*args, **copy.deepcopy(keywords))
        assert_same(found, getattr(theirs, name)(*args, **keywords), name)


@pytest.mark.parametrize("seed", range(len(SPACES)))
def test_any_calls_give_what_sb3_gives(seed):
    (ours, theirs), chance = (
        (kind(witnesses(seed)) for kind in (DummyVecEnv, vec_env.DummyVecEnv)),
        random.Random(seed),
    )
    theirs.action_space.seed(seed)
    assert_same(ours.reset(), theirs.reset())
    for _ in range(100):
        name, *args = test_subproc_vec_env.random_call(chance, theirs)
        assert_same(getattr(ours, name)(*args), getattr(theirs, name)(*args), name)
        assert_same(ours.reset_infos, theirs.reset_infos)


def test_a_finished_env_is_not_stepped_while_resets_are_disabled():
    envs = SyncVectorEnv([Fragile], autoreset_mode=AutoresetMode.DISABLED)
    envs.reset()
    assert [envs.step([0])[2][0] for _ in range(3)] == [False, False, True]
    with pytest.raises(AssertionError):
        envs.step([0])


class Thrifty(Fragile):
    """All its instances write into one info."""

    info = {"nested": {}, "steps": np.zeros(1)}  # noqa: RUF012

    def reset(self, **keywords):
        self.info["steps"][0] = self.info["nested"]["action"] = -1
        return super().reset()[0], self.info

    def step(self, action):
        result = super().step(0)
        self.info["steps"][0], self.info["nested"]["action"] = self.steps, action
        return *result[:4], self.info


def test_infos_that_the_envs_use_again_are_read_in_time():
    kinds = SyncVectorEnv, gymnasium.vector.SyncVectorEnv
    ours, theirs = (kind([Thrifty] * 2, autoreset_mode=AutoresetMode.SAME_STEP) for kind in kinds)
    ours.reset(), theirs.reset()
    for _ in range(4):
        assert_same(ours.step(np.array([2, 3])), theirs.step(np.array([2, 3])))


@pytest.mark.parametrize(
    ("kind", "namesake"),
    [(SyncVectorEnv, gymnasium.vector.SyncVectorEnv), (DummyVecEnv, vec_env.DummyVecEnv)],
)
def test_the_envs_are_at_hand_with_kernels_and_can_be_copied(kind, namesake):
    envs = kind([partial(gymnasium.make, "CartPole-v1")] * 2)
    assert isinstance(envs, namesake) and has_kernel(envs.envs[0].unwrapped)
    envs.reset()
    copies = copy.deepcopy(envs), pickle.loads(pickle.dumps(envs))
    expected = envs.step(np.array([0, 1]))
    for each in copies:
        assert_same(each.step(np.array([0, 1])), expected)
