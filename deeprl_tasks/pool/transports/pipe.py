"""Workers as local subprocesses: commands go through pipes, and results through shared memory."""

import os
import sys
import time
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from deeprl_tasks.common.guardian import Guardian
from deeprl_tasks.errors import TaskTimeout, WorkerDied
from deeprl_tasks.pool.data.buffers import Buffers, Columns, history
from deeprl_tasks.pool.data.layout import Layout
from deeprl_tasks.pool.protocol import IDLE, LOADING, RUNNING, TICK, Blueprint, Command, Reply, Request
from deeprl_tasks.pool.transports import child, wire
from deeprl_tasks.pool.transports.base import CHECK_SECONDS, StallClock, Transport, Worker
from deeprl_tasks.pool.transports.channel import Channel, close_handles, open_pair, wait_for_any
from deeprl_tasks.pool.transports.memory import SharedMemory, anonymous_file
from deeprl_tasks.pool.transports.process import (
    WorkerProcess,
    describe_exit,
    kill_together,
    signals_held,
)
from deeprl_tasks.pool.transports.spread import UNKNOWN, spread

_SPIN_SECONDS = 2e-3
_REQUESTS_BETWEEN_SPREADS = 16
_FORK_SECONDS, _FORK_ATTEMPTS = 10.0, 3


class PipeWorker(Worker):
    def __init__(self, transport: "PipeTransport", first_task: int) -> None:
        self.first_task = first_task
        self._transport = transport
        self._was_asleep = True
        self._limit: float | None = None
        self._clock = StallClock()
        self._requests = 0
        self._loss: Reply | None = None
        # A clean interpreter gets the blueprint along with its first request.
        self._setup = None if transport.forks else transport.blueprint
        with ExitStack() as on_failure, ExitStack() as always:
            self._control = SharedMemory()
            on_failure.callback(self._control.close)
            control = self._control.reserve(child.CONTROL_BYTES)
            self._progress: Any = child.progress_in(control)
            self._progress[RUNNING], self._progress[TICK], self._progress[child.CORE] = IDLE, LOADING, UNKNOWN
            near, far = open_pair()
            always.callback(close_handles, far)
            self.channel = Channel(near, control, end=0)
            on_failure.callback(self.channel.close)
            self._crash_file = anonymous_file()
            on_failure.callback(os.close, self._crash_file)
            # With a reader always left, a write to a dead worker cannot raise SIGPIPE in the caller.
            self._spare_readers = [os.dup(far[0])] if far[0] != far[1] else []
            on_failure.callback(close_handles, self._spare_readers)
            # Copies, because a forked child closes the handles of every pool, this one's included.
            files = []
            for memory in (transport.states, transport.history, self._control):
                files.append(os.dup(memory.descriptor))
                always.callback(os.close, files[-1])
            files.append(os.dup(self._crash_file))
            always.callback(os.close, files[-1])
            transport.workers.append(self)
            on_failure.callback(transport.workers.remove, self)
            inherited = child.Inheritance(far, *files)
            self._process = WorkerProcess(inherited, transport.blueprint if transport.forks else None)
            self.pid = self._process.pid
            self._transport.guardian.watch(self.pid, self._process.mark)
            on_failure.pop_all()

    def boots_within(self, seconds: float) -> bool:
        """False if the process is neither up nor dead by then."""
        deadline = time.monotonic() + seconds
        while not self._progress[child.BOOTED] and self._process.wait(0.001) is None:
            if time.monotonic() > deadline:
                return False
        return True

    def submit(self, request: Request, limit: float | None) -> None:
        if self._setup is not None:
            request, self._setup = (Command.SETUP, self._setup, request), None
        message = wire.encode_request(request)
        self._limit = limit
        self._requests += 1
        self.torn = self.busy = True
        try:
            self._was_asleep = self.channel.send(message, self._is_well)
        except OSError:
            self._died()
        self.torn = False
        if not (self._requests % _REQUESTS_BETWEEN_SPREADS or self.first_task):
            spread({each.pid: each._progress[child.CORE] for each in self._transport.workers})

    def receive(self, block: bool) -> Reply | None:
        try:
            # A worker that had to be woken may be waiting for this very core.
            spin = _SPIN_SECONDS if block and not self._was_asleep else 0
            message = self.channel.receive(spin, CHECK_SECONDS if block else 0)
            if message is not None:
                self.busy = False
                return wire.decode_reply(message)
        except EOFError:
            self._died()
        except BaseException:
            self.torn = self.busy and self.channel.taking
            raise
        if self._is_well():
            return None
        self.busy = self.torn = False
        return self._loss

    def kill(self, grace: float = 0.0) -> None:
        if self.alive:
            self._process.wait(grace)
            self._process.kill()
            self._transport.guardian.unwatch(self.pid)
            self.let_go()

    def let_go(self) -> None:
        """Close this process's handles to the worker, and leave the worker alone."""
        if self.alive:
            self.alive = False
            self.channel.close()
            self._progress = [IDLE, LOADING, UNKNOWN, False]
            self._control.close()
            os.close(self._crash_file)
            close_handles(self._spare_readers)

    def _is_well(self) -> bool:
        if not self.alive:
            return False
        # The pipe alone does not tell: a process that the task started may hold its other end.
        if self._process.poll() is not None and not self.channel.has_news:
            self._died()
        elif self._limit is not None:
            running, tick, *_ = self._progress
            if self._clock.overdue(self._limit, running, tick, self._requests, self.channel.traffic):
                self._loss = self.timeout(running, self._limit, self._stack())
                self.kill()
        return self.alive

    def _died(self) -> None:
        if self.alive:
            how = describe_exit(self._process.wait(0.5))
            self._loss = self.loss(WorkerDied, self._progress[RUNNING], how, self._crash_report())
            self.kill()
        elif self._loss is None:
            self._loss = self.loss(WorkerDied, IDLE, "was let go")

    def _stack(self) -> str:
        """Where the worker is now. It writes that from a signal handler, so also from native code."""
        if child.STACK_SIGNAL is None:
            return ""
        self._process.send_signal(child.STACK_SIGNAL)
        report = ""
        for _ in range(15):
            time.sleep(0.02)
            earlier, report = report, self._crash_report()
            if report and report == earlier:
                break
        return report

    def _crash_report(self) -> str:
        if hasattr(os, "pread"):  # leaves the offset, which the worker shares, where it is
            return os.pread(self._crash_file, 1 << 16, 0).decode(errors="replace")
        os.lseek(self._crash_file, 0, os.SEEK_SET)
        return os.read(self._crash_file, 1 << 16).decode(errors="replace")


class PipeTransport(Transport):
    """With ``forks``, workers are forks of the caller; otherwise ``blueprint`` must have been packed."""

    def __init__(self, blueprint: Blueprint, forks: bool) -> None:
        self.blueprint = blueprint
        self.forks = forks
        self.workers: list[PipeWorker] = []
        with ExitStack() as on_failure:
            self.states = SharedMemory()
            on_failure.callback(self.states.close)
            self.history = SharedMemory()
            on_failure.callback(self.history.close)
            with signals_held():
                self.guardian = Guardian()
            on_failure.pop_all()
        _open_transports.add(self)

    def launch(self, first_task: int) -> Worker:
        # An interrupt may have kept an earlier worker for these tasks from reaching the supervisor.
        self.kill([worker for worker in self.workers if worker.first_task == first_task])
        self.workers = [worker for worker in self.workers if worker.alive]
        # A fork deadlocks if another thread held a library's lock just then. The next may not.
        for _ in range(_FORK_ATTEMPTS):
            with signals_held():
                worker = PipeWorker(self, first_task)
            if not self.forks or worker.boots_within(_FORK_SECONDS):
                return worker
            worker.kill()
        raise TaskTimeout(
            f"The forked worker for task {first_task} hung {_FORK_ATTEMPTS} times before it could start. "
            'This process has threads or gRPC channels that do not survive a fork. Use start_method="spawn".',
            first_task,
        )

    def allocate(self, layout: Layout, count: int) -> Buffers:
        return Buffers(layout, count, self.states.reserve(Buffers.size(layout, count)))

    def share_history(self, layout: Layout, steps: int, count: int) -> Columns | None:
        # Elsewhere, shared memory is a temporary file, and this much of it would be written to disk.
        if sys.platform == "linux" and not any(leaf.loose for leaf in layout.leaves):
            with suppress(MemoryError):
                return history(layout, steps, count, self.history.reserve)
        return None

    def wait(self, workers: Sequence[Worker]) -> None:
        wait_for_any([worker.channel for worker in workers if isinstance(worker, PipeWorker)], CHECK_SECONDS)

    def kill(self, workers: Sequence[Worker], grace: float = 0.0) -> None:
        kill_together([each._process for each in self.workers if each.alive and each in workers], grace)
        super().kill(workers)

    def close(self) -> None:
        self.kill(self.workers)
        self.guardian.close()
        self.let_go()

    def let_go(self) -> None:
        _open_transports.discard(self)
        for worker in self.workers:
            worker.let_go()
        self.guardian.let_go()
        self.states.close()
        self.history.close()


_open_transports: "weakref.WeakSet[PipeTransport]" = weakref.WeakSet()


def _let_go_in_child() -> None:
    """A fork of the parent, such as a DataLoader's worker, must not keep a pool's pipes open."""
    for transport in list(_open_transports):
        with suppress(OSError):
            transport.let_go()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)
