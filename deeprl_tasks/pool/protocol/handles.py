"""Lets multiprocessing's locks, queues, pipes, values and proxies be pickled for a local worker.

They allow that only while multiprocessing starts a process, so this module poses as the object that does.
"""

import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import context, reduction
from typing import Any

# Other modules' reducers do more. Those of torch would move every captured tensor to shared memory.
_MODULES = ("multiprocessing.connection", "multiprocessing.heap", "multiprocessing.sharedctypes")


class Descriptor:
    """The pool's own copy of a descriptor, which stays open for replacements if the user closes theirs."""

    def __init__(self, original: int) -> None:
        self.number = os.dup(original)
        weakref.finalize(self, os.close, self.number)

    def detach(self) -> int:
        """In a worker: a copy for one task, which may close it."""
        return os.dup(self.number)


class _Starter(dict[int, Descriptor]):
    """Holds the copy of each descriptor that has been pickled. The names are multiprocessing's."""

    def duplicate_for_child(self, original: int) -> int:
        return original

    def DupFd(self, original: int) -> Descriptor:
        return self.get(original) or self.setdefault(original, Descriptor(original))


@contextmanager
def collecting(same_machine: bool) -> Iterator[dict[int, Descriptor]]:
    """Pickle such objects in this block. It gives the descriptors that a worker must inherit for them."""
    starter: Any = _Starter()
    before = context.get_spawning_popen()
    context.set_spawning_popen(starter if same_machine and sys.platform != "win32" else before)
    try:
        yield starter
    finally:
        context.set_spawning_popen(before)


def reducer_for(value: Any) -> Any:
    """In ``collecting``: the function by which multiprocessing would pickle ``value``, if it has one."""
    if not isinstance(context.get_spawning_popen(), _Starter):
        return None
    locks = sys.modules.get("multiprocessing.synchronize")
    if locks and issubclass(type(value), locks.SemLock) and vars(value)["_semlock"].name is None:
        raise TypeError('it was made in the context "fork", but needs multiprocessing.get_context("spawn")')
    reducer: Any = vars(reduction.ForkingPickler)["_extra_reducers"].get(type(value))
    module = reducer and getattr(reducer, "__globals__", {}).get("__name__")
    # The reducer of shared values is registered for their ctypes classes, which private values have too.
    is_private = module == _MODULES[-1] and not hasattr(value, "_wrapper")
    return reducer if module in _MODULES and not is_private else None
