"""A second actor on a node, which tells what a worker there is doing, or was doing when it died.

The worker cannot: native code may hold its GIL, and of a dead actor Ray says only that it is dead.
"""

import os
import time
from collections import defaultdict
from contextlib import suppress
from typing import Any

import psutil
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from deeprl_tasks.common.stopwatch import Stopwatch
from deeprl_tasks.pool.protocol.progress import LOADING
from deeprl_tasks.pool.transports.child import STACK_SIGNAL
from deeprl_tasks.pool.transports.connection import is_overdue
from deeprl_tasks.pool.transports.ray import trace
from deeprl_tasks.pool.transports.ray.actor import ActorFactory
from deeprl_tasks.pool.transports.ray.host import Address
from deeprl_tasks.pool.transports.ray.trace import Trace

#: How long a node may give no answer. Ray needs about 20 s to call a killed node dead.
SILENCE_SECONDS = 30.0
LOOKS_PER_LIMIT = 8
_STACK_SECONDS = 0.3


class Inspector:
    """The part that runs on the node."""

    def __init__(self) -> None:
        self._clocks: dict[str, Stopwatch] = defaultdict(Stopwatch)

    def look(self, worker: Address, request: int, limit: float) -> Trace | None:
        """Where the worker is, if it has stood still there for over ``limit`` seconds."""
        running, tick, _ = trace.read(worker.trace_file)
        if tick == LOADING and _is_stopped(worker.pid):
            tick = -1  # it is not waiting for the network, and so gets no extra time
        if not is_overdue(self._clocks[worker.trace_file], limit, running, tick, request, LOOKS_PER_LIMIT):
            return None
        if STACK_SIGNAL is not None:
            with suppress(OSError):
                os.kill(worker.pid, STACK_SIGNAL)
            time.sleep(_STACK_SECONDS)
        return self.examine(worker)._replace(running=running)

    def examine(self, worker: Address) -> Trace:
        return trace.read(worker.trace_file)

    def stop_rollout(self, worker: Address, ticket: int) -> None:
        trace.stop_rollout(worker.trace_file, ticket)


def _is_stopped(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    except psutil.Error:
        return False


class Inspectors:
    """The caller's end of a pool's inspectors. Each is started when it is first needed."""

    def __init__(self, factory: ActorFactory, runtime_env: Any) -> None:
        self._factory = factory
        self._runtime_env = runtime_env
        self._actors: dict[str, Any] = {}
        #: Nodes that have been waited for in vain. Their other workers are not waited for again.
        self._silent: set[str] = set()

    def look(self, worker: Address, request: int, limit: float) -> Any:
        """A reference to what ``Inspector.look`` will find."""
        return self._on(worker.node).call.remote("look", worker, request, limit)

    def examine(self, worker: Address) -> Trace | None:
        """What a dead worker has left, or None if its node is lost too."""
        if worker.node in self._silent:
            return None
        with suppress(RayError):
            reference = self._on(worker.node).call.remote("examine", worker)
            finding: Trace = ray.get(reference, timeout=SILENCE_SECONDS)
            return finding
        self._silent.add(worker.node)
        return None

    def stop_rollout(self, worker: Address, ticket: int) -> None:
        """A busy actor takes no call, so the word goes through its trace file."""
        self._on(worker.node).call.remote("stop_rollout", worker, ticket)

    def close(self) -> None:
        while self._actors:
            ray.kill(self._actors.popitem()[1])

    def _on(self, node: str) -> Any:
        if node not in self._actors:
            options = {
                "num_cpus": 0,
                "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False),
                "runtime_env": self._runtime_env,
                "enable_task_events": False,
                "max_restarts": -1,
            }
            self._actors[node] = self._factory.start(Inspector, options)
        return self._actors[node]
