"""A state or reward that does not fit its space is an error; harmless looseness is not."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from deeprl_tasks import GymTask, ParallelizedTask, TaskError, load_results
from tests.pool.reliability.conftest import WORKERS, on_workers
from tests.pool.reliability.faulty import Traps, Walk

FLOATS = spaces.Box(-1, 1, (3,), np.float32)
BYTES = spaces.Box(0, 255, (3,), np.uint8)
GOOD = np.zeros(3, np.float32)


class Echo(gymnasium.Env):
    """Returns whatever it was given as ``state`` and ``reward``."""

    action_space = spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space = space
        self.state, self.reward, self.ends = space.sample(), 0.0, False

    def reset(self, *, seed=None, options=None):
        return self.state if options else self.observation_space.sample(), {}

    def step(self, action):
        return self.state, self.reward, self.ends, False, {}


@pytest.fixture
def echoes(open_pool, workers):
    def open_echoes(space, check_finite=False, **attributes):
        pool = open_pool(lambda: Echo(space), 2, check_finite=check_finite, **WORKERS[workers])
        pool.reset()
        for name, value in attributes.items():
            pool.set_attr(name, value, ids=[1])
        return pool

    return open_echoes


@on_workers("inline", "fork")
@pytest.mark.parametrize(
    ("space", "state", "expected", "found"),
    [
        (FLOATS, 0.5, "(3,)", "shape ()"),
        (FLOATS, np.zeros(1, np.float32), "(3,)", "shape (1,)"),
        (FLOATS, np.zeros((1, 3), np.float32), "(3,)", "shape (1, 3)"),
        (FLOATS, None, "(3,)", "None"),
        (FLOATS, np.array([0, 0, 1e300]), "float32", "1e+300"),
        (BYTES, np.array([0, 0, 256]), "uint8", "256"),
        (BYTES, [0, -1, 0], "uint8", "-1"),
        (BYTES, np.array([0.5, 0, 0]), "uint8", "0.5"),
        (spaces.Dict(arm=FLOATS), {"leg": GOOD}, "arm", "leg"),
    ],
)
@pytest.mark.sweep
def test_a_state_that_does_not_fit_is_refused_wherever_it_comes(echoes, space, state, expected, found):
    pool = echoes(space, state=state)

    def last_step():
        pool.reset()
        pool.set_attr("ends", True)
        pool.step([0, 0])

    for call in (lambda: pool.step([0, 0]), last_step, lambda: pool.reset(options={"echo": True})):
        with pytest.raises(TaskError, match=r"Task 1 \(Echo\)") as caught:
            call()
        wanted, _, given = str(caught.value).splitlines()[0].partition("but found")
        assert expected in wanted
        assert found in given


@on_workers("inline", "fork")
@pytest.mark.parametrize("reward", [None, "1", np.zeros(2), [1, 2]])
def test_a_reward_must_be_one_number(echoes, reward):
    with pytest.raises(TaskError, match=r"Task 1 \(Echo\).*Expected one number as the reward, but found"):
        echoes(FLOATS, reward=reward).step([0, 0])


@on_workers("inline", "fork")
@pytest.mark.parametrize(
    ("state", "reward"),
    [(np.array([0.5, 0, 1]), np.array([2.0])), ([0.5, 0, 1], 2), (np.float32([9, -9, 0]), np.float32(2))],
)
def test_harmless_looseness_is_accepted(echoes, state, reward):
    states, rewards, _, _ = echoes(FLOATS, state=state, reward=reward).step([0, 0])
    assert (states.dtype, states[1].tolist(), rewards.tolist()) == (np.float32, list(state), [0, 2])


@on_workers("inline", "fork")
@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("where", ["state", "reward"])
@pytest.mark.sweep
def test_only_check_finite_refuses_nan_and_infinity(echoes, where, number):
    value = np.float32([0, number, 0]) if where == "state" else number
    states, rewards, _, _ = echoes(FLOATS, **{where: value}).step([0, 0])
    np.testing.assert_array_equal((states if where == "state" else rewards)[1], value)
    with pytest.raises(TaskError, match=rf"Task 1 \(Echo\).*{where}.*{number}"):
        echoes(FLOATS, check_finite=True, **{where: value}).step([0, 0])


def test_an_episode_whose_last_state_is_refused_is_not_logged_by_the_tasks_own_monitor(tmp_path):
    traps = Traps(tmp_path / "traps")
    task_fn = lambda log_dir: GymTask(Walk(0, traps, length=1), log_dir)  # noqa: E731
    with ParallelizedTask(task_fn, 1, tmp_path / "log", processes=0) as tasks:
        tasks.reset()
        traps.set(0, "step", "misfit")
        with pytest.raises(TaskError, match="Expected the state"):
            tasks.step([0])
        tasks.reset()
        tasks.step([0])
    assert len(load_results(tmp_path / "log")) == 1
