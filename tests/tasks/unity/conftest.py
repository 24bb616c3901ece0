import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pool.reliability.watching import wait_until
from tests.tasks.rpc.processes import is_running

PLAYER = Path(__file__).with_name("player.py")


class Build:
    """An executable that runs the stand-in player, and the journal of what its processes did."""

    def __init__(self, folder, flags, launcher="exec"):
        folder.mkdir()
        self.journal = folder / "journal"
        self.journal.touch()
        self.path = folder / "My Game.x86_64"
        command = shlex.join([sys.executable, str(PLAYER), "--journal", str(self.journal), *flags])
        self.path.write_text(f'#!/bin/sh\n{launcher} {command} "$@"\nexit $?\n')
        self.path.chmod(0o755)

    def events(self, kind):
        lines = self.journal.read_text().split("\n")[:-1]
        return [entry for entry in map(json.loads, lines) if entry["event"] == kind]

    def pids(self):
        return [entry["pid"] for entry in self.events("start")]


@pytest.fixture
def build(tmp_path):
    """Makes a build. The test fails if a player of it is left running."""
    made = []

    def make(*flags, **options):
        made.append(Build(tmp_path / f"build{len(made)}", flags, **options))
        return made[-1]

    yield make
    wait_until(lambda: not any(is_running(pid) for game in made for pid in game.pids()))


def listening(build):
    """Yields ``build`` while its player runs as somebody else's server."""
    with subprocess.Popen([build.path, "--TimeScale", "1"], stdout=subprocess.DEVNULL) as process:
        try:
            build.address = f"127.0.0.1:{wait_until(lambda: build.events('listening'))[0]['port']}"
            yield build
        finally:
            process.kill()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    yield from listening(Build(tmp_path_factory.mktemp("reference") / "build", []))


@pytest.fixture(scope="module")
def proper(tmp_path_factory):
    yield from listening(Build(tmp_path_factory.mktemp("proper") / "build", ["--proper"]))
