"""``tasks.profile()``: joins the workers' times with the caller's, and says what to change."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from time import perf_counter, time
from typing import Any

import numpy as np

from deeprl_tasks.common.text import first_few
from deeprl_tasks.errors import NotReady, TaskError
from deeprl_tasks.pool.caller.guard import Phase
from deeprl_tasks.pool.caller.scheduler import Scheduler
from deeprl_tasks.pool.protocol.timing import Time, Times

_MEANINGS = {
    "step": "the tasks' steps",
    "reset": "their resets",
    "infos": "packing their infos",
    "policy": "playing and recording rollouts",
    "other": "calls, snapshots and checkpoints",
    "transport": "moving actions and results",
    "idle": "waiting",
}
_WAITS = {"caller": "for the caller's own code", "slowest": "for the slowest task"}
_ADVICE = {
    "step": "Give the pool more cores, or more machines with backend='ray'.",
    "reset": "Make resets cheaper: load and build once, in the constructor.",
    "infos": "Leave large values and your own classes out of the infos, and fetch them with get_attr.",
    "policy": "Make the policy cheaper, or run it in the caller with step(), where it can have a GPU.",
    "other": "Use call, get_attr and snapshots less often, or make the tasks' saved states smaller.",
    "transport": "Give each call more work, with more tasks or rollout(), and keep states and infos small.",
    "caller": "Let the workers play while your code runs, with collect() or with send() and recv().",
    "slowest": "Step the tasks that are ready, with send() and recv(min_ready), or play with collect().",
}


@dataclass
class Profile:
    """Where a pool's time went. It is filled in when its ``with`` block ends. Print it for a table."""

    seconds: float = 0.0
    #: Of the workers' time: step, reset, infos, policy, other, transport and idle. They add up to 1.
    shares: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_MEANINGS, 0.0))
    #: The two parts of the share "idle": waiting for the "caller", and for the "slowest" task.
    waits: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_WAITS, 0.0))
    #: Each task's seconds in steps and resets, divided by its steps, slowest first.
    slowest: dict[int, float] = field(default_factory=dict)
    #: The class of each layer that has no kernel, and the reason.
    missing_kernels: dict[str, str] = field(default_factory=dict)
    #: How many of the workers ended meanwhile, and took their times with them.
    lost_workers: int = 0
    #: The one change that would help most.
    advice: str = "Nothing has been measured. A profile is filled in when its `with` block ends."

    def __str__(self) -> str:
        lines = [f"The workers' time, over {self.seconds:.3g} s:"]
        lines += [f"  {name:<10}{self.shares[name]:7.1%}   {text}" for name, text in _MEANINGS.items()]
        lines += [f"    {name:<8}{self.waits[name]:7.1%}   {text}" for name, text in _WAITS.items()]
        if tasks := [f"task {task} {each * 1000:,.3f} ms" for task, each in self.slowest.items()]:
            lines.append(f"Slowest, for a step: {', '.join(tasks[:3])}. Fastest: {tasks[-1]}.")
        lines += [f"{name} has no kernel, because {why}." for name, why in self.missing_kernels.items()]
        if self.lost_workers:
            lines.append(
                f"Workers that were lost or replaced, and whose time is left out: {self.lost_workers}."
            )
        return "\n".join([*lines, f"Advice: {self.advice}"])


@contextmanager
def profiling(scheduler: Scheduler) -> Iterator[Profile]:
    if scheduler.builder.times_workers:
        raise NotReady("The pool is being profiled already. Leave that `with` block first.")
    profile, calls, transport = Profile(), array("d"), scheduler.transport
    call, close = scheduler.guard.call, scheduler.close

    def timed_call(*args: Any) -> Any:
        began = perf_counter()
        try:
            return call(*args)
        finally:
            calls.extend((began, perf_counter()))

    def finish_and_close() -> None:
        try:
            with suppress(NotReady, TaskError):
                if not transport.in_flight:  # or closing would wait for a step that may never end
                    running.close()
        finally:
            close()

    def finish() -> None:
        if scheduler.guard.phase not in (Phase.CLOSED, Phase.FORKED):
            workers = _ask_workers(scheduler, False)
            profile.seconds = perf_counter() - started
            profile.lost_workers = sum(not connection.alive for connection in connections)
            _fill_in(profile, workers, calls, scheduler)

    _ask_workers(scheduler, False)  # an interrupt may have kept an earlier profile from stopping its timers
    _ask_workers(scheduler, True)
    started, connections = perf_counter(), list(map(transport.connection, transport.shares))
    with ExitStack() as running:
        scheduler.builder.times_workers = True
        running.callback(setattr, scheduler.builder, "times_workers", False)
        for owner, name, method in (
            (scheduler.guard, "call", timed_call),
            (scheduler, "close", finish_and_close),
        ):
            setattr(owner, name, method)
            running.callback(delattr, owner, name)
        running.callback(finish)
        yield profile


def _ask_workers(scheduler: Scheduler, start: bool) -> list[Times]:
    """Start or stop the timers of the living workers, when these have finished what is under way."""
    transport, is_broken = scheduler.transport, scheduler.guard.phase is Phase.BROKEN
    if is_broken:  # a call would refuse if tasks are lost, and the next one cleans up anyway
        transport.abandon_requests()
    request = Time([task for share in transport.shares if transport.is_alive(share) for task in share], start)
    with scheduler.guard.at_rest():
        if is_broken:
            return list(transport.ask(request, wait_for_all=True).values.values())
        return list(scheduler.guard.call(scheduler.ask, request).values.values())


def _fill_in(profile: Profile, workers: list[Times], calls: Sequence[float], scheduler: Scheduler) -> None:
    by_cause: dict[str, float] = defaultdict(float, _unused_time(workers, calls, scheduler))
    by_task: dict[int | None, float] = defaultdict(float)
    steps = Counter[int]()
    for worker in workers:
        steps.update(worker.steps)
        for (name, task), seconds in worker.seconds.items():
            by_cause[name] += seconds
            by_task[task] += seconds
    for specs in scheduler.table.specs.values():
        profile.missing_kernels.update(specs.missing_kernels)
    if not (total := sum(by_cause.values())):
        return
    shares = {name: by_cause[name] / total for name in _ADVICE}
    profile.waits = {name: shares[name] for name in _WAITS}
    profile.shares = {name: shares.get(name, sum(profile.waits.values())) for name in _MEANINGS}
    means = {task: by_task[task] / count for task, count in steps.items()}
    profile.slowest = dict(sorted(means.items(), key=lambda item: -item[1]))
    profile.advice = _advice(profile, by_cause, workers, scheduler)


def _unused_time(workers: list[Times], calls: Sequence[float], scheduler: Scheduler) -> dict[str, float]:
    """Divides the workers' time between their requests, by what the caller and the other workers did then."""
    # All processes of one machine have the same `perf_counter`. Other machines share only the time of day.
    epoch, on_ray = time() - perf_counter(), scheduler.transport.settings.backend == "ray"
    shifts = [each.epoch - epoch if on_ray else 0 for each in workers]
    periods = [np.add(each.period, shift) for each, shift in zip(workers, shifts, strict=True)]
    requests = [np.add(each.requests, shift) for each, shift in zip(workers, shifts, strict=True)]
    edges = [np.concatenate([[], *spans]) for spans in (periods, requests, [calls])]
    moments = np.unique(np.concatenate(edges))

    def passed(times: Any) -> Any:
        return np.sort(times).searchsorted(moments[:-1], "right")

    # Starts and ends alternate, so this counts the spans that are open after each moment.
    timed, busy, calling = (passed(each[::2]) - passed(each[1::2]) for each in edges)
    unused, in_call = np.diff(moments) * (timed - busy), calling > 0
    # A worker whose times were lost counts as busy.
    awaited = (busy > 0) | (timed < len(scheduler.transport.shares))
    causes = {"caller": ~in_call, "slowest": in_call & awaited, "transport": in_call & ~awaited}
    return {name: float(unused[cause].sum()) for name, cause in causes.items()}


def _advice(profile: Profile, seconds: dict[str, float], workers: list[Times], scheduler: Scheduler) -> str:
    """The remedy for the cause that took the most ``seconds``."""
    settings, count = scheduler.transport.settings, len(scheduler.transport.shares)
    cause = max(seconds, key=seconds.__getitem__)
    work = seconds["step"] + seconds["reset"] + seconds["policy"]
    if cause == "transport" and settings.processes != 0 and count * work < seconds["transport"]:
        return "These steps are quicker than a message, so pass processes=0, or play with rollout()."
    if cause != "step":
        return _ADVICE[cause]
    if sum(each.computing for each in workers) < seconds["step"] / 2:
        # A step that waits for a core does not go to sleep.
        steps = sum(sum(each.steps.values()) for each in workers)
        if not 0 < 0.9 * steps < sum(each.sleeps for each in workers):
            return "The workers mostly wait for a core, so run fewer programs beside them."
        remedy = "pass threads=True" if count < settings.num_workers else "run more tasks"
        return f"The steps mostly wait, so {remedy}, and more of them will wait at the same time."
    if count < (useful := min(scheduler.transport.cores(), settings.num_workers)):
        return f"Cores are left unused, so pass processes={useful}."
    if not settings.recipe.kernels:
        return "Leave out kernels=False, so that known envs and wrappers get a faster step."
    own_code = first_few(profile.missing_kernels)
    return f"Make the step of {own_code} faster, as no kernel does." if own_code else _ADVICE["step"]
