"""Starting, losing and cleaning up players and worlds."""

import gc
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest

from deeprl_tasks import ParallelizedTask, Unity, WorkerDied
from tests.pool.reliability.watching import wait_until
from tests.tasks.rpc.processes import descendants, is_running
from tests.tasks.unity.conftest import listening


def test_a_player_gets_unitys_flags_and_ends_with_its_task(build):
    game, before = build("--chatter", "100000", "--drop-streams", "2"), descendants()
    with Unity(game.path, timescale=3.5) as task:
        task.reset()
        assert task.name == "My-Game"
    port = task.address.removeprefix("127.0.0.1:")
    flags = ["-force-gfx-direct", "-noaudio", "--Port", port, "--TimeScale", "3.5"]
    assert game.events("start")[0]["argv"][-6:] == flags
    assert game.events("leave_world") and game.events("destroy_world")
    assert descendants() <= before
    task.close()
    with pytest.raises(ConnectionError, match="closed"):
        task.reset()


def test_eight_players_start_side_by_side_and_again_at_once(build):
    game = build()
    with ThreadPoolExecutor(8) as threads:
        for _ in range(2):
            tasks = list(threads.map(Unity, [game.path] * 8))
            assert len({task.address for task in tasks}) == 8
            assert all(task.reset().any() for task in tasks)
            list(threads.map(Unity.close, tasks))
    assert len({entry["pid"] for entry in game.events("create_world")}) == 16


def test_a_player_that_exits_is_reported(build):
    pattern = r"(?s)127\.0\.0\.1:\d+.*after \d+\.\d s.*exited with code 3.*Failed to open a display$"
    with pytest.raises(ConnectionError, match=pattern) as caught:
        Unity(build("--exit-with", "3", "--chatter", "100000").path)
    assert len(str(caught.value)) < 3000


@pytest.mark.parametrize("flags", [["--deaf"], ["--hang-on", "create_world"]])
def test_a_player_that_never_answers_is_reported_and_ended(build, flags):
    with pytest.raises(OSError, match=r"127\.0\.0\.1:\d+.* (after|within) \d+\.\d s.*still running"):
        Unity(build(*flags).path, start_timeout=1.5)


def test_a_launchers_child_that_ignores_sigterm_is_ended_too(build):
    game = build("--stubborn", launcher="")
    Unity(game.path).close()
    wait_until(lambda: not is_running(game.pids()[0]))


def test_a_crash_is_reported_with_its_signal_and_output(build):
    with Unity(build("--crash-at", "1").path) as task:
        task.reset()
        with pytest.raises(ConnectionError, match=r"(?s)killed by SIGSEGV.*NullReferenceException"):
            task.step([0, 0])


def test_a_request_has_a_deadline_and_its_world_is_still_destroyed(build):
    with contextmanager(listening)(build("--hang-on", "step")) as server:
        with Unity(address=server.address, timeout=2) as task:
            with pytest.raises(TimeoutError, match=r"the step request within 2\.0 s"):
                task.reset()
            with pytest.raises(ConnectionError, match="earlier request failed"):
                task.reset()
        assert server.events("destroy_world")


def test_an_address_where_nothing_listens_is_reported():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        with pytest.raises(OSError, match=address):
            Unity(address=address, start_timeout=0.5)


def test_a_forgotten_task_ends_its_player(build):
    game = build()
    Unity(game.path)
    gc.collect()
    assert not is_running(game.pids()[0])


def test_a_killed_script_leaves_no_player(build):
    game = build()
    script = "import os, sys, deeprl_tasks; task = deeprl_tasks.Unity(sys.argv[1]); os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", script, game.path]).returncode == -signal.SIGKILL
    wait_until(lambda: not is_running(game.pids()[0]))


def test_a_killed_worker_leaves_no_player(build):
    game = build()
    path = game.path
    with ParallelizedTask(lambda: Unity(path), 2) as tasks:
        tasks.reset()
        assert len(set(tasks.pids)) == 2
        doomed = descendants(tasks.pids[0])
        os.kill(tasks.pids[0], signal.SIGKILL)
        with pytest.raises(WorkerDied):
            tasks.step([[0, 0], [0, 0]])
        wait_until(lambda: not any(map(is_running, doomed)))
        assert sum(map(is_running, game.pids())) == 1


def test_a_killed_worker_leaves_no_world_however_slow_its_guardian(reference):
    address = reference.address
    with ParallelizedTask(lambda: Unity(address=address), 1) as tasks:
        (guardian,) = psutil.Process(tasks.pids[0]).children()
        guardian.suspend()
        os.kill(tasks.pids[0], signal.SIGKILL)
    with suppress(psutil.NoSuchProcess):  # the kernel wakes a stopped orphan, so it may have finished
        guardian.resume()
    wait_until(lambda: reference.events("destroy_world"))


def test_a_pool_relaunches_a_crashed_player(build):
    game = build("--crash-at", "2")
    path = game.path
    with ParallelizedTask(lambda: Unity(path), 1, on_failure="restart") as tasks:
        tasks.reset()
        tasks.step([[1, 0]])
        _, _, dones, infos = tasks.step([[1, 0]])
        assert dones[0] and infos[0]["restarted"] and infos[0]["TimeLimit.truncated"]
        assert tasks.step([[4, 0]])[1].tolist() == [4]
        assert [is_running(pid) for pid in game.pids()] == [False, True]
