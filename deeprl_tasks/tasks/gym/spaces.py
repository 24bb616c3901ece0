"""What a space says about a task: its dims, and its Gymnasium form if it comes from old Gym."""

import copy
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

Space: TypeAlias = spaces.Space[Any]


def gymnasium_space(space: Any) -> Space | None:
    """``space`` as a Gymnasium space. Old Gym's are converted; anything unknown gives None."""
    if isinstance(space, spaces.Space):
        return space
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Box" in kinds:
        return spaces.Box(space.low, space.high, space.low.shape, getattr(space, "dtype", space.low.dtype))
    if "Discrete" in kinds:
        return spaces.Discrete(int(space.n), start=int(getattr(space, "start", 0)))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec, dtype=getattr(space, "dtype", np.int64))
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.n)
    if "Text" in kinds:
        return spaces.Text(space.max_length, min_length=space.min_length, charset=space.character_set)
    if "Dict" in kinds:
        return spaces.Dict([(key, _part(part)) for key, part in space.spaces.items()])
    if "Tuple" in kinds:
        return spaces.Tuple([_part(part) for part in space.spaces])
    if "Sequence" in kinds:
        return spaces.Sequence(_part(space.feature_space))
    if "Graph" in kinds:
        return spaces.Graph(_part(space.node_space), space.edge_space and _part(space.edge_space))
    return None


def _part(space: Any) -> Any:
    converted = gymnasium_space(space)
    return spaces.Space() if converted is None else converted


def equal_spaces(one: object, other: object) -> bool:
    """A user's own kind of space often defines no equality. Any two of such a kind count as equal."""
    return (type(one) is type(other) and type(one).__eq__ is object.__eq__) or bool(one == other)


def dims_of(space: Space | None) -> Any:
    """An int for a vector or a Discrete space, else the shape; a dict or tuple of these for nested ones."""
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    if isinstance(space, spaces.Dict):
        return {key: dims_of(part) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(dims_of(part) for part in space.spaces)
    if space is None or space.shape is None:
        return None
    shape = tuple(int(size) for size in space.shape)
    return shape[0] if len(shape) == 1 else shape


def fits_dims(space: Space, dims: Any) -> bool:
    """Whether ``dims``, as a task's author wrote them, describe ``space``."""
    if isinstance(dims, list | np.ndarray):
        dims = tuple(dims)
    return dims is None or bool(dims == dims_of(space)) or bool(space.shape and dims == space.shape)


def copy_of(state: Any) -> Any:
    """A state that shares no memory with the env."""
    if type(state) is np.ndarray and state.dtype != object:
        return state.copy()
    return copy.deepcopy(state)
