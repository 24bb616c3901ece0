"""Kernels for the common wrappers of Gymnasium and Stable-Baselines3, and for our own ``Monitor``."""

import inspect
from importlib import import_module
from typing import Any

compiled: Any = import_module(f"{__name__}._compiled")


def has_own_func(layer: Any) -> bool:
    """Whether the wrapper's ``func`` is the one that the constructor of its class gave it."""
    return inspect.isfunction(layer.func) and layer.func.__code__ in type(layer).__init__.__code__.co_consts
