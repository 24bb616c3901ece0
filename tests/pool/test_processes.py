"""How many processes a pool takes, what they cost, and when it takes more."""

import os
from collections import Counter as Tally
from functools import partial

import loky
import psutil
import pytest
from gymnasium import spaces

from deeprl_tasks import GymTask
from deeprl_tasks.common.cores import usable_cores
from tests.pool.cgroups import join_cgroups
from tests.pool.conftest import on_transports
from tests.pool.envs import Counter, Sampler, Slow


@pytest.fixture(autouse=True)
def no_allowance(monkeypatch):
    for name in ("DEEPRL_TASKS_PROCESSES", "SLURM_CPUS_PER_TASK", "LOKY_MAX_CPU_COUNT"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def shares(open_pool):
    """The number of tasks in each process of such a pool."""

    def shares(count, task_fn=Counter, **arguments):
        pool = open_pool(task_fn, count, start_method="fork", **arguments)
        assert os.getpid() not in pool.pids and len(pool.reset()) == count
        return list(Tally(pool.pids).values())

    return shares


def test_tasks_are_spread_evenly_and_no_process_is_idle(shares):
    assert sorted(shares(8, processes=3)) == [2, 3, 3]
    assert shares(2, processes=5) == [1, 1]


def test_zero_processes_means_the_caller(open_pool):
    assert open_pool(Counter, 2, processes=0).pids == [os.getpid()] * 2


def test_the_default_is_one_per_usable_core(shares, monkeypatch):
    assert 1 <= usable_cores() <= os.cpu_count()
    monkeypatch.setattr(loky, "cpu_count", lambda: 4)
    assert shares(8) == [2] * 4
    assert shares(3) == [1] * 3


def test_affinity_bounds_the_default(shares):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert shares(16) == [16]
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(("granted", "expected"), [("1", 1), ("3", 3), ("64", 4), ("", 4), ("2(x3)", 4)])
def test_slurms_grant_bounds_the_default(shares, monkeypatch, granted, expected):
    monkeypatch.setattr(loky, "cpu_count", lambda: 4)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", granted)
    assert len(shares(6)) == expected


@pytest.mark.parametrize(
    ("line", "files", "expected"),
    [
        ("0::/job/step", {"job/step/cpu.max": "150000 100000"}, 2),
        ("0::/job/step", {"job/cpu.max": "100000 100000", "job/step/cpu.max": "max 100000"}, 1),
        ("0::/job", {"other/cpu.max": "100000 100000"}, 4),
        ("3:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": 3000, "cpu/job/cpu.cfs_period_us": 1000}, 3),
        ("3:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": -1, "cpu/job/cpu.cfs_period_us": 1000}, 4),
        ("3:cpuset:/job", {"cpu/job/cpu.cfs_quota_us": 1000, "cpu/job/cpu.cfs_period_us": 1000}, 4),
    ],
)
def test_a_quota_on_the_own_cgroup_or_above_it_counts(tmp_path, monkeypatch, line, files, expected):
    monkeypatch.setattr(loky, "cpu_count", lambda: 4)
    join_cgroups(tmp_path, monkeypatch, line, files)
    assert usable_cores() == expected


def test_the_users_variable_wins_over_the_machine_but_not_the_argument(shares, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("DEEPRL_TASKS_PROCESSES", "3")
    assert shares(6) == [2, 2, 2]
    assert shares(6, processes=2) == [3, 3]


@pytest.mark.parametrize("value", ["many", "-1", "1.5"])
def test_a_bad_variable_is_named(shares, monkeypatch, value):
    monkeypatch.setenv("DEEPRL_TASKS_PROCESSES", value)
    with pytest.raises(ValueError, match="DEEPRL_TASKS_PROCESSES"):
        shares(2)


class Waiting(GymTask):
    waits = True

    def __init__(self, rank):
        super().__init__(Counter(rank=rank))


def test_tasks_that_wait_get_a_process_each(shares, monkeypatch):
    monkeypatch.setattr(loky, "cpu_count", lambda: 2)
    assert shares(5, Waiting) == [1] * 5
    assert shares(4, Waiting, processes=2) == [2, 2]


def test_a_task_that_waits_is_found_anywhere_in_a_list(shares, monkeypatch):
    monkeypatch.setattr(loky, "cpu_count", lambda: 2)
    assert shares(4, [Counter, Waiting]) == [1] * 4


@on_transports("fork")
def test_states_bypass_the_pipe(make_pool):
    screen = spaces.Box(0, 255, (300, 300), "uint8")
    pool = make_pool(partial(Sampler, spaces.Dict(screen=screen), spaces.Discrete(2)), 1)
    worker = psutil.Process(pool.pids[0])
    pool.reset()
    written = worker.io_counters().write_chars
    for _ in range(10):
        pool.step([0])
    assert worker.io_counters().write_chars - written < 300 * 300


@pytest.mark.parametrize(("asleep", "given", "found"), [(True, None, 4), (False, None, 1), (True, 2, 2)])
def test_tasks_that_wait_get_a_process_each_unless_that_is_chosen(
    open_pool, monkeypatch, asleep, given, found
):
    monkeypatch.setenv("DEEPRL_TASKS_PROCESSES", "1")
    pool = open_pool(partial(Slow, asleep), 4, processes=given)
    pool.reset()
    for _ in range(12):
        pool.step([0] * 4)
    assert len(set(pool.pids)) == found
