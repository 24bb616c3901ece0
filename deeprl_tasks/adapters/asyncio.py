"""A pool's tasks as handles that coroutines can await, each at its own pace."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from deeprl_tasks.common.notices import notice
from deeprl_tasks.errors import NotReady
from deeprl_tasks.pool.caller.turns import Turns
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.tasks.base import Options, Transition
from deeprl_tasks.tasks.gym.spaces import copy_of

# How long a reset waits for a cancelled call, before its task is built anew.
_GRACE_SECONDS = 1.0


@asynccontextmanager
async def to_asyncio(tasks: ParallelizedTask) -> AsyncIterator[list["AsyncTask"]]:
    """For an ``async with`` block, which gets a handle for each task. The pool stays open afterwards."""
    if not isinstance(tasks, ParallelizedTask):
        raise TypeError(f"Expected a ParallelizedTask, but found {tasks!r}.")
    scheduler = tasks._scheduler  # noqa: SLF001
    scheduler.health.check(range(len(tasks)), to_step=False)
    if scheduler.transport.settings.processes == 0:
        notice("With processes=0, coroutines may draw from a running task's random and np.random. Drop it.")
    turns, handles = Turns(scheduler, partial(_finished_steps, tasks)), list[AsyncTask]()
    handles += [AsyncTask(tasks, index, turns, handles) for index in range(len(tasks))]
    try:
        yield handles[:]
        await asyncio.gather(*(each.free() for each in handles))
    finally:
        await asyncio.wrap_future(turns.close())


class AsyncTask:
    """Task number ``index`` of a pool. Its calls are carried out in the order in which they are awaited."""

    def __init__(self, pool: ParallelizedTask, index: int, turns: Turns, handles: list["AsyncTask"]) -> None:
        self.index = index
        self._pool, self._turns, self._handles = pool, turns, handles
        self._lock = asyncio.Lock()
        self._latest: Future[Any] | None = None
        #: Whether the task may have moved on from the last state that its coroutine got.
        self._is_lost = False

    async def reset(self, *, seed: int | None = None, options: Options = None) -> Any:
        """Start an episode and return its first state."""
        return await self._start(partial(self._pool.reset, self.index, seed=seed, options=options))

    async def step(self, action: Any) -> Transition:
        """Return ``(state, reward, done, info)``. What follows an end depends on the pool's ``autoreset``."""
        async with self._lock:
            self._check()
            send = partial(self._pool.send, [action], [self.index])
            return await self._do(send, moves=True, sends=True)  # type: ignore[no-any-return]

    async def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the task or of its env."""
        async with self._lock:
            return (await self._do(partial(self._pool.call, name, *args, ids=self.index, **kwargs)))[0]

    async def capture(self) -> bytes:
        """The task in mid-episode, as the pool's ``capture`` gives it."""
        async with self._lock:
            self._check()
            return (await self._do(partial(self._pool.capture, self.index)))[0]  # type: ignore[no-any-return]

    async def clone(self, source: "AsyncTask | int | bytes", *, seed: int | None = None) -> Any:
        """Make this task a copy of ``source``, which is a task or a capture, and return its state."""
        if not isinstance(source, bytes):
            source = await (source if isinstance(source, AsyncTask) else self._handles[source]).capture()
        seeds = None if seed is None else [seed]
        return _rows(
            self._pool, await self._start(partial(self._pool.restore, source, self.index, seed=seeds))
        )[0]

    async def _start(self, work: Callable[[], Any]) -> Any:
        async with self._lock:
            await self.free()
            result, self._is_lost = await self._do(work, moves=True), False
            return result

    async def free(self) -> None:
        """Give a cancelled call a moment to end, and then give it up."""
        if self._latest and not self._latest.done():
            with suppress(Exception):
                await asyncio.wait_for(asyncio.wrap_future(self._latest), _GRACE_SECONDS)
            self._turns.give_up(self.index)

    async def _do(self, work: Callable[[], Any], moves: bool = False, sends: bool = False) -> Any:
        if self._latest and not self._latest.done():
            with suppress(Exception):
                await asyncio.wrap_future(self._latest)
        self._latest = self._turns.order(self.index, work, sends)
        try:
            return await asyncio.wrap_future(self._latest)
        except asyncio.CancelledError:
            self._is_lost |= moves
            raise

    def _check(self) -> None:
        if self._is_lost:
            raise NotReady(f"Task {self.index}'s last call was cancelled. Call reset() or clone() first.")


def _finished_steps(pool: ParallelizedTask) -> dict[int, Transition]:
    ids, (states, rewards, dones, infos) = pool.recv(1, timeout=0)
    results = zip(_rows(pool, states), rewards.copy(), dones.tolist(), infos, strict=True)
    return dict(zip(ids.tolist(), results, strict=True))


def _rows(pool: ParallelizedTask, states: Any) -> list[Any]:
    layout = Layout(pool.observation_space)
    return [copy_of(layout.join(row)) for row in zip(*layout.split(states, "the states"), strict=True)]
