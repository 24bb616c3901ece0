"""A step's infos and a rollout give whole transitions as arrays, which are compared with the dicts."""

import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from deeprl_tasks import ParallelizedTask
from deeprl_tasks.adapters import to_torch
from deeprl_tasks.normalizers import RescaleNormalizer, RunningStatsNormalizer, normalize
from deeprl_tasks.pool.protocol.layout import Layout
from tests.adapters.envs import Chatty, Counter
from tests.pool.agents.envs import NestedRelay, Relay, UnevenRelay

LAST = "terminal_observation"


def start(task_fn, count=3, **settings):
    return ParallelizedTask(task_fn, count, seed=0, processes=0, **settings)


def short_pole():
    return gymnasium.make("CartPole-v1", max_episode_steps=15)


class Words(Counter):
    """Its states are tuples of texts, as a batch of two texts is too."""

    def __init__(self):
        super().__init__(2)
        self.observation_space = gymnasium.spaces.Tuple([gymnasium.spaces.Text(9)] * 2)

    def reset(self, **settings):
        super().reset(**settings)
        return ("a", "b"), {}

    def step(self, action):
        _, *rest = super().step(action)
        return ("a" * (1 + self.steps), str(action)), *rest


def leaves(layout, states, row=None):
    """The parts of ``states``, or of one row of them, as lists."""
    parts = [part if row is None else part[row] for part in layout.split(states, "the states")]
    return [part.tolist() if hasattr(part, "tolist") else part for part in parts]


def first_two(actions):
    return {key: part[:2] for key, part in actions.items()} if isinstance(actions, dict) else actions[:2]


POOLS = {
    "plain": lambda: start(short_pole),
    "views": lambda: start(short_pole, copy=False),
    "next step": lambda: start(short_pole, autoreset=AutoresetMode.NEXT_STEP),
    "nested": lambda: start(Chatty),
    "normalised": lambda: normalize(start(short_pole), RunningStatsNormalizer()),
    "torch": lambda: to_torch(normalize(start(short_pole), RunningStatsNormalizer())),
}


@pytest.mark.parametrize("build", POOLS.values(), ids=POOLS)
@pytest.mark.parametrize("ids", [None, [2, 0]])
def test_a_step_s_arrays_agree_with_its_dicts_and_outlast_pickling(build, ids):
    ends = np.zeros(2)
    with build() as tasks:
        tasks.reset()
        layout = Layout(tasks.observation_space)
        for _ in range(60):
            actions = tasks.sample_actions()
            states, _, dones, infos = tasks.step(actions if ids is None else first_two(actions), ids)
            early = infos.successors  # before the dicts are built
            assert type(infos.terminated) is type(infos.truncated) is type(dones)
            for each in infos, pickle.loads(pickle.dumps(infos)):
                assert each.began.tolist() == infos.began.tolist()
                assert (each.terminated | each.truncated).tolist() == dones.tolist()
                for row, info in enumerate(infos):
                    expected = leaves(layout, info[LAST]) if dones[row] else leaves(layout, states, row)
                    assert leaves(layout, each.successors, row) == leaves(layout, early, row) == expected
                    assert each.terminated[row] == (not info.get("TimeLimit.truncated", True))
            ends += int(infos.terminated.sum()), int(infos.truncated.sum())
    assert ends.all()


def test_both_flags_outlast_pickling():
    with start(lambda: gymnasium.wrappers.TimeLimit(Counter(1), 1), 1) as tasks:
        tasks.reset()
        infos = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(tasks.step([0])[3]))))
    assert (infos.terminated.tolist(), infos.truncated.tolist()) == ([True], [True])


def test_successors_share_no_memory_with_the_states():
    with start(short_pole, copy=False) as tasks:
        tasks.reset()
        states, _, _, infos = tasks.step([0, 0, 0])
        assert not np.shares_memory(states, infos.successors)


@pytest.mark.parametrize("scale", [None, 0.5])
def test_an_agent_that_leaves_has_its_last_state_as_its_successor(scale):
    pool = start(Relay, 2)
    with normalize(pool, RescaleNormalizer(scale)) if scale else pool as tasks:
        tasks.reset()
        steps = [tasks.step(np.ones((2, 3), int))[3] for _ in range(4)]
    counts = np.array([infos.successors[0, :, 0] for infos in steps]) / (scale or 1)
    assert counts.tolist() == [[2, 2, 2], [3, 3, 3], [0, 4, 4], [0, 5, 5]]
    assert [infos.truncated.tolist() for infos in steps] == [[False, False]] * 3 + [[True, True]]


ROLLED_OUT = {
    "plain": lambda: start(short_pole),
    "nested": lambda: start(Chatty),
    "words": lambda: start(Words, 2),
    "normalised": lambda: normalize(start(short_pole), RescaleNormalizer(0.5)),
    "torch": lambda: to_torch(start(Chatty)),
    "agents": lambda: start(Relay),
    "nested agents": lambda: start(NestedRelay),
    "uneven agents": lambda: to_torch(start(UnevenRelay)),
}


@pytest.mark.parametrize("build", ROLLED_OUT.values(), ids=ROLLED_OUT)
@pytest.mark.parametrize("steps", [1, 2, 16])
def test_a_rollout_s_successors_are_those_of_its_steps(build, steps):
    with build() as tasks, build() as stepped:
        tasks.reset(), stepped.reset()
        layout, actions = Layout(tasks.observation_space), tasks.sample_actions()
        rollout = tasks.rollout(lambda states: actions, steps)
        for step in range(steps):
            infos = stepped.step(actions)[3]
            assert rollout.terminated[step].tolist() == infos.terminated.tolist()
            assert leaves(layout, rollout.successors, step) == leaves(layout, infos.successors)
        assert leaves(layout, rollout.states, 0) != leaves(layout, rollout.successors, 0)


def forms(tasks, *arguments):
    tasks.reset()
    arrays = [tasks.step([0] * len(tasks))[3].array(*arguments) for _ in range(12)]
    return {(array.shape, array.dtype.name) for array in arrays}


@pytest.mark.parametrize(
    ("task_fn", "default", "form"),
    [
        ([lambda: Counter(2), lambda: Counter(3)], (), ((2, 2), "float32")),
        ([lambda: Counter(2), lambda: Counter(3)], (0,), ((2, 2), "float32")),
        ([lambda: Counter(2), lambda: Counter(3)], (None,), ((2,), "object")),
        (lambda: gymnasium.make("FrozenLake-v1", max_episode_steps=2), (), ((2,), "float64")),
        (lambda: gymnasium.make("FrozenLake-v1", max_episode_steps=2), (-1,), ((2,), "int64")),
        ("Blackjack-v1", (), ((2,), "object")),
    ],
)
def test_the_array_of_last_states_has_one_form_whoever_ends(task_fn, default, form):
    with start(task_fn, 2) as tasks:
        assert forms(tasks, LAST, *default) == {form}


class Reporting(Counter):
    """Has ``value`` in the info of every ``period``-th step."""

    def __init__(self, period, value):
        super().__init__(100)
        self.period, self.value = period, value

    def step(self, action):
        return *super().step(action)[:4], {} if (self.steps - self.period // 3) % self.period else {
            "x": self.value
        }


@pytest.mark.parametrize(
    ("value", "default", "form"),
    [
        (np.ones(3, np.float32), (), ((2, 3), "float32")),
        (np.ones(3, np.uint8), (-1,), ((2, 3), "int64")),
        (7, (), ((2,), "float64")),
        (7, (0,), ((2,), "int64")),
        (7, (np.nan,), ((2,), "float64")),
        (True, (), ((2,), "bool")),
        ("text", (0,), ((2,), "object")),
    ],
)
def test_an_array_keeps_its_form_when_all_some_or_none_have_the_key(value, default, form):
    with start([lambda: Reporting(2, value), lambda: Reporting(3, value)], 2) as tasks:
        assert forms(tasks, "x", *default) == {form}
