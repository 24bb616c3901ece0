"""The caller's end of one local worker process."""

import dataclasses
import os
import time
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from deeprl_tasks.errors import WorkerDied
from deeprl_tasks.pool.protocol.messages import QUIET, Build, Play, Reply, Request, Step
from deeprl_tasks.pool.protocol.progress import IDLE, LOADING, RUNNING, STOPPED, TICK
from deeprl_tasks.pool.protocol.shared_memory import SharedMemory, anonymous_file
from deeprl_tasks.pool.transports import child, wire
from deeprl_tasks.pool.transports.channel import Channel, close_handles, open_pair
from deeprl_tasks.pool.transports.connection import CHECK_SECONDS, Connection, StallClock
from deeprl_tasks.pool.transports.process import WorkerProcess, describe_exit
from deeprl_tasks.pool.transports.spool import SpoolReader

if TYPE_CHECKING:
    from deeprl_tasks.pool.transports.local import LocalTransport


class LocalConnection(Connection):
    """Starts a worker process and talks to it: by pipe, and with the compiled exchange also by its slot."""

    def __init__(self, transport: "LocalTransport", tasks: range) -> None:
        super().__init__(tasks)
        self._transport = transport
        #: How long one task may take over the request in flight.
        self.limit: float | None = None
        self._clock = StallClock()
        #: Whether the caller polls for the reply before it sleeps.
        self.polls = False
        self._loss: Reply[Any] | None = None
        # A clean interpreter gets the recipe along with the first tasks that it builds.
        self._unsent_recipe = None if transport.forks else transport.recipe
        with ExitStack() as on_failure, ExitStack() as always:
            self._control = SharedMemory()
            on_failure.callback(self._control.close)
            control = self._control.reserve(child.CONTROL_BYTES)
            self._progress = child.progress_in(control)
            self._progress[RUNNING], self._progress[TICK] = IDLE, LOADING
            self._progress[child.COMPILED] = bool(transport.exchange)
            near, far = open_pair()
            always.callback(close_handles, far)
            self.channel = Channel(near)
            on_failure.callback(self.channel.close)
            counters = transport.counters.open(child.COUNTERS_BYTES)
            self.slot = transport.exchange and transport.exchange.Slot(
                counters, control, near[0], tasks.start // len(tasks)
            )
            self._spool = SpoolReader()
            on_failure.callback(self._spool.close)
            self._crash_file = anonymous_file()
            on_failure.callback(os.close, self._crash_file)
            # With a reader always left, a write to a dead worker cannot raise SIGPIPE in the caller.
            self._spare_readers = [os.dup(far[0])] if far[0] != far[1] else []
            on_failure.callback(close_handles, self._spare_readers)
            # Copies, because a forked child closes the handles of every pool, this one's included.
            files = []
            memories = (*transport.memories, self._control, self._spool.memory)
            for descriptor in (*(memory.descriptor for memory in memories), self._crash_file):
                files.append(os.dup(descriptor))
                always.callback(os.close, files[-1])
            transport.launched.append(self)
            on_failure.callback(transport.launched.remove, self)
            self.process = WorkerProcess(
                child.Inheritance(far, *files), transport.start, transport.recipe if transport.forks else None
            )
            self.pid = self.process.pid
            transport.guardian.watch(self.pid, self.process.mark)
            on_failure.pop_all()

    def boots_within(self, seconds: float) -> bool:
        """False if the process is neither up nor dead by then."""
        deadline = time.monotonic() + seconds
        while not self._progress[child.BOOTED] and self.process.wait(0.001) is None:
            if time.monotonic() > deadline:
                return False
        return True

    def send(self, request: Request[Any], limit: float | None) -> None:
        self.expect_reply(limit)
        self.polls &= not isinstance(request, Play)  # it would only take time from a worker
        if self.slot and type(request) is Step and self.slot.post(request.tasks, request.actions):
            return
        if isinstance(request, Build) and self._unsent_recipe:
            request = dataclasses.replace(request, recipe=self._unsent_recipe)
        self.torn = True
        message = wire.encode_request(request)
        try:
            if self.slot:
                self.slot.post_message()
            self.channel.send(message, partial(self._is_well, sending=True))
        except OSError:
            self._died()
        if isinstance(request, Build):
            self._unsent_recipe = None
        self.torn = False

    def expect_reply(self, limit: float | None) -> None:
        self.limit, self._clock, self.polls = limit, StallClock(), self._transport.caller_polls
        # Without a slot, nothing would tell whether an interrupt came before the request or after it.
        self.torn, self.busy = not self.slot, True

    def receive(self, block: bool) -> Reply[Any] | None:
        try:
            if (reply := self._read(CHECK_SECONDS if block else 0)) is not None:
                self.busy = False
                return reply
        except EOFError:
            self._died()
        except BaseException:
            self.torn = self.busy and self.channel.taking
            raise
        if self._is_well():
            return None
        self.busy = self.torn = False
        return self._loss

    def kill(self) -> None:
        if self.alive:
            self.process.kill()
            self._transport.guardian.unwatch(self.pid)
            try:
                self._spool.deliver()
            finally:
                self.let_go()

    def stop_rollout(self, ticket: int) -> None:
        self._progress[STOPPED] = ticket

    def is_ending(self) -> bool:
        return self.process.poll() is None

    def let_go(self) -> None:
        """Close this process's handles to the worker, and leave the worker alone."""
        if self.alive:
            self.alive = False
            self.channel.close()
            self._progress, self.slot = [IDLE, LOADING, 0, False], None
            self._control.close()
            self._spool.close()
            os.close(self._crash_file)
            close_handles(self._spare_readers)

    def _read(self, seconds: float) -> Reply[Any] | None:
        if slot := self.slot:
            if seconds:
                self._transport.exchange.wait([slot], False, seconds, self.polls)
            answered = slot.answered  # read first: the worker may answer between this line and the next
            if not slot.has_message:
                return QUIET if answered else None
        if (message := self.channel.receive(seconds)) is None:
            return None
        if slot:
            slot.message_read()
        reply = wire.decode_reply(message)
        self.busy = self.channel.taking = False
        if reply is not QUIET:
            self._spool.deliver()
        return reply

    def _is_well(self, sending: bool = False) -> bool:
        if not self.alive:
            return False
        self._spool.deliver()
        # The pipe alone does not tell: a process that the task started may hold its other end.
        if self.process.poll() is not None:
            # A worker that has exited may have left a reply that is still unread.
            if sending or (self.slot and not self.slot.answered) or not self.channel.has_news:
                self._died()
        elif self.limit is not None:
            running, tick, *_ = self._progress
            if self._clock.overdue(self.limit, running, tick, self.channel.traffic):
                self._loss = self.timeout(running, self.limit, self._stack())
                self.kill()
        return self.alive

    def _died(self) -> None:
        if self.alive:
            how = describe_exit(self.process.wait(0.5))
            self._loss = self.loss(WorkerDied, self._progress[RUNNING], how, self._crash_report())
            self.kill()
        elif self._loss is None:
            self._loss = self.loss(WorkerDied, IDLE, "was let go")

    def _stack(self) -> str:
        """Where the worker is now. It writes that from a signal handler, so also from native code."""
        if child.STACK_SIGNAL is None:
            return ""
        self.process.send_signal(child.STACK_SIGNAL)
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
