"""Starts a player, from disk or in a container. Each adds its clean-up to the ``ExitStack`` it is given."""

import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import threading
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from deeprl_tasks.common.children import Child
from deeprl_tasks.common.extras import require
from deeprl_tasks.common.guardian import Guardian
from deeprl_tasks.common.notices import notice
from deeprl_tasks.common.orphans import new_mark
from deeprl_tasks.common.processes import describe_status

_LOOPBACK = "127.0.0.1"
# Below the ranges from which systems give ports to outgoing connections.
_PORTS = range(20000, 32768)
_CONTAINER_PORT = "30051/tcp"
_OUTPUT_BYTES = 2000
_SECONDS_TO_EXIT, _SECONDS_FOR_STATUS = 2.0, 1.0


class Player(ABC):
    """A running Unity player that a task has started, and must watch and end."""

    address: str

    @abstractmethod
    def ending(self) -> str | None:
        """How it ended, or None while it runs."""

    @abstractmethod
    def output(self) -> bytes:
        """The end of what it has printed."""

    def report(self, may_have_crashed: bool = False) -> str:
        """What became of it. A crash breaks the stream a moment before its exit status can be read."""
        deadline = time.monotonic() + (_SECONDS_FOR_STATUS if may_have_crashed else 0)
        while (ending := self.ending()) is None and time.monotonic() < deadline:
            time.sleep(0.02)
        output = self.output().decode(errors="replace").strip()
        printed = f"Its output ends:\n{output}" if output else "It printed nothing."
        return f"The player {ending or 'is still running'}. {printed}"


def executable(path: str | os.PathLike[str]) -> Path:
    """The program that ``path`` means: a file, a macOS bundle, or a command on the PATH."""
    program = Path(path).expanduser().absolute()
    inside = sorted(program.glob("Contents/MacOS/*"))
    if inside:
        program = inside[0]
    elif not program.exists():
        program = Path(shutil.which(path) or program)
    if not program.is_file():
        raise FileNotFoundError(f"Expected the player's executable at {program}, but no file is there.")
    if not os.access(program, os.X_OK):
        raise PermissionError(f"The player {program} is not executable. Run `chmod +x` on it.")
    return program


class Process(Player):
    """A player started from disk."""

    def __init__(self, program: Path, timescale: str, guardian: Guardian, stack: ExitStack) -> None:
        port = _claim_port(stack)
        self.address = f"{_LOOPBACK}:{port}"
        self._output = b""
        mark = new_mark()
        process = subprocess.Popen(
            [program, "-force-gfx-direct", "-noaudio", "--Port", str(port), "--TimeScale", timescale],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            env={**os.environ, mark: "1"},
            start_new_session=True,  # so that a launcher script's children can be ended with it
        )
        self._child = Child(process, mark, guardian)
        stack.callback(self._stop)
        self._reader = threading.Thread(target=self._read, args=(process.stdout,), daemon=True)
        self._reader.start()

    def ending(self) -> str | None:
        if (status := self._child.poll()) is None:
            return None
        self._child.kill()  # what it has started, and at once: later, its id may belong to another process
        return describe_status(status)

    def output(self) -> bytes:
        self._reader.join(0.2)
        return self._output

    def _read(self, pipe: Any) -> None:
        with pipe:
            while chunk := pipe.read(2**16):
                self._output = (self._output + chunk)[-_OUTPUT_BYTES:]

    def _stop(self) -> None:
        try:
            self._child.send_signal(signal.SIGTERM)
            self._child.wait(_SECONDS_TO_EXIT)
        finally:
            self._child.kill()


def _claim_port(stack: ExitStack) -> int:
    """A free TCP port that no other task will pick, however long its player takes to bind it.

    The claim is the UDP port of the same number: it is exclusive across processes, ends with this one,
    and does not stand in the player's way.
    """
    for _ in range(200):
        port = secrets.choice(_PORTS)  # `random` may be seeded alike in every worker
        with ExitStack() as attempt, socket.socket() as probe, suppress(OSError):
            attempt.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind((_LOOPBACK, port))
            probe.bind((_LOOPBACK, port))
            stack.push(attempt.pop_all())
            return port
    raise OSError(f"Found no free port from {_PORTS[0]} to {_PORTS[-1]} on {_LOOPBACK}.")


class Container(Player):
    """A player in a container of the engine that ``DOCKER_HOST`` names, or else of the local Docker."""

    def __init__(self, image: str, timescale: str, guardian: Guardian, stack: ExitStack) -> None:
        docker: Any = require("docker", "unity")
        self._errors = docker.errors
        try:
            self._api = docker.from_env().api
        except self._errors.DockerException as error:
            raise ConnectionError(
                f"Cannot reach a Docker engine ({error}). Start one, or point DOCKER_HOST at it."
            ) from None
        stack.callback(self._api.close)
        # We choose the name, so that clean-up after a crash can be arranged before the container exists.
        self._name = f"deeprl-tasks-{secrets.token_hex(8)}"
        try:
            config = self._inspect_or_pull(image).get("Config") or {}
            guardian.add_cleanup("container", partial(_remove_container, self._name))
            stack.callback(self._remove)
            self._api.create_container(
                image,
                name=self._name,
                detach=True,
                ports=[tuple(_CONTAINER_PORT.split("/"))],
                host_config=self._api.create_host_config(port_bindings={_CONTAINER_PORT: (_LOOPBACK,)}),
                **_start_command(config, timescale),
            )
            self._api.start(self._name)
            ports = self._api.inspect_container(self._name)["NetworkSettings"]["Ports"] or {}
        except self._errors.APIError as error:
            raise RuntimeError(f"Cannot start a container of {image}: {error.explanation}") from None
        if not ports.get(_CONTAINER_PORT):
            raise ConnectionError(f"The container of {image} has no port open at its start. {self.report()}")
        self.address = f"{_LOOPBACK}:{ports[_CONTAINER_PORT][0]['HostPort']}"

    def ending(self) -> str | None:
        try:
            state = self._api.inspect_container(self._name)["State"]
        except self._errors.NotFound:
            return "was removed"
        return None if state["Running"] else describe_status(state["ExitCode"])

    def output(self) -> bytes:
        with suppress(OSError):  # the SDK's errors derive from it
            return bytes(self._api.logs(self._name, tail=50)[-_OUTPUT_BYTES:])
        return b""

    def _inspect_or_pull(self, image: str) -> Any:
        with suppress(self._errors.NotFound):
            return self._api.inspect_image(image)
        notice(f"Pulling the image {image}, which the Docker engine does not have yet.")
        for event in self._api.pull(image, stream=True, decode=True):
            if "error" in event:  # the SDK raises nothing for an error in mid-stream
                raise RuntimeError(f"Cannot pull {image}: {event['error']}")
        return self._api.inspect_image(image)

    def _remove(self) -> None:
        try:
            with suppress(self._errors.NotFound):
                self._api.remove_container(self._name, v=True, force=True)
        except OSError as error:
            notice(f"Could not remove a container ({error}). Run `docker rm --force {self._name}`.")


def _remove_container(name: str) -> None:
    require("docker", "unity").from_env().api.remove_container(name, v=True, force=True)


def _start_command(config: dict[str, Any], timescale: str) -> dict[str, list[str]]:
    """The keywords of ``create_container`` that add the time scale to the image's own command."""
    entrypoint, command = config.get("Entrypoint") or [], config.get("Cmd") or []
    flags = ["--TimeScale", timescale]
    # In the shell form, the whole command is one argument of `sh -c`, and further ones never reach it.
    if _is_shell_form(entrypoint):
        return {"entrypoint": _with_flags(entrypoint, flags), "command": command}
    if _is_shell_form(command):
        return {"command": _with_flags(command, flags)}
    if not (entrypoint or command):
        return {}
    return {"command": _with_flags(command, flags) if entrypoint[-1:] == ["-c"] else [*command, *flags]}


def _is_shell_form(command: list[str]) -> bool:
    return len(command) >= 3 and command[0].endswith("sh") and bool(re.fullmatch(r"-\w*c", command[-2]))


def _with_flags(command: list[str], flags: list[str]) -> list[str]:
    script = command[-1].rstrip("; \t\n") if command else ""
    # Only in a plain list of commands is the last one surely the player.
    if re.search(r"[|#)}]|(?<![&>])&(?![&>])|\b(fi|done|esac)$", re.sub(r"\$\{\w+\}", "", script)):
        notice(
            f"timescale may not reach the player, since the image's command is the shell script {script!r}. "
            "Put --TimeScale in that script, or give the image a CMD in the exec form."
        )
        return command
    return [*command[:-1], " ".join([script, *flags])]
