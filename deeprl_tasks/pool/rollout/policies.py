"""A policy on its way to the workers, and how it is run there."""

import io
import pickle
import random
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from deeprl_tasks.pool.data.pickling import CodePickler

_KINDS: dict[type, str] = {
    np.random.Generator: "numpy",
    np.random.RandomState: "legacy",
    random.Random: "python",
}
_MAKERS: dict[str, Callable[[int], Any]] = {
    "numpy": np.random.default_rng,
    "legacy": np.random.RandomState,
    "python": random.Random,
}


class PolicyOutput(NamedTuple):
    """What a policy returns if it has more than actions: ``extras`` are arrays with a row per task."""

    actions: Any
    extras: Mapping[str, Any]


class _Pickler(CodePickler):
    """Leaves generators out. Copies of one would draw the same numbers in every process and every call."""

    def persistent_id(self, value: Any) -> tuple[str, int, str] | None:
        kind = type(value)
        if kind not in _KINDS and kind is not getattr(sys.modules.get("torch"), "Generator", None):
            return None
        # `from random import choice` binds the global generator, and means that of whichever process.
        for name, shared in _global_generators().items():
            if value is shared:
                return name, 0, ""
        return _KINDS.get(kind, "torch"), id(value), str(getattr(value, "device", ""))


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, seed: int) -> None:
        super().__init__(io.BytesIO(pickled))
        self._seeds = random.Random(seed)
        self._made: dict[int, Any] = {}

    def persistent_load(self, name: tuple[str, int, str]) -> Any:
        kind, key, device = name
        if not key:
            return _global_generators()[kind]
        if key not in self._made:
            seed = self._seeds.getrandbits(32)
            self._made[key] = (
                import_module("torch").Generator(device).manual_seed(seed)
                if kind == "torch"
                else _MAKERS[kind](seed)
            )
        return self._made[key]


def _global_generators() -> dict[str, Any]:
    return {"global random": random.random.__self__, "global numpy": np.random.random.__self__}  # type: ignore[attr-defined]


def dump_policy(policy: Any) -> bytes:
    if not callable(policy):
        raise TypeError(f"policy must be a function from states to actions, but is {policy!r}.")
    stream = io.BytesIO()
    try:
        _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(policy)
    except Exception as error:
        raise TypeError(
            f"Cannot send the policy to the workers ({error}). Have it capture only what can be pickled."
        ) from error
    return stream.getvalue()


def load_policy(pickled: bytes, seed: int, seed_torch: bool) -> Callable[[Any], Any]:
    """The policy as a function on numpy arrays, with generators of its own that start from ``seed``."""
    policy: Callable[[Any], Any] = _Unpickler(pickled, seed).load()
    if seed_torch and (torch := sys.modules.get("torch")):
        torch.manual_seed(seed)
    return on_arrays(policy)


def on_arrays(policy: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """``policy`` as a function from numpy arrays to numpy arrays, even if it works in torch."""
    if (torch := sys.modules.get("torch")) is None:
        return policy
    parameter: Any = next(policy.parameters(), None) if isinstance(policy, torch.nn.Module) else None

    def as_tensor(array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            return array
        floats = parameter is not None and array.dtype.kind == "f"
        return torch.as_tensor(
            array, dtype=parameter.dtype if floats else None, device=getattr(parameter, "device", None)
        )

    def as_array(value: Any) -> Any:
        return value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value

    def without_gradients(states: Any) -> Any:
        with torch.no_grad():
            return _each(
                as_array, policy(_each(as_tensor, states) if isinstance(policy, torch.nn.Module) else states)
            )

    return without_gradients


def _each(convert: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, PolicyOutput):
        return PolicyOutput(_each(convert, value.actions), _each(convert, value.extras))
    if isinstance(value, Mapping):
        return {key: _each(convert, part) for key, part in value.items()}
    return tuple(_each(convert, part) for part in value) if type(value) is tuple else convert(value)
