"""Subsets, send and recv, options, reaching into tasks, and calls that are refused."""

import os
import pickle
import traceback
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

from deeprl_tasks import GymTask, NotReady, ParallelizedTask, ProcessWrapper, TaskError, make
from tests.pool.conftest import on_transports
from tests.pool.envs import Counter, Gated
from tests.pool.oracle import assert_same


def test_the_pool_describes_one_task(make_pool):
    pool, env = make_pool("CartPole-v1", 4, kernels=False), gymnasium.make("CartPole-v1")
    assert (pool.name, pool.names, pool.task_fn) == ("CartPole-v1", ["CartPole-v1"] * 4, "CartPole-v1")
    assert_same((pool.state_dim, pool.action_dim, pool.num_workers, len(pool)), (4, 2, 4, 4))
    assert (pool.observation_space, pool.action_space) == (env.observation_space, env.action_space)
    assert len(pool.pids) == len(pool.reset_infos) == 4


def test_the_workers_commands_have_their_numbers():
    commands = (ProcessWrapper.STEP, ProcessWrapper.RESET, ProcessWrapper.EXIT, ProcessWrapper.SPECS)
    assert commands == (0, 1, 2, 3)


@on_transports("inline", "fork")
def test_ids_are_indices_in_the_callers_order_or_a_mask(make_pool):
    pool = make_pool(Counter, 4)
    assert pool.reset(np.int64(2)).tolist() == [2, 0]
    assert pool.step([0], ids=2)[0].tolist() == [[2, 1]]
    pool.reset()
    for ids, ranks in [
        ([3, 0], [3, 0]),
        ((1,), [1]),
        (range(1, 3), [1, 2]),
        (np.array([3, 2, 1, 0], np.uint8), [3, 2, 1, 0]),
        (np.array([True, False, False, True]), [0, 3]),
        (np.zeros(4, bool), []),
    ]:
        assert pool.reset(ids)[:, 0].tolist() == ranks
        assert pool.step([0] * len(ranks), ids)[0].tolist() == [[rank, 1] for rank in ranks]
        assert pool.get_attr("rank", ids) == ranks


@on_transports("pipes", "fork", "ray")
def test_recv_delivers_other_processes_tasks_while_one_resets(make_pool, tmp_path):
    pool = make_pool(lambda rank: Gated(1, rank), 2)
    pool.reset()
    pool.set_attr("gate", str(tmp_path / "open"), ids=[0])
    pool.send([0, 0])
    for _ in range(3):
        ids, (states, _, _, _) = pool.recv(1)
        assert (ids.tolist(), states.tolist()) == ([1], [[1, 0]])
        assert pool.step([0], ids=[1])[2].all() and pool.get_attr("rank", ids=[1]) == [1]
        pool.send([0], ids)
    (tmp_path / "open").touch()
    assert pool.recv()[0].tolist() == [0, 1]


@on_transports("pipes")
def test_refused_calls_move_nothing(make_pool):
    pool = make_pool(partial(Counter, length=99), 4)
    for early in (partial(pool.step, [0] * 4), partial(pool.send, [0] * 4)):
        with pytest.raises(NotReady, match="reset"):
            early()
    pool.reset()
    with pytest.raises(NotReady, match="send"):
        pool.recv()
    for wrong in (
        partial(pool.step, [0, 0]),
        partial(pool.step, [0, 0, 0, 3]),
        partial(pool.step, np.zeros((4, 2), int)),
        partial(pool.step, [0, 0], [1, 1]),
        partial(pool.send, [0, 0], [1, 1]),
        partial(pool.step, [0, 0], [0, 4]),
        partial(pool.step, [0], [-1]),
        partial(pool.step, [0], [0.0]),
        partial(pool.step, [0], [True]),
        partial(pool.reset, 4),
        partial(pool.reset, "all"),
        partial(pool.reset, seed=[1, 2]),
        partial(pool.reset, seed=-1),
        partial(pool.reset, seed=0.5),
        partial(pool.reset, options=3),
        partial(pool.reset, options=[{}, {}]),
        partial(pool.reset, options={"unpicklable": (each for each in ())}),
        partial(pool.set_attr, "steps", (each for each in ())),
        partial(pool.get_attr, None),
    ):
        with pytest.raises((ValueError, TypeError)):
            wrong()

    pool.send([0], ids=[2])
    for busy in (
        partial(pool.step, [0] * 4),
        partial(pool.send, [0, 0], [0, 2]),
        partial(pool.rollout, np.argmax, 1),
        partial(pool.get_attr, "steps"),
        partial(pool.set_attr, "steps", 7),
        partial(pool.call, "observe"),
        partial(pool.set_options, {}),
        pool.reset,
        pool.render,
    ):
        with pytest.raises(NotReady, match="Task 2"):
            busy()
    with pytest.raises(ValueError, match="min_ready"):
        pool.recv(0)
    assert pool.recv()[0].tolist() == [2]
    assert (pool.get_attr("steps"), pool.get_attr("resets")) == ([0, 0, 1, 0], [1] * 4)

    pool.close()
    pool.close()
    for late in (partial(pool.step, [0] * 4), partial(pool.get_attr, "steps"), pool.reset, pool.recv):
        with pytest.raises(NotReady, match="closed"):
            late()


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_workers": 0},
        {"num_workers": 2.0},
        {"task_fn": None},
        {"task_fn": Counter()},
        {"task_fn": []},
        {"task_fn": [Counter] * 3},
        {"task_fn": lambda config: Counter()},
        {"log_dir": 7},
        {"seed": "0"},
        {"seed": [0]},
        {"processes": -1},
        {"processes": 1.5},
        {"timeout": 1},
        {"start_method": "thread"},
        {"on_failure": "ignore"},
        {"backend": "threads"},
        {"info_keywords": ["r"]},
        {"info_keywords": [1]},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises((ValueError, TypeError), match=next(iter(arguments))):
        ParallelizedTask(**{"task_fn": Counter, "num_workers": 2, "processes": 0, **arguments})


def test_a_pool_cannot_be_pickled(open_pool):
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(open_pool(Counter, 1, processes=0))


@on_transports("inline", "fork")
def test_options_last_until_they_are_replaced(make_pool):
    class Popping(Counter):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)[0], {"level": (options or {}).pop("level", None)}

    def next_levels():
        levels = [info["reset_info"]["level"] for info in pool.step([0, 0])[3]]
        assert levels == [info["level"] for info in pool.reset_infos]
        return levels

    pool, options = make_pool(lambda: Popping(length=1), 2), {"level": 3}
    pool.reset(options=options)
    options["level"] = 99
    assert next_levels() == next_levels() == [3, 3]
    pool.set_options({"level": 4}, ids=[1])
    assert pool.get_attr("resets") == [3, 3]
    assert next_levels() == [3, 4]
    pool.reset(options=[{"level": 5}, None])
    assert next_levels() == [5, 4]
    pool.set_options(None)
    assert next_levels() == [None, None]


def test_reaching_into_tasks(make_pool):
    pool = make_pool(lambda rank: gymnasium.wrappers.TimeLimit(Counter(9, rank), 5), 3)
    assert pool.call("scaled", 2, by=10, name="x") == [(20, "x"), (21, "x"), (22, "x")]
    assert pool.call("scaled", 2, ids=[2, 0]) == [(4, None), (2, None)]
    assert pool.get_attr("name") == ["Counter"] * 3
    assert pool.get_attr("_max_episode_steps", ids=1) == pool.get_attr("max_steps", ids=1) == [5]
    pool.reset()
    pool.set_attr("length", 1, ids=[0])
    pool.set_attr("_max_episode_steps", 1, ids=[2])
    _, _, dones, infos = pool.step([0, 0, 0])
    assert dones.tolist() == [True, False, True]
    assert infos.array("TimeLimit.truncated").tolist() == [False, False, True]

    pool.set_attr("rank", [1])
    pool.get_attr("rank")[0].append(2)
    assert pool.get_attr("rank") == [[1]] * 3
    pool.set_attr("rank", 0)
    with pytest.raises(TaskError, match="absent") as caught:
        pool.get_attr("absent", ids=[1])
    assert caught.value.index == 1 and isinstance(caught.value.__cause__, AttributeError)
    assert pool.step([0, 0, 0])[0][1].tolist() == [0, 2]


@on_transports("inline", "fork")
def test_set_attr_changes_the_dynamics(make_pool):
    pool, env = make_pool("CartPole-v1", 2, kernels=False), gymnasium.make("CartPole-v1")
    pool.reset(seed=[0, 0])
    env.reset(seed=0)
    pool.set_attr("gravity", 1.0, ids=[1])
    env.unwrapped.gravity = 1.0
    states = pool.step([0, 0])[0]
    assert_same(states[1], env.step(0)[0])
    assert (states[0] != states[1]).any()


def test_set_attr_on_max_steps_changes_the_time_limit(open_pool):
    pool = open_pool("CartPole-v1", 1, processes=0, kernels=False)
    pool.reset()
    pool.set_attr("max_steps", 2)
    assert pool.get_attr("max_steps") == [2]
    assert [pool.step([0])[2][0] for _ in range(2)] == [False, True]


def test_a_reset_through_call_also_starts_the_statistics_anew(open_pool):
    pool = open_pool(Counter, 1, processes=0)
    pool.reset()
    pool.step([0])
    pool.call("reset")
    assert [pool.step([0])[3][0] for _ in range(3)][-1]["episode"]["l"] == 3


def test_set_attr_of_an_unknown_name_says_so(open_pool, caplog):
    open_pool(Counter, 2, processes=0).set_attr("lenght", 1)
    assert caplog.text.count("lenght") == 1


@on_transports("inline", "fork")
def test_render_gives_each_tasks_frame(make_pool):
    pool, env = make_pool("FrozenLake-v1", 3), gymnasium.make("FrozenLake-v1", render_mode="rgb_array")
    pool.reset(seed=[0, 1, 2])
    env.reset(seed=1)
    pool.step([2], ids=[1])
    env.step(2)
    assert_same(pool.render(ids=[1]), [env.render()])
    assert len(pool.render()) == 3


def test_a_tasks_exception_reaches_the_caller(make_pool):
    class Failing(Counter):
        def step(self, action):
            if self.rank == 2 and action:
                raise KeyError("no such move")
            return super().step(action)

    pool = make_pool(Failing, 4)
    pool.reset()
    with pytest.raises(TaskError, match="no such move") as caught:
        pool.step([1] * 4)
    assert caught.value.index == 2 and type(caught.value.__cause__) is KeyError
    assert 'raise KeyError("no such move")' in "".join(traceback.format_exception(caught.value))
    with pytest.raises(NotReady, match="reset"):
        pool.step([0] * 4)
    pool.reset()
    assert pool.step([0] * 4)[0][:, 1].tolist() == [1] * 4


@on_transports("inline", "fork")
def test_leaving_the_block_closes_every_task(make_pool, tmp_path):
    class Closing(Counter):
        def close(self):
            with open(tmp_path / str(self.rank), "a") as file:
                file.write("closed")

    with make_pool(Closing, 4):
        assert not os.listdir(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["closed"] * 4


@pytest.mark.parametrize(
    "task_fn",
    [
        "CartPole-v1",
        "gymnasium.envs.classic_control:CartPoleEnv",
        CartPoleEnv,
        partial(gymnasium.make, "CartPole-v1"),
        partial(make, "CartPole-v1"),
        partial(GymTask, "CartPole-v1"),
        lambda: gymnasium.make("CartPole-v1"),
        lambda log_dir: GymTask("CartPole-v1", log_dir),
        lambda rank, log_dir=None: make("CartPole-v1", log_dir),
        lambda **keywords: make("CartPole-v1", **keywords),
    ],
)
def test_every_form_of_task_fn_plays_and_logs(open_pool, task_fn, tmp_path):
    pool = open_pool(task_fn, 2, tmp_path, processes=0, kernels=False)
    assert_same(pool.reset(seed=[1, 2])[1], gymnasium.make("CartPole-v1").reset(seed=2)[0])
    episodes = sum(pool.step([0, 0])[2].sum() for _ in range(30))
    (file,) = tmp_path.iterdir()
    assert len(file.read_text().splitlines()) - 2 == episodes > 2


def test_a_task_fn_that_returns_no_task_is_an_error(open_pool):
    with pytest.raises(TaskError, match="task or an env"):
        open_pool(lambda: None, 1, processes=0)
