"""Seeds: exact ones, derived ones, fresh ones, and the global generators."""

import random

import numpy as np
import pytest

from deeprl_tasks import GymTask
from tests.pool.conftest import on_transports
from tests.pool.envs import GlobalNoise, Walk
from tests.pool.oracle import assert_same


def trace(pool, **reset):
    """The states of random play over several episodes, and the actions."""
    states, actions = [pool.reset(**reset)], []
    for _ in range(12):
        actions.append(pool.sample_actions())
        states.append(pool.step(actions[-1])[0])
    return np.array(states), np.array(actions)


@pytest.fixture
def inline(open_pool):
    return lambda task_fn=Walk, count=4, **arguments: open_pool(task_fn, count, processes=0, **arguments)


def test_a_seed_gives_the_same_run_on_every_layout(make_pool, inline):
    pool, expected = make_pool(Walk, 4, seed=3), trace(inline(seed=3))
    assert_same(trace(pool), expected)
    assert_same(trace(pool, seed=3), expected)
    assert not np.isin(trace(pool)[0], expected[0]).any()


def test_nearby_seeds_share_no_task(inline):
    pool = inline(count=64)
    firsts = np.concatenate([pool.reset(seed=seed)[:, 0] for seed in range(8)])
    assert len(set(firsts)) == len(firsts)


def test_a_task_keeps_its_stream_in_a_larger_pool(inline):
    assert_same(inline(count=7, seed=1).reset()[:4], inline(seed=1).reset())


@pytest.mark.parametrize("seeds", [[7, 0, 7, 2**40], (7, 0, 7, 9), np.array([7, 0, 7, 9]), range(4)])
def test_a_list_gives_each_task_its_exact_seed(inline, seeds):
    assert_same(inline(seed=seeds).reset(), np.array([Walk().reset(seed=int(seed))[0] for seed in seeds]))


@on_transports("inline", "fork")
def test_no_seed_draws_fresh_ones(make_pool):
    one, other = trace(make_pool(Walk, 4)), trace(make_pool(Walk, 4))
    assert len({*one[0][0, :, 0], *other[0][0, :, 0]}) == 8
    assert (one[1] != other[1]).any()


def test_the_pools_seeds_override_a_tasks_own(inline):
    def self_seeded():
        task = GymTask(Walk())
        task.reset(seed=5)
        task.seed(5)
        return task

    assert_same(inline(self_seeded, seed=0).reset(), inline(seed=0).reset())
    assert len(set(inline(self_seeded).reset()[:, 0])) == 4


def test_the_constructors_seed_waits_for_each_tasks_first_reset(inline):
    pool, expected = inline(seed=0), inline(seed=0).reset()
    assert_same(pool.reset(2), expected[2])
    assert_same(pool.reset([3, 0]), expected[[3, 0]])


def test_sampled_actions_differ_between_tasks_and_seeds(inline):
    actions, others = trace(inline(seed=0))[1], trace(inline(seed=1))[1]
    assert set(actions.flat) == {-1, 0, 1}
    assert len({tuple(column) for column in (*actions.T, *others.T)}) == 8


@pytest.mark.sweep(at_most=2)
def test_global_generators_are_seeded_for_each_task(make_pool):
    first = make_pool(GlobalNoise, 4, seed=0).reset()
    assert len(set(first.flat)) == 8
    pool = make_pool(GlobalNoise, 4, seed=0)
    assert_same(pool.reset(), first)
    assert not np.isin(pool.reset(seed=1), first).any()
    assert_same(pool.reset(seed=0), first)


@on_transports("inline", "fork")
def test_the_callers_generators_are_left_alone(make_pool):
    before = random.getstate(), np.random.get_state()
    pool = make_pool(Walk, 2, seed=0)
    trace(pool, seed=1)
    pool.rollout(lambda states: [0] * len(states), 2)
    assert_same((random.getstate(), np.random.get_state()), before)
