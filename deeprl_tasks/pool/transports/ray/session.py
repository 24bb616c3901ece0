"""The session with Ray: the caller's, or one that the open pools share and the last of them ends."""

import os
import signal
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray

from deeprl_tasks.common.cores import usable_cores

_USAGE_STATS = "RAY_USAGE_STATS_ENABLED"

# Reentrant, since the garbage collector may close one pool while another opens.
_lock = threading.RLock()
#: The pools' holds on a session that we started.
_sharing: set["Session"] = set()


class Session:
    """One pool's hold on Ray."""

    def __init__(self) -> None:
        #: References to the weights of the rollouts under way, by the `id` of their array.
        self._weights: dict[int, Any] = {}
        with _lock:
            starts = not ray.is_initialized()
            if starts:
                _sharing.clear()
                _start()
            self._identity = _current_session()
            if starts or any(other.open for other in list(_sharing)):
                _sharing.add(self)

    @property
    def open(self) -> bool:
        """False after ``ray.shutdown()``. Nothing may call Ray then, or it would start itself again."""
        return bool(ray.is_initialized()) and _current_session() == self._identity

    def stored(self, weights: Any) -> Any:
        """A reference to ``weights``, so that they cross the network once for each node, not each actor."""
        if id(weights) not in self._weights:
            weakref.finalize(weights, self._weights.pop, id(weights), None)
            self._weights[id(weights)] = ray.put(weights)
        return self._weights[id(weights)]

    def close(self) -> None:
        self._weights.clear()
        with _lock:
            if self in _sharing:
                _sharing.remove(self)
                if not _sharing and self.open:
                    ray.shutdown(wait_for_processes=True)


def _current_session() -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _start() -> None:
    with _settings_kept():
        if address := os.environ.get("RAY_ADDRESS"):  # as in a job that was submitted to a cluster
            ray.init(address)
        else:
            # Without "local", Ray would join whichever cluster was last started on this machine.
            ray.init("local", num_cpus=usable_cores(), include_dashboard=False)


@contextmanager
def _settings_kept() -> Iterator[None]:
    """Ray replaces the handler of SIGTERM, with which a job may be saving itself before it is pre-empted."""
    handler, stats_unset = signal.getsignal(signal.SIGTERM), _USAGE_STATS not in os.environ
    os.environ.setdefault(_USAGE_STATS, "0")
    try:
        yield
    finally:
        if stats_unset:
            del os.environ[_USAGE_STATS]
        with suppress(ValueError, TypeError):  # outside the main thread, or a handler of native code
            signal.signal(signal.SIGTERM, handler)
