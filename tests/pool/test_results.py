"""What a step returns: infos, the ends of episodes, and who owns the arrays."""

import copy
import json
import pickle
import re
from collections import OrderedDict
from fractions import Fraction
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit

from deeprl_tasks import NotReady, ParallelizedTask
from tests.pool.conftest import on_transports
from tests.pool.envs import Counter, Scripted
from tests.pool.oracle import assert_same, without_times


@pytest.fixture
def step_with(open_pool):
    """The result of a step in which each task reports the info given for it, and task 1 is done."""

    def step(*infos):
        pool = open_pool(lambda rank: Scripted(1 if rank == 1 else 9), len(infos), processes=0)
        pool.reset()
        for task, info in enumerate(infos):
            pool.set_attr("info", info, ids=[task])
        return pool.step([0] * len(infos))

    return step


@on_transports("inline", "one-pipe", "pipes", "fork", "sockets", "ray")
def test_infos_arrive_whole_with_their_types(make_pool):
    info = {
        "plain": [None, True, 1, 0.7, 2**80, 1j, "é", b"\0", (1, [2]), {3}],
        "scalars": [kind(1.1) for kind in (np.float16, np.float32, np.float64, np.int32, np.uint8, np.bool_)],
        "nested": OrderedDict(mask=np.eye(2, dtype=bool), deeper={"empty": np.zeros((0, 2), np.int16)}),
        "objects": [Fraction(1, 3), re.compile("a+")],
        "large": np.arange(200_000),
        7: "a key that is no string",
    }
    pool = make_pool(partial(Scripted, length=2), 3)
    pool.reset()
    pool.set_attr("info", info, ids=[0, 2])
    pool.set_attr("info", {"plain": 0.7}, ids=[1])
    assert_same(list(pool.step([0, 0, 0])[3]), [info, {"plain": 0.7}, info])
    last = pool.step([0, 0, 0])[3][2]
    assert_same({key: last[key] for key in info}, info)


@on_transports("inline", "fork")
def test_infos_of_numbers_alone_keep_their_types(make_pool):
    kinds = (bool, int, float, np.bool_, np.int32, np.int64, np.float32, np.float64)
    pool = make_pool(partial(Scripted, length=99), 2)
    pool.reset()
    for info in (
        {str(position): kind(-1.1) for position, kind in enumerate(kinds)},
        *({"same key": value} for value in (1, True, 1.0, 2**63 - 1, 2**63, -np.inf, np.uint8(1))),
        {1: 0},
    ):
        pool.set_attr("info", info)
        assert_same(list(pool.step([0, 0])[3]), [info, info])


@on_transports("fork", "sockets", "python")
def test_messages_of_every_length_near_the_channels_limits(make_pool):
    pool = make_pool(partial(Scripted, length=9999), 1)
    pool.reset()
    for length in (*range(2**15 - 200, 2**15 + 1), *range(2**16 - 200, 2**16 + 1)):
        pool.set_attr("info", {"bytes": bytes(length)})
        assert pool.step([0])[3][0] == {"bytes": bytes(length)}


def test_the_end_of_an_episode(make_pool):
    # Task 0 terminates, task 1 is cut short, task 2 terminates exactly at its limit, and task 3 goes on.
    pool = make_pool(lambda rank: TimeLimit(Counter([2, 9, 2, 9][rank], rank), [9, 2, 2, 9][rank]), 4)
    pool.reset(options={"level": 3})
    assert list(pool.step([0] * 4)[3]) == [{}] * 4
    states, rewards, dones, infos = pool.step([0] * 4)
    assert_same(states, np.array([[0, 0], [1, 0], [2, 0], [3, 2]], np.float32))
    assert_same(rewards, np.ones(4))
    assert_same(dones, np.array([True, True, True, False]))
    ends = [
        {
            "terminal_observation": np.array([task, 2], np.float32),
            "reset_info": {"level": 3},
            "TimeLimit.truncated": task == 1,
            "episode": {"r": 2.0, "l": 2},
        }
        for task in range(3)
    ]
    assert_same(without_times(infos), [*ends, {}])
    assert json.dumps(infos[0]["episode"])


def test_without_autoreset_a_finished_task_waits_for_its_reset(make_pool):
    pool = make_pool(lambda rank: Counter(rank + 1, rank), 2, autoreset=False)
    pool.reset()
    states, _, dones, infos = pool.step([0, 0])
    assert (states.tolist(), dones.tolist()) == ([[0, 1], [1, 1]], [True, False])
    assert infos[0]["episode"]["l"] == 1 and "reset_info" not in infos[0]
    with pytest.raises(NotReady, match=r"Task 0.*reset"):
        pool.step([0, 0])
    assert pool.reset(dones).tolist() == [[0, 0]]
    pool.autoreset = True
    states, _, dones, _ = pool.step([0, 0])
    assert (states.tolist(), dones.tolist()) == ([[0, 0], [1, 0]], [True, True])


@on_transports("inline", "fork")
def test_a_taxi_that_follows_its_masks_makes_no_illegal_move(make_pool):
    pool, generator = make_pool("Taxi", 4, seed=0), np.random.default_rng(0)
    pool.reset()
    infos, episodes = pool.reset_infos, 0
    for _ in range(450):
        masks = [info.get("reset_info", info)["action_mask"] for info in infos]
        _, rewards, dones, infos = pool.step([generator.choice(mask.nonzero()[0]) for mask in masks])
        episodes += dones.sum()
        assert -10 not in rewards
    assert episodes >= 8


def test_results_belong_to_the_caller(make_pool):
    pool = make_pool(partial(Scripted, length=2), 2)
    pool.set_attr("info", {"list": [1]})
    pool.reset(options={"list": [1]})[:] = 99
    pool.reset_infos[0]["list"].append(2)
    kept = [pool.step([0, 0]) for _ in range(2)]
    expected = copy.deepcopy(kept)
    for _ in range(3):
        states, rewards, dones, infos = pool.step([0, 0])
        states[:], rewards[:], dones[:] = 99, 99, True
        infos[0]["list"].append(2)
        assert infos[1]["list"] == [1]
    assert pool.reset_infos == [{"list": [1]}] * 2
    pool.close()
    np.testing.assert_equal(*([(*step[:3], list(step[3])) for step in steps] for steps in (kept, expected)))


@on_transports("inline", "fork")
def test_tasks_that_return_one_shared_dict_get_infos_of_their_own(make_pool):
    shared = {}

    class Sharing(Counter):
        def step(self, action):
            shared["rank"] = self.rank
            return *super().step(action)[:4], shared

    pool = make_pool(Sharing, 6)
    pool.reset()
    assert list(pool.step([0] * 6)[3]) == [{"rank": rank} for rank in range(6)]


@on_transports("inline", "pipes", "fork")
def test_copy_false_gives_views_that_the_next_step_overwrites(make_pool):
    pool = make_pool(lambda: Counter(length=2), 3, copy=False)
    pool.reset()
    first, second = pool.step([0, 0, 0]), pool.step([0, 0, 0])
    assert all(np.shares_memory(one, other) for one, other in zip(first[:3], second[:3], strict=True))
    for _ in range(3):
        last = pool.step([0, 0, 0])[0]
    assert second[3][0]["terminal_observation"].tolist() == [0, 2]
    pool.close()
    assert last.tolist() == [[0, 1]] * 3


def test_infos_are_a_sequence_of_dicts(step_with):
    _, _, dones, infos = step_with({"n": 0}, {"n": 1}, {"n": 2})
    assert len(infos) == 3 and all(type(info) is dict for info in infos)
    assert infos[-1] == infos[np.int64(2)] == {"n": 2}
    for index, expected in [
        (slice(1, None), [1, 2]),
        (dones, [1]),
        (~dones, [0, 2]),
        (dones.tolist(), [1]),
        ([2, 0], [2, 0]),
        (np.zeros(3, bool), []),
        ([], []),
    ]:
        assert [info["n"] for info in infos[index]] == expected
    with pytest.raises(IndexError):
        infos[3]
    with pytest.raises(TypeError, match="array"):
        infos["n"]


def test_infos_keep_what_is_written_and_pickle(step_with):
    _, _, dones, infos = step_with({}, {}, {})
    infos[0]["mine"] = 1
    infos[dones][0]["terminal_observation"] = "replaced"
    infos[2] = {"whole": 2}
    for each in (infos, pickle.loads(pickle.dumps(infos)), copy.deepcopy(infos)):
        assert (each[0], each[2]) == ({"mine": 1}, {"whole": 2})
        assert each[dones][0]["terminal_observation"] == "replaced"


def test_infos_give_columns(step_with):
    infos = step_with(
        {"number": 0, "flag": True, "mask": np.ones(2, np.int8), "word": "a", "ragged": [1], "rare": 4},
        {"number": 0.7, "mask": np.zeros(2, np.int8), "ragged": [1, 2]},
    )[3]
    assert_same(infos.array("number"), np.array([0, 0.7]))
    assert_same(infos.array("flag"), np.array([True, False]))
    assert_same(infos.array("mask"), np.array([[1, 1], [0, 0]], np.int8))
    assert_same(infos.array("rare"), np.array([4, np.nan]))
    assert_same(infos.array("rare", default=-1), np.array([4, -1]))
    assert_same(infos.array("TimeLimit.truncated"), np.array([False, False]))
    assert infos.array("word").tolist() == ["a", None]
    assert infos.array("ragged").tolist() == [[1], [1, 2]]
    with pytest.raises(KeyError, match="number"):
        infos.array("nubmer")


class Tendons(gymnasium.Env):
    """Its infos hold arrays of many kinds, of which only short float64 vectors fit the columns."""

    observation_space = action_space = gymnasium.spaces.Discrete(7)
    ARRAYS = (
        *(np.arange(3.0), np.arange(8.0)[::-2], np.zeros(0), np.arange(40.0)),
        *(np.ones((2, 2)), np.ones(2, np.float32), np.array(1.5)),
    )

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 0.0, False, False, {"first": True, "array": self.ARRAYS[action], "last": action}


@pytest.mark.parametrize("processes", [0, 2])
def test_arrays_in_infos_keep_their_shapes_and_dtypes(processes):
    with ParallelizedTask(Tendons, 2, processes=processes) as pool:
        pool.reset()
        for action, expected in enumerate(Tendons.ARRAYS):
            pool.step([action, action])
            infos = pool.step([action, action])[3]
            np.testing.assert_array_equal(infos.array("array"), np.array([expected] * 2), strict=True)
            assert infos.array("last").tolist() == [action] * 2
            assert (list(infos[1]), infos[1]["last"]) == (["first", "array", "last"], action)
            np.testing.assert_array_equal(infos[1]["array"], expected, strict=True)
            assert infos[1]["array"].flags.writeable


class Briefed(gymnasium.Env):
    """Each episode lasts one step. Its reset info is in turn short, too long for the buffers, and empty."""

    observation_space = action_space = gymnasium.spaces.Discrete(1)
    episode = -1

    @staticmethod
    def briefing(episode):
        return [{"episode number": episode}, {"text": "x" * 2000}, {}][episode % 3]

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        return 0, self.briefing(self.episode)

    def step(self, action):
        return 0, 0.0, True, False, {}


@pytest.mark.parametrize("processes", [0, 2])
def test_reset_infos_of_any_length_reach_the_caller(processes):
    with ParallelizedTask(Briefed, 2, processes=processes) as pool:
        pool.reset()
        steps = [pool.step([0, 0])[3] for _ in range(6)]
        assert [infos[1]["reset_info"] for infos in steps] == list(map(Briefed.briefing, range(1, 7)))
        pool.rollout(lambda states: states, 3)
        assert pool.reset_infos == [Briefed.briefing(9)] * 2
        for episode in (10, 11, 12):
            pool.step([0], [1])
            assert pool.reset_infos == [Briefed.briefing(9), Briefed.briefing(episode)]
