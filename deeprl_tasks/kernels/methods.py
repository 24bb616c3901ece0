"""Puts a kernel's functions into a layer's own ``__dict__``, where they hide the methods of its class."""

import inspect
from functools import partial
from importlib import import_module
from typing import Any

from deeprl_tasks.common.layers import weakly_cached
from deeprl_tasks.kernels.kernel import Kernel, Unsupported

try:
    FastMethod: Any = import_module("deeprl_tasks.kernels._compiled").FastMethod
except ImportError:
    FastMethod = None

_METHODS = ("step", "reset")


def build(layer: Any, kernel: Kernel) -> dict[str, Any]:
    """The kernel's methods for ``layer``, by name. May raise ``Unsupported``."""
    if FastMethod is None:
        raise Unsupported("deeprl_tasks was installed without a C compiler")
    methods = {}
    for name in _METHODS:
        if builder := getattr(kernel, name):
            originals = {
                each: original_method(layer, each, kernel.wraps) for each in (name, *kernel.replaces)
            }
            methods[name] = FastMethod(layer, name, builder(layer), originals)
    return methods


def watch(helper: Any, *names: str) -> Any:
    """For an object that a layer holds. The answer's ``applies`` says whether these methods are untouched."""
    return FastMethod(helper, "", None, {"": None} | {name: original_method(helper, name) for name in names})


def install(layer: Any, methods: dict[str, Any]) -> None:
    vars(layer).update(methods, __getstate__=partial(_state_without_kernel, layer))


def has_kernel(layer: Any) -> bool:
    """Whether ``layer`` has a kernel, and nobody has replaced a method that it stands in for."""
    methods: Any = map(getattr(layer, "__dict__", {}).get, _METHODS)
    return any(type(method) is FastMethod and method.applies for method in methods)


def is_untouched(layer: Any, *others: str) -> bool:
    """Whether ``step``, ``reset`` and these other methods are the library's own, or kernels that apply."""
    try:
        for name in *_METHODS, *others:
            if type(method := vars(layer).get(name)) is not FastMethod or not method.applies:
                original_method(layer, name)
    except Unsupported:
        return False
    return True


def was_installed(layer: Any) -> bool:
    return getattr(getattr(layer, "__dict__", {}).get("__getstate__"), "func", None) is _state_without_kernel


def _state_without_kernel(layer: Any) -> Any:
    """Pickles and copies ask the layer for this. A shallow copy with our methods would step the original."""
    attributes = vars(layer)
    # Taken out meanwhile, since a class's own `__getstate__` may put the attributes anywhere in its answer.
    ours = {name: attributes.pop(name) for name in _METHODS if type(attributes.get(name)) is FastMethod}
    ours["__getstate__"] = attributes.pop("__getstate__")
    try:
        state = layer.__getstate__()
        return dict(state) if state is attributes else state
    finally:
        attributes.update(ours)


def original_method(layer: Any, name: str, anyones: bool = False) -> Any:
    """The method or property of the layer's class, or None if it has none. It must be the library's own."""
    kind: type = type(layer)
    method = getattr(kind, name, None)
    # Judged by its code's file, which functools.wraps does not copy onto a patch.
    code = getattr(getattr(method, "fget", method), "__code__", None)
    is_foreign = (
        method is not None and not anyones and getattr(code, "co_filename", None) not in _source_files(kind)
    )
    if is_foreign or name in vars(layer):
        raise Unsupported(f"its {name} has been replaced")
    return method


@weakly_cached
def _source_files(kind: type) -> frozenset[str]:
    return frozenset(inspect.getfile(base) for base in kind.__mro__ if base is not object)
