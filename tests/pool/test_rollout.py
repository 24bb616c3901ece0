"""``rollout`` runs the policy in the workers, and equals the same loop over ``step``."""

import random
import threading
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

from deeprl_tasks import NotReady, PolicyOutput, TaskError, load_results
from deeprl_tasks.pool.protocol import shared_memory as memory
from tests.pool.conftest import on_transports
from tests.pool.envs import Counter, EpisodicLife, Lives, Sampler, Walk
from tests.pool.oracle import assert_same, batched, row


def by_sign():
    """A policy for ``Walk``. Made here so that it travels by value, without this module."""
    return lambda states: np.sign(states[:, 0]).astype(int)


def stacked(batches):
    """Batches, one per step, as one time-major batch."""
    first = batches[0]
    if isinstance(first, dict):
        return {key: stacked([batch[key] for batch in batches]) for key in first}
    if isinstance(first, np.ndarray):
        return np.stack(batches)
    if isinstance(first[0], np.ndarray):
        return tuple(stacked(parts) for parts in zip(*batches, strict=True))
    return tuple(batches)


def assert_equals_the_loop(pool, twin, states, policy, steps, loop_policy=None):
    """``twin`` is where ``pool`` is, at ``states``. Returns the states after the rollout."""
    found, seen, chosen, results = pool.rollout(policy, steps), [], [], []
    for _ in range(steps):
        seen.append(states)
        chosen.append((loop_policy or policy)(states))
        states, *result = twin.step(chosen[-1])
        results.append(result)
    rewards, dones, infos = zip(*results, strict=True)
    ends = [(step, task, infos[step][task]) for step, task in np.argwhere(dones).tolist()]
    assert_same(found.states, stacked(seen), "states")
    assert_same(found.actions, stacked(chosen), "actions")
    assert_same((found.rewards, found.dones), (np.array(rewards), np.array(dones)))
    assert_same(found.truncated, np.array([each.array("TimeLimit.truncated") for each in infos]))
    assert_same(found.next_states, states, "next_states")
    terminal = batched(pool.observation_space, [info["terminal_observation"] for *_, info in ends])
    assert_same(found.terminal_observations, terminal, "terminal_observations")
    assert [(each["step"], each["task"], each["r"], each["l"]) for each in found.episodes] == [
        (step, task, info["episode"]["r"], info["episode"]["l"])
        for step, task, info in ends
        if "episode" in info
    ]
    assert_same(pool.reset_infos, twin.reset_infos, "reset_infos")
    return states


@pytest.fixture
def twins(make_pool, open_pool):
    """A pool, an inline one that is seeded alike, and their first states."""

    def twins(task_fn, count, **arguments):
        pool = make_pool(task_fn, count, seed=0, **arguments)
        twin = open_pool(task_fn, count, seed=0, processes=0, kernels=False)
        pool.reset()
        return pool, twin, twin.reset()

    return twins


@on_transports("inline", "one-pipe", "pipes", "fork", "sockets", "ray")
@pytest.mark.sweep(at_most=2)
def test_rollouts_equal_the_step_loop_and_mix_with_it(twins, tmp_path):
    pool, twin, states = twins(Walk, 5, log_dir=tmp_path)
    for steps in (20, 1, 3):
        assert_equals_the_loop(pool, twin, states, by_sign(), steps)
        for each in (pool, twin):
            each.reset(3, options={"offset": steps})
            each.send([1, -1], ids=[4, 0])
            each.recv()
        states = twin.step([0] * 5)[0]
        assert_same(pool.step([0] * 5)[0], states)
    expected = twin.episode_results()
    assert_same(pool.episode_results().returns, expected.returns)
    assert_same(load_results(tmp_path).lengths, expected.lengths)
    np.testing.assert_allclose(load_results(tmp_path).returns, expected.returns, atol=1e-6)


@pytest.mark.sweep(at_most=2)
def test_a_rollout_is_the_callers_to_keep_while_longer_and_shorter_ones_follow(twins):
    pool, twin, _ = twins(Walk, 4)
    lengths = (2, 300, 5, 700)
    found = [pool.rollout(by_sign(), steps) for steps in lengths]
    pool.close()
    for rollout, steps in zip(found, lengths, strict=True):
        assert_same(rollout.states, twin.rollout(by_sign(), steps).states)


@on_transports("pipes")
def test_a_rollout_takes_the_pipe_when_shared_memory_runs_out(twins, monkeypatch):
    pool, twin, states = twins(Walk, 4)
    states = assert_equals_the_loop(pool, twin, states, by_sign(), 3)
    monkeypatch.setattr(memory, "_available_bytes", lambda: 0)
    for steps in (50, 2):
        states = assert_equals_the_loop(pool, twin, states, by_sign(), steps)


@on_transports("inline", "fork")
@pytest.mark.parametrize(
    "arguments",
    [{"kernels": False}, {"kernels": True}, {"copy": False}, {"on_failure": "resume", "kernels": False}],
    ids=str,
)
def test_cartpole_rollouts_under_each_setting(twins, arguments):
    pool, twin, states = twins("CartPole-v1", 4, **arguments)
    for _ in range(2):
        states = assert_equals_the_loop(pool, twin, states, lambda states: (states[:, 2] > 0).astype(int), 60)


@on_transports("inline", "fork")
def test_float_actions_keep_their_precision(twins):
    pool, twin, states = twins("Pendulum-v1", 3, kernels=False)
    assert_equals_the_loop(pool, twin, states, lambda states: states[:, 1:2].astype(float) / 3, 5)


@on_transports("inline", "fork")
def test_a_lost_life_is_done_but_no_episode(twins):
    pool, twin, states = twins(lambda: EpisodicLife(Lives()), 3)
    assert_equals_the_loop(pool, twin, states, lambda states: np.zeros(len(states), int), 13)
    assert pool.episode_results().lengths.tolist() == [6] * 6


@pytest.mark.sweep(at_most=2)
def test_nested_states_and_tuple_actions(twins):
    pair = spaces.Tuple([spaces.Discrete(4), spaces.Box(0, 1, (2,), np.float32)])
    space = spaces.Dict(pair=pair, word=spaces.Text(4), image=spaces.Box(0, 255, (2, 2), np.uint8))
    pool, twin, states = twins(partial(Sampler, space, pair), 4)
    states = assert_equals_the_loop(pool, twin, states, lambda states: states["pair"], 8)
    assert_same(row(space, pool.step(states["pair"])[0], 3), row(space, twin.step(states["pair"])[0], 3))


@on_transports("inline", "fork")
def test_dict_actions_with_text(twins):
    space = spaces.Dict(number=spaces.Discrete(4), word=spaces.Text(4))
    assert_equals_the_loop(*twins(partial(Sampler, space, space), 4), lambda states: states, 6)


def test_extras_and_new_weights(make_pool):
    pool, weights, values = make_pool(Counter, 4), np.zeros(2), {}

    def policy(states):
        # It reuses its output array, and scales its input in place.
        value = values.setdefault(len(states), np.zeros(len(states)))
        value[:] = states @ weights
        states *= 2
        return PolicyOutput([0] * len(states), {"value": value, "doubled": states})

    pool.reset()
    for weights[:] in ([1, 10], [-3, 0.5]):
        found = pool.rollout(policy, 4)
        assert found.states[:, :, 0].tolist() == [[0, 1, 2, 3]] * 4
        assert_same(found.extras, {"value": found.states @ weights, "doubled": found.states * 2})
    assert pool.rollout(lambda states: [0] * len(states), 1).extras == {}


@on_transports("inline", "one-pipe", "fork", "ray")
@pytest.mark.sweep(at_most=1)
def test_a_torch_module_is_a_policy(twins):
    import torch

    class Actor(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.direction = torch.nn.Parameter(torch.ones(()))

        def forward(self, states):
            value = states[:, 0] * self.direction
            return PolicyOutput(value.sign().long(), {"value": value, "noise": torch.rand(len(states))})

    actor, (pool, twin, states) = Actor(), twins(Walk, 4)
    states = assert_equals_the_loop(pool, twin, states, actor, 5, by_sign())
    actor.direction.data *= -1
    assert_equals_the_loop(pool, twin, states, actor, 5, lambda states: -by_sign()(states))
    found, following = pool.rollout(actor, 3), pool.rollout(actor, 3)
    assert_same(found.extras["value"], -found.states[:, :, 0].astype(np.float32))
    assert len({*found.extras["noise"].flat, *following.extras["noise"].flat}) == 24


def noisy(generator):
    def policy(states):
        draws = [generator.random, np.random.rand, random.random]
        return PolicyOutput([0] * len(states), {"noise": [[draw() for draw in draws] for _ in states]})

    return policy


def test_a_random_policy_is_seeded_per_process_and_per_call(make_pool):
    def noise(pool, **reset):
        pool.reset(**reset)
        policy = noisy(np.random.default_rng())
        return np.array([pool.rollout(policy, 3).extras["noise"] for _ in range(2)])

    pool = make_pool(Counter, 4, seed=0)
    first = noise(pool)
    assert len(set(first.flat)) == first.size
    assert not np.isin(noise(pool, seed=1), first).any()
    assert_same(noise(pool, seed=0), first)


@on_transports("fork")
def test_a_policy_may_sample_from_a_seeded_space_or_a_torch_generator(make_pool):
    import torch

    pool, generator = make_pool(Counter, 3, seed=0), torch.Generator().manual_seed(0)
    space = spaces.Box(0, 1, (), np.float64, seed=0)
    pool.reset()
    for draw in (space.sample, lambda: torch.rand((), generator=generator).item()):
        policy = lambda states, draw=draw: PolicyOutput([0], {"noise": [draw()]})  # noqa: E731
        noise = np.array([pool.rollout(policy, 2).extras["noise"] for _ in range(2)])
        assert len(set(noise.flat)) == noise.size


@on_transports("inline", "fork")
def test_refused_rollouts_move_nothing(make_pool, transport):
    pool, guard = make_pool(Counter, 3), threading.Lock()
    with pytest.raises(NotReady, match="reset"):
        pool.rollout(by_sign(), 1)
    pool.reset()
    unpicklable = [] if transport == "inline" else [(lambda states: guard, 1)]
    for policy, steps in [(by_sign(), 0), (by_sign(), 1.5), (None, 1), *unpicklable]:
        with pytest.raises((ValueError, TypeError), match=r"steps|policy"):
            pool.rollout(policy, steps)
    pool.autoreset = False
    with pytest.raises(NotReady, match="autoreset"):
        pool.rollout(by_sign(), 1)
    assert pool.step([0] * 3)[0][:, 1].tolist() == [1] * 3


@on_transports("inline", "fork")
@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda states: 1 / 0, "ZeroDivisionError"),
        (lambda states: [0] * 9, "shape"),
        (lambda states: [3] * len(states), "0 to 2"),
        (lambda states: PolicyOutput([0] * len(states), {"value": 0.5}), "value"),
        (lambda states: PolicyOutput([0] * len(states), {str(states[0, 1]): states}), "extras"),
        (
            lambda states: (
                [0] * len(states) if states[0, 1] else PolicyOutput([0] * len(states), {"a": states})
            ),
            "extras",
        ),
    ],
    ids=["raises", "count", "range", "scalar extra", "other extras", "extras missing"],
)
def test_a_faulty_policy_is_an_error_and_reset_recovers(make_pool, policy, message):
    pool = make_pool(Counter, 3)
    pool.reset()
    with pytest.raises(TaskError, match=message):
        pool.rollout(policy, 2)
    pool.reset()
    assert pool.rollout(lambda states: [0] * len(states), 3).dones[-1].all()
