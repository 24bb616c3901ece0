"""What a space says about a task: its dims, its bounds, and its form as plain data."""

import copy
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

Space: TypeAlias = spaces.Space[Any]

# The arguments of each kind of space. Old Gym's lack some attributes. A server sends these to its clients.
_ARGUMENTS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "Box": lambda it: {"low": compact(it.low), "high": compact(it.high), "shape": list(it.low.shape)},
    "Discrete": lambda it: {"n": int(it.n), "start": int(getattr(it, "start", 0))},
    "MultiDiscrete": lambda it: {"nvec": it.nvec, "start": getattr(it, "start", None)},
    "MultiBinary": lambda it: {"n": it.n},
    "Text": lambda it: {
        "min_length": it.min_length,
        "max_length": it.max_length,
        "charset": "".join(it.character_list),
    },
    "Dict": lambda it: {"spaces": [[key, described(part)] for key, part in it.spaces.items()]},
    "Tuple": lambda it: {"spaces": list(map(described, it.spaces))},
    "OneOf": lambda it: {"spaces": list(map(described, it.spaces))},
    "Sequence": lambda it: {"space": described(it.feature_space), "stack": getattr(it, "stack", False)},
    "Graph": lambda it: {"nodes": described(it.node_space), "edges": described(it.edge_space)},
}


def gymnasium_space(space: Any) -> Space | None:
    """``space`` as a Gymnasium space. Old Gym's are converted; anything unknown gives None."""
    return space if space is None or isinstance(space, spaces.Space) else rebuilt(described(space))


def described(space: Any) -> dict[str, Any] | None:
    """A space of Gymnasium's or Gym's as a map with its ``type`` and its arguments; None for any other."""
    names = {kind.__name__ for kind in type(space).__mro__}
    for name, arguments in _ARGUMENTS.items():
        if isinstance(space, getattr(spaces, name)) if isinstance(space, spaces.Space) else name in names:
            description = {"type": name, **arguments(space)}
            if name in ("Box", "Discrete", "MultiDiscrete"):
                usual = space.low.dtype if name == "Box" else np.int64
                description["dtype"] = str(np.dtype(getattr(space, "dtype", usual)))
            return description
    return None


def rebuilt(description: dict[str, Any] | None) -> Any:
    """The inverse of ``described``."""
    given = dict(description or {})
    match name := given.pop("type", None):
        case "Box":
            shape, dtype = tuple(given["shape"]), given["dtype"]
            low, high = (np.full(shape, given[side], dtype) for side in ("low", "high"))
            return spaces.Box(low, high, shape, dtype)
        case "Discrete" if given["dtype"] == "int64":  # early Gymnasium 1.2 takes no dtype
            return spaces.Discrete(given["n"], start=given["start"])
        case "Dict":
            return spaces.Dict([(key, _part(part)) for key, part in given["spaces"]])
        case "Tuple" | "OneOf":
            return getattr(spaces, name)(map(_part, given["spaces"]))
        case "Sequence":
            return spaces.Sequence(_part(given["space"]), stack=given["stack"])
        case "Graph":
            return spaces.Graph(_part(given["nodes"]), rebuilt(given["edges"]))
    return getattr(spaces, name)(**given) if name in _ARGUMENTS else None


def _part(description: dict[str, Any] | None) -> Any:
    space = rebuilt(description)
    return spaces.Space() if space is None else space


def compact(bound: Any) -> Any:
    """The array's one value if all its elements are equal; else the whole array."""
    bound = np.asarray(bound)
    return bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() else bound


def array_bounds(space: Any) -> tuple[Any, Any] | None:
    """The lowest and highest value of a space whose values are arrays or numbers; None for any other."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.Discrete):
        return np.asarray(space.start), np.asarray(space.start + (space.n - 1))
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + (space.nvec - 1)
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, space.dtype), np.ones(space.shape, space.dtype)
    return None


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
