"""Switches, which make ``random`` and ``np.random`` draw from other generators for a while.

Code binds their functions early, as in ``from random import choice``, so these must stay the same objects.
Copying the states in and out would take longer than a cheap env's step. So ``switch.c`` changes what the
functions point at. For numpy that is the bit generator of its one ``RandomState``. Python's module has two
compiled functions, which are bound anew, and the methods of one ``Random``, which is made to follow them.

Threads cannot take turns like that. In their process, ``follow_threads`` replaces those functions by ones
that look up the generator at each call.
"""

import ctypes
import random
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from types import BuiltinMethodType, MethodType
from typing import Any

import numpy as np

_numpy: Any = np.random  # its stubs lack some functions
DRAW: Any = random.random
_Compiled: Any = random.Random.__base__
#: The objects whose methods are the functions of `random` and of `np.random`.
SHARED: tuple[Any, Any] = vars(random)["_inst"], vars(np.random.mtrand)["_rand"]
#: The two generators that the present thread draws from, after `follow_threads`; then the earlier value.
_in_use = ContextVar[Any]("generators", default=SHARED)
_active: "_CopyingSwitch | None" = None


class _Redirect(_Compiled):  # type: ignore[misc]
    """``Random`` reaches its state through ``super()``, and so through this class."""

    def seed(self, *seed: Any) -> None:
        DRAW.__self__.was_seeded = True
        _Compiled.seed(DRAW.__self__, *seed)

    def getstate(self) -> Any:
        return _Compiled.getstate(DRAW.__self__)

    def setstate(self, state: Any) -> None:
        _Compiled.setstate(DRAW.__self__, state)


class _Following(random.Random, _Redirect):
    """Has the state of the generator that ``random.random`` is bound to."""

    was_seeded = False
    gauss_next: Any = property(
        lambda self: vars(DRAW.__self__)["gauss_next"],
        lambda self, value: vars(DRAW.__self__).update(gauss_next=value),
    )
    getrandbits, random = staticmethod(random.getrandbits), staticmethod(DRAW)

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
        shared = _words_of(DRAW, _Following.getrandbits, SHARED[1])
        self._words = _words_of(*self._owners), shared, memoryview(bytearray(72)).cast("Q")

    def moved(self) -> tuple[Any, bool]:
        with self:
            seen, self._seen = self._seen, tuple(map(_bytes_of, (DRAW.__self__, _numpy.get_bit_generator())))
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


def new_switch(python: random.Random, bits: MT19937) -> Any:
    if isinstance(DRAW, _Forwarder):
        return _ThreadSwitch(python, np.random.RandomState(bits))
    SHARED[0].__class__ = _Following
    with suppress(ImportError, TypeError):
        compiled = import_module("deeprl_tasks.common._compiled")
        return compiled.Switch(python, np.random.RandomState(bits), DRAW, _Following.getrandbits, SHARED[1])
    with suppress(TypeError):
        return _PointerSwitch(python, np.random.RandomState(bits))
    return _CopyingSwitch(python, bits)
