"""Starts a pool's actors where the cluster has room, and ends them."""

import atexit
import dataclasses
import os
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import psutil
import ray

from deeprl_tasks.common.cores import PROCESSES_VARIABLE, usable_cores
from deeprl_tasks.common.notices import notice
from deeprl_tasks.errors import NotReady, WorkerDied
from deeprl_tasks.pool.data import pickling
from deeprl_tasks.pool.data.buffers import Buffers
from deeprl_tasks.pool.data.layout import Layout
from deeprl_tasks.pool.protocol import Blueprint, Command
from deeprl_tasks.pool.transports.base import CHECK_SECONDS, Transport, Worker
from deeprl_tasks.pool.transports.ray.connection import Connection
from deeprl_tasks.pool.transports.ray.host import Host
from deeprl_tasks.pool.transports.ray.room import Room, actor_options, cluster_cpus
from deeprl_tasks.pool.transports.ray.sentry import Sentries
from deeprl_tasks.pool.transports.ray.shell import Starter
from deeprl_tasks.pool.transports.ray.worker import RayWorker

# How far Ray's figures usually lag, and how long to wait before calling a cluster too small.
_LAG_SECONDS = 0.5
_PATIENCE_SECONDS = 3.0
_EXIT_SECONDS = 3.0
_DYING_SECONDS = 1.0
_REMEDY = "Lower processes, ask for less in ray_options, or add nodes."

_open_transports: "weakref.WeakSet[RayTransport]" = weakref.WeakSet()


class RayTransport(Transport):
    """``blueprint`` must have been packed. ``processes`` is how many actors must fit; None is at least one.

    Unless ``ray_options`` has ``num_cpus``, an actor reserves a CPU if there is one. It goes without, and
    so shares one, if this program's other pools hold the CPUs, if it replaces an actor of a lost node, or
    if its task waits and has an actor to itself.
    """

    buffers: Buffers

    def __init__(self, blueprint: Blueprint, processes: int | None, ray_options: Mapping[str, Any]) -> None:
        self._options = actor_options(ray_options)
        self._may_share = ray_options.get("num_cpus") is None
        self._owner = os.getpid()
        self._starter = Starter()
        self._workers: dict[int, RayWorker] = {}
        self._policy: tuple[bytes, Any] | None = None
        self.sentries = Sentries(self._starter, self._options.get("runtime_env"))
        if blueprint.log_dir is not None:  # a node may lack the caller's working directory and home
            folder = os.path.abspath(os.path.expanduser(blueprint.log_dir))
            blueprint = dataclasses.replace(blueprint, log_dir=folder)
        self.connection = Connection()
        try:
            self._room = Room(self._options)
            self._cores, self._reservable = self._survey(processes)
            self.blueprint = ray.put(pickling.dump_data(blueprint))
        except BaseException:
            self.connection.close()
            raise
        _open_transports.add(self)
        atexit.register(self._close_tasks)

    def cores(self) -> int:
        return self._cores

    def launch(self, first_task: int) -> Worker:
        if not self.connection.open:
            raise NotReady("Ray was shut down under this pool. Close it, and make a new ParallelizedTask.")
        earlier = self._workers.get(first_task)
        if earlier is None:
            fits = sum(worker.alive for worker in self._workers.values()) < self._reservable
        else:
            earlier.kill()  # an interrupt may have kept it from reaching its shard
            fits = self._has_room_again(earlier)
        options = self._options if fits else self._sharing_options(first_task, replaces=earlier is not None)
        actor = self._starter.start(Host, options)
        self._workers[first_task] = worker = RayWorker(self, first_task, actor, options["num_cpus"])
        return worker

    def allocate(self, layout: Layout, count: int) -> Buffers:
        self.buffers = Buffers(layout, count)
        return self.buffers

    def stored(self, policy: bytes) -> Any:
        """A reference to ``policy``, so that it crosses the network once for each node, not each actor."""
        if len(policy) < 1 << 16:
            return policy
        if self._policy is None or self._policy[0] is not policy:
            self._policy = policy, ray.put(policy)
        return self._policy[1]

    def wait(self, workers: Sequence[Worker]) -> None:
        due = [worker.due for worker in workers if isinstance(worker, RayWorker)]
        if due and all(due) and self.connection.open:
            ray.wait([pieces[0] for pieces in due], timeout=CHECK_SECONDS)

    def kill(self, workers: Sequence[Worker], grace: float = 0.0) -> None:
        """Ray kills in the background. This waits for the processes that it can see, those of this node."""
        dying = []
        if self.connection.open:
            node = ray.get_runtime_context().get_node_id()
            living = [each.whereabouts for each in self._workers.values() if each.alive and each in workers]
            dying = [whereabouts.pid for whereabouts in living if whereabouts and whereabouts.node == node]
        for worker in workers:
            worker.kill()
        _await_exits(dying)

    def close(self) -> None:
        atexit.unregister(self._close_tasks)
        _open_transports.discard(self)
        try:
            self.kill(list(self._workers.values()))
            if self.connection.open:
                self.sentries.close()
        finally:
            self.blueprint = self._policy = None
            self.connection.close()

    def _survey(self, processes: int | None) -> tuple[int, float]:
        """How many actors can compute at once, and how many can reserve all that they ask for."""
        room, wanted = self._room, processes or 1
        lent = sum(each._cpus_held() for each in _open_transports) if self._may_share else 0
        fitting = room.free(room.total(), _LAG_SECONDS, lent) if processes is None else 0
        if fitting < wanted:
            fitting = room.free(wanted, _PATIENCE_SECONDS, lent)
        if fitting < wanted:
            raise NotReady(f"{room.shortage(wanted)} {_REMEDY}")
        cores = usable_cores() if os.environ.get(PROCESSES_VARIABLE) else cluster_cpus()
        return max(1, int(min(cores, fitting))), room.free() if lent else fitting

    def _cpus_held(self) -> float:
        return sum(each.cpus for each in self._workers.values() if each.alive) if self.connection.open else 0

    def _has_room_again(self, earlier: RayWorker) -> bool:
        """Whether the successor of ``earlier`` can reserve all that it asks for."""
        if self._may_share and not earlier.cpus:
            return False
        nodes = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
        others = [
            each for each in self._workers.values() if each.alive and (each.cpus or not self._may_share)
        ]
        holding = sum(each.whereabouts is None or each.whereabouts.node in nodes for each in others)
        return holding < self._room.total() and self._room.free(1, _PATIENCE_SECONDS) >= 1

    def _sharing_options(self, first_task: int, replaces: bool) -> dict[str, Any]:
        """The options of an actor for which there is no CPU. Raises if it lacks more, or may not share."""
        options = self._options | {"num_cpus": 0} if self._may_share else self._options
        living = sum(worker.alive for worker in self._workers.values())
        room = Room(options)
        if self._may_share and room.total() > living and room.free(1, _PATIENCE_SECONDS) >= 1:
            if replaces and self._workers[first_task].cpus:
                notice("The Ray cluster has no CPU free for a lost worker's successor, which shares one.")
            return options
        if replaces:
            raise WorkerDied(
                f"Task {first_task}'s worker is lost and cannot be replaced. {room.shortage(living + 1)} "
                "Add a node, then call reset().",
                first_task,
            )
        raise NotReady(f"Tasks that wait get an actor each. {room.shortage(living + 1)} {_REMEDY}")

    def _close_tasks(self) -> None:
        """At exit Ray may shut down before the pool's finalizer runs, which would leave tasks unclosed."""
        if os.getpid() == self._owner and self.connection.open:
            living = [worker for worker in self._workers.values() if worker.alive]
            for worker in living:
                worker.submit((Command.EXIT,), None)
            if living:
                ray.wait([each.due[0] for each in living], num_returns=len(living), timeout=_EXIT_SECONDS)
            self.kill(living)


def _await_exits(pids: Sequence[int]) -> None:
    deadline = time.monotonic() + _DYING_SECONDS
    for pid in pids:
        with suppress(psutil.Error):
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.002)
