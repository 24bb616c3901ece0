"""Finds the plain data in a task's parts and in the objects that they hold, and tells what has changed.

A path is a part's position, followed by attribute names, keys and indices. Only changes are ever saved, so a
new task keeps its own handles, ports and file names. What lies in an object that has been replaced is no
change, since the code that made the object will make it again.
"""

import copy
import hashlib
import pickle
import sys
import weakref
import zlib
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec

from deeprl_tasks.common.layers import derives, library_of
from deeprl_tasks.tasks.state import generators, mujoco
from deeprl_tasks.tasks.state.options import same

Path: TypeAlias = tuple[Any, ...]
#: A path; "set", "fill" (in place), "generator" or "delete"; and the data. Snapshots store these.
Change: TypeAlias = tuple[Path, str, Any]

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_CONTAINERS = frozenset({list, tuple, set, frozenset, dict, OrderedDict, deque, bytearray})
_STATELESS = (Space, EnvSpec, np.dtype, type, range, Enum)
_DESCRIPTIONS = frozenset({"spec", "_cached_spec", "_saved_kwargs", "_ezpickle_kwargs"})
# This bounds the time that an env with very many objects takes.
_MOST_PATHS = 20_000
# A data set beyond this size is not read if nothing can write to it.
_LARGE_BYTES = 8 * 2**20


class Mark(NamedTuple):
    """Enough of a value to tell later whether it has changed. It does not keep the value alive."""

    kind: type | None
    identity: tuple[int, ...]
    #: None for anything but plain data.
    digest: Any
    #: While this weak reference lives, its id stands for the object. The object's own could be used again.
    reference: Any = None


_ABSENT = Mark(None, (), ())


class Contents:
    """What ``parts`` hold now. The ones at the positions ``left_out`` are not looked into."""

    def __init__(self, parts: Sequence[Any], left_out: Collection[int] = ()) -> None:
        self._values: dict[Path, Any] = {(position,): part for position, part in enumerate(parts)}
        self.marks = {path: _mark(part) for path, part in self._values.items()}
        #: Whether the parts hold nothing else that may have state, such as a simulator or a function.
        self.is_plain = True
        seen = set(map(id, parts))
        holders = [(path, _members(part, True)) for path, part in self._values.items()]
        for path, members in holders:
            for name, value in list(members.items()) if path[0] not in left_out else ():
                if name in _DESCRIPTIONS or type(name) not in (str, int):
                    continue
                place = (*path, name)
                self._values[place], self.marks[place] = value, (mark := _mark(value))
                if mark.digest is None and id(value) not in seen:
                    seen.add(id(value))
                    if (inner := _members(value)) and len(self.marks) + len(inner) < _MOST_PATHS:
                        holders.append((place, inner))
                    elif not (
                        issubclass(type(value), _STATELESS) or library_of(type(value)) == "deeprl_tasks"
                    ):
                        self.is_plain = False

    def since(
        self, earlier: Mapping[Path, Mark], always: Collection[str] = ()
    ) -> tuple[list[Change], list[Path]]:
        """The changes since the ``earlier`` marks, and the paths of those that are not plain data.

        Attributes with a name in ``always`` count as changed. The changes share memory with the parts.
        """
        changes: list[Change] = []
        replaced, stayed = [], {()}
        for path, mark in self.marks.items():
            was = earlier.get(path, _ABSENT)
            if path[:-1] not in stayed:
                continue
            if mark.digest is None and was[:3] == mark[:3]:
                stayed.add(path)
            elif mark.digest is None or was.digest is None:
                replaced.append(path)
            elif was.digest != mark.digest or str(path[-1]) in always:
                data = _as_data(value := self._values[path])
                if isinstance(value, generators.KINDS):
                    changes.append((path, "generator", data))
                elif data is value or was.kind is mark.kind:  # else a new task could not convert it back
                    changes.append((path, "fill" if was.identity == mark.identity else "set", data))
                else:
                    replaced.append(path)
        gone = [path for path in earlier if path not in self.marks and path[:-1] in stayed and len(path) > 1]
        return changes + [(path, "delete", None) for path in gone if earlier[path].digest], replaced

    def lacking(self, changes: Iterable[Change]) -> list[Change]:
        """Those of the ``changes`` that would alter something here."""
        return [each for each in changes if not same(each[2], _as_data(self._values.get(each[0])))]

    def length(self, path: Path) -> int:
        """Of the container at ``path``; 0 for anything else."""
        return len(value) if type(value := self._values.get(path, 0)) in _CONTAINERS else 0


def write(parts: Sequence[Any], changes: Iterable[Change]) -> list[Change]:
    """Make the changes whose holders exist, and return those that undo them. The data is not copied.

    Changes come from files, so a path leads only where ``Contents`` looks: never into a module or a class.
    """
    undo: list[Change] = []
    for path, how, data in changes:
        holder: Any = parts[path[0]] if path[0] < len(parts) else None
        members, name = _members(holder, True), path[-1]
        for step in path[1:-1]:
            members = _members(holder := members.get(step))
        is_own = members is holder or members is getattr(holder, "__dict__", None)
        if not (is_own or name in members):
            continue
        current = members.get(name)
        undo.append((path, how, copy.copy(_as_data(current))) if name in members else (path, "delete", None))
        if how == "delete":
            members.pop(name, None)
        elif (value := _converted(current, how, data)) is current and name in members:
            continue
        elif is_own or isinstance(holder, list | deque):
            (members if is_own else holder)[name] = value
        elif not isinstance(holder, tuple):
            owner, _, last = name.rpartition(".")  # MuJoCo's options have dotted names
            setattr(getattr(holder, owner) if owner else holder, last, value)
    return undo[::-1]


def _members(holder: Any, is_part: bool = False) -> Any:
    """What an object holds, by name. Objects of Python's own library, such as loggers, hold nothing here."""
    kind = type(holder)
    if issubclass(kind, dict):
        return holder
    if issubclass(kind, list | tuple | deque):
        return dict(enumerate(holder)) if len(holder) < _MOST_PATHS else {}
    if (library := library_of(kind)) == "mujoco":
        return mujoco.members(holder)
    is_closed = (
        library in sys.stdlib_module_names or library == "deeprl_tasks" or issubclass(kind, _STATELESS)
    )
    if is_closed and not (is_part or kind is SimpleNamespace):
        return {}
    if kind.__dictoffset__:
        return vars(holder)
    with suppress(Exception):  # a slot is empty
        return {name: getattr(holder, name) for name in getattr(kind, "__slots__", ())}
    return {}


def _as_data(value: Any) -> Any:
    """``value`` in a form that snapshots can hold, if it has one."""
    kind = type(value)
    if issubclass(kind, generators.KINDS):
        return generators.state_of(value)
    if derives(kind, "torch.Tensor"):
        return value.detach().cpu().numpy()
    if issubclass(kind, dict) and kind not in _CONTAINERS:
        return dict(value)
    return value.name if issubclass(kind, Enum) else value


def _converted(current: Any, how: str, data: Any) -> Any:
    """The value that ``data`` stands for. Others may refer to ``current``, so "fill" reuses it."""
    if how == "generator":
        return generators.restored(current, data)
    if isinstance(current, Enum):
        return type(current).__members__.get(data, data)
    if derives(type(current), "torch.Tensor") and type(data) is np.ndarray:
        current.data = current.new_tensor(data)
    elif isinstance(current, dict) and isinstance(data, dict):
        current = current if how == "fill" else copy.copy(current)  # a defaultdict stays one
        current.clear()
        current.update(data)
    elif how != "fill" or type(current) is not type(data):
        return data
    elif type(data) is np.ndarray and current.flags.writeable and current.shape == data.shape:
        current[...] = data
    elif type(data) in (list, deque, bytearray, set):
        current.clear()
        (current.update if type(data) is set else current.extend)(data)
    else:
        return data
    return current


def _mark(value: Any) -> Mark:
    kind = type(value)
    if kind in _ATOMS:
        return Mark(kind, (), (kind, value))
    try:
        digest = _digest(value if kind is np.ndarray or kind in _CONTAINERS else _as_data(value))
    except Exception:  # it holds something that is not plain data
        digest = None
    if digest is not None:
        return Mark(kind, (id(value),), digest)
    reference = weakref.ref(value) if kind.__weakrefoffset__ else None
    length = len(value) if kind in (list, deque, set) else 0
    return Mark(kind, (id(value if reference is None else reference), length), None, reference)


def _digest(data: Any) -> Any:
    kind = type(data)
    if kind is np.ndarray and data.dtype.kind in "biufcSU":
        if data.nbytes > _LARGE_BYTES and _is_frozen(data):
            return id(data), data.shape
        return data.dtype.char, data.shape, zlib.crc32(data if data.flags.c_contiguous else data.tobytes())
    if kind in _CONTAINERS and not data:
        return kind.__name__
    if kind in _CONTAINERS:
        digest = hashlib.sha1(usedforsecurity=False)
        pickler = _DigestPickler(SimpleNamespace(write=digest.update), pickle.HIGHEST_PROTOCOL)
        pickler.fast = True  # or the bytes would depend on which equal values are one object
        pickler.dump(data)
        return digest.digest()
    if issubclass(kind, np.generic) and data.dtype.kind in "biufcSU":
        return data.dtype.str, data.tobytes()
    return repr(data) if kind is str or issubclass(kind, PurePath) else None


def _is_frozen(array: Any) -> bool:
    """A read-only view still changes with the array that it shows."""
    return not isinstance(array, np.ndarray) or (not array.flags.writeable and _is_frozen(array.base))


class _DigestPickler(pickle.Pickler):
    """Goes through a container at the speed of C, and raises at anything that is not plain data."""

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        if type(value) in (deque, OrderedDict):
            return tuple, (list(value.items() if type(value) is OrderedDict else value),)
        if (digest := _digest(value)) is None:
            raise TypeError("not plain data")
        return tuple, ([digest],)
