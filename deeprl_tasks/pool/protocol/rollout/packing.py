"""A policy on its way to the workers.

It is pickled in two parts. The *weights* are the contents of all its arrays and tensors. They are copied
once, to where the workers can read them. The *code* is the rest, and is sent again only if it has changed.
A worker puts the two together anew for each rollout, so no rollout depends on what an earlier one did to the
policy.
"""

import io
import pickle
import random
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib import import_module
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from deeprl_tasks.common.notices import notice
from deeprl_tasks.common.switches import SHARED
from deeprl_tasks.pool.protocol.module_state import is_own, module_name_of
from deeprl_tasks.pool.protocol.pickling import ArrayPickler, ArrayStore, Packed
from deeprl_tasks.pool.protocol.rollout.torch_pickling import reduce_torch

# Vector code may add in another order if its arrays are aligned differently. This is torch's own alignment.
_ALIGNMENT = 64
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


class PackedPolicy(NamedTuple):
    """A policy as it was at one moment."""

    #: Empty if the worker has it from its last rollout.
    code: bytes
    #: The offset and size of each array in `weights`.
    spans: tuple[tuple[int, int], ...]
    #: The bytes, or their place in the transport's shared memory.
    weights: NDArray[np.uint8] | range
    #: What `code` refers to and does not hold. Only the worker in the caller's process gets one.
    original: Any = None


class PickledPolicy:
    """A policy's code, and views of its arrays, which are still the policy's own until ``pack``."""

    def __init__(self, policy: Any, original: Any = None) -> None:
        """``original`` is ``policy`` or a part of it, and is not pickled."""
        self.original = original
        try:
            self._pickle(policy, by_value=True)
        except Exception as first_error:
            try:
                self._pickle(policy, by_value=False)
            except Exception as error:
                raise TypeError(
                    f"Cannot send the policy to the workers ({error}). Have it capture only what can be "
                    "pickled, or use processes=0."
                ) from error
            notice(
                f"The policy uses a global that cannot be pickled ({first_error}), so it sees each worker's "
                "own copy of its module. Keep weights that change in a closure or an attribute."
            )
        #: The bytes that the weights need.
        self.size = self._store.size

    def _pickle(self, policy: Any, by_value: bool) -> None:
        self._store = ArrayStore(0, _ALIGNMENT)
        pickler = _Pickler(self._store)
        with ExitStack() as undo:
            pickler.original, pickler.undo = self.original, undo if by_value else None
            self._packed = pickler.pack(policy)

    def pack(self, shared: tuple[range, Any] | None) -> PackedPolicy:
        """Copy the weights to this place in this shared memory, or else to a new array."""
        weights: Any = shared[0] if shared else np.empty(self.size, np.uint8)
        with memoryview(shared[1] if shared else weights) as memory:
            for offset, buffer in self._store.arrays.items():
                array, start = buffer.raw(), offset + (weights.start if shared else 0)
                memory[start : start + len(array)] = array
        return PackedPolicy(*self._packed, weights, self.original)


def unpack_policy(packed: PackedPolicy, seed: int, open_weights: Callable[[range], Any] | None) -> Any:
    """A copy of the policy, with generators of its own that start from ``seed``."""
    if isinstance(packed.weights, range) and open_weights:
        memory = open_weights(packed.weights)
    else:
        memory = _aligned_copy(np.asarray(packed.weights))
    arrays = Packed(packed.code, packed.spans).arrays_in(memory)
    return _Unpickler(packed, arrays, seed).load()


class _Pickler(ArrayPickler):
    """Leaves generators out. Copies of one would draw the same numbers in every process and every call."""

    original: Any
    #: With this, code from the user's modules travels as that of the script does: with the globals it uses.
    undo: ExitStack | None

    def persistent_id(self, value: Any) -> tuple[str, int, str] | None:
        if value is self.original is not None:
            return "original", 0, ""
        kind = type(value)
        if kind not in _KINDS and kind is not getattr(sys.modules.get("torch"), "Generator", None):
            return None
        if value is SHARED[0] or value is SHARED[1]:
            return None
        return _KINDS.get(kind, "torch"), id(value), str(getattr(value, "device", ""))

    def reducer_override(self, value: Any) -> Any:
        if (
            self.undo
            and is_own(name := module_name_of(value))
            and name not in cloudpickle.list_registry_pickle_by_value()
        ):
            cloudpickle.register_pickle_by_value(sys.modules[name])
            self.undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        if isinstance(value, Space) and vars(value).get("_np_random", 0) is None:
            vars(value)["_np_random"] = np.random.default_rng()  # or each copy would make one, from no seed
        torch = sys.modules.get("torch")
        parts = (torch and reduce_torch(torch, value)) or super().reducer_override(value)
        if isinstance(value, type) and parts is not NotImplemented and len(parts) > 2:
            # Pickling or copying any instance leaves this cache in its class, which is no change of code.
            parts[2][0].pop("__slotnames__", None)
        return parts


class _Unpickler(pickle.Unpickler):
    def __init__(self, packed: PackedPolicy, arrays: Sequence[Any], seed: int) -> None:
        super().__init__(io.BytesIO(packed.code), buffers=arrays)
        self._original = packed.original
        self._seeds = random.Random(seed)
        self._made: dict[int, Any] = {}

    def persistent_load(self, name: tuple[str, int, str]) -> Any:
        kind, key, device = name
        if not key:
            return self._original
        if key not in self._made:
            seed = self._seeds.getrandbits(32)
            self._made[key] = (
                import_module("torch").Generator(device).manual_seed(seed)
                if kind == "torch"
                else _MAKERS[kind](seed)
            )
        return self._made[key]


def _aligned_copy(weights: NDArray[np.uint8]) -> NDArray[np.uint8]:
    memory = np.empty(len(weights) + _ALIGNMENT, np.uint8)
    copy = memory[-memory.ctypes.data % _ALIGNMENT :][: len(weights)]
    copy[:] = weights
    return copy
