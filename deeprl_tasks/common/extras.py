"""Optional dependencies: importing them, and saying how to get those that are missing."""

import platform
import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from deeprl_tasks.errors import MissingDependency

# The packages behind each extra. Naming them works however this library was installed.
_PACKAGES = {
    "atari": "ale-py",
    "box2d": "box2d pygame-ce",
    "classic": "pygame-ce",
    "dmc": "dm-control",
    "metaworld": "metaworld",
    "minari": '"minari[hdf5]" pillow',
    "mujoco": "mujoco imageio packaging",
    "pettingzoo": "pettingzoo",
    "plot": "matplotlib",
    "ray": "ray",
    "remote": "dm-env dm-env-rpc grpcio grpcio-health-checking msgpack",
    "rllib": '"ray[rllib]"',
    "roboschool": "pybullet pybullet-envs-gymnasium",
    "sb3": "stable-baselines3",
    "torch": "torch",
    "unity": "dm-env dm-env-rpc grpcio msgpack docker",
    "video": "av pygame-ce",
}


def install_command(extra: str) -> str:
    if extra == "box2d" and (sys.version_info >= (3, 14) or platform.machine() == "aarch64"):
        # The extra's wheel does not exist there, so the older binding has to be compiled.
        return "pip install swig pygame-ce && pip install --no-build-isolation box2d-py"
    return f"pip install {_PACKAGES[extra]}"


def missing_command(extra: str, *modules: str) -> str | None:
    """The command that installs ``extra``, or None if its top-level ``modules`` are there. Imports none."""
    return None if all(find_spec(module) for module in modules) else install_command(extra)


def require(module: str, extra: str) -> ModuleType:
    """Import ``module``, which the extra named ``extra`` provides."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingDependency(
            f"This needs the module {error.name or module!r}, which is not installed. "
            f"Run `{install_command(extra)}`, or install deeprl_tasks[{extra}]."
        ) from error
