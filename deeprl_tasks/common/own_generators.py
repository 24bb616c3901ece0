"""States of ``random`` and ``np.random`` that belong to one task, or to one policy.

Code binds their functions early, as in ``from random import choice``, so these must stay the same objects.
Copying the states in and out would take longer than a cheap env's step. So ``switch.c`` changes what the
functions point at. For numpy that is the bit generator of its one ``RandomState``. Python's module has two
compiled functions, which are bound anew, and the methods of one ``Random``, which is made to follow them.

Threads cannot take turns like that. In their process, ``follow_threads`` replaces those functions by ones
that look up the generator at each call.
"""

import ctypes
import random
import struct
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from importlib import import_module
from types import BuiltinMethodType, MethodType
from typing import Any, ClassVar, TypeVar, cast

import numpy as np

F = TypeVar("F", bound=Callable[..., Any])

_numpy: Any = np.random  # its stubs lack some functions
_DRAW: Any = random.random
_Compiled: Any = random.Random.__base__
#: The objects whose methods are the functions of `random` and of `np.random`.
SHARED: tuple[Any, Any] = vars(random)["_inst"], vars(np.random.mtrand)["_rand"]
# An env that builds a generator of its own from its seed must not get the same numbers from these.
_OFFSET, _PRIME = 0x9E3779B9, 2**32 - 5
#: A `Random` in memory: its position, and its words.
_WORDS = struct.Struct("<625I")
#: The two generators that the present thread draws from, after `follow_threads`; then the earlier value.
_in_use = ContextVar[Any]("generators", default=SHARED)
_active: "_CopyingSwitch | None" = None


class _Redirect(_Compiled):  # type: ignore[misc]
    """``Random`` reaches its state through ``super()``, and so through this class."""

    def seed(self, *seed: Any) -> None:
        _DRAW.__self__.was_seeded = True
        _Compiled.seed(_DRAW.__self__, *seed)

    def getstate(self) -> Any:
        return _Compiled.getstate(_DRAW.__self__)

    def setstate(self, state: Any) -> None:
        _Compiled.setstate(_DRAW.__self__, state)


class _Following(random.Random, _Redirect):
    """Has the state of the generator that ``random.random`` is bound to."""

    was_seeded = False
    gauss_next: Any = property(
        lambda self: vars(_DRAW.__self__)["gauss_next"],
        lambda self, value: vars(_DRAW.__self__).update(gauss_next=value),
    )
    getrandbits, random = staticmethod(random.getrandbits), staticmethod(_DRAW)

    def __reduce__(self) -> Any:
        return random.Random, (), self.getstate()


class MT19937(np.random.MT19937):
    """Notes a call of ``np.random.seed``. States carry the name of the class."""

    was_seeded = False

    def _legacy_seeding(self, seed: Any) -> None:
        self.was_seeded = True
        super()._legacy_seeding(seed)

    def _state(self) -> dict[str, Any]:
        """Ten times faster than numpy's, which matters at each reset."""
        words = np.frombuffer(ctypes.string_at(self.ctypes.state_address, 625 * 4), np.uint32)
        return {"bit_generator": "MT19937", "state": {"key": words[:-1].copy(), "pos": int(words[-1])}}

    state: Any = property(_state, vars(np.random.MT19937)["state"].__set__)


class _CopyingSwitch:
    """Copies the states in and out, which is slow. It serves if Python or numpy lay them out in a new way."""

    def __init__(self, python: random.Random, bits: MT19937) -> None:
        self._held: Any = python.getstate(), False, bits, None
        #: For each time that it has been entered and not left, the switch that was on before.
        self.outers: list[_CopyingSwitch | None] = []
        self._seen: Any = None, None

    def __enter__(self) -> None:
        self.outers.append(_active)
        _activate(self)

    def __exit__(self, *error: object) -> None:
        outer = self.outers.pop()  # it may be another thread's, and have been left since
        _activate(outer if outer and outer.outers else None)

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return partial(self._call, function)

    def moved(self) -> tuple[bool, bool]:
        with self:
            seen, self._seen = self._seen, (random.getstate(), _as_bytes(np.random.get_state(legacy=False)))
        return seen[0] != self._seen[0], seen[1] != self._seen[1]

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self:
            return function(*arguments)

    def turn(self, before: "_CopyingSwitch | None", after: "_CopyingSwitch | None") -> bool:
        """Turn it on or off, unless another switch than ``before`` is on."""
        global _active
        if _active is not before:
            return False
        _active = after
        python, was_seeded, bits, with_gauss = self._held
        numpy = np.random.get_state(legacy=False)
        self._held = (
            random.getstate(),
            SHARED[0].was_seeded,
            _numpy.get_bit_generator(),
            numpy if numpy["has_gauss"] else None,
        )
        random.setstate(python)
        SHARED[0].was_seeded = was_seeded
        _numpy.set_bit_generator(bits)
        if with_gauss:  # this is slow, and only a normal number that is left over needs it
            np.random.set_state(with_gauss)
        return True


class _PointerSwitch(_CopyingSwitch):
    """The twin of ``switch.c``. It swaps pointers with objects of its own, so all reference counts hold."""

    def __init__(self, python: random.Random, numpy: np.random.RandomState) -> None:
        self.outers, self._seen = [], (None, None)
        self._owners = python.random, python.getrandbits, numpy
        shared = _words_of(_DRAW, _Following.getrandbits, SHARED[1])
        self._words = _words_of(*self._owners), shared, memoryview(bytearray(72)).cast("Q")

    def moved(self) -> tuple[Any, bool]:
        with self:
            seen, self._seen = self._seen, tuple(map(_bytes_of, (_DRAW.__self__, _numpy.get_bit_generator())))
        return seen[0] != self._seen[0] and self._seen[0], seen[1] != self._seen[1]

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """A shorter way for when no other switch is on, since every step comes through here."""
        if not self.turn(None, self):
            return super()._call(function, *arguments)
        try:
            self.outers.append(None)
            return function(*arguments)
        finally:
            del self.outers[-1]
            self.turn(self, None)

    def turn(self, before: _CopyingSwitch | None, after: _CopyingSwitch | None) -> bool:
        # With no call and no loop in it, neither a signal handler nor another thread can come in between.
        global _active
        if _active is not before:
            return False
        _active = after
        (draw, bits, source), (its_draw, its_bits, its_source), held = self._words
        draw[0], bits[0], its_draw[0], its_bits[0] = its_draw[0], its_bits[0], draw[0], bits[0]
        held[:] = source
        source[:] = its_source
        its_source[:] = held
        source[6], its_source[6] = its_source[6], source[6]  # each points into its own source
        return True


def _activate(switch: _CopyingSwitch | None) -> None:
    while (present := _active) is not switch:
        if present:
            present.turn(present, None)
        elif switch:
            switch.turn(None, switch)


def _bytes_of(generator: Any) -> bytes:
    """Both generators have their states inline."""
    header = object.__basicsize__
    return ctypes.string_at(id(generator) + header, type(generator).__basicsize__ - header)


def _words_of(*owners: Any) -> list[memoryview]:
    """The ``__self__`` of two compiled methods, and what ``switch.c`` calls the source of a RandomState."""
    starts = [id(owner) + object.__basicsize__ + 8 for owner in owners]
    words = [memoryview((ctypes.c_char * 72).from_address(start)).cast("B").cast("Q") for start in starts]
    is_known = all(words[each][0] == id(owners[each].__self__) for each in (0, 1))
    if not (is_known and words[2][6] == starts[2] + 8 and getattr(sys, "_is_gil_enabled", lambda: True)()):
        raise TypeError("Expected another layout, or the GIL.")
    return words


class _ThreadSwitch(_CopyingSwitch):
    """Changes the generators of the present thread, and of the coroutines that it starts."""

    def __init__(self, python: random.Random, numpy: np.random.RandomState) -> None:
        self._own, self._seen = (python, numpy), (None, None)

    def __enter__(self) -> None:
        _in_use.set((*self._own, _in_use.get()))

    def __exit__(self, *error: object) -> None:
        _in_use.set(_in_use.get()[2])


class _Forwarder:
    """A compiled method, bound to the present thread's generator: 0 for Python's and 1 for numpy's."""

    def __init__(self, which: int, name: str) -> None:
        self._which, self._function = which, getattr((_Compiled, np.random.RandomState)[which], name)

    @property
    def __self__(self) -> Any:
        return _in_use.get()[self._which]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self.__self__, *args, **kwargs)


class _ForwardingState(np.random.RandomState):
    """Stands in for numpy's one ``RandomState``, which SciPy and others use directly."""

    def __getattribute__(self, name: str) -> Any:
        value = getattr(_in_use.get()[1], name)
        return _Forwarder(1, name) if callable(value) and not name.startswith("_") else value


def follow_threads() -> Callable[[], bool]:
    """Returns a function that says whether anything has drawn from a generator that threads still share."""
    (python, numpy), shared = SHARED, _ThreadSwitch(*SHARED)
    state, python.__class__ = _ForwardingState(), _Following
    new = {id(SHARED): (python, state), id(numpy): state}
    new[id(vars(np.random)["set_bit_generator"])] = lambda bits: _in_use.get()[1].__init__(bits)
    for name in ("random", "getrandbits"):
        setattr(_Following, name, _Forwarder(0, name))
    for names in [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]:
        for name, value in list(names.items()):
            if type(value) is BuiltinMethodType and value.__self__ is python:
                names[name] = _Forwarder(0, value.__name__)
            elif type(value) in (BuiltinMethodType, MethodType) and value.__self__ is numpy:
                names[name] = _Forwarder(1, value.__name__)
            elif id(value) in new:
                names[name] = new[id(value)]
    return lambda: any(shared.moved())


def _as_bytes(state: Mapping[str, Any]) -> list[bytes | str]:
    return [each.tobytes() if isinstance(each, np.ndarray) else str(each) for each in state["state"].values()]


def _switch(python: random.Random, bits: MT19937) -> Any:
    if isinstance(_DRAW, _Forwarder):
        return _ThreadSwitch(python, np.random.RandomState(bits))
    SHARED[0].__class__ = _Following
    with suppress(ImportError, TypeError):
        compiled = import_module("deeprl_tasks.common._compiled")
        return compiled.Switch(python, np.random.RandomState(bits), _DRAW, _Following.getrandbits, SHARED[1])
    with suppress(TypeError):
        return _PointerSwitch(python, np.random.RandomState(bits))
    return _CopyingSwitch(python, bits)


class OwnGenerators:
    """Within ``with own.in_use``, and in what ``own.around`` gives, the two modules draw from these."""

    def __init__(self, seed: int) -> None:
        self._bits = MT19937(cast(Any, _Zeros()))
        self.in_use = _switch(random.Random(0), self._bits)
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
                    saved["random"] = words, SHARED[0].gauss_next, _DRAW.__self__.was_seeded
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
            words, gauss, _DRAW.__self__.was_seeded = saved.get("random", (None, None, False))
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
