"""What the faster steps of LunarLander and BipedalWalker share."""

import ctypes
import sys
from abc import ABC, abstractmethod
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.tasks.base import Info

#: The state, which the next step overwrites, the reward, whether the episode has terminated, and the info.
Transition: TypeAlias = tuple[NDArray[np.float32], float, bool, Info]


class Stepper(ABC):
    """Stands in for the ``step`` of one env. It works on that env's own world, attributes and constants."""

    env_class: ClassVar[str]
    #: The env's constructor arguments. A later Gymnasium may add one that changes the equations.
    known_arguments: ClassVar[frozenset[str]]
    state_size: ClassVar[int]

    def __init__(self, env: Any) -> None:
        self._env = env
        self._constants = self.module()
        self._world: Any = None
        self._state = np.zeros(self.state_size, np.float32)
        self._bytes = self._state.data

    @classmethod
    def module(cls) -> Any:
        """The module that defines the env and its constants."""
        return sys.modules[cls.env_class.rpartition(".")[0]]

    @classmethod
    @abstractmethod
    def follows(cls, env: Any) -> bool:
        """False if something about ``env`` has been changed that `step` would miss."""

    @staticmethod
    @abstractmethod
    def trial_arguments(env: Any) -> dict[str, Any]:
        """The arguments for an env like this one that uses as much of `step` as possible."""

    @abstractmethod
    def step(self, action: Any) -> Transition:
        """Take one step. A continuous action is clipped to [-1, 1]."""

    @abstractmethod
    def reset(self) -> NDArray[np.float32]:
        """Stand in for the env's unseeded ``reset``, in a new world. Returns the first state."""

    def save(self) -> None:
        """Write into the env whatever `step` leaves out. The env may be changed before the next step."""
        if self._world is self._env.world:
            self._save()
        self._world = None

    def _enter_world(self) -> None:
        """Each episode has a new world, so `step` calls this when it finds one."""
        self._begin()
        self._world = self._env.world

    @abstractmethod
    def _begin(self) -> None:
        """Look up the parts of the env's present world."""

    @abstractmethod
    def _save(self) -> None:
        """`save`, after at least one step in the present world."""


def view_of(vector: Any) -> "memoryview[float]":
    """The x and y of a body's ``position`` or ``linearVelocity``. It follows the body, while that lives."""
    return memoryview((ctypes.c_float * 2).from_address(int(vector.this))).cast("B").cast("f")
