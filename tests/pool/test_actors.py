"""Actors see what a loop over ``step`` would show them, and their memory follows their task."""

import dataclasses
from collections import namedtuple

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from deeprl_tasks import Actor, PolicyOutput, TaskError
from deeprl_tasks.pool.caller.snapshots import codec
from deeprl_tasks.pool.worker.rollout.driver import Driver
from tests.pool.conftest import on_transports
from tests.pool.envs import EpisodicLife, Lives

Pair = namedtuple("Pair", "count total")


class Teller(Actor):
    """Plays CartPole by its memory, and tells all that it saw."""

    def start(self, observation_space, action_space):
        return {"pair": Pair(0, np.zeros(observation_space.shape)), "nothing": None}

    def act(self, seen, memory):
        count, total = memory["pair"]
        told = {"count": count.copy(), "starts": seen.starts, "rewards": seen.rewards, "ids": seen.ids}
        total += seen.states
        actions = (total.sum(1) * 1000).astype(int) % 2
        return PolicyOutput(actions, told), {"pair": Pair(count + 1, total), "nothing": None}


def fields(rollout):
    """All of a rollout but the times of its episodes."""
    found = {field.name: getattr(rollout, field.name) for field in dataclasses.fields(rollout)}
    return found | {"episodes": [episode | {"t": 0} for episode in rollout.episodes]}


@on_transports("inline", "pipes", "python", "ray")
@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.sweep(at_most=2)
def test_an_actor_plays_as_it_would_in_a_loop_over_step(make_pool, open_pool, kernels):
    pool = make_pool("CartPole-v1", 5, seed=0, kernels=kernels)
    twin = open_pool("CartPole-v1", 5, seed=0, processes=0, kernels=False)
    pool.reset()
    states, counts, totals = twin.reset(), np.zeros(5, int), np.zeros((5, 4))
    dones, rewards, ends = np.ones(5, bool), np.zeros(5), 0
    for steps in (30, 1, 17):
        found = pool.rollout(Teller(), steps)
        np.testing.assert_equal(found.memory, {"pair": (counts, totals), "nothing": None})
        assert type(found.memory["pair"]).__name__ == "Pair"
        for step in range(steps):
            told = {key: values[step] for key, values in found.extras.items()}
            expected = {"count": counts, "starts": dones, "rewards": rewards * ~dones, "ids": np.arange(5)}
            np.testing.assert_equal((told, found.states[step]), (expected, states))
            counts, totals = counts + 1, totals + states
            states, rewards, dones, _ = twin.step((totals.sum(1) * 1000).astype(int) % 2)
            counts[dones] = totals[dones] = 0
            ends += dones.sum()
    assert ends > 5


@on_transports("inline", "fork")
def test_steps_resets_and_plain_rollouts_between_an_actors_rollouts(make_pool):
    pool, actor = make_pool("CartPole-v1", 3, seed=0), Teller()
    pool.reset()
    pool.rollout(actor, 2)
    pool.reset(1)
    pool.step([0, 1], ids=[0, 1])
    pool.reset(2)
    told = pool.rollout(actor, 1).extras
    assert told["count"].tolist() == [[2, 0, 0]]
    assert told["starts"].tolist() == [[False, False, True]]
    assert told["rewards"].tolist() == [[1, 1, 0]]

    while not pool.step([0], ids=0)[2][0]:
        pass
    pool.step([0], ids=0)
    assert not pool.rollout(lambda states: [1] * len(states), 1).dones.any()
    assert pool.rollout(actor, 1).extras["count"].tolist() == [[0, 1, 1]]
    assert pool.rollout(lambda states: [1] * len(states), 15).dones.any(0).all()
    assert pool.rollout(actor, 1).extras["count"].tolist() == [[0, 0, 0]]


def test_a_lost_life_begins_an_episode_for_the_actor(open_pool):
    class Counting(Actor):
        def start(self, observation_space, action_space):
            return 0

        def act(self, seen, memory):
            return PolicyOutput([0], {"count": memory, "starts": seen.starts}), memory + 1

    pool = open_pool(lambda: EpisodicLife(Lives()), 1, processes=0)
    pool.reset()
    found = pool.rollout(Counting(), 9)
    assert found.dones.sum() > len(found.episodes)
    np.testing.assert_equal(found.extras["starts"][1:], found.dones[:-1])
    np.testing.assert_equal(found.extras["count"] == 0, found.extras["starts"])


@on_transports("inline", "fork", "ray")
def test_memory_follows_snapshots_and_clones(make_pool, open_pool, tmp_path):
    pool, other = make_pool("CartPole-v1", 4, seed=0), open_pool("CartPole-v1", 4, processes=0)
    pool.reset()
    pool.rollout(Teller(), 5)
    pool.step([0, 1, 0, 1])
    pool.save(tmp_path / "saved")
    captured = pool.capture(2)
    expected = pool.rollout(Teller(), 30)
    assert expected.extras["count"][0].tolist() == [5] * 4

    other.load(tmp_path / "saved")
    np.testing.assert_equal(fields(other.rollout(Teller(), 30)), fields(expected))
    other.restore(captured, ids=[0])
    other.clone(0, ids=[1, 3])
    found = other.rollout(Teller(), 30)
    for task in (0, 1, 3):
        np.testing.assert_equal(found.actions[:, task], expected.actions[:, 2])
        for key in ("count", "starts", "rewards"):
            np.testing.assert_equal(found.extras[key][:, task], expected.extras[key][:, 2])


def test_an_actor_of_another_form_begins_from_its_own_start(open_pool, caplog):
    class Other(Actor):
        def start(self, observation_space, action_space):
            return np.full(2, 7.0)

        def act(self, seen, memory):
            return [0] * len(memory), memory + 1

    pool = open_pool("CartPole-v1", 2, processes=0)
    pool.reset()
    pool.rollout(Teller(), 2)
    assert pool.rollout(Other(), 2).memory.tolist() == [[7, 7]] * 2
    assert "another form" in caplog.text
    assert pool.rollout(Other(), 1).memory.tolist() == [[9, 9]] * 2


class Masked(gymnasium.Env):
    """Allows one action, which its state shows, and tells the mask in one of several ways."""

    action_space = spaces.Discrete(3)

    def __init__(self, way):
        self.way, self.observation_space = way, spaces.Dict(allowed=spaces.Discrete(3))
        if way == "state":
            self.observation_space["action_mask"] = spaces.MultiBinary(3)
        if way == "method":
            self.action_masks = lambda: self.mask().astype(bool).tolist()

    def mask(self):
        return np.eye(3, dtype=float if self.way == "numeric info" else np.int8)[self.allowed]

    def shown(self):
        self.allowed = int(self.np_random.integers(3))
        masked = {"action_mask": self.mask()}
        state = {"allowed": self.allowed} | (masked if self.way == "state" else {})
        return state, masked if "info" in self.way else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.shown()

    def step(self, action):
        reward, ends = float(action == self.allowed), self.np_random.random() < 0.3
        state, info = self.shown()
        return state, reward, ends, False, info


class Lawful(Actor):
    def act(self, seen, memory):
        assert seen.action_mask.dtype == bool and seen.acting is None
        return seen.action_mask.argmax(1), None


@on_transports("inline", "fork", "ray")
@pytest.mark.parametrize("way", ["state", "info", "numeric info", "method"])
@pytest.mark.sweep(at_most=2)
def test_an_actor_sees_the_mask_whatever_came_before(make_pool, way):
    pool = make_pool(lambda: Masked(way), 6, seed=0)
    for before in (
        pool.reset,
        lambda: pool.step([0] * 6),
        lambda: pool.rollout(lambda states: [0] * len(states["allowed"]), 2),
        lambda: (pool.step([0] * 6), pool.load_state_dict(pool.state_dict())),
        lambda: (pool.step([0] * 6), pool.clone(1, [0, 4])),
        lambda: None,
    ):
        before()
        found = pool.rollout(Lawful(), 6)
        assert found.rewards.all() and found.memory is None


@pytest.mark.parametrize("way", ["state", "info", "method"])
def test_the_driver_plays_subsets_and_goes_on_from_its_saved_state(open_pool, way):
    class Summing(Lawful):
        def start(self, observation_space, action_space):
            return 0.0

        def act(self, seen, memory):
            return super().act(seen, None)[0], memory + seen.rewards

    pool = open_pool(lambda: Masked(way), 3, seed=0, processes=0)
    states, driver = pool.reset(), Driver.for_pool(Summing(), pool)
    for step in range(20):
        ids = [0, 2] if step % 2 else None
        actions = driver.actions(states)
        _, rewards, dones, infos = pool.step(actions if ids is None else actions[ids], ids)
        assert rewards.all()
        driver.observe(rewards, dones, infos, ids)
        states, saved = pool.latest_states(), codec.encode(driver.state_dict())
        assert not driver.memory[0][ids or slice(None)][dones].any()
        driver = Driver.for_pool(Summing(), pool)
        driver.load_state_dict(codec.decode(saved))
    with pytest.raises(ValueError, match="form"):
        Driver.for_pool(Lawful(), pool).load_state_dict(codec.decode(saved))


@on_transports("inline", "one-pipe")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.sweep(at_most=1)
def test_an_actor_that_is_a_torch_module_gets_tensors(make_pool, dtype):
    import torch

    class Recurrent(torch.nn.Module, Actor):
        def __init__(self):
            super().__init__()
            self.cell, self.first = torch.nn.LSTMCell(4, 3), torch.nn.Parameter(torch.rand(3))

        def start(self, observation_space, action_space):
            return self.first, np.zeros(3)

        def act(self, seen, memory):
            assert all(isinstance(field, torch.Tensor) for field in seen[:4]) and seen.action_mask is None
            hidden, cell = self.cell(seen.states, memory)
            return PolicyOutput((hidden[:, 0] > 0).long(), {"hidden": hidden}), (hidden, cell)

    actor, pool = Recurrent().to(getattr(torch, dtype)), make_pool("CartPole-v1", 2, seed=0)
    pool.reset()
    first, second = pool.rollout(actor, 3), pool.rollout(actor, 1)
    np.testing.assert_equal(first.memory[0], [actor.first.tolist()] * 2)
    np.testing.assert_equal(second.memory[0], first.extras["hidden"][-1])
    states, *memory = (
        torch.tensor(each).to(actor.first.dtype) for each in (second.states[0], *second.memory)
    )
    np.testing.assert_allclose(second.extras["hidden"][0], actor.cell(states, memory)[0].tolist(), atol=1e-6)


def actor_that(act, start=lambda: np.zeros(2, int)):
    return type("Faulty", (Actor,), {"start": lambda *_: start(), "act": lambda _, *given: act(*given)})()


@pytest.mark.parametrize(
    ("actor", "message"),
    [
        (actor_that(lambda seen, memory: seen.ids), r"return \(actions, memory\)"),
        (actor_that(lambda seen, memory: PolicyOutput(seen.ids, {})), r"return \(actions, memory\)"),
        (actor_that(lambda seen, memory: (seen.ids, None)), r"shape \(2, 2\), but found None"),
        (actor_that(lambda seen, memory: (seen.ids, memory[0])), r"found int64 of shape \(2,\)"),
        (actor_that(lambda seen, memory: (seen.ids, memory / 2)), "to be int64 .* found float64"),
        (actor_that(lambda seen, memory: (seen.ids, seen.ids), lambda: None), "to be None"),
        (actor_that(lambda seen, memory: (seen.ids, {}), lambda: {"h": 0}), r"keys \['h'\]"),
        (actor_that(lambda seen, memory: (seen.ids, memory[:1]), lambda: (0, 0)), "tuple of 2"),
    ],
)
def test_a_memory_unlike_the_first_is_an_error(open_pool, actor, message):
    pool = open_pool("CartPole-v1", 2, processes=0)
    pool.reset()
    with pytest.raises(TaskError, match=message):
        pool.rollout(actor, 2)


def test_what_is_no_actor_is_refused_before_anything_moves(open_pool):
    class Lookalike:
        act = Teller.act

    pool = open_pool("CartPole-v1", 2, processes=0)
    states = pool.reset()
    for policy, message in [
        (Lookalike(), "Derive"),
        (Teller, "instance"),
        (Actor(), "must define act"),
        (actor_that(None, lambda: "text"), "start"),
    ]:
        with pytest.raises(TypeError, match=message):
            pool.rollout(policy, 2)
    Lookalike.__call__ = lambda self, states: [0] * len(states)
    np.testing.assert_equal(pool.rollout(Lookalike(), 1).states[0], states)
