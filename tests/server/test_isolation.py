"""Envs that crash or hang, clients that vanish, and a server that is told to stop."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from deeprl_tasks import RemoteTask, make
from tests.pool.reliability.watching import wait_until
from tests.server.envs import Faulty
from tests.server.servers import FAULTY, serving
from tests.tasks.rpc.processes import descendants, is_running

CLIENT = f"""
import sys
from deeprl_tasks import RemoteTask
task = RemoteTask(sys.argv[1], {FAULTY!r})
print(int(task.reset()[0]), flush=True)
task.step(int(sys.argv[2]))
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def server():
    with serving(FAULTY, "CartPole-v1") as server:
        yield server


@contextmanager
def other_client(server, action):
    """A client's process that has sent ``action``, and the id of its env's process."""
    command = [sys.executable, "-c", CLIENT, server.address, str(action)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            env = int(process.stdout.readline())
            if action == Faulty.HANG:
                wait_until((server.folder / f"hanging-{env}").exists)
            yield process, env
        finally:
            process.kill()


def test_many_clients_each_get_their_own_episodes(server):
    def play(task, seed):
        with task:
            return [task.reset(seed=seed), *(task.step(step % 2)[0] for step in range(8))]

    with ThreadPoolExecutor(8) as threads:
        played = list(
            threads.map(lambda seed: play(RemoteTask(server.address, "CartPole-v1"), seed), range(8))
        )
    np.testing.assert_array_equal(played, [play(make("CartPole-v1"), seed) for seed in range(8)])


@pytest.mark.parametrize("action", [Faulty.SEGFAULT, Faulty.FORK_AND_SEGFAULT])
def test_a_crash_harms_no_other_client(server, action):
    with RemoteTask(server.address, FAULTY) as doomed, RemoteTask(server.address, FAULTY) as other:
        doomed.reset()
        other.reset()
        for attempt in (lambda: doomed.step(action), doomed.reset):
            with pytest.raises(RuntimeError, match="killed by SIGSEGV"):
                attempt()
        assert other.step(Faulty.FINE)[1] == 1
    hanging = [int(path.name.split("-")[1]) for path in server.folder.glob("hanging-*")]
    wait_until(lambda: not any(map(is_running, hanging)))


def test_an_exception_reaches_its_client_and_the_env_lives_on(server):
    with RemoteTask(server.address, FAULTY) as task:
        task.reset()
        with pytest.raises(RuntimeError, match=r"The env raised KeyError: 'gravity'$"):
            task.step(Faulty.RAISE)
        assert task.step(Faulty.BIG)[3]["frame"].sum() == 5 * 2**20


@pytest.mark.parametrize("action", [Faulty.FINE, Faulty.HANG])
def test_a_killed_clients_env_is_freed_and_nobody_waits_for_it(server, action):
    with other_client(server, action) as (_, env), RemoteTask(server.address, "CartPole-v1") as task:
        task.reset()
        assert task.step(0)[1] == 1 and is_running(env)
    wait_until(lambda: not is_running(env) and not list(server.folder.glob("deeprl-tasks-world-*")))


def test_a_silent_clients_env_is_freed_and_an_idle_ones_is_not():
    with serving(FAULTY, "--keepalive", 5) as server, RemoteTask(server.address, FAULTY) as idle:
        with other_client(server, Faulty.FINE) as (client, env):
            client.send_signal(signal.SIGSTOP)  # its connection stays open, as after a pulled cable
            wait_until(lambda: not is_running(env))
        assert idle.reset().any()


def test_a_hung_env_is_ended_at_the_servers_timeout():
    with serving(FAULTY, "--timeout", 2) as server, RemoteTask(server.address, FAULTY) as task:
        env = int(task.reset()[0])
        with pytest.raises(RuntimeError, match="limit of 2 s"):
            task.step(Faulty.HANG)
        assert not is_running(env)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_a_stopped_server_leaves_nothing_behind(number, status):
    with (
        serving(FAULTY) as server,
        RemoteTask(server.address, FAULTY) as idle,
        other_client(server, Faulty.HANG),
    ):
        processes = descendants(server.pid)
        assert len(processes) == 3  # two envs and the guardian
        server.send_signal(number)
        assert server.wait(30) == status
        wait_until(lambda: not any(map(is_running, processes)))
        assert not list(server.folder.glob("deeprl-tasks-world-*"))
        assert server.stdout.read() == ""
        with pytest.raises(ConnectionError, match=server.address):
            idle.reset()
