"""Puts a kernel's functions into a layer's own ``__dict__``, where they hide the methods of its class."""

import inspect
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from deeprl_tasks.common.layers import weakly_cached
from deeprl_tasks.kernels.kernel import Kernel, Unsupported

try:
    FastMethod: Any = import_module("deeprl_tasks.kernels._compiled").FastMethod
except ImportError:
    FastMethod = None

_METHODS = ("step", "reset")


class _Attributes(dict[str, Any]):
    """A layer's ``__dict__``. Python finds the kernel's methods in it, but lists and copies leave them out.

    They are bound to this layer, so in a copy of it, or of its attributes, they would step the wrong env.
    """

    def copy(self) -> dict[str, Any]:
        shown = dict(super().items())
        for name in _METHODS:
            if type(shown.get(name)) is FastMethod:
                del shown[name]
        return shown

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def keys(self) -> Any:
        return self.copy().keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()

    def clear(self) -> None:
        for name in self:
            del self[name]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.items())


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
    object.__setattr__(layer, "__dict__", _Attributes(vars(layer), **methods))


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
    return type(getattr(layer, "__dict__", None)) is _Attributes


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
