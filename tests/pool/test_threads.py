"""Tasks on threads of their own, and the limits of ``recv``."""

import dataclasses
import gc
import random
import signal
import threading
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest

from deeprl_tasks import GymTask, NotReady, ParallelizedTask, TaskError, TaskTimeout
from deeprl_tasks.normalizers import RunningStatsNormalizer, normalize
from deeprl_tasks.pool.caller import checkpoints
from tests.pool import waiting
from tests.pool.conftest import on_transports
from tests.pool.waiting import AsyncChat, Chat, is_first_time, played_alone, wait_for


@pytest.fixture
def chats(open_pool, tmp_path):
    """Makes a pool of threads in one process, whose task i has been reset with the seed i."""

    def chats(count, kind=Chat, **settings):
        settings = {"threads": True, "processes": 1, "start_method": "fork"} | settings
        pool = open_pool(partial(kind, tmp_path), count, **settings)
        assert pool.reset(seed=range(count)) == expected(count, [])
        return pool

    return chats


def expected(count, steps):
    return tuple(played_alone(task, [actions[task] for actions in steps])[-1] for task in range(count))


def play(pool, steps):
    """Each step must give what the envs give alone."""
    for taken, actions in enumerate(steps, 1):
        states, rewards, dones, _ = pool.step(actions)
        assert states == expected(len(pool), steps[:taken])
        assert rewards.tolist() == [taken + 1] * len(pool) and not dones.any()


@pytest.mark.parametrize(("kind", "start_method"), [(Chat, "spawn"), (Chat, "fork"), (AsyncChat, "fork")])
def test_tasks_wait_at_the_same_time_and_draw_what_they_would_alone(
    chats, tmp_path, kind, start_method, caplog
):
    pool = chats(12, kind, processes=2, start_method=start_method)
    play(pool, [["meet a12"] * 12, *[["say"] * 12] * 5])
    assert len(set(pool.pids)) == 2
    pool.close()
    assert len(list(tmp_path.glob("closed-*"))) == 12 and not caplog.records


def test_a_task_keeps_one_thread_from_its_constructor_on(chats):
    pool = chats(3, AsyncChat)
    pool.step(["say", "end", "say"])
    threads = pool.call("pause")
    assert list(map(len, threads)) == [1, 1, 1] and len(set.union(*threads)) == 3


def test_an_async_env_needs_no_threads_and_may_have_plain_wrappers(open_pool):
    def limited():
        return gymnasium.wrappers.TimeLimit(AsyncChat(), 2)

    with GymTask(limited()) as task:
        states = [task.reset(seed=5), task.step("a")[0]]
        assert task.step("b")[2]
    assert states == played_alone(5, ["a"])
    pool = open_pool(limited, 1, processes=0)
    assert [pool.reset(0, seed=5), *pool.step(["a"])[0]] == states


@pytest.mark.parametrize("name", ["CartPole-v1", "Blackjack-v1"])
def test_results_and_rollouts_are_those_of_any_pool(open_pool, name):
    def results(pool):
        pool.reset()
        steps = [pool.step(pool.sample_actions()) for _ in range(40)]
        rollout = pool.rollout(
            lambda states: np.zeros(np.shape(states[0] if name[0] == "B" else states)[0], int), 20
        )
        ends = [
            (info["terminal_observation"], info["episode"]["r"])
            for *_, dones, infos in steps
            for info in infos[dones]
        ]
        return [step[:3] for step in steps], ends, rollout.states, pool.episode_results().returns

    threaded = open_pool(name, 5, seed=1, threads=True, processes=2, start_method="fork")
    np.testing.assert_equal(results(threaded), results(open_pool(name, 5, seed=1, processes=0)))


def test_snapshots_and_clones(chats):
    pool = chats(3, autoreset=False)
    play(pool, steps := [["a", "b", "c"]] * 2)
    other = chats(3, processes=2, autoreset=False)
    assert other.load_state_dict(pool.state_dict()) == expected(3, steps)
    other.clone(2, [0])
    states = expected(3, [*steps, "ddd"])
    assert other.step(list("ddd"))[0] == (states[2], *states[1:])


@pytest.mark.parametrize("kind", [Chat, AsyncChat])
def test_a_hung_thread_is_resumed_and_harms_nobody_when_it_wakes(chats, tmp_path, kind, caplog):
    pool = chats(3, kind, timeout=1.5, on_failure="resume")
    pids, threads = pool.pids, pool.apply(lambda task: threading.get_ident())
    play(pool, steps := [list("abc"), ["a", "hang once", "c"]])
    assert pool.pids == pids and pool.apply(lambda task: threading.get_ident())[::2] == threads[::2]
    assert "Task 1" in caplog.text and "Task 0" not in caplog.text
    pool.send(list("abc"))
    assert pool.finishes_within(60)
    (tmp_path / "wake").touch()
    wait_for(tmp_path / "closed-1")
    assert pool.recv()[1][0] == expected(3, [*steps, "abc"])


def test_a_timeout_names_the_task_and_ends_its_endless_loop(chats, tmp_path):
    pool = chats(2, timeout=1.5)
    with pytest.raises(TaskTimeout, match=r"(?s)Task 1 .* 1.5 s.*in obey") as raised:
        pool.step(["a", "spin once"])
    assert raised.value.index == 1
    wait_for(tmp_path / "closed-1")
    pool.reset(seed=[0, 1])
    play(pool, [["a", "b"]])


@pytest.mark.parametrize(("fault", "spacing"), [("die once", 0), ("hold once", 1e9)])
@pytest.mark.sweep(at_most=1)
def test_threads_that_are_lost_with_their_process_are_resumed_side_by_side(
    chats, tmp_path, fault, spacing, monkeypatch
):
    monkeypatch.setattr(
        checkpoints, "_SPACING", spacing
    )  # whether a checkpoint or a step finds the last loss
    pool = chats(4, timeout=1.5 if fault == "hold once" else None, on_failure="resume")
    pids, steps = pool.pids, [["meet a4"] * 4, ["a", "b", fault, "d"], list("abcd")]
    play(pool, steps[:1])
    pool.step(steps[1])
    assert pool.step(steps[2])[0] == expected(4, steps) and pool.pids != pids
    # The replay of the first step can now end only if all take it at once.
    for mark in tmp_path.glob("a4-*"):
        mark.unlink()
    psutil.Process(pool.pids[0]).kill()
    assert pool.step(list("abcd"))[0] == expected(4, [*steps, "abcd"])


def test_a_task_that_always_ends_its_process_is_found_out(chats):
    pool = chats(4, on_failure="resume")
    states, _, dones, infos = pool.step(["a", "die always", "c", "d"])
    assert dones.tolist() == [False, True, False, False] and infos[1]["restarted"]
    states, alone = pool.step(list("abcd"))[0], expected(4, ["abcd"] * 2)
    assert (states[0], *states[2:]) == (alone[0], *alone[2:])


class Unrepeatable(Chat):
    def step(self, action):
        return super().step(action + str(random.SystemRandom().random()))


@pytest.mark.parametrize("on_failure", ["restart", "resume"])
def test_lost_threads_that_are_not_resumed_are_restarted(chats, on_failure):
    pool = chats(4, Unrepeatable, processes=2, on_failure=on_failure)
    before = pool.step(list("abcd"))[0]
    psutil.Process(pool.pids[0]).kill()
    _, _, dones, infos = pool.step(list("abcd"))
    assert dones.tolist() == [True, True, False, False]
    assert [info["terminal_observation"] for info in infos[:2]] == list(before[:2])
    assert not pool.step(list("abcd"))[2].any()


def test_ctrl_c_in_a_step(chats, tmp_path):
    pool = chats(3)

    def interrupt():
        wait_for(tmp_path / "a2-0")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        (tmp_path / "a2-9").touch()

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        pool.step(["meet a2", "await go", "c"])
    (tmp_path / "go").touch()
    pool.reset(seed=range(3))
    play(pool, [list("abc")])


@pytest.mark.parametrize("kind", [Chat, AsyncChat])
def test_a_task_that_is_stuck_gets_closed_too(chats, tmp_path, kind):
    pool = chats(3, kind)
    pool.send(["a", "await never", "c"])
    process = psutil.Process(pool.pids[0])
    pool.close()
    assert len(list(tmp_path.glob("closed-*"))) == 3 and not process.is_running()


def test_a_constructor_that_hangs_holds_up_no_other(chats, tmp_path):
    class Slow(Chat):
        def __init__(self, folder, rank):
            super().__init__(folder, rank)
            if (folder / "armed").exists() and is_first_time(folder / "once"):
                threading.Event().wait()

    pool = chats(3, Slow, start_timeout=2, on_failure="resume")
    (tmp_path / "armed").touch()
    assert pool.load_state_dict(pool.state_dict()) == expected(3, [])


def test_clones_of_an_async_env_leave_no_descriptors_open(chats):
    pool = chats(2, AsyncChat, initializer=gc.disable)
    before = psutil.Process(pool.pids[0]).num_fds()
    for _ in range(5):
        pool.clone(0, [1])
    assert psutil.Process(pool.pids[0]).num_fds() == before


def test_classes_of_the_script_and_the_initializer_reach_every_thread(open_pool):
    @dataclasses.dataclass
    class Move:
        text: str

    class Strict(Chat):
        action_space, draw = gymnasium.Space(), np.random.rand

        def step(self, action):
            assert isinstance(action, Move) and np.geterr()["over"] == "raise"
            return repr(self.draw()), 0.0, False, False, {}

    def initializer():
        random.calls = getattr(random, "calls", 0) + 1
        np.seterr(over="raise")

    pool = open_pool(Strict, 3, threads=True, processes=1, initializer=initializer)
    pool.reset(seed=[7, 7, 8])
    states = pool.step([Move("a")] * 3)[0]
    assert states[0] == states[1] != states[2] and pool.apply(lambda task: random.calls) == [1] * 3


def draw_elsewhere(task):
    (thread := threading.Thread(target=np.random.rand)).start()
    thread.join()


def write_to_a_module(task):
    waiting.WORLD.append(task.env.rank)


@pytest.mark.parametrize(
    ("habit", "sign"), [(draw_elsewhere, "threads that they start"), (write_to_a_module, "WORLD")]
)
def test_what_threads_share_gets_a_notice(chats, caplog, habit, sign):
    pool = chats(2)
    pool.apply(habit)
    pool.close()
    assert len(caplog.records) == 1 and sign in caplog.text


def test_what_cannot_run_on_threads_is_refused():
    def failing():
        raise OSError("no licence")

    env, threads = Chat(), partial(ParallelizedTask, threads=True, processes=1, start_method="fork")
    with pytest.raises(ValueError, match="needs local workers"):
        threads(Chat, 2, processes=0)
    with pytest.raises(TaskError, match="the same one"):
        threads(lambda: env, 2)
    with pytest.raises(TaskError, match="initializer: OSError: no licence"):
        threads(Chat, 2, initializer=failing)


@pytest.mark.parametrize("settings", [{}, {"threads": False, "processes": 3}], ids=["threads", "processes"])
def test_recv_gives_what_is_ready_after_its_timeout(chats, tmp_path, settings):
    pool = chats(3, **settings)
    pool.send(["await go", "b", "await go"])
    assert pool.recv(1)[0].tolist() == [1]
    for timeout in (0, 0.02):
        ids, (states, rewards, dones, infos) = pool.recv(timeout=timeout)
        assert len(ids) == len(states) == len(rewards) == len(dones) == len(infos) == 0
    (tmp_path / "go").touch()
    assert pool.recv(timeout=60)[1][0] == expected(3, [["await"] * 3])[::2]
    with pytest.raises(NotReady, match="Nothing is pending"):
        pool.recv(timeout=0)


@on_transports("inline", "fork", "ray")
def test_max_ready_gives_batches_of_one_size_and_starves_no_task(make_pool):
    pool, alone = make_pool("Pendulum-v1", 5, seed=0), ParallelizedTask("Pendulum-v1", 5, seed=0, processes=0)
    pool.reset(), alone.reset()
    pool.send(np.ones((5, 1)))
    batches = []
    for _ in range(5):
        assert pool.finishes_within(60)
        ids, (states, *_) = pool.recv(max_ready=2)
        np.testing.assert_equal(states, alone.step(np.ones((2, 1)), ids)[0])
        pool.send(np.ones((2, 1)), ids)
        batches.append(ids.tolist())
    assert batches == [[0, 1], [2, 3], [0, 4], [1, 2], [0, 3]]
    for wrong in ({"max_ready": 0}, {"min_ready": 3, "max_ready": 2}, {"timeout": -1}):
        with pytest.raises(ValueError, match="must be"):
            pool.recv(**wrong)
    assert len(pool.recv()[0]) == 5


def test_a_normalised_pool_learns_nothing_from_an_empty_batch(open_pool, tmp_path):
    def gated():
        return gymnasium.wrappers.TransformAction(
            gymnasium.make("Pendulum-v1"), lambda action: wait_for(tmp_path / "go") or action, None
        )

    pool = normalize(open_pool(gated, 2, threads=True, start_method="fork"), RunningStatsNormalizer())
    pool.reset()
    pool.send(np.ones((2, 1)))
    assert pool.recv(timeout=0)[1][0].shape == (0, 3)
    (tmp_path / "go").touch()
    assert np.isfinite(pool.recv(max_ready=1)[1][0]).all()
