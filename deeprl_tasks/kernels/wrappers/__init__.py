"""Kernels for the common wrappers of Gymnasium and Stable-Baselines3, and for our own ``Monitor``."""

from importlib import import_module
from typing import Any

compiled: Any = import_module(f"{__name__}._compiled")
