"""The caller's end of each local worker process, and what they share."""

import dataclasses
import os
import time
import weakref
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

from deeprl_tasks.common.guardian import Guardian
from deeprl_tasks.common.orphans import INTERRUPT_SIGNAL
from deeprl_tasks.common.processes import describe_status
from deeprl_tasks.common.stopwatch import Stopwatch
from deeprl_tasks.errors import WorkerDied
from deeprl_tasks.pool.protocol import compiled
from deeprl_tasks.pool.protocol.captured import write_arrays
from deeprl_tasks.pool.protocol.libraries import Libraries
from deeprl_tasks.pool.protocol.messages import QUIET, Build, Play, Reply, Request, Step
from deeprl_tasks.pool.protocol.progress import IDLE, LOADING, RUNNING, STOPPED, TICK
from deeprl_tasks.pool.protocol.shared_memory import SharedMemory, anonymous_file
from deeprl_tasks.pool.protocol.shipping import TaskRecipe
from deeprl_tasks.pool.transports import child, wire
from deeprl_tasks.pool.transports.channel import Channel, close_handles, open_pair
from deeprl_tasks.pool.transports.connection import CHECK_SECONDS, Connection, is_overdue
from deeprl_tasks.pool.transports.process import (
    HAS_TEMPLATES,
    Start,
    signals_held,
    start_template,
    start_worker,
)
from deeprl_tasks.pool.transports.spool import SpoolReader
from deeprl_tasks.pool.transports.template import Template

# Fewer workers would save little by sharing libraries, and lose time if the template cannot load them.
_WORKERS_TO_SHARE_LIBRARIES = 8


class Site:
    """What the local workers of one pool have in common: how they start, their memory and their guardian."""

    def __init__(self, recipe: TaskRecipe, forks: bool) -> None:
        self.recipe, self.forks = dataclasses.replace(recipe, arrays={}, descriptors=()), forks
        self._descriptors = recipe.descriptors
        self.start = Start.now(recipe)
        self.template: Template | None = None
        self.exchange: Any = None if recipe.threads else compiled.extension()
        #: Whether the caller polls for replies before it sleeps.
        self.caller_polls = False
        #: Every worker that may be alive. An interrupt can keep one from reaching its share.
        self.launched: list[LocalConnection] = []
        #: The slot of each share's worker. Empty if there is no exchange.
        self.slots: list[Any] = []
        with ExitStack() as on_failure:
            #: In the order of a worker's `Inheritance`.
            self.memories = [on_failure.enter_context(closing(SharedMemory())) for _ in range(5)]
            self.states, self.rollouts, self.weights, self.counters, arrays = self.memories
            write_arrays(arrays.descriptor, recipe.arrays)
            self.counters.reserve(child.COUNTERS_BYTES)
            with signals_held():
                self.guardian = Guardian()
                _open_sites.add(self)
                on_failure.callback(self.close)
                if HAS_TEMPLATES and not forks:
                    self.template = start_template(self.start, self.guardian)
            on_failure.pop_all()

    def prepare_for(self, workers: int) -> None:
        """Wait for the template's imports, in a pool with that many workers."""
        if self.template:
            libraries = self.recipe.libraries if workers >= _WORKERS_TO_SHARE_LIBRARIES else Libraries()
            self.template.load(libraries, self.start.argv)

    def close(self) -> None:
        if self.template:
            self.template.process.kill()
        self.guardian.close()
        self.let_go()

    def let_go(self) -> None:
        """Close this process's handles, and leave the workers alone."""
        _open_sites.discard(self)
        self.slots, self._descriptors = [], ()
        for connection in self.launched:
            connection.let_go()
        self.guardian.let_go()
        if self.template:
            self.template.line.close()
        for memory in self.memories:
            memory.close()


class LocalConnection(Connection):
    """Starts a worker process and talks to it: by pipe, and with the compiled exchange also by its slot."""

    def __init__(self, site: Site, tasks: range) -> None:
        super().__init__(tasks)
        self._site = site
        #: How long one task may take over the request in flight.
        self.limit: float | None = None
        self._clock = Stopwatch()
        #: Whether the caller polls for the reply before it sleeps.
        self.polls = False
        self._loss: Reply[Any] | None = None
        #: A reply that `answers_quietly` has taken from the pipe, until `receive` or the transport uses it.
        self.early_reply: bytearray | None = None
        # A clean interpreter gets the recipe along with the first tasks that it builds.
        self._unsent_recipe = None if site.forks else site.recipe
        with ExitStack() as on_failure, ExitStack() as always:
            self._control = SharedMemory()
            on_failure.callback(self._control.close)
            control = self._control.reserve(child.CONTROL_BYTES)
            self._progress = child.progress_in(control)
            self._progress[RUNNING], self._progress[TICK] = IDLE, LOADING
            self._progress[child.COMPILED] = bool(site.exchange)
            self._progress[child.THREADS] = site.recipe.threads
            near, far = open_pair()
            always.callback(close_handles, far)
            self.channel = Channel(near, site.recipe.threads)
            on_failure.callback(self.channel.close)
            counters = site.counters.open(child.COUNTERS_BYTES)
            self.slot = site.exchange and site.exchange.Slot(counters, control, near[0])
            self._spool = SpoolReader()
            on_failure.callback(self._spool.close)
            self._crash_file = anonymous_file()
            on_failure.callback(os.close, self._crash_file)
            # With a reader always left, a write to a dead worker cannot raise SIGPIPE in the caller.
            self._spare_readers = [os.dup(far[0])] if far[0] != far[1] else []
            on_failure.callback(close_handles, self._spare_readers)
            # Copies, because a forked child closes the handles of every pool, this one's included.
            files = []
            memories = (*site.memories, self._control, self._spool.memory)
            for descriptor in (*(memory.descriptor for memory in memories), self._crash_file):
                files.append(os.dup(descriptor))
                always.callback(os.close, files[-1])
            files.append(site.guardian.open_line())
            always.callback(os.close, files[-1])
            site.launched.append(self)
            on_failure.callback(site.launched.remove, self)
            source = site.recipe if site.forks else site.template
            self.process = start_worker(child.Inheritance(far, *files), site.start, source, site.guardian)
            self.pid = self.process.pid
            on_failure.pop_all()

    def boots_within(self, seconds: float) -> bool:
        """False if the process is neither up nor dead by then."""
        clock = Stopwatch()
        while not self._progress[child.BOOTED] and self.process.wait(0.001) is None:
            if clock.read() > seconds:
                return False
        return True

    def send(self, request: Request[Any], limit: float | None) -> None:
        # Without a slot, nothing would tell whether an interrupt came before the request or after it.
        self.torn = not self.slot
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
        self.limit, self._clock, self.polls = limit, Stopwatch(), self._site.caller_polls
        self.torn |= not self.slot and self.channel.taking and self.early_reply is None
        self.busy = True

    def post(self, actions: Any) -> None:
        """Without a slot: send this worker's rows of a short array, and leave the rest to the transport."""
        try:
            self.channel.send(wire.encode_step(self.tasks, actions[self.tasks.start : self.tasks.stop]))
        except OSError:
            self._died()
        self.torn = False

    def answers_quietly(self, seconds: float) -> bool:
        """After ``post``: whether the reply comes within this time, and says nothing."""
        try:
            self.early_reply = self.channel.receive(seconds, self._site.caller_polls)
        except EOFError:
            return False
        return wire.is_quiet(self.early_reply)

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
            try:
                self._spool.deliver()
            finally:
                self.let_go()

    def stop_rollout(self, ticket: int) -> None:
        self._progress[STOPPED] = ticket

    def interrupt(self) -> None:
        if INTERRUPT_SIGNAL:
            self.process.send_signal(INTERRUPT_SIGNAL)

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
                self._site.exchange.wait_for_slots([slot], False, seconds, self.polls)
            answered = slot.answered  # read first: the worker may answer between this line and the next
            if not slot.has_message:
                return QUIET if answered else None
        message, self.early_reply = self.early_reply or self.channel.receive(seconds, self.polls), None
        if message is None:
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
            if is_overdue(self._clock, self.limit, running, tick, self.channel.traffic):
                self._loss = self.timeout(running, self.limit, self._stack())
                self.kill()
        return self.alive

    def _died(self) -> None:
        if self.alive:
            status = self.process.wait(0.5)
            how = "closed its pipe" if status is None else describe_status(status)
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


_open_sites: "weakref.WeakSet[Site]" = weakref.WeakSet()


def _let_go_in_child() -> None:
    """A fork of the parent, such as a DataLoader's worker, must not keep a pool's pipes open."""
    for site in list(_open_sites):
        with suppress(OSError):
            site.let_go()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)
