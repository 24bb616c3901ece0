"""States and actions of every space arrive as they were sent."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

from deeprl_tasks import GymTask, TaskError
from tests.pool.conftest import on_transports
from tests.pool.envs import Sampler, Scripted
from tests.pool.oracle import assert_plays_like, assert_same, row

VECTOR = spaces.Box(-1, 1, (2,), np.float32)
SPACES = {
    **{dtype: spaces.Box(-9, 9, (2, 3), dtype) for dtype in ("float16", "float32", "float64", "int8")},
    "int64": spaces.Box(2**60, 2**61, (2,), np.int64),
    "uint16": spaces.Box(0, 65535, (3,), np.uint16),
    "bool": spaces.Box(0, 1, (5,), bool),
    "image": spaces.Box(0, 255, (7, 5, 3), np.uint8),
    "unbounded": spaces.Box(-np.inf, np.inf, (1,), np.float64),
    "discrete": spaces.Discrete(5, start=-2),
    "multi-discrete": spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [-1, 0]]),
    "multi-binary": spaces.MultiBinary((2, 3)),
    "text": spaces.Text(6),
    "sequence": spaces.Sequence(VECTOR),
    "stacked": spaces.Sequence(VECTOR, stack=True),
    "graph": spaces.Graph(VECTOR, spaces.Discrete(3)),
    "one-of": spaces.OneOf([VECTOR, spaces.Discrete(2)]),
    # As many parts as the tests have tasks, so that mixing up the two axes would fit.
    "tuple": spaces.Tuple([spaces.Discrete(4), spaces.Discrete(9), spaces.Discrete(7)]),
    "dict": spaces.Dict([("z", VECTOR), ("a", spaces.Tuple([spaces.Text(3), spaces.Dict(n=VECTOR)]))]),
}
EVERYTHING = spaces.Dict(SPACES)


def echo_pool(make_pool, action_space):
    pool = make_pool(partial(Sampler, VECTOR, action_space), 3)
    pool.reset()
    return pool


def received(result):
    return [info["action"] for info in result[3]]


@on_transports("inline", "fork")
@pytest.mark.parametrize("name", SPACES)
@pytest.mark.sweep
def test_each_space_carries_states_and_actions(make_pool, name):
    env_fn = partial(Sampler, SPACES[name], SPACES[name])
    pool = make_pool(env_fn, 3)
    assert pool.observation_space == pool.action_space == SPACES[name]
    assert assert_plays_like(pool, env_fn, steps=8)


@on_transports("inline", "one-pipe", "pipes", "fork", "sockets", "ray")
@pytest.mark.sweep(at_most=2)
def test_all_spaces_nested_in_one(make_pool):
    env_fn = partial(Sampler, EVERYTHING, EVERYTHING)
    pool = make_pool(env_fn, 4)
    assert assert_plays_like(pool, env_fn, steps=6)

    alone = env_fn().reset(seed=5)[0]
    assert_same(pool.reset(2, seed=5), alone)
    assert_same(row(EVERYTHING, pool.reset([3, 0], seed=[5, 6]), 0), alone)
    actions = pool.sample_actions()
    rows = [row(EVERYTHING, actions, task) for task in range(4)]
    assert all(action in EVERYTHING for action in rows)
    np.testing.assert_equal(received(pool.step([rows[3], rows[1]], ids=[3, 1])), [rows[3], rows[1]])


@on_transports("pipes", "sockets", "python")
@pytest.mark.sweep(at_most=1)
def test_states_and_actions_larger_than_a_pipe(make_pool):
    large = spaces.Box(0, 1, (300_000,), np.float32)
    env_fn = partial(Sampler, spaces.Tuple([large, spaces.OneOf([large])]), large)
    assert_plays_like(make_pool(env_fn, 3), env_fn, steps=3)


@on_transports("inline", "fork")
@pytest.mark.parametrize("shape", [(), (0,)])
def test_boxes_with_one_number_or_none(make_pool, shape):
    space = spaces.Box(0, 1, shape, np.float32)
    pool = make_pool(partial(Sampler, space, space), 3)
    assert pool.reset().shape == (3, *shape)
    actions = pool.sample_actions()
    result = pool.step(actions)
    assert (result[0].shape, result[0].dtype) == ((3, *shape), np.float32)
    assert_same(np.array(received(result)), actions)


def test_a_float_action_arrives_unclipped_in_the_callers_precision(make_pool):
    pool, alone = echo_pool(make_pool, VECTOR), GymTask(Sampler(VECTOR, VECTOR))
    exact = np.array([[0.1, 7.3], [-1 / 3, -50], [1e-9, 1]])
    for actions in (exact, exact.astype(np.float32), exact.astype(np.float16), np.asfortranarray(exact)):
        assert_same(received(pool.step(actions)), list(actions))
        assert_same(received(pool.step(actions[:2], ids=[2, 0])), list(actions[:2]))
        assert_same(alone.step(actions[0])[3]["action"], actions[0])
    assert_same(received(pool.step(exact.tolist())), list(exact))
    assert_same(received(pool.step(np.ones((3, 2), int))), list(np.ones((3, 2), np.float32)))


@on_transports("inline", "fork")
def test_discrete_actions_may_be_whole_numbers_of_any_type(make_pool):
    pool = echo_pool(make_pool, spaces.Discrete(3))
    for actions in ([1, 0, 1], (1, 0, 1), *(np.array([1, 0, 1], kind) for kind in "?Bif")):
        assert_same(received(pool.step(actions)), [1, 0, 1])


@on_transports("inline", "fork")
def test_the_caller_may_reuse_its_actions_after_send(make_pool):
    pool, actions = echo_pool(make_pool, VECTOR), np.ones((1, 2))
    for task in range(3):
        pool.send(actions, ids=[task])
        actions += 1
    assert [action[0] for action in received(pool.recv()[1])] == [1, 2, 3]


def test_an_env_that_changes_its_action_leaves_the_callers_alone(open_pool):
    class Clipping(Sampler):
        def step(self, action):
            return super().step(np.clip(action, -1, 1, out=action))

    pool, actions = open_pool(lambda: Clipping(VECTOR, VECTOR), 2, processes=0), np.full((2, 2), 5.0)
    pool.reset()
    pool.step(actions)
    assert (actions == 5).all()


@on_transports("inline")
@pytest.mark.parametrize(
    ("name", "actions", "message"),
    [
        ("discrete", [0, 1], r"\(3,\).*\(2,\)"),
        ("discrete", [0, 3, 0], "-2 to 2.* 3"),
        ("discrete", np.array([0, -3, 0]), "-2 to 2.*-3"),
        ("discrete", np.array([0, 2**64 - 1, 0], np.uint64), "18446744073709551615"),
        ("discrete", [0, 0.5, 0], "0.5"),
        ("discrete", [0, np.nan, 0], "nan"),
        ("discrete", ["a", "b", "c"], "numbers"),
        ("discrete", 1, "shape"),
        ("discrete", None, "None"),
        ("float32", np.zeros((2, 3)), r"\(3, 2, 3\).*\(2, 3\)"),
        ("float32", np.zeros((3, 1, 3)), r"\(3, 1, 3\)"),
        ("unbounded", [[0], [0, 1], [0]], "different lengths"),
        ("int8", np.full((3, 2, 3), 300), "300"),
        ("multi-discrete", np.zeros((3, 2, 2), int), "MultiDiscrete"),
        ("multi-binary", np.full((3, 2, 3), 2), "0 to 1"),
        ("text", ["a", "b"], "3 actions.*2"),
        ("text", "abc", "one per task"),
        ("tuple", [(0, 0, 0), (0, 0, 0), (4, 0, 0)], r"\[0\]"),
        ("tuple", [(0, 0)] * 3, "tuple of 3"),
        ("dict", {"z": np.zeros((3, 2))}, "keys"),
    ],
)
def test_bad_actions_are_refused(make_pool, name, actions, message):
    pool = echo_pool(make_pool, SPACES[name])
    for move in (pool.step, pool.send):
        with pytest.raises((ValueError, TypeError), match=message):
            move(actions)
    pool.step(pool.sample_actions())


def test_rewards_of_any_numeric_form_become_float64(make_pool):
    pool = make_pool(partial(Scripted, length=99), 2)
    pool.reset()
    for reward in (np.array([0.1]), np.float32(0.1), np.array(0.1, np.float16), 3, np.int8(3), np.True_):
        pool.set_attr("reward", reward)
        assert_same(pool.step([0, 0])[1], np.full(2, np.asarray(reward).item(), np.float64))


@on_transports("inline", "fork")
def test_a_state_takes_the_dtype_of_its_space(make_pool):
    pool = make_pool(Scripted, 2)
    pool.reset()
    for state in ([1, 2], np.array([1.0, 2.0])):
        pool.set_attr("state", state)
        assert_same(pool.step([0, 0])[0], np.array([[1, 2], [1, 2]], np.float32))


@on_transports("inline", "fork")
@pytest.mark.parametrize(
    ("name", "value"),
    [("state", np.zeros(1, np.float32)), ("state", 0.0), ("state", [1e300, 0]), ("reward", np.ones(2))],
)
def test_a_result_that_does_not_fit_is_never_bent_to_fit(make_pool, name, value):
    pool = make_pool(Scripted, 3)
    pool.reset()
    pool.set_attr(name, value, ids=[1])
    with pytest.raises(TaskError, match=name) as caught:
        pool.step([0, 0, 0])
    assert caught.value.index == 1
