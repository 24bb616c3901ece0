"""``profile``. Its sums are checked with a clock that only the test moves, and with times written by hand."""

import os
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

import gymnasium
import numpy as np
import pytest

from deeprl_tasks import NotReady, Profile, TaskError, adapters
from deeprl_tasks.normalizers import RescaleNormalizer, normalize
from deeprl_tasks.pool.caller import profile as profiles
from deeprl_tasks.pool.protocol.timing import Times
from deeprl_tasks.pool.worker import timer
from tests.pool.conftest import on_transports
from tests.pool.envs import Counter, Walk
from tests.pool.test_actors import fields


class Clock:
    now = 0.0

    @classmethod
    def wait(cls, seconds):
        cls.now += seconds


@pytest.fixture
def clock(monkeypatch):
    for module in (timer, profiles):
        monkeypatch.setattr(module, "perf_counter", lambda: Clock.now)
    monkeypatch.setattr(timer, "process_time", lambda: Clock.now)


class Heavy:
    def __reduce__(self):
        Clock.wait(3)
        return int, ()


class Costly(Counter):
    """Its episodes have three steps."""

    def __init__(self, step=0, reset=0, info=None, wait=Clock.wait):
        super().__init__()
        self.costs, self.info, self.wait = (step, reset), info or {}, wait

    def step(self, action):
        self.wait(self.costs[0])
        return *super().step(action)[:4], self.info

    def reset(self, *, seed=None, options=None):
        self.wait(self.costs[1])
        return super().reset(seed=seed, options=options)


def zeros(states):
    return [0] * len(states)


def seconds_in(profile):
    return {
        name: round(share * profile.seconds, 6)
        for name, share in (profile.shares | profile.waits).items()
        if share
    }


@pytest.mark.parametrize("compiled", ["1", "0"])
def test_each_second_goes_to_its_cause(open_pool, clock, monkeypatch, compiled):
    def policy(states):
        sys.modules[__name__].Clock.wait(5)  # a policy gets copies of the globals that it names
        return [0, 0]

    monkeypatch.setenv("DEEPRL_TASKS_COMPILED", compiled)
    pool = open_pool([partial(Costly, 1, 7), partial(Costly, 10, 0, {"heavy": Heavy()})], 2, processes=0)
    with pool.profile() as profile:
        assert "Nothing has been measured" in str(profile)
        pool.reset()
        for _ in range(3):
            pool.step([0, 0])
            Clock.wait(2)
        pool.rollout(policy, 1)
        pool.call("wait", 4)
    expected = {"step": 44, "reset": 14, "infos": 12, "policy": 5, "other": 8, "idle": 6, "caller": 6}
    assert seconds_in(profile) == expected
    assert list(profile.slowest.items()) == [(1, 10), (0, 4.5)]
    for text in (
        "49.4%",
        "task 1 10,000.000 ms",
        "Costly has no kernel, because there is none",
        profile.advice,
    ):
        assert text in str(profile)


def test_a_step_that_ctrl_c_cuts_short_counts_once(open_pool, clock):
    def interrupted(seconds):
        Clock.wait(seconds)
        if seconds:
            raise KeyboardInterrupt

    pool = open_pool(partial(Costly, 5, wait=interrupted), 1, processes=0)
    pool.reset()
    with pytest.raises(KeyboardInterrupt), pool.profile() as profile:
        pool.step([0])
    assert seconds_in(profile) == {"step": 5}


def profile_of(pool, requests, calls, activity="step", computing=1.0, sleeps=1):
    """``requests`` has each worker's period, and then the starts and ends of its requests."""
    workers = []
    for task, (period, edges) in enumerate(requests):
        busy = sum(edges[1::2]) - sum(edges[::2])
        workers.append(Times(period, edges, {(activity, task): busy}, {task: 1}, busy * computing, sleeps, 0))
    profile = Profile(sum(period[1] - period[0] for period, _ in requests))
    profiles._fill_in(profile, workers, calls, pool._scheduler)
    return profile


@on_transports("python")
def test_a_workers_idle_time_goes_to_what_it_waited_for(make_pool):
    pool, whole = make_pool(Counter, 2), (0, 20)
    lock_step = profile_of(pool, [(whole, [1, 3]), (whole, [1, 9])], [0, 10])
    assert seconds_in(lock_step) == {"step": 10, "transport": 4, "idle": 26, "slowest": 6, "caller": 20}
    overlapped = profile_of(pool, [(whole, [0, 15]), (whole, [0, 20])], [18, 20])
    assert seconds_in(overlapped) == {"step": 35, "idle": 5, "slowest": 2, "caller": 3}
    replaced = profile_of(pool, [(whole, [0, 2]), ((15, 20), [15, 20])], [0, 20])
    assert seconds_in(replaced) == {"step": 7, "idle": 18, "slowest": 18}


@pytest.mark.parametrize(
    ("settings", "cores", "busy", "calling", "times", "advice"),
    [
        ({}, 1, (9, 9), 10, {}, "step of Counter"),
        ({"task_fn": "CartPole-v1"}, 1, (9, 9), 10, {}, "more cores"),
        ({"kernels": False}, 1, (9, 9), 10, {}, "kernels=False"),
        ({}, 8, (9, 9), 10, {}, "processes=4"),
        ({}, 8, (9, 9), 10, {"computing": 0.1}, "threads=True"),
        ({"num_workers": 2}, 8, (9, 9), 10, {"computing": 0.1}, "run more tasks"),
        ({}, 8, (9, 9), 10, {"computing": 0.1, "sleeps": 0}, "wait for a core"),
        ({}, 1, (9, 9), 10, {"activity": "reset"}, "resets cheaper"),
        ({}, 1, (1, 1), 2, {}, "while your code runs"),
        ({}, 1, (1, 1), 10, {}, "processes=0"),
        ({}, 1, (4, 4), 10, {}, "more work"),
        ({"processes": 3}, 1, (1, 1, 10), 10, {}, "recv(min_ready)"),
    ],
)
def test_the_advice_is_for_the_largest_share(
    open_pool, monkeypatch, settings, cores, busy, calling, times, advice
):
    pool = open_pool(**{"task_fn": Counter, "num_workers": 4} | settings | {"processes": 0})
    transport = pool._scheduler.transport
    with monkeypatch.context() as patch:  # as if it had workers
        patch.setattr(transport, "shares", [range(0)] * len(busy))
        patch.setattr(transport, "settings", replace(transport.settings, processes=len(busy)))
        patch.setattr(transport, "cores", lambda: cores)
        assert advice in profile_of(pool, [((0, 10), [0, end]) for end in busy], [0, calling], **times).advice


@on_transports("pipes", "python", "ray")
def test_real_workers_wait_for_a_sleeping_task(make_pool):
    pool = make_pool([partial(Costly, seconds, wait=time.sleep) for seconds in (0, 0.4)], 2)
    pool.reset()
    with pool.profile() as profile:
        pool.step([0, 0])
        pool.send([0, 0])  # the block's end waits for it
    assert pool.recv()[0].tolist() == [0, 1]
    assert list(profile.slowest) == [1, 0] and profile.slowest[1] > 0.39
    assert profile.shares["step"] > 0.15 and profile.waits["slowest"] > 0.15
    assert sum(profile.shares.values()) == pytest.approx(1)


@on_transports("inline", "fork", "ray")
@pytest.mark.parametrize("task", ["CartPole-v1", Walk])
def test_it_changes_no_result(make_pool, open_pool, task):
    def play(pool):
        pool.reset()
        steps = [pool.step([step % 2] * 3)[:3] for step in range(30)]
        pool.load_state_dict(pool.state_dict())
        with pool.collect(zeros, 20) as rollouts:
            return steps, fields(next(rollouts))

    pool, twin = make_pool(task, 3, seed=0), open_pool(task, 3, seed=0, processes=0)
    with pool.profile() as profile:
        found = play(pool)
    np.testing.assert_equal(found, play(twin))
    np.testing.assert_equal(pool.reset(), twin.reset())
    assert min(profile.shares[name] for name in ("step", "reset", "policy", "other", "transport")) > 0
    # A batch engine steps all its tasks at once.
    assert (len(profile.slowest), list(profile.missing_kernels)) == (
        (3, ["Walk"]) if task is Walk else (0, [])
    )


@on_transports("fork")
def test_it_may_begin_and_end_while_a_collector_is_open(make_pool, open_pool):
    pool, twin = (
        normalize(make_pool(Walk, 3, seed=0), RescaleNormalizer(1)),
        open_pool(Walk, 3, seed=0, processes=0),
    )
    pool.reset(), twin.reset()
    with pool.collect(zeros, 5, ahead=2) as rollouts:
        found = [next(rollouts).rewards]
        with pool.profile() as profile:
            found.append(next(rollouts).rewards)
            with pytest.raises(NotReady, match="already"), pool.profile():
                pass
        found.append(next(rollouts).rewards)
    np.testing.assert_equal(found, [twin.rollout(zeros, 5).rewards for _ in range(3)])
    assert len(profile.slowest) == 3


@on_transports("python", "fork")
@pytest.mark.parametrize("on_failure", ["raise", "restart", "resume"])
def test_it_outlasts_a_lost_worker(make_pool, on_failure):
    pool = make_pool(Walk, 2, processes=2, on_failure=on_failure)
    pool.reset()
    with suppress(TaskError), pool.profile() as profile:
        pool.step([0, 0])
        os.kill(pool.pids[1], signal.SIGKILL)
        for _ in range(2):
            pool.step([0, 0])
    assert sorted(profile.slowest) == ([0] if on_failure == "raise" else [0, 1])
    assert profile.lost_workers == 1 and "lost or replaced" in str(profile)
    assert sum(profile.shares.values()) == pytest.approx(1)
    pool.reset(), pool.step([0, 0])


def test_it_leaves_nothing_on_the_path_of_a_step(open_pool):
    def functions_in_steps():
        called = set()
        sys.setprofile(lambda frame, event, _: called.add(frame.f_code))
        try:
            for _ in range(3):
                pool.step([0, 0])
        finally:
            sys.setprofile(None)
        return {code.co_filename for code in called} & {timer.__file__, profiles.__file__}

    pool = open_pool(partial(Costly, info={"lives": 1}), 2, processes=0)
    pool.reset()
    assert not functions_in_steps()
    with pool.profile() as profile:
        assert len(functions_in_steps()) == 2
    assert not functions_in_steps() and profile.shares["infos"] > 0


@pytest.mark.parametrize("end", ["close", "terminate"])
def test_a_drop_in_class_may_be_closed_inside_the_block(end):
    envs = adapters.AsyncVectorEnv([partial(gymnasium.make, "FrozenLake-v1")] * 2, context="fork")
    with envs.tasks.profile() as profile:
        envs.reset(seed=0)
        envs.step([0, 0])
        envs.close(terminate=end == "terminate")
    assert sorted(profile.slowest) == ([0, 1] if end == "close" else [])
    assert "FrozenLakeEnv" in profile.missing_kernels
