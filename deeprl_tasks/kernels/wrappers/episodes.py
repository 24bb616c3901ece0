"""Kernels for the wrappers that ``gymnasium.make`` adds, and for those that count episodes."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from deeprl_tasks.kernels.kernel import Builder, Kernel, bound
from deeprl_tasks.kernels.methods import original_method
from deeprl_tasks.kernels.wrappers import compiled
from deeprl_tasks.kernels.wrappers.examples import pendulum, wrapper_kernel
from deeprl_tasks.monitor.recorder import EpisodeCounter


def _passing(function: Callable[..., Any], *flags: str) -> Builder:
    """For a method that only calls the env's, once the flags are set. Older versions have fewer flags."""
    return lambda layer: partial(function, layer, tuple(flag for flag in flags if hasattr(layer, flag)))


def _finish_statistics(layer: Any, info: dict[str, Any]) -> None:
    key, total, length = layer._stats_key, layer.episode_returns, layer.episode_lengths
    # Gymnasium raises the same type.
    assert key not in info, f"The info has {key!r} already. Give RecordEpisodeStatistics another stats_key."
    seconds = round(time.perf_counter() - layer.episode_start_time, 6)
    info[key] = {"r": total, "l": length, "t": seconds}
    layer.time_queue.append(seconds)
    layer.return_queue.append(total)
    layer.length_queue.append(length)
    layer.episode_count += 1
    layer.episode_start_time = time.perf_counter()


def _monitor_examples(layer: Any) -> list[Callable[[], Any]]:
    return [lambda: type(layer)(pendulum(), EpisodeCounter())]


TIME_LIMIT = wrapper_kernel(bound(compiled.limited_step), 3, reset=bound(compiled.limited_reset))
ORDER_ENFORCING = wrapper_kernel(
    _passing(compiled.passing_step, "_has_reset"), reset=_passing(compiled.passing_reset, "_has_reset")
)
PASSIVE_ENV_CHECKER = wrapper_kernel(
    _passing(compiled.passing_step, "checked_step", "checked_data_reuse"),
    reset=_passing(compiled.passing_reset, "checked_reset"),
)
EPISODE_STATISTICS = wrapper_kernel(
    lambda layer: partial(compiled.statistics_step, layer, _finish_statistics)
)
MONITOR = Kernel(
    lambda layer: partial(compiled.monitor_step, layer, original_method(EpisodeCounter(), "add")),
    _monitor_examples,
    replaces=("record",),
    trial_steps=12,
)
