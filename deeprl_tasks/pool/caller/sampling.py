"""Random actions for a whole pool."""

import copy
from typing import Any

import numpy as np
from gymnasium import spaces

from deeprl_tasks.pool.protocol.layout import Layout, Leaf
from deeprl_tasks.tasks.gym.spaces import Space


class ActionSampler:
    """All its randomness comes from ``generator``, so that a snapshot can hold it."""

    def __init__(self, space: Space | None, count: int) -> None:
        self._layout = None if space is None else Layout(copy.deepcopy(space))
        self._count = count
        self.generator = np.random.default_rng()

    def seed(self, seed: int) -> None:
        self.generator = np.random.default_rng(seed)

    def sample(self) -> Any:
        if self._layout is None:
            raise TypeError("These tasks have no action space to sample from. Set their `action_space`.")
        return self._layout.join([self._sample(leaf) for leaf in self._layout.leaves])

    def _sample(self, leaf: Leaf) -> Any:
        space, generator, shape = leaf.space, self.generator, (self._count, *leaf.shape)
        if isinstance(space, spaces.Discrete):
            return generator.integers(space.start, int(space.start) + int(space.n), shape)
        if isinstance(space, spaces.Box) and leaf.dtype.kind == "f" and space.is_bounded():
            return generator.uniform(space.low, space.high, shape).astype(leaf.dtype)
        space.seed(int(generator.integers(2**31)))
        samples = [space.sample() for _ in range(self._count)]
        return tuple(samples) if leaf.loose else np.stack(samples)
