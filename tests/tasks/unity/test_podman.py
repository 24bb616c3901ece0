"""Real containers, on a podman of the test's own, with an image made of this machine's files.

The engine and its clients run in a network namespace, so no registry is in reach and the machine's
firewall stays as it is. This needs root, and Debian's podman, runc, iptables and CNI plugins.
"""

import os
import re
import signal
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

import docker
import pytest

from tests.pool.reliability.watching import wait_until
from tests.tasks.unity.conftest import PLAYER

ISOLATED = Path(__file__).parents[2] / "isolated.sh"
IMAGE = "localhost/player:test"
# Podman's default limits can exceed a sandbox's, and crun cannot work with hybrid cgroups.
CONFIG = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
"""
# Prints every file that the player has loaded once it is imported.
FILES_IN_USE = """
import runpy, sys
import grpc._server, locale, shutil  # these are imported only once it runs
runpy.run_path(sys.argv[1])
print(*(getattr(module, "__file__", None) or "" for module in list(sys.modules.values())), sep="\\n")
"""
CLIENT = f"""
import sys
from deeprl_tasks import ParallelizedTask, Unity
with ParallelizedTask(lambda: Unity(image={IMAGE!r}, timescale=5), 2) as tasks:
    tasks.reset()
    print(*tasks.step([[1, 0], [2, 1]])[1], tasks.pids[0], flush=True)
    sys.stdin.read()
"""


def write_image(path):
    python, packages = os.path.realpath(sys.executable), sysconfig.get_path("purelib")
    listing = subprocess.check_output([sys.executable, "-c", FILES_IN_USE, PLAYER], text=True)
    files = {python, str(PLAYER), *filter(os.path.isfile, listing.splitlines())}
    linked = subprocess.check_output(["ldd", python, *(file for file in files if ".so" in file)], text=True)
    with tarfile.open(path, "w", dereference=True) as archive:
        for file in files | set(re.findall(r"(/\S+) \(0x", linked)):
            archive.add(file)
    # Inside the container, the player has to listen on the interface that the port is forwarded to.
    command = f'["{python}", "{PLAYER}", "--host", "0.0.0.0", "--Port", "30051"]'
    return ["--change", f"ENTRYPOINT {command}", "--change", f"ENV PYTHONPATH={packages}"]


@pytest.fixture
def podman():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "containers.conf").write_text(CONFIG)
        host = f"unix://{folder}/socket"
        environment = {**os.environ, "CONTAINERS_CONF": f"{folder}/containers.conf"}
        environment |= {"DOCKER_HOST": host, "DOCKER_CONFIG": folder, "HOME": folder}
        places = ("root", "runroot", "tmpdir", "network-config-dir")
        command = [ISOLATED, "podman", "--storage-driver=vfs", *(f"--{p}={folder}/{p}" for p in places)]
        changes = write_image(f"{folder}/image.tar")
        subprocess.run(
            [*command, "import", *changes, f"{folder}/image.tar", IMAGE], env=environment, check=True
        )
        with subprocess.Popen([*command, "system", "service", "--time=0", host], env=environment) as service:
            enter = ["nsenter", f"--net=/proc/{service.pid}/ns/net"]
            try:
                wait_until(Path(folder, "socket").exists)
                engine = docker.APIClient(host, version="1.41")
                yield engine, enter, environment
            finally:
                subprocess.run([*enter, *command[1:], "rm", "--all", "--force", "--time=0"], env=environment)
                service.terminate()


@contextmanager
def client(enter, environment):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*enter, sys.executable, "-c", CLIENT], env=environment, **pipes) as process:
        yield process.stdout.readline().split()
    assert process.returncode == 0


@pytest.mark.containers
def test_containers_run_on_loopback_and_go_with_a_killed_worker_or_a_close(podman):
    engine, enter, environment = podman
    with client(enter, environment) as (*rewards, worker):
        assert rewards == ["1.0", "12.0"]
        containers = engine.containers()
        assert [port["IP"] for container in containers for port in container["Ports"]] == ["127.0.0.1"] * 2
        assert b"Time scale 5.0" in engine.logs(containers[0])
        os.kill(int(worker), signal.SIGKILL)
        wait_until(lambda: len(engine.containers(all=True)) == 1)
    assert engine.containers(all=True) == []
