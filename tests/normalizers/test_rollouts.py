"""Normalisers with actors and with ``collect``."""

import io
from itertools import islice

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from deeprl_tasks import Actor, PolicyOutput
from deeprl_tasks.normalizers import (
    ExpandDims,
    RescaleNormalizer,
    ReturnNormalizer,
    RunningStatsNormalizer,
    normalize,
)
from deeprl_tasks.pool.protocol.rollout.packing import PickledPolicy
from tests.adapters.envs import Counter

STEPS = 10


def echo(states):
    return PolicyOutput((states[:, 2] > 0).astype(int), {"seen": states})


def learning(tasks):
    return normalize(tasks, RunningStatsNormalizer(clip=10), rewards=ReturnNormalizer())


class Summing(torch.nn.Module, Actor):
    def start(self, observation_space, action_space):
        return torch.zeros(observation_space.shape)

    def act(self, seen, memory):
        extras = {"states": seen.states, "rewards": seen.rewards, "memory": memory}
        return PolicyOutput(torch.zeros(len(memory), dtype=int), extras), memory + seen.states


@pytest.mark.parametrize("processes", [0, 1])
def test_an_actor_gets_the_space_states_and_rewards_of_the_normalised_pool(pool, processes):
    tasks = normalize(pool(Counter, processes=processes), RescaleNormalizer(2), rewards=RescaleNormalizer(5))
    tasks = normalize(tasks, ExpandDims(), rewards=lambda rewards: rewards + 1)
    tasks.reset()
    tasks.rollout(Summing(), 2)
    rollout = tasks.rollout(Summing(), 4)
    assert_array_equal(rollout.extras["states"], rollout.states)
    assert rollout.states[:, 0, 0, 0].tolist() == [4, 6, 0, 2]
    assert rollout.extras["memory"][:, 0, 0, 0].tolist() == [2, 6, 0, 0]
    assert rollout.memory.tolist() == [[[2, 0]]] * 3
    assert rollout.extras["rewards"][:, 0].tolist() == [16, 16, 0, 16]


@pytest.mark.parametrize("ahead", [0, 1, 2])
def test_a_rollout_is_played_with_the_statistics_of_the_next_that_ordered_it(pool, ahead):
    def alternating(states):
        return PolicyOutput(np.arange(len(states)) % 2, {"seen": states})

    normalizer = RunningStatsNormalizer()
    raw, tasks = pool(), normalize(pool(), normalizer)
    history = [raw.reset()[None]]
    tasks.reset()
    with tasks.collect(alternating, STEPS, ahead=ahead) as rollouts:
        for number, rollout in enumerate(islice(rollouts, 6)):
            plain = raw.rollout(alternating, STEPS)
            known = np.concatenate(history[: 1 + max(number - ahead, 0)])
            mean, scale = known.mean((0, 1), float), np.sqrt(known.var((0, 1), float) + 1e-6)
            for field in ("states", "next_states", "terminal_observations"):
                assert_allclose(getattr(rollout, field), (getattr(plain, field) - mean) / scale, 1e-4, 1e-5)
            assert_array_equal(rollout.extras["seen"], rollout.states)
            history.append(np.concatenate([plain.states[1:], plain.next_states[None]]))
    assert (normalizer.state_dict()[""]["count"], normalizer.read_only) == (3 * (1 + 6 * STEPS), False)


@pytest.mark.parametrize("wrap", [learning, lambda tasks: learning(learning(tasks))], ids=["once", "twice"])
def test_a_checkpoint_has_the_statistics_of_the_rollouts_under_way(pool, wrap):
    first, second = wrap(pool(processes=1)), wrap(pool(seed=1))
    first.reset()
    with first.collect(echo, STEPS, ahead=2) as rollouts:
        list(islice(rollouts, 4))
        torch.save(first.state_dict(), file := io.BytesIO())
        expected = list(islice(rollouts, 4))
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    with second.collect(echo, STEPS, ahead=2) as rollouts:
        for found, original in zip(islice(rollouts, 4), expected, strict=True):
            assert_array_equal(found.extras["seen"], found.states)
            assert_array_equal(found.states, original.states)
            assert_array_equal(found.rewards, original.rewards)


def test_new_statistics_do_not_change_the_code_that_is_sent(pool, monkeypatch):
    codes, pack = [], PickledPolicy.pack
    monkeypatch.setattr(PickledPolicy, "pack", lambda *given: codes.append(packed := pack(*given)) or packed)
    tasks = learning(pool())
    tasks.reset()
    with tasks.collect(echo, STEPS) as rollouts:
        list(islice(rollouts, 4))
    assert len(codes) >= 4 and len({packed.code for packed in codes}) == 1
