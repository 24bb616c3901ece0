"""Times a worker during a profile. The wrappers that do so are gone when the profile ends."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter, process_time, thread_time, time
from typing import Any

import psutil

from deeprl_tasks.pool.protocol import compiled
from deeprl_tasks.pool.protocol.messages import Act, Play, Request, Reset, Step
from deeprl_tasks.pool.protocol.packed import dump_member
from deeprl_tasks.pool.protocol.timing import Activity, Times
from deeprl_tasks.pool.worker.batch import Batch
from deeprl_tasks.pool.worker.family import FamilyEngine

#: What the time of a request goes to, apart from the steps, resets and infos in it.
_ACTIVITIES = {Step: "transport", Reset: "reset", Play: "policy", Act: "policy"}
_INFOS = "infos", None


class Timer:
    """Gives each moment of a request to one activity."""

    def __init__(self, is_thread: bool) -> None:
        self._cpu_time = thread_time if is_thread else process_time
        self._batch: Batch | None = None
        self._undo = ExitStack()
        self._seconds: dict[Activity, float] = defaultdict(float)
        self._steps = Counter[int]()
        self._requests = array("d")
        self._computing, self._sleeps = 0.0, psutil.Process().num_ctx_switches().voluntary
        self.begin(None, None)
        self._began = self._since

    def begin(self, request: Request[Any] | None, batch: Batch | None) -> None:
        if batch and batch is not self._batch:
            self._watch(batch)
        self._activity: Activity = _ACTIVITIES.get(type(request), "other"), None
        self._computed = self._cpu_time()
        self._since = self._request_began = perf_counter()

    def end(self) -> None:
        self._switch(self._activity)
        self._requests.extend((self._request_began, self._since))
        self._computing += self._cpu_time() - self._computed

    def stop(self) -> Times:
        self._undo.close()
        period, epoch = (self._began, self._request_began), time() - perf_counter()
        sleeps = psutil.Process().num_ctx_switches().voluntary - self._sleeps
        return Times(period, self._requests, self._seconds, self._steps, self._computing, sleeps, epoch)

    def _switch(self, activity: Activity) -> Activity:
        now, earlier = perf_counter(), self._activity
        self._seconds[earlier] += now - self._since
        self._activity, self._since = activity, now
        return earlier

    def _watch(self, batch: Batch) -> None:
        self._undo.close()
        self._batch = batch
        self._wrap(batch.loop, "reset", lambda row, *_: ("reset", batch.out.tasks[row]))
        self._wrap(batch.out, "set_info", lambda *_: _INFOS)
        if isinstance(batch.engine, FamilyEngine):
            self._wrap(batch.engine, "step_together", lambda *_: ("step", None))
        batch.loop.wrap_steps(self._timed_step)
        self._undo.callback(batch.loop.wrap_steps, None)

    def _wrap(self, owner: object, name: str, activity_of: Callable[..., Activity]) -> None:
        method = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            outer = self._switch(activity_of(*args))
            try:
                return method(*args, **kwargs)
            finally:
                self._switch(outer)

        setattr(owner, name, timed)
        self._undo.callback(delattr, owner, name)

    def _timed_step(self, task: int, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        activity, extension = ("step", task), compiled.extension()

        def timed(action: Any) -> Any:
            self._steps[task] += 1
            outer = self._switch(activity)
            try:
                result = step(action)
                # The compiled loop packs plain infos where no clock sees it, so do that once more here.
                if extension and type(result) is tuple and result and type(result[-1]) is dict and result[-1]:
                    self._switch(_INFOS)
                    extension.pack(dump_member, result[-1])
                return result
            finally:
                self._switch(outer)

        return timed
