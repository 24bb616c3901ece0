"""The bare engine: one game behind gym3's ``libenv`` C interface."""

import ctypes
import os
import struct
import sys
import weakref
from ctypes import c_char, c_char_p, c_int, c_void_p
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.errors import MissingDependency
from deeprl_tasks.tasks.families.procgen import install
from deeprl_tasks.tasks.families.procgen.games import COMBOS, Settings

FRAME_SHAPE = (64, 64, 3)
PICTURE_SHAPE = (512, 512, 3)
#: The action that ends the episode.
GIVE_UP = -1

_MAX_STATE_BYTES = 2**20
_UINT8, _INT32 = 1, 2


class _Option(ctypes.Structure):
    """``libenv_option``: one named setting."""

    _fields_ = (("name", c_char * 128), ("dtype", c_int), ("count", c_int), ("data", c_char_p))


class _Options(ctypes.Structure):
    """``libenv_options``: all settings of a new game."""

    _fields_ = (("items", ctypes.POINTER(_Option)), ("count", c_int))


class _Buffers(ctypes.Structure):
    """``libenv_buffers``: where the engine reads the action and writes its results."""

    _fields_ = tuple((name, c_void_p) for name in ("ob", "rew", "first", "info", "ac"))


class Engine:
    """One game, which starts its next episode by itself. ``step`` overwrites these attributes:

    ``frame``, and the one-element buffers ``reward``, ``first`` (whether ``frame`` begins an episode),
    ``level_seed``, ``prev_level_seed`` and ``prev_level_complete``.
    """

    def __init__(self, settings: Settings, seed: int) -> None:
        self._library, assets = load()
        self._savable = not settings.use_generated_assets
        self.frame = np.zeros(FRAME_SHAPE, np.uint8)
        self.reward = (ctypes.c_float * 1)()
        self.first = (ctypes.c_bool * 1)()
        self.level_seed = (ctypes.c_int32 * 1)()
        self.prev_level_seed = (ctypes.c_int32 * 1)()
        self.prev_level_complete = (ctypes.c_uint8 * 1)()
        self.action = (ctypes.c_int32 * 1)()
        self._picture = np.zeros(PICTURE_SHAPE, np.uint8)

        options = settings.engine_options()
        # Without threads, the engine survives a fork and `libenv_act` fills the buffers itself.
        # So only `picture` calls `libenv_observe`, and `render_human` costs nothing in a step.
        options.update(num_threads=0, render_human=True)
        options.update(num_actions=len(COMBOS), rand_seed=seed, resource_root=f"{assets}{os.sep}")
        items = (_Option * len(options))(*(_option(name, value) for name, value in options.items()))
        self._handle = c_void_p(self._library.libenv_make(1, _Options(items, len(items))))
        self._release = weakref.finalize(self, self._library.libenv_close, self._handle)
        self._release.atexit = False  # a daemon thread may still be stepping

        infos = (self.prev_level_seed, self.prev_level_complete, self.level_seed, self._picture)
        tables = [_addresses(self.frame), _addresses(*infos), _addresses(self.action)]
        ob, info, ac = map(ctypes.addressof, tables)
        buffers = _Buffers(ob, ctypes.addressof(self.reward), ctypes.addressof(self.first), info, ac)
        self._library.libenv_set_buffers(self._handle, ctypes.byref(buffers))
        #: Plays the step in `action`.
        self.act = partial(self._library.libenv_act, self._handle)

    def step(self, action: int) -> None:
        self.action[0] = action
        self.act()

    def picture(self) -> NDArray[np.uint8]:
        """The current frame, drawn large."""
        self._library.libenv_observe(self._handle)
        return self._picture.copy()

    def get_state(self) -> bytes:
        if not self._savable:
            raise ValueError("The engine cannot save a game with use_generated_assets=True. Turn that off.")
        buffer = np.empty(_MAX_STATE_BYTES, np.uint8)
        size = self._library.get_state(self._handle, 0, buffer.ctypes.data, len(buffer))
        return buffer[:size].tobytes()

    def set_state(self, state: bytes) -> None:
        """Take what ``get_state`` gave for the same game. On anything else, the engine exits the process."""
        self._library.set_state(self._handle, 0, state, len(state))

    def close(self) -> None:
        """Free the game. No other method may be called afterwards."""
        self._release()


def with_time_limit(state: bytes, steps: int) -> bytes:
    """A saved game with another time limit."""
    # The limit follows three strings: the game's name and two generators. These are the bytes
    # of fixed-size fields before each string, and after the last.
    offset = 0
    for fields in (4, 72, 4):
        offset += fields
        offset += 4 + struct.unpack_from("i", state, offset)[0]
    offset += 16
    return state[:offset] + struct.pack("i", steps) + state[offset + 4 :]


def _option(name: str, value: Any) -> _Option:
    if type(value) is int:
        return _Option(name.encode(), _INT32, 1, struct.pack("i", value))
    data = bytes([value]) if isinstance(value, bool) else os.fsencode(value)
    return _Option(name.encode(), _UINT8, len(data), data)


def _addresses(*buffers: Any) -> "ctypes.Array[c_void_p]":
    return (c_void_p * len(buffers))(*(ctypes.addressof(c_char.from_buffer(buffer)) for buffer in buffers))


@cache
def load() -> tuple[ctypes.CDLL, str]:
    """The engine's library, and the folder of its pictures."""
    found = install.find_engine()
    if found is None:
        raise MissingDependency(f"The Procgen engine is not installed. Run `{install.COMMAND}`.")
    try:
        library = ctypes.CDLL(str(found.library))
    except OSError as error:
        raise MissingDependency(
            f"The Procgen engine does not load: {error}. It needs glib: on Debian or Ubuntu, "
            "run `apt-get install libglib2.0-0`."
        ) from error
    if not hasattr(library, "get_state"):
        raise MissingDependency(
            f"The Procgen engine in {found.library} is older than {install.VERSION}. "
            f"Run `pip uninstall procgen`, then `{install.COMMAND}`."
        )
    for name, result, arguments in (
        ("libenv_make", c_void_p, [c_int, _Options]),
        ("libenv_set_buffers", None, [c_void_p, c_void_p]),
        ("libenv_act", None, [c_void_p]),
        ("libenv_observe", None, [c_void_p]),
        ("libenv_close", None, [c_void_p]),
        ("get_state", c_int, [c_void_p, c_int, c_void_p, c_int]),
        ("set_state", None, [c_void_p, c_int, c_char_p, c_int]),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    assets = str(found.assets)
    if sys.platform == "linux" and not assets.isascii():
        # The engine garbles such a path, and exits when it finds no pictures there.
        assets = f"/proc/self/fd/{os.open(assets, os.O_RDONLY)}"
    return library, assets
