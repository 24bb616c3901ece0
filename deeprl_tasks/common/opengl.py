"""Lets MuJoCo draw on a Linux machine that has no display, and for several envs in one process.

Unless ``MUJOCO_GL`` says otherwise, mujoco, Gymnasium and dm_control all ask GLFW for an OpenGL context,
which fails without a display. Setting that variable for the user would come too late if they are imported
already, and would load a graphics driver into every worker, even one that never draws. So their classes of
GLFW contexts are made to hand out a context of EGL or OSMesa instead, at the moment when GLFW would fail.
"""

import ctypes
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes.util import find_library
from functools import cache
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from deeprl_tasks.common.imports import ImportHook
from deeprl_tasks.errors import MissingDependency

# Once collected, a viewer's MjrContext would delete the textures of the context that is current by then.
_kept: dict[int, Any] = {}


def allow_drawing_without_display() -> None:
    """Call this before an env is built, since some draw in their constructors. It imports nothing."""
    if _HOOK not in sys.meta_path:  # with a display too, where viewers must still be kept apart
        sys.meta_path.insert(0, _HOOK)
        for name in _REPAIRS.keys() & sys.modules.keys():
            _REPAIRS[name](sys.modules[name])


def _lacks_display() -> bool:
    return sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


@cache
def _library() -> str | None:
    """EGL, which uses a GPU if there is one, or else OSMesa. PyOpenGL can load only one in a process."""
    if (chosen := os.environ.get("PYOPENGL_PLATFORM")) in ("egl", "osmesa"):
        return chosen
    return "egl" if _has_egl_device() else "osmesa" if find_library("OSMesa") else None


def _has_egl_device() -> bool:
    """The library alone is not enough: it only passes calls on to a driver."""
    count = ctypes.c_int()
    with suppress(OSError):
        look_up = ctypes.CDLL("libEGL.so.1").eglGetProcAddress
        look_up.restype = ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
        if query_devices := look_up(b"eglQueryDevicesEXT"):
            query_devices(0, None, ctypes.byref(count))
    return count.value > 0


def _refuse() -> NoReturn:
    raise MissingDependency(
        "Without a display, MuJoCo needs OSMesa or EGL to draw, but found neither. "
        "On Debian or Ubuntu, run `apt-get install libosmesa6`, or for a GPU `apt-get install libegl1`."
    )


def _mujoco_context(*size: int, **named: int) -> Any:
    if _library() is None:  # Gymnasium would swallow an error from here
        return SimpleNamespace(make_current=_refuse, free=lambda: None)
    return import_module(f"mujoco.{_library()}").GLContext(*size, **named)


def _dm_control_context(*size: int, **named: int) -> Any:
    module = import_module(f"dm_control._render.pyopengl.{_library() or _refuse()}_renderer")
    if _library() == "egl":
        return module.EGLContext(*size, **named)
    # By default it draws on a thread of its own, which is gone when the context is freed at exit.
    executor = module.base.executor.PassthroughRenderExecutor
    return module.OSMesaContext(*size, **named, render_executor_class=executor)


def _replace_glfw(contexts: Any, build: Callable[..., Any]) -> None:
    contexts.__new__ = lambda kind, *size, **named: (
        build(*size, **named) if _lacks_display() else object.__new__(kind)
    )


def _keep_viewers_apart(viewers: Any) -> None:
    """Gymnasium's viewers draw in whichever context is current, which in a worker may be another env's."""
    own_render = viewers.render

    def render(viewer: Any, *args: Any, **kwargs: Any) -> Any:
        viewer.make_context_current()
        _kept[id(viewer.con)] = viewer.con
        # dm_control remembers which context it has made current, and would not do so again.
        for record in ("_CURRENT_CONTEXT_FOR_THREAD", "_CURRENT_THREAD_FOR_CONTEXT"):
            getattr(sys.modules.get("dm_control._render.base"), record, {}).clear()
        return own_render(viewer, *args, **kwargs)

    viewers.render = render


_REPAIRS: dict[str, Callable[[ModuleType], None]] = {
    "mujoco.glfw": lambda module: _replace_glfw(module.GLContext, _mujoco_context),
    "dm_control._render.glfw_renderer": lambda module: _replace_glfw(module.GLFWContext, _dm_control_context),
    "gymnasium.envs.mujoco.mujoco_rendering": lambda module: _keep_viewers_apart(module.OffScreenViewer),
}


@contextmanager
def _repairing(module: ModuleType) -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):  # GLFW's, that there is no display
        yield
    _REPAIRS[module.__name__](module)


_HOOK = ImportHook(_repairing, _REPAIRS)
