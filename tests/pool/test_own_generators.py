"""Each task, and each copy of a rollout's policy, has its own ``random`` and ``np.random``."""

import random
import sys
from random import getrandbits
from random import random as bound_early

import numpy as np
import pytest
from numpy.random import randn

from deeprl_tasks import PolicyOutput
from deeprl_tasks.common.own_generators import OwnGenerators
from tests.pool.conftest import on_transports
from tests.pool.habits import Drawing, SavedDrawing
from tests.pool.oracle import assert_same

COMPILED = "deeprl_tasks.common._compiled"


@pytest.fixture(params=["Switch", "_PointerSwitch", "_CopyingSwitch"])
def switch(request, monkeypatch):
    if request.param != "Switch":
        monkeypatch.setitem(sys.modules, COMPILED, None)
    if request.param == "_CopyingSwitch":
        monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    assert type(OwnGenerators(0).in_use).__name__ == request.param


def draws():
    """Each call leaves a normal number over, or uses that up."""
    return bound_early(), getrandbits(9), random.gauss(0, 1), random.randrange(99), randn(), np.random.rand()


def draws_of(python, numpy):
    return (
        *(python.random(), python.getrandbits(9), python.gauss(0, 1), python.randrange(99)),
        *(numpy.randn(), numpy.rand()),
    )


def seed_both(seed):
    random.seed(seed)
    np.random.seed(seed)


def test_owners_that_take_turns_draw_what_each_would_alone(switch):
    owners, alone = [OwnGenerators(0) for _ in range(3)], []
    for seed, own in enumerate(owners):
        own.around(seed_both)(seed)
        alone.append((random.Random(seed), np.random.RandomState(seed)))
    seed_both(7)
    caller = random.Random(7), np.random.RandomState(7)
    for turn in np.random.default_rng(0).integers(3, size=400):
        with owners[turn].in_use:
            assert owners[turn - 1].around(draws)() == draws_of(*alone[turn - 1])
            assert owners[turn].around(draws)() == draws_of(*alone[turn])
        assert draws() == draws_of(*caller)
    with owners[0].in_use:
        assert_same(np.random.get_state(), alone[0][1].get_state())
        assert random.getstate() == alone[0][0].getstate()


@pytest.mark.parametrize(
    "use",
    [
        lambda: None,
        draws,
        lambda: (random.gauss(0, 1), randn()),
        lambda: np.random.set_bit_generator(np.random.PCG64(np.random.randint(9, dtype=int))),
    ],
)
def test_a_saved_state_goes_on_elsewhere(switch, use):
    own, other = OwnGenerators(1), OwnGenerators(2)
    for _ in range(3):
        own.around(use)()
        other.set(saved := own.get())
        assert other.around(draws)() == own.around(draws)()
        own.set(saved)


def test_only_what_has_moved_is_saved_and_only_what_is_unseeded_is_seeded(switch):
    own = OwnGenerators(1)
    assert own.get() == {"seed": 1}
    own.around(np.random.seed)(5)
    own.around(random.random)()
    own.seed(2, unless_seeded=True)
    assert own.get().keys() == {"seed", "numpy"}
    assert own.around(np.random.rand)() == np.random.RandomState(5).rand()
    assert own.around(random.random)() == OwnGenerators(2).around(random.random)()


def test_an_exception_gives_the_generators_back(switch):
    before = random.getstate()
    with pytest.raises(ZeroDivisionError):
        OwnGenerators(0).around(lambda: random.random() / 0)()
    assert random.getstate() == before


def rewards(pool, steps=12):
    return np.array([pool.step([1] * len(pool))[1] for _ in range(steps)])


@pytest.mark.parametrize("kind", [Drawing, SavedDrawing])
def test_snapshots_and_clones_draw_what_the_original_does(open_pool, kind):
    pool, other = (open_pool(kind, 3, processes=0, seed=seed) for seed in (0, 1))
    pool.reset(), rewards(pool, 7)
    other.load_state_dict(pool.state_dict())
    assert_same(rewards(other), rewards(pool))
    pool.clone(0)
    assert (np.ptp(rewards(pool), axis=1) == 0).all()
    pool.clone(0, seed=3)
    assert len(set(rewards(pool).flat)) == 36


@on_transports("fork")
@pytest.mark.parametrize("kind", [Drawing, SavedDrawing])
def test_a_resumed_task_draws_on(make_pool, open_pool, kind):
    pool, expected = make_pool(kind, 4, on_failure="resume"), open_pool(kind, 4, processes=0, seed=0)
    expected.reset(), expected.reset(seed=5), rewards(expected, 3)
    pool.load_state_dict(expected.state_dict())
    assert_same(rewards(pool), rewards(expected))
    pool._scheduler.transport.connection(range(2)).process.send_signal(9)
    assert_same(rewards(pool), rewards(expected))


def test_a_snapshot_without_them_leaves_each_task_its_own(open_pool, monkeypatch):
    pool = open_pool(SavedDrawing, 3, processes=0, seed=0)
    pool.reset()
    with monkeypatch.context() as patch:
        dump = sys.modules["deeprl_tasks.pool.protocol.pickling"].dump_data
        patch.setattr(
            "deeprl_tasks.pool.protocol.pickling.dump_data",
            lambda tree: dump({key: tree[key] for key in tree.keys() - {"globals", "built"}}),
        )
        snapshot = pool.state_dict()
    pool.load_state_dict(snapshot)
    assert len(set(rewards(pool).flat)) == 36


@on_transports("pipes")
def test_a_function_of_the_module_that_a_task_fn_captures_draws_the_tasks_numbers(make_pool):
    def build(draw=bound_early, normal=randn):
        env = Drawing()
        env.drawn = draw(), normal()
        return env

    drawn = make_pool(build, 4, seed=0).get_attr("drawn")
    assert len(set(np.ravel(drawn))) == 8


@on_transports("inline", "fork")
def test_a_rollout_repeats_and_leaves_the_tasks_their_numbers(make_pool):
    pool = make_pool(Drawing, 4, seed=0)
    space, calls = pool.observation_space, []

    def policy(states):
        calls.append(None)
        noise = [(np.random.rand(), random.random(), *space.sample()) for _ in states if len(calls) > 2]
        return PolicyOutput([1] * len(states), {"noise": noise or np.zeros((len(states), 3))})

    pool.reset()
    snapshot, first = pool.state_dict(), pool.rollout(policy, 12)
    pool.load_state_dict(snapshot)
    assert_same(pool.rollout(policy, 12).extras, first.extras)
    assert len(set(first.extras["noise"][2:].flat)) == 120
    pool.load_state_dict(snapshot)
    assert_same(rewards(pool), first.rewards)


def test_the_action_space_of_a_seeded_pool_repeats(open_pool):
    def samples(seed):
        space = open_pool(Drawing, 1, processes=0, seed=seed).action_space
        return [space.sample() for _ in range(40)]

    assert samples(0) == samples(0) != samples(1)


def test_two_that_are_left_in_another_order_as_by_threads_give_the_process_its_own_back(switch):
    before = random.getstate(), np.random.get_bit_generator()
    first, second = OwnGenerators(1).in_use, OwnGenerators(2).in_use
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert (random.getstate(), np.random.get_bit_generator()) == before
