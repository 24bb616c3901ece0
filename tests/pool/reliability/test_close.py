"""``close`` ends everything, whatever state the pool is in, and frees what the caller holds."""

import gc
import os
import resource
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium import spaces

from deeprl_tasks import NotReady, ParallelizedTask, TaskError
from deeprl_tasks.pool.transports import base
from tests.pool.cgroups import join_cgroups
from tests.pool.reliability.conftest import WORKERS, on_workers
from tests.pool.reliability.family import Prolific, children_of_tasks
from tests.pool.reliability.faulty import TIME, Walk
from tests.pool.reliability.watching import is_running, kill, wait_for_the_end_of, wait_until
from tests.pool.scripts import ROOT

ACTIONS = [0, 1, 2, 3]
ALL_CLOSED = [f"closed {task}" for task in range(4)]


def closed(traps):
    return sorted(event for event in traps.events() if event.startswith("closed"))


def held():
    """This process's descriptors, children and mappings of a pool's memory."""
    gc.collect()
    this = psutil.Process()
    return (
        this.num_fds(),
        set(this.children(recursive=True)),
        Path("/proc/self/maps").read_text().count("memfd:deeprl"),
    )


def check_freed(before):
    # Not equality: what earlier tests left may go away meanwhile.
    for now, earlier in zip(held(), before, strict=True):
        assert now <= earlier


@on_workers("inline", "fork", "spawn")
def test_close_closes_each_task_once(walks, traps):
    pool = walks()
    pool.reset()
    pool.close()
    pool.close()
    assert closed(traps) == ALL_CLOSED
    for call in (pool.reset, pool.recv, pool.render, lambda: pool.step(ACTIONS)):
        with pytest.raises(NotReady, match="closed"):
            call()


@on_workers("inline", "fork")
def test_a_close_that_fails_does_not_stop_the_others(walks, traps):
    before, pool = held(), walks()
    traps.set(0, "close", "raise")
    with pytest.raises(TaskError, match="Task 0"):
        pool.close()
    assert closed(traps) == ALL_CLOSED
    check_freed(before)


@on_workers("fork")
def test_the_error_of_a_rollout_keeps_no_memory_after_close(walks):
    before, pool = held(), walks()
    pool.reset()
    with pytest.raises(TaskError, match="ZeroDivisionError") as caught:
        pool.rollout(lambda states: 1 / 0, 50)
    pool.close()
    assert caught.tb is not None
    check_freed(before)


def test_a_close_that_fails_does_not_hide_the_callers_exception(walks, traps, caplog):
    traps.set(0, "close", "raise")
    with pytest.raises(KeyError), walks():
        raise KeyError
    assert "the trap has sprung" in caplog.text


def test_close_with_unread_megabytes_closes_the_tasks(walks, traps, caplog):
    pool = walks()
    pool.reset()
    for task in range(4):
        traps.set(task, "step", "bulky")
    pool.send(ACTIONS)
    pool.close()
    assert closed(traps) == ALL_CLOSED
    assert not caplog.messages


def test_close_ends_workers_that_are_stuck_stopped_or_dead(walks, traps, caplog):
    before, pool = held(), walks(Prolific, processes=4)
    pool.reset()
    processes = [*map(psutil.Process, pool.pids), *children_of_tasks(traps)]
    traps.set(0, "step", "native")
    pool.send([0], ids=[0])
    wait_until(lambda: not traps.left())
    traps.set(1, "close", "native")
    processes[2].suspend()
    kill(pool.pids[3])
    pool.close()
    assert sum("did not answer in time" in message for message in caplog.messages) == 3
    check_freed(before)
    wait_for_the_end_of(processes)


@pytest.mark.parametrize("faults", [["sleep"], ["deaf"], ["deaf", "deaf"]])
def test_a_close_that_hangs_does_not_stop_the_others(walks, traps, caplog, faults):
    pool = walks(processes=1, close_timeout=0.3)
    for task, fault in enumerate(faults):
        traps.set(task, "close", fault)
    pool.close()
    assert closed(traps) == ALL_CLOSED
    assert caplog.messages == [
        f"Task {task} did not close in time. Raise close_timeout." for task in range(len(faults))
    ]


@pytest.mark.parametrize("workers", ["fork", "spawn"])
def test_a_stuck_step_is_given_up_and_all_tasks_are_closed(walks, traps, monkeypatch):
    monkeypatch.setattr(base, "_STUCK_SECONDS", 0.1)
    pool = walks(processes=1, close_timeout=3600)
    pool.reset()
    for task in (1, 2):
        traps.set(task, "step", "sleep")
    pool.send(ACTIONS)
    wait_until(lambda: traps.left() == ["2.step"])
    pool.close()
    assert closed(traps) == ALL_CLOSED and traps.left() == ["2.step"]


@on_workers("fork", "spawn")
@pytest.mark.sweep(at_most=1)
def test_what_tasks_started_ends_with_their_worker_and_no_sooner(walks, traps):
    pool = walks(Prolific, on_failure="restart")
    pool.reset()
    first, pids = children_of_tasks(traps), pool.pids
    survivors = [child for child in first if child.ppid() == pids[2]]
    kill(pids[0])
    pool.step(ACTIONS)
    wait_until(lambda: sum(map(is_running, first)) == len(first) // 2)
    assert all(map(is_running, survivors))
    everything = [*first, *psutil.Process().children(recursive=True)]
    everything = [process for process in everything if process in first or process.ppid() in pool.pids]
    pool.close()
    wait_for_the_end_of(everything)


def test_a_pool_that_is_dropped_closes_itself(traps):
    before = held()
    pool = ParallelizedTask(lambda rank: Walk(rank, traps), 4, **WORKERS["fork"])
    pool.reset()
    pool.call("poke")
    del pool
    check_freed(before)
    assert closed(traps) == ALL_CLOSED


@pytest.mark.parametrize(("workers", "count"), [("fork", 8), ("spawn", 2)])
def test_closed_pools_hold_nothing_though_they_are_kept(walks, tmp_path, count):
    before, kept = held(), []
    for _ in range(count):
        with walks(length=1, log_dir=tmp_path / "log", processes=1) as pool:
            kept += [pool, pool.reset(), pool.step(ACTIONS)]
    check_freed(before)


@pytest.mark.parametrize("mode", ["restart", "resume"])
def test_replaced_workers_hold_nothing(walks, mode):
    pool = walks(on_failure=mode, max_restarts=100)
    pool.reset()
    descriptors, children, _ = held()
    for _ in range(10):
        kill(pool.pids[0])
        pool.step(ACTIONS)
    assert held()[0] <= descriptors
    assert len(held()[1]) <= len(children)


def test_views_stay_readable_after_close(walks):
    pool = walks(copy=False)
    pool.reset()
    states = pool.step(ACTIONS)[0]
    pool.close()
    assert states[:, TIME].tolist() == [1] * 4


def test_what_resuming_keeps_is_bounded(walks):
    pool = walks(length=2000, on_failure="resume")
    pool.reset()
    tracemalloc.start()
    try:
        for _ in range(2500):
            pool.step(ACTIONS)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 2**20  # a record of every step would be twice that


@on_workers("fork", "spawn")
def test_a_pool_outlives_its_thread_and_replaces_workers_from_another(walks):
    def in_a_thread(call):
        results = []
        thread = threading.Thread(target=lambda: results.append(call()))
        thread.start()
        thread.join()
        return results[0]

    pool = in_a_thread(lambda: walks(on_failure="resume"))
    pool.reset()
    kill(pool.pids[0])
    in_a_thread(lambda: pool.step(ACTIONS))
    pids = pool.pids
    assert pool.step(ACTIONS)[0][:, TIME].tolist() == [2] * 4
    assert pool.pids == pids


class Huge(Walk):
    def __init__(self, rank, traps=None, length=None):
        super().__init__(rank, traps, length)
        self.observation_space = spaces.Box(0, 255, (2**20,), np.uint8)

    def observe(self):
        return np.full(2**20, self.time, np.uint8)


@pytest.mark.needs("user namespaces")
def test_a_small_dev_shm_is_no_obstacle():
    script = f"""
import os
from deeprl_tasks import ParallelizedTask
from {__name__} import Huge

size = os.statvfs("/dev/shm")
assert size.f_blocks * size.f_frsize == 8 * 2**20
with ParallelizedTask(lambda rank: Huge(rank, length=2), 9, processes=2, start_method="fork") as pool:
    assert pool.reset().nbytes > 8 * 2**20
    assert pool.step([0] * 9)[0].all()
    assert pool.step([0] * 9)[3][8]["terminal_observation"].min() == 2
    assert not os.listdir("/dev/shm")
"""
    mount = 'mount -t tmpfs -o size=8m tmpfs /dev/shm && exec "$0" -c "$1"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, sys.executable, script]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stderr


def test_memory_that_the_kernel_refuses_is_an_error_at_the_start(walks):
    before, limits = held(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(MemoryError, match=r"needs 8\.\d MiB of shared memory"):
            walks(Huge)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    check_freed(before)


@pytest.mark.parametrize(
    ("line", "folder", "limit", "prefix"),
    [
        ("0::/", ".", "memory.max", ""),
        ("0::/slurm/job/step", "slurm/job", "memory.max", ""),
        ("4:memory:/slurm/job", "memory/slurm/job", "memory.limit_in_bytes", "total_"),
        ("4:memory:/docker/unseen", "memory", "memory.limit_in_bytes", "total_"),
    ],
)
def test_memory_that_a_cgroup_has_in_use_is_not_counted_on(
    walks, tmp_path, monkeypatch, line, folder, limit, prefix
):
    private = "total_rss" if prefix else "anon"
    statistics = f"{private} {5 << 20}\nfile {4 << 20}\n{prefix}shmem {1 << 20}"
    files = {f"{folder}/{limit}": 10 << 20, f"{folder}/memory.stat": statistics, "slurm/memory.max": "max"}
    join_cgroups(tmp_path, monkeypatch, line, files)
    with pytest.raises(MemoryError, match="only 4 MiB are available"):
        walks(Huge)


def test_shared_memory_works_without_memfd(walks, monkeypatch):
    monkeypatch.delattr(os, "memfd_create")
    monkeypatch.delattr(os, "posix_fallocate")
    pool = walks()
    pool.reset()
    assert pool.step(ACTIONS)[0][:, TIME].tolist() == [1] * 4
