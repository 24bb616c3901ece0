"""States of ``random`` and ``np.random`` that belong to one task, or to one policy."""

import random
import struct
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from typing import Any, ClassVar, TypeVar, cast

import numpy as np

from deeprl_tasks.common.switches import DRAW, MT19937, SHARED, new_switch

F = TypeVar("F", bound=Callable[..., Any])

_numpy: Any = np.random  # its stubs lack some functions
# An env that builds a generator of its own from its seed must not get the same numbers from these.
_OFFSET, _PRIME = 0x9E3779B9, 2**32 - 5
#: A `Random` in memory: its position, and its words.
_WORDS = struct.Struct("<625I")


class OwnGenerators:
    """Within ``with own.in_use``, and in what ``own.around`` gives, the two modules draw from these."""

    def __init__(self, seed: int) -> None:
        self._bits = MT19937(cast(Any, _Zeros()))
        self.in_use = new_switch(random.Random(0), self._bits)
        self._saved: dict[str, Any] = {}
        self.seed(seed)

    def around(self, function: F) -> F:
        """``function``, for positional arguments."""
        return self.in_use.around(function)  # type: ignore[no-any-return]

    def seed(self, seed: int, unless_seeded: bool = False) -> None:
        """With ``unless_seeded``, a generator that its user has seeded goes on."""
        kept = self.get() if unless_seeded else {}
        self.set({"seed": seed} | {name: each for name, each in kept.items() if name != "seed" and each[-1]})

    def get(self) -> dict[str, Any]:
        """Plain data, not to be changed: the seed, and each generator that has moved since.

        That has its state, and whether its user has seeded it.
        """
        python, numpy = self.in_use.moved()
        if python or numpy or len(self._saved) > 1:
            saved = self._saved = dict(self._saved)
            with self.in_use:
                # Using up a normal number that was left over moves nothing.
                if python or ("random" in saved and saved["random"][1] is not None):
                    # As a tuple of ints, the state takes longer to make than a cheap reset does.
                    words = python[: _WORDS.size] if type(python) is bytes else random.getstate()[1]
                    saved["random"] = words, SHARED[0].gauss_next, DRAW.__self__.was_seeded
                if numpy or ("numpy" in saved and saved["numpy"][0]["has_gauss"]):
                    was_seeded = getattr(_numpy.get_bit_generator(), "was_seeded", True)
                    saved["numpy"] = np.random.get_state(legacy=False), was_seeded
        return self._saved

    def set(self, saved: Mapping[str, Any]) -> None:
        """Go back to what ``get`` gave, here or elsewhere."""
        saved = {name: saved[name] for name in ("seed", "random", "numpy") if name in saved}
        if len(saved) == 1 and saved == self._saved and saved == OwnGenerators.get(self):
            return  # nothing has drawn, and seeding is slow
        with self.in_use:
            random.seed(saved["seed"] + _OFFSET)
            _numpy.set_bit_generator(self._bits)
            np.random.seed((saved["seed"] + _OFFSET) % _PRIME)
            words, gauss, DRAW.__self__.was_seeded = saved.get("random", (None, None, False))
            numpy, self._bits.was_seeded = saved.get("numpy", (None, False))
            if type(words) is bytes:
                position, *rest = _WORDS.unpack(words)
                words = *rest, position
            if words:
                random.setstate((random.Random.VERSION, words, gauss))
            if numpy and numpy["bit_generator"] != "MT19937":
                _numpy.set_bit_generator(BIT_GENERATORS[numpy["bit_generator"]]())
            if numpy:
                np.random.set_state(numpy)
        self.in_use.moved()
        self._saved = saved


class GeneratorsWithTorch(OwnGenerators):
    """For a worker's own process: also seeds and saves torch's global generator on the CPU.

    That cannot be switched. It is one for the process, so a pool gives a task that draws from it its own.
    """

    #: The seed that it last got from here. Any other is a task's doing.
    _given: ClassVar[int | None] = None
    #: The state that it last got from here, if that was more than a seed.
    _restored: ClassVar[bytes | None] = None

    @classmethod
    def drawn_state(cls, torch: Any) -> bytes | None:
        """The state of torch's generator, unless it has only been seeded or restored."""
        state: bytes = torch.get_rng_state().numpy().tobytes()
        return None if state in (cls._restored, _unused_torch_state(torch.initial_seed())) else state

    def seed(self, seed: int, unless_seeded: bool = False) -> None:
        super().seed(seed, unless_seeded)
        if (torch := sys.modules.get("torch")) and torch.initial_seed() == self._given:
            torch.manual_seed(self._given)  # for the GPUs too, which takes long

    def get(self) -> dict[str, Any]:
        if not (torch := sys.modules.get("torch")):
            return super().get()
        state, seed = torch.get_rng_state().numpy().tobytes(), torch.initial_seed()
        was_seeded = self._given not in (None, seed)
        has_moved = was_seeded or state != _unused_torch_state(seed)
        return super().get() | ({"torch": (state, was_seeded)} if has_moved else {})

    def set(self, saved: Mapping[str, Any]) -> None:
        super().set(saved)
        state, was_seeded = saved.get("torch", (None, False))
        if state:
            with suppress(ImportError):  # without torch, nothing here can draw from it
                import_module("torch")
        if torch := sys.modules.get("torch"):
            # Another offset than numpy's, since the algorithm is the same.
            torch.default_generator.manual_seed(given := (saved["seed"] + 2 * _OFFSET) % _PRIME)
            if state:
                torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
            GeneratorsWithTorch._given = given if was_seeded else torch.initial_seed()
            GeneratorsWithTorch._restored = state


@lru_cache(maxsize=1)
def _unused_torch_state(seed: int) -> bytes:
    return bytes(sys.modules["torch"].Generator().manual_seed(seed).get_state().numpy())


class _Zeros(np.random.bit_generator.ISeedSequence):
    """Spares working out a state that is overwritten at once."""

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return [0] * n_words


BIT_GENERATORS = {
    kind.__name__: kind
    for kind in (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
}
