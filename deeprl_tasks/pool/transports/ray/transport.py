"""Starts a pool's actors where the cluster has room, and ends them."""

import atexit
import dataclasses
import os
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil
import ray

from deeprl_tasks.common.cores import PROCESSES_VARIABLE, usable_cores
from deeprl_tasks.common.notices import notice
from deeprl_tasks.errors import NotReady, WorkerDied
from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.shipping import TaskRecipe
from deeprl_tasks.pool.settings import Settings
from deeprl_tasks.pool.transports.base import Transport
from deeprl_tasks.pool.transports.connection import CHECK_SECONDS, Connection
from deeprl_tasks.pool.transports.ray.actor import ActorFactory
from deeprl_tasks.pool.transports.ray.capacity import Capacity, actor_options, cluster_cpus
from deeprl_tasks.pool.transports.ray.connection import RayConnection
from deeprl_tasks.pool.transports.ray.host import Host
from deeprl_tasks.pool.transports.ray.inspector import Inspectors
from deeprl_tasks.pool.transports.ray.session import Session

# How far Ray's figures usually lag, and how long to wait before calling a cluster too small.
_LAG_SECONDS = 0.5
_WAIT_SECONDS = 3.0
_DYING_SECONDS = 1.0
_REMEDY = "Lower processes, ask for less in ray_options, or add nodes."

_open_transports: "weakref.WeakSet[RayTransport]" = weakref.WeakSet()


class RayTransport(Transport):
    """Runs workers as actors. ``recipe`` must have been packed.

    Unless ``ray_options`` has ``num_cpus``, an actor reserves a CPU if there is one. It goes without, and
    so shares one, if this program's other pools hold the CPUs, if it replaces an actor of a lost node, or
    if its task waits and has an actor to itself.
    """

    def __init__(self, settings: Settings, recipe: TaskRecipe) -> None:
        super().__init__(settings)
        ray_options = settings.ray_options
        processes = settings.processes and min(settings.processes, settings.num_workers)
        self._options = actor_options(ray_options)
        self._may_share = ray_options.get("num_cpus") is None
        self._owner = os.getpid()
        self._factory = ActorFactory()
        self._workers: list[RayConnection] = []
        self._inspectors = Inspectors(self._factory, self._options.get("runtime_env"))
        if recipe.log_dir is not None:  # a node may lack the caller's working directory and home
            folder = os.path.abspath(os.path.expanduser(recipe.log_dir))
            recipe = dataclasses.replace(recipe, log_dir=folder)
        self.session = Session()
        try:
            self._capacity = Capacity(self._options)
            self._cores, self._reservable = self._survey(processes)
            self._recipe = ray.put(pickling.dump_data(recipe))
        except BaseException:
            self.session.close()
            raise
        _open_transports.add(self)
        atexit.register(self._close_at_exit)

    def cores(self) -> int:
        return self._cores

    def _launch(self, share: range) -> Connection:
        first_task = share.start
        if not self.session.open:
            raise NotReady("Ray was shut down under this pool. Close it, and make a new ParallelizedTask.")
        earlier = next((each for each in reversed(self._workers) if each.tasks.start == first_task), None)
        if share in self._set_aside:
            earlier = None
        if earlier is None:
            fits = sum(worker.alive for worker in self._workers) < self._reservable
        else:
            earlier.kill()  # an interrupt may have kept it from reaching its share
            fits = self._has_room_again(earlier)
        options = self._options if fits else self._sharing_options(first_task, earlier)
        actor = self._factory.start(Host, options)
        worker = RayConnection(
            share, actor, options["num_cpus"], self._recipe, self.session, self._inspectors
        )
        self._workers = [*(each for each in self._workers if each is not earlier), worker]
        return worker

    def _wait(self, workers: Sequence[Connection]) -> None:
        due = [worker.due for worker in workers if isinstance(worker, RayConnection)]
        if due and all(due) and self.session.open:
            ray.wait(due, timeout=CHECK_SECONDS)

    def _kill(self, workers: Sequence[Connection]) -> None:
        """Ray kills in the background. This waits for the processes that it can see, those of this node."""
        dying = []
        if self.session.open:
            node = ray.get_runtime_context().get_node_id()
            living = [each.address for each in self._workers if each.alive and each in workers]
            dying = [address.pid for address in living if address and address.node == node]
        for worker in workers:
            worker.kill()
        _await_exits(dying)

    def _free(self) -> None:
        atexit.unregister(self._close_at_exit)
        _open_transports.discard(self)
        try:
            self._kill(self._workers)
            if self.session.open:
                self._inspectors.close()
        finally:
            self._recipe = None
            self.session.close()

    def _survey(self, processes: int | None) -> tuple[int, float]:
        """How many actors can compute at once, and how many can reserve all that they ask for.

        ``processes`` is how many must fit; None is at least one.
        """
        capacity, wanted = self._capacity, processes or 1
        lent = sum(each.cpus_held() for each in _open_transports) if self._may_share else 0
        fitting = capacity.free(capacity.total(), _LAG_SECONDS, lent) if processes is None else 0
        if fitting < wanted:
            fitting = capacity.free(wanted, _WAIT_SECONDS, lent)
        if fitting < wanted:
            raise NotReady(f"{capacity.shortage(wanted)} {_REMEDY}")
        cores = usable_cores() if os.environ.get(PROCESSES_VARIABLE) else cluster_cpus()
        return max(1, int(min(cores, fitting))), capacity.free() if lent else fitting

    def cpus_held(self) -> float:
        return sum(each.cpus for each in self._workers if each.alive) if self.session.open else 0

    def _has_room_again(self, earlier: RayConnection) -> bool:
        """Whether the successor of ``earlier`` can reserve all that it asks for."""
        if self._may_share and not earlier.cpus:
            return False
        nodes = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
        others = [each for each in self._workers if each.alive and (each.cpus or not self._may_share)]
        holding = sum(each.address is None or each.address.node in nodes for each in others)
        return holding < self._capacity.total() and self._capacity.free(1, _WAIT_SECONDS) >= 1

    def _sharing_options(self, first_task: int, earlier: RayConnection | None) -> dict[str, Any]:
        """The options of an actor for which there is no CPU. Raises if it lacks more, or may not share."""
        options = self._options | {"num_cpus": 0} if self._may_share else self._options
        living = sum(worker.alive for worker in self._workers)
        capacity = Capacity(options)
        if self._may_share and capacity.total() > living and capacity.free(1, _WAIT_SECONDS) >= 1:
            if earlier and earlier.cpus:
                notice("The Ray cluster has no CPU free for a lost worker's successor, which shares one.")
            return options
        if earlier:
            raise WorkerDied(
                f"Task {first_task}'s worker is lost and cannot be replaced. {capacity.shortage(living + 1)} "
                "Add a node, then call reset().",
                first_task,
            )
        raise NotReady(f"Tasks that wait get an actor each. {capacity.shortage(living + 1)} {_REMEDY}")

    def _close_at_exit(self) -> None:
        """Ray may shut down before the pool's finalizer runs, which would leave the tasks unclosed."""
        if os.getpid() == self._owner and self.session.open:
            self.close()


def _await_exits(pids: Sequence[int]) -> None:
    deadline = time.monotonic() + _DYING_SECONDS
    for pid in pids:
        with suppress(psutil.Error):
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.002)
