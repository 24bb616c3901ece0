"""Saves a task outside a pool, and later puts the same objects back as they were.

No record of its episode exists, so it cannot be replayed. Instead, a layer whose state is not known has the
contents of its attributes copied. That is its whole state if they hold only plain data. A Box2D world or
an Atari console cannot be copied, so the env plays on a spare one meanwhile.
"""

import copy
from collections import deque
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec

from deeprl_tasks.common.layers import derives
from deeprl_tasks.monitor.recorder import EpisodeCounter
from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.recording import all_layers
from deeprl_tasks.tasks.state import generators, simulators
from deeprl_tasks.tasks.state.multi import state_keeper

# These never change, or `TaskState` saves them.
_NEEDS_NO_COPY = (
    type(None),
    int,
    float,
    str,
    bytes,
    range,
    np.generic,
    Enum,
    PurePath,
    EnvSpec,
    *generators.KINDS,
)


class SavedInPlace:
    """``task`` as it is now. Unless ``is_whole``, its episode cannot go on after ``put_back``."""

    def __init__(self, task: BaseTask) -> None:
        self._keeper = keeper = state_keeper(task)
        self.origin = keeper.get_origin()
        self._native = None
        with suppress(Exception):  # many a `get_state` fails before the first reset
            self._native = keeper.get()
        parts = [task, *task._inner_tasks(), *all_layers(task)]
        self._seen = set(map(id, parts))
        #: Each container with a shallow copy of it.
        self._copies: list[tuple[Any, Any]] = []
        covered = list(map(self._cover, keeper.unknown_parts()))
        self.is_whole = all(covered) and self._native is not None
        for each in parts:
            if isinstance(each, BaseTask):
                self._copy([each.action_space, each._episode_counter, *each._all_recorders()])
                self._copies.append((vars(each), dict(vars(each))))

    def put_back(self) -> None:
        for container, contents in self._copies:
            if isinstance(container, np.ndarray):
                container[...] = contents
            else:
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(contents)
        self._keeper.set(self.origin)
        if self._native is not None:
            self._keeper.set(self._native)

    def _cover(self, part: Any) -> bool:
        """Copy the attributes of ``part``. Returns whether those are its whole state."""
        if not (
            derives(type(part), "gymnasium.Env", "gymnasium.envs.box2d.") or simulators.has_console(part)
        ):
            return self._copy(getattr(part, "__dict__", NotImplemented))
        own, spare = vars(part), vars(copy.copy(part))  # these envs are copied by being built again
        self._copies.append((own, dict(own)))
        for name in [name for name, value in own.items() if not self._copy(value)]:
            del own[name]
            if name in spare:
                own[name] = spare[name]
        return True

    def _copy(self, value: Any) -> bool:
        """Copy each container within ``value``. Returns whether it has nothing else that could change."""
        if isinstance(value, _NEEDS_NO_COPY) or callable(value) or id(value) in self._seen:
            return True
        if isinstance(value, Space | EpisodeCounter):
            self._copy(vars(value))
            return True
        if not isinstance(value, tuple | frozenset | list | deque | set | dict | np.ndarray):
            return False
        if (
            value.flags.writeable
            if isinstance(value, np.ndarray)
            else not isinstance(value, tuple | frozenset)
        ):
            self._seen.add(id(value))
            self._copies.append((value, copy.copy(value)))
        if isinstance(value, np.ndarray):
            return not value.dtype.hasobject
        return all(list(map(self._copy, value.values() if isinstance(value, dict) else value)))
