"""The trial that a kernel must pass, once in each process, before it stands in for a library's code.

Another version of the library may have other rules, and another numpy its own arithmetic. So two like envs
play the same actions, one with the kernel and one without, and must agree in every bit and type.
"""

import copy
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from deeprl_tasks.common.layers import layers
from deeprl_tasks.common.notices import notice
from deeprl_tasks.kernels import methods
from deeprl_tasks.kernels.kernel import Kernel, Unsupported

_PRECISIONS = (np.float32, np.float64, np.float32, np.float16)
# Reading the attributes takes longer than most steps, and a wrong one soon shows in the results.
_STEPS_BETWEEN_ATTRIBUTES = 8
_PLAIN = (bool, int, str, bytes, type(None))
# The keys and attributes that hold the time of day, in the wrappers that count episodes.
_CLOCKS = frozenset({"t", "t_start", "episode_start_time", "time_queue", "episode_times"})

_faults: WeakKeyDictionary[type, str | None] = WeakKeyDictionary()
# Two threads in `catch_warnings` at once would leave all warnings switched off.
_lock = threading.RLock()


def require_trial(layer: Any, kernel: Kernel) -> None:
    """Raise ``Unsupported`` unless the kernel has passed its trial for the class of ``layer``."""
    kind, name = type(layer), type(layer).__name__
    with _lock:
        if kind not in _faults:
            _faults[kind] = _fault(layer, kernel)
    if fault := _faults[kind]:
        notice(f"{name} runs without its kernel, more slowly but with the same results, because {fault}.")
        raise Unsupported(fault)


def forget_trials() -> None:
    """Have every kernel tried anew, as in a process in which the libraries may yet be patched."""
    _faults.clear()


def fingerprint(value: Any) -> Any:
    """Equal for values that have the same bits and types. Of an object that is not data, only its type."""
    kind = type(value)
    if kind in _PLAIN or isinstance(value, Enum):
        return kind, value
    if kind is float:
        return kind, value.hex()
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return kind, [(key, None if key in _CLOCKS else fingerprint(each)) for key, each in value.items()]
    if isinstance(value, list | tuple | deque):
        return kind, list(map(fingerprint, value))
    # By name, because a class that is defined in a method differs from env to env.
    return (
        (kind, fingerprint(value.bit_generator.state)) if kind is np.random.Generator else kind.__qualname__
    )


def _fault(layer: Any, kernel: Kernel) -> str | None:
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            alike = all(_plays_alike(example, kernel) for example in kernel.examples(layer))
    except Exception as error:  # another version of a library can fail in any way
        return f"its trial failed with {type(error).__name__}: {error}"
    return None if alike else "the installed version computes something else"


def _plays_alike(example: Callable[[], Any], kernel: Kernel) -> bool:
    plain, fast = example(), example()
    methods.install(fast, methods.build(fast, kernel))
    play = _play if hasattr(plain, "action_space") else _play_dm_env
    plays = zip(play(plain, kernel.trial_steps), play(fast, kernel.trial_steps), strict=False)
    return all(expected == found for expected, found in plays)


def _play(env: Any, steps: int) -> Iterator[Any]:
    yield fingerprint(env.reset(seed=0))
    actions = copy.deepcopy(env.action_space)
    actions.seed(0)
    for count in range(steps):
        result = env.step(_varied(actions.sample(), count))
        yield fingerprint(result)
        ended = result[2] or result[3] or count == steps // 2
        if ended or count % _STEPS_BETWEEN_ATTRIBUTES == 0:
            yield _attributes(env)
        if ended:
            yield fingerprint(env.reset()), _attributes(env)


def _play_dm_env(env: Any, steps: int) -> Iterator[Any]:
    """Such an env is seeded when it is built, and its step starts the next episode."""
    spec, generator = env.action_spec(), np.random.default_rng(0)
    for count in range(steps):
        action = generator.uniform(spec.minimum, spec.maximum)
        yield fingerprint(env.step(_varied(action, count))), _attributes(env)


def _varied(action: Any, count: int) -> Any:
    """The action in one of the types that it may come in. Continuous ones also go beyond their bounds."""
    if isinstance(action, np.integer):
        return int(action) if count % 2 else action
    if isinstance(action, np.ndarray) and action.dtype.kind == "f":
        return (action.astype(np.float64) * 1.1).astype(_PRECISIONS[count % len(_PRECISIONS)])
    return action


def _attributes(env: Any) -> list[Any]:
    named = ([each for each in vars(layer).items() if not callable(each[1])] for layer in layers(env))
    return [fingerprint(dict(sorted(each))) for each in named]
