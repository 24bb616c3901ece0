"""Gives a clean interpreter what the script has set in imported modules, as a fork would have it.

The caller cannot tell what it has changed since an import, but a worker has just made that import. So all
data is sent with its digest, and a worker loads only that which differs from its own.
"""

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from deeprl_tasks.common.layers import class_at
from deeprl_tasks.common.notices import notice
from deeprl_tasks.pool.protocol import module_state, pickling
from deeprl_tasks.pool.protocol.module_state import (
    KNOWN,
    digest,
    is_own,
    module_name_of,
    package_of,
    variables_of,
)

_ENV_BASES = (
    *("gymnasium.Env", "gym.Env", "pettingzoo.AECEnv", "pettingzoo.ParallelEnv"),
    "deeprl_tasks.tasks.base.BaseTask",
)
#: The packages whose objects are data. Those of others, such as loggers and locks, belong to their process.
_DATA = {
    *("builtins", "argparse", "collections", "datetime", "decimal", "fractions", "functools", "pathlib"),
    *("types", "numpy", "pandas", "torch", "omegaconf", "ml_collections", "gymnasium", "gym"),
}
_TOO_LARGE = "too large"
_NOT_SENT = (
    "{} has another value in your process than after an import, and cannot be sent to the workers. "
    "If tasks need it, set it in initializer."
)


class _Setting(NamedTuple):
    #: The names that lead from the module to the value's class or function, and the value's own.
    owners: tuple[str, ...]
    name: str
    digest: Any
    #: Equal for two names of one object.
    identity: int
    #: None if it cannot be sent.
    packed: pickling.Packed | None


class ModuleSettings:
    """Made in the caller. A worker applies each module's part once it has imported that module."""

    def __init__(self, pack: Callable[[Any], pickling.Packed], same_machine: bool) -> None:
        self._modules = {name: list(_settings_of(name, pack, same_machine)) for name in _modules()}
        self._libraries = {
            name: pickling.dump_code({key: value for key, value, _ in read(sys.modules[name])})
            for name, read in _LIBRARIES.items()
            if name in sys.modules
        }
        #: The worker's object for each identity.
        self._objects: dict[int, Any] = {}

    def apply_to_libraries(self, imported: Collection[str]) -> None:
        for name in [name for name in self._libraries if name in imported]:
            wanted = pickling.load(self._libraries.pop(name))
            for key, value, assign in _LIBRARIES[name](sys.modules[name]):
                if wanted.get(key, value) != value:
                    assign(wanted[key])

    def apply(self, load: Callable[[pickling.Packed], Any]) -> None:
        """Loading a value may import more modules, which then get theirs."""
        while name := next((name for name in self._modules if name in sys.modules), None):
            settings = self._modules.pop(name)
            # Twice, since overwriting one value changes any other that holds it.
            for is_last in (False, True):
                holders = module_state.holders(sys.modules[name], is_own(name))
                for setting in settings:
                    try:
                        self._apply(name, holders[setting.owners], setting, load)
                    except Exception:
                        if is_last:
                            notice(_NOT_SENT.format(".".join((name, *setting.owners, setting.name))))

    def _apply(self, module: str, holder: Any, setting: _Setting, load: Callable[[Any], Any]) -> None:
        variables = variables_of(holder)
        present = variables.get(setting.name)
        if setting.name not in variables or _digest(present, module) != setting.digest:
            if self._objects.get(setting.identity, present) is present:
                value = load(setting.packed)
                # Default arguments and closures may hold the present object, so it stays if it can.
                claims = {identity for identity, each in self._objects.items() if each is present}
                stays = claims <= {setting.identity} and _overwrite(present, value)
                self._objects[setting.identity] = present if stays else value
            module_state.assign(holder, setting.name, self._objects[setting.identity])
        elif not isinstance(setting.digest, str):
            self._objects.setdefault(setting.identity, present)


def _modules() -> list[str]:
    """The user's modules, the packages that define envs, and of well-known packages only their envs."""
    kinds = [kind for path in _ENV_BASES if (kind := class_at(path))]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    defining = set(map(module_name_of, kinds))
    names = module_state.modules_with(set(map(package_of, defining)) - KNOWN)
    names += [name for name in list(sys.modules) if name in defining or name.startswith("gymnasium.envs.")]
    left_out = ("__main__", "__mp_main__", "deeprl_tasks.", "gymnasium.envs.registration")
    return [name for name in names if module_state.file_of(name) and not name.startswith(left_out)]


def _settings_of(module: str, pack: Callable[[Any], Any], same_machine: bool) -> Iterator[_Setting]:
    own, root = is_own(module), os.path.dirname(module_state.file_of(module))
    for _ in range(module.count(".") + hasattr(sys.modules[module], "__path__")):
        root = os.path.dirname(root)
    for owners, holder in module_state.holders(sys.modules[module], own).items():
        for name, value in module_state.data_in(variables_of(holder)):
            is_data = _is_data(value, module)
            if name.startswith("_") or type(holder) is FunctionType:
                # A private flag says what its process has done, such as starting a simulator.
                is_setting = own and is_data and type(value) is not bool
            else:
                is_setting = own or is_data
            if not is_setting:
                continue
            found, packed = _digest(value, module), None
            with suppress(Exception):
                if not same_machine and root in repr(value):
                    continue  # there, the module may be in another folder
                if is_data and found != _TOO_LARGE:
                    packed = pack(value)
            yield _Setting(owners, name, found, id(value), packed)


def _is_data(value: Any, module: str) -> bool:
    home = module_name_of(value[0] if type(value) is list and value else value)
    return package_of(home) in (*_DATA, package_of(module), "__main__") or is_own(home)


def _digest(value: Any, module: str) -> Any:
    if not _is_data(value, module):
        return type(value).__name__
    found = digest(value, watching=False)
    return found.checksum if found.is_whole else _TOO_LARGE


def _overwrite(present: Any, value: Any) -> bool:
    if type(present) is not type(value):
        return False
    if type(value) is list or (type(value) is np.ndarray and _form_of(present) == _form_of(value)):
        present[... if type(value) is np.ndarray else slice(None)] = value
    elif type(value) in (dict, set):
        present.clear()
        present.update(value)
    elif isinstance(value, Namespace | SimpleNamespace) or (is_dataclass(type(value)) and not value.__hash__):
        return _overwrite(vars(present), vars(value)) if hasattr(value, "__dict__") else False
    else:
        return False
    return True


def _form_of(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.flags.writeable


def _of_torch(torch: Any) -> list[tuple[str, Any, Any]]:
    return [
        ("dtype", torch.get_default_dtype(), torch.set_default_dtype),
        ("exact", torch.are_deterministic_algorithms_enabled(), torch.use_deterministic_algorithms),
    ]


def _of_jax(jax: Any) -> list[tuple[str, Any, Any]]:
    plain = {
        key: value for key, value in jax.config.values.items() if isinstance(value, int | float | str | None)
    }
    return [(key, value, partial(jax.config.update, key)) for key, value in plain.items()]


#: For the libraries that keep their settings out of sight: each setting's name and value, and what sets it.
_LIBRARIES = {"torch": _of_torch, "jax": _of_jax}
