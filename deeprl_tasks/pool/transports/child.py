"""The life of a worker process, from its first line to its exit."""

import atexit
import ctypes
import faulthandler
import gc
import io
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from deeprl_tasks.common.guardian import ask_for_time
from deeprl_tasks.pool.protocol import compiled
from deeprl_tasks.pool.protocol.buffers import Buffers
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.pool.protocol.messages import QUIET, Exit, Step
from deeprl_tasks.pool.protocol.progress import Progress
from deeprl_tasks.pool.protocol.shared_memory import SharedMemory
from deeprl_tasks.pool.protocol.shipping import TaskRecipe
from deeprl_tasks.pool.transports import channel, template, wire
from deeprl_tasks.pool.transports.spool import SpoolWriter
from deeprl_tasks.pool.transports.thread_host import ThreadHost
from deeprl_tasks.pool.worker.closing import accept_interrupts
from deeprl_tasks.pool.worker.wrapper import ProcessWrapper, Surroundings

#: Schedulers send these to every process of a job. The parent decides what they mean.
OUTLASTED_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGBREAK")
    if hasattr(signal, name)
]
#: Makes a worker write its Python stack to its crash file.
STACK_SIGNAL = getattr(signal, "SIGVTALRM", None)
#: A worker's own shared memory starts with its progress, whether it is up, and whether it must use the
#: compiled exchange or threads. The exchange has the rest.
CONTROL_BYTES = 1 << 17
BOOTED, COMPILED, THREADS = 3, 4, 5
#: The counters that the exchange shares among all workers of a pool.
COUNTERS_BYTES = 4096


class Inheritance(NamedTuple):
    """The handles that a worker gets from its parent."""

    pipes: tuple[int, int]
    states: int
    rollouts: int
    weights: int
    counters: int
    arrays: int
    control: int
    spool: int
    crash_file: int
    guardian: int

    def descriptors(self) -> list[int]:
        return [*self.pipes, *self[1:]]


def progress_in(control: Any) -> Progress:
    return memoryview(control)[:48].cast("q")


def main() -> NoReturn:
    """The entry point of a clean interpreter, which is a worker or a template."""
    line, handles, channel.USE_SOCKETS, tracker, descriptors = json.loads(sys.argv[1])
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if sys.platform == "win32":
        import msvcrt

        pipe = socket.fromshare(sys.stdin.buffer.read()).detach()
        handles = [pipe, pipe, *(msvcrt.open_osfhandle(handle, 0) for handle in handles[2:])]
    elif line is not None:
        handles = template.serve(line)
        np.random.seed()  # `random` does this by itself
    if tracker is not None:
        from multiprocessing import resource_tracker

        # A tracker of this worker's own would unlink the caller's shared memory when the worker ends.
        # This comes after the fork, in which the newest Pythons close the pipe.
        vars(resource_tracker)["_resource_tracker"]._fd = tracker
    _run(Inheritance((handles[0], handles[1]), *handles[2:]), None)
    if line is None:
        sys.exit()
    _run_exit_handlers()
    ctypes.CDLL(None).fflush(None)
    os._exit(0)  # shutting the interpreter down would copy all the memory that the workers share


def run_forked(inherited: Inheritance, recipe: TaskRecipe) -> NoReturn:
    """The life of a fork. It cannot shut the interpreter down, which would finalize the caller's objects."""
    atexit._clear()
    gc.freeze()
    _run(inherited, recipe)
    _run_exit_handlers()
    os._exit(0)


def _run_exit_handlers() -> None:
    with suppress(Exception):
        vars(threading)["_shutdown"]()
    atexit._run_exitfuncs()
    if util := sys.modules.get("multiprocessing.util"):
        util._exit_function()  # flushes queues
    gc.collect()  # closes the files that the tasks left open
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def _run(inherited: Inheritance, recipe: TaskRecipe | None) -> None:
    """Answer requests until told to exit, or until the parent is gone."""
    try:
        _serve(inherited, recipe)
    except BaseException:
        os.write(inherited.crash_file, traceback.format_exc().encode(errors="replace"))
        os._exit(1)  # the caller is waiting for a reply, and only the process's end tells it that none comes


def _serve(inherited: Inheritance, recipe: TaskRecipe | None) -> None:
    for descriptor in inherited[1:]:
        os.set_inheritable(descriptor, False)
    control = SharedMemory(inherited.control).open(CONTROL_BYTES)
    progress = progress_in(control)
    link = channel.Channel(inherited.pipes, progress[THREADS])
    _handle_signals(inherited.crash_file, link)
    accept_interrupts(progress)
    progress[BOOTED] = True
    states = SharedMemory(inherited.states)

    def open_buffers(layout: Layout, count: int) -> Buffers:
        return Buffers(layout, count, states.open(Buffers.size(layout, count)))

    surroundings = Surroundings(
        progress,
        open_buffers,
        SharedMemory(inherited.rollouts).open,
        SharedMemory(inherited.weights).open_privately,
        send_output=SpoolWriter(inherited.spool).send,
        array_file=inherited.arrays,
        ask_for_time=partial(ask_for_time, inherited.guardian),
    )
    worker = ProcessWrapper(surroundings, recipe)
    try:
        if progress[THREADS]:
            ThreadHost(link, surroundings, worker).serve()
        elif progress[COMPILED]:
            counters = SharedMemory(inherited.counters).open(COUNTERS_BYTES)
            _answer_compiled(link, compiled.extension().Slot(counters, control, inherited.pipes[0]), worker)
        else:
            _answer_plain(link, worker)
    except (EOFError, ConnectionError):
        worker.handle(Exit(()))
    _flush_open_files()


def _flush_open_files() -> None:
    """Tasks lie in reference cycles, and the collector may close a file before it flushes its buffer."""
    for each in gc.get_objects():  # only those made since `gc.freeze`
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(Exception):
                each.flush()


def _answer_plain(link: channel.Channel, worker: ProcessWrapper) -> None:
    request, is_caller_quick = None, False
    while not isinstance(request, Exit):
        idle_since = time.perf_counter()
        request = wire.decode_request(link.receive(None, polls=is_caller_quick) or b"")
        is_caller_quick = time.perf_counter() - idle_since < channel.POLL_SECONDS
        link.send(wire.encode_reply(worker.handle(request)))


def _answer_compiled(link: channel.Channel, slot: Any, worker: ProcessWrapper) -> None:
    """Steps come through the slot in shared memory. For anything else, the slot says to read the pipe."""
    request = None
    while type(request) is not Exit:
        posted = slot.next_request()
        request = Step(*posted) if posted else wire.decode_request(link.receive(None) or b"")
        reply = worker.handle(request)
        if reply is QUIET:
            slot.answer(False)
        elif len(message := wire.encode_reply(reply)) <= channel.SHORT_BYTES:
            link.send(message)
            slot.answer(True)
        else:
            slot.answer(True)  # first, since the write cannot end until the caller reads
            link.send(message)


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
