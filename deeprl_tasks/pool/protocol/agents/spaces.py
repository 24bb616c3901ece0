"""The spaces of all agents, joined into the space of one task."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.tasks.gym.spaces import Space, equal_spaces


class JoinedSpace:
    """If the agents' spaces are all equal, ``space`` has an agent axis first. Else it is a dict by agent."""

    def __init__(self, by_agent: Mapping[Any, Space]) -> None:
        self.by_agent = dict(by_agent)
        self.agents = tuple(by_agent)
        first, *others = by_agent.values()
        self.has_axis = all(other is first or equal_spaces(first, other) for other in others)
        self.space = (
            _with_axis(first, len(by_agent)) if self.has_axis else spaces.Dict(list(by_agent.items()))
        )
        self.layout = Layout(self.space)
        #: Each agent's own layout.
        self.layouts = (
            [Layout(first)] * len(by_agent) if self.has_axis else list(map(Layout, by_agent.values()))
        )
        #: For each leaf of `layout`, the index into an axis of agents that gives those whose values it has.
        self.owners: list[int | slice] = (
            [slice(None)] * len(self.layout.leaves)
            if self.has_axis
            else [index for index, layout in enumerate(self.layouts) for _ in layout.leaves]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return JoinedSpace, (self.by_agent,)

    def part_of(self, value: Any, index: int) -> Any:
        """One agent's part of a value of ``space``."""
        if not self.has_axis:
            return value[self.agents[index]]
        return self.layouts[0].join([leaf[index] for leaf in self.layout.split(value, "the value")])


def _with_axis(space: Any, count: int) -> Space:
    def repeated(values: Any) -> Any:
        return np.repeat(np.asarray(values)[None], count, axis=0)

    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _with_axis(part, count)) for key, part in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_with_axis(part, count) for part in space.spaces])
    if isinstance(space, spaces.Box):
        return spaces.Box(repeated(space.low), repeated(space.high), dtype=space.low.dtype.type)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        choices = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return spaces.MultiDiscrete(
            repeated(choices), np.dtype(space.dtype).type, start=repeated(space.start)
        )
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary((count, *space.shape))
    return _OnePerAgent(space, count)


class _OnePerAgent(spaces.Space[tuple[Any, ...]]):
    """Tuples with a value for each agent, of a space with no fixed size. An absent agent has None."""

    def __init__(self, space: Space, count: int) -> None:
        super().__init__()
        self._space, self._count = space, count

    def sample(self, mask: Any = None, probability: Any = None) -> tuple[Any, ...]:
        self._space.seed(int(self.np_random.integers(2**31)))
        return tuple(self._space.sample() for _ in range(self._count))

    def contains(self, x: Any) -> bool:
        is_whole = isinstance(x, tuple) and len(x) == self._count
        return is_whole and all(each is None or each in self._space for each in x)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _OnePerAgent) and repr(self) == repr(other)

    def __repr__(self) -> str:
        return f"{self._count} x {self._space}"
