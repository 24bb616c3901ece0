"""Lets plain code call an env whose methods are ``async def``."""

import inspect
import time
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

from deeprl_tasks.common.layers import layers


def run_coroutines_of(env: Any) -> None:
    """Have the ``async def`` methods of all layers run to their end when called, on one event loop."""
    found = [
        layer
        for layer in layers(env)
        if any(inspect.iscoroutinefunction(getattr(layer, name, None)) for name in ("step", "reset"))
    ]
    if not found:
        return
    import asyncio  # most workers need not pay for this

    runner = cache(partial(asyncio.Runner, loop_factory=asyncio.new_event_loop))

    def blocking(method: Callable[..., Any], closes: bool = False) -> Callable[..., Any]:
        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            result, loop = method(*args, **kwargs), runner().get_loop()
            if loop.is_running():
                if not closes or asyncio._get_running_loop() is loop:
                    return result  # another of the env's coroutines has called, and awaits it
                loop.call_soon_threadsafe(loop.stop)  # a step is stuck there
                while loop.is_running():
                    time.sleep(0.001)
            try:
                return loop.run_until_complete(result) if inspect.isawaitable(result) else result
            finally:
                if closes:
                    runner().close()
                    runner.cache_clear()

        return call

    close = blocking(getattr(found[0], "close", lambda: None), closes=True)
    for layer in found:
        for name, _ in inspect.getmembers(type(layer), inspect.iscoroutinefunction):
            setattr(layer, name, blocking(getattr(layer, name)))
    found[0].close = close
