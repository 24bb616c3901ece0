"""The life of a worker process, from its first line to its exit."""

import atexit
import faulthandler
import json
import os
import signal
import sys
import time
import traceback
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from deeprl_tasks.pool.data.buffers import Buffers
from deeprl_tasks.pool.data.layout import Layout
from deeprl_tasks.pool.protocol import Blueprint, Command, Progress
from deeprl_tasks.pool.transports import channel, wire
from deeprl_tasks.pool.transports.memory import SharedMemory
from deeprl_tasks.pool.transports.patience import Patience
from deeprl_tasks.pool.transports.spread import current_core
from deeprl_tasks.pool.worker import ProcessWrapper

#: Schedulers send these to every process of a job. The parent decides what they mean.
OUTLASTED_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)
]
#: Makes a worker write its Python stack to its crash file.
STACK_SIGNAL = getattr(signal, "SIGVTALRM", None)
#: A worker's own shared memory holds its channel's mailboxes, its progress, its core, and whether it is up.
CONTROL_BYTES = channel.MEMORY_BYTES + 64
CORE, BOOTED = 2, 3


class Inheritance(NamedTuple):
    """The handles that a worker gets from its parent."""

    pipes: tuple[int, int]
    states: int
    history: int
    control: int
    crash_file: int


def progress_in(control: Any) -> Progress:
    return memoryview(control)[channel.MEMORY_BYTES :][:32].cast("q")


def main() -> NoReturn:
    """The entry point of a clean interpreter."""
    pipes, *files, channel.USE_SOCKETS, sys.argv = json.loads(sys.argv[1])
    if sys.platform == "win32":
        import msvcrt

        files = [msvcrt.open_osfhandle(handle, 0) for handle in files]
    run(Inheritance((pipes[0], pipes[1]), *files), None)


def run(inherited: Inheritance, blueprint: Blueprint | None) -> NoReturn:
    """Answer requests until told to exit, or until the parent is gone. A forked worker has the blueprint."""
    status = 0
    try:
        _serve(inherited, blueprint)
    except BaseException:
        status = 1
        os.write(inherited.crash_file, traceback.format_exc().encode(errors="replace"))
    finally:
        try:
            _run_exit_handlers(forked=blueprint is not None)
        finally:
            # Threads that a task left running must not hold the process up.
            os._exit(status)


def _serve(inherited: Inheritance, blueprint: Blueprint | None) -> None:
    for descriptor in inherited[1:]:
        os.set_inheritable(descriptor, False)
    control = SharedMemory(inherited.control).open(CONTROL_BYTES)
    link = channel.Channel(inherited.pipes, control, end=1)
    _handle_signals(inherited.crash_file, link)
    progress = progress_in(control)
    progress[BOOTED] = True
    states, history = SharedMemory(inherited.states), SharedMemory(inherited.history)

    def open_buffers(layout: Layout, count: int) -> Buffers:
        return Buffers(layout, count, states.open(Buffers.size(layout, count)))

    worker = ProcessWrapper(progress, open_buffers, True, blueprint, history.open)
    try:
        _answer_requests(link, worker, progress)
    except (EOFError, ConnectionError):
        worker.handle((Command.EXIT,))


def _answer_requests(link: channel.Channel, worker: ProcessWrapper, progress: Progress) -> None:
    handle, decode, encode, now = worker.handle, wire.decode_request, wire.encode_reply, time.perf_counter
    last, spin, patience = int(Command.EXIT), 0.0, Patience()
    while True:
        if (message := link.receive(spin, None)) is None:
            continue
        began = now()
        delay = link.delay(began)
        request = decode(message)
        link.send(encode(handle(request)))
        if request[0] == last:
            return
        progress[CORE] = current_core()
        spin = patience.after(began, now(), delay if spin else 0.0)


def _handle_signals(crash_file: int, link: channel.Channel) -> None:
    faulthandler.enable(crash_file)
    for number in OUTLASTED_SIGNALS:
        # Not SIG_IGN, which programs that a task starts would inherit.
        signal.signal(number, lambda number, frame: None)
    if sys.platform == "win32":
        return
    faulthandler.register(signal.SIGVTALRM, crash_file)
    signal.set_wakeup_fd(-1)
    for number in OUTLASTED_SIGNALS:
        signal.siginterrupt(number, False)
    # Outside the terminal's foreground group, writing to it could stop the worker.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)

    def block() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, OUTLASTED_SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, OUTLASTED_SIGNALS)

    def become_ordinary() -> None:
        """A process that a task forks can be terminated as usual, and holds no pipe to the parent."""
        link.close()
        for number in OUTLASTED_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=become_ordinary)
    unblock()  # the parent blocked them, so that none could end the worker before now


def _run_exit_handlers(forked: bool) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    if not forked:
        atexit._run_exitfuncs()
    elif util := sys.modules.get("multiprocessing.util"):
        util._exit_function()  # flushes queues; the other handlers are the parent's
