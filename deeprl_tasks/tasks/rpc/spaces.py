"""Gymnasium spaces as plain data, and back."""

from typing import Any

import numpy as np
from gymnasium import spaces

from deeprl_tasks.tasks.gym.spaces import Space


def described(space: Space | None) -> dict[str, Any] | None:
    """``space`` as a map with its ``type`` and its arguments; None if it is of no known type."""
    if isinstance(space, spaces.Box):
        bounds = {"low": compact(space.low), "high": compact(space.high)}
        return {"type": "Box", **bounds, "shape": list(space.shape), "dtype": str(space.dtype)}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": str(space.dtype)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec, "start": space.start, "dtype": str(space.dtype)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": space.n}
    if isinstance(space, spaces.Text):
        lengths = {"min_length": space.min_length, "max_length": space.max_length}
        return {"type": "Text", **lengths, "charset": "".join(space.character_list)}
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": [[key, described(part)] for key, part in space.spaces.items()]}
    if isinstance(space, spaces.Tuple | spaces.OneOf):
        kind = "Tuple" if isinstance(space, spaces.Tuple) else "OneOf"
        return {"type": kind, "spaces": [described(part) for part in space.spaces]}
    if isinstance(space, spaces.Sequence):
        return {"type": "Sequence", "space": described(space.feature_space), "stack": space.stack}
    if isinstance(space, spaces.Graph):
        return {"type": "Graph", "nodes": described(space.node_space), "edges": described(space.edge_space)}
    return None


def rebuilt(description: dict[str, Any] | None) -> Any:
    """The inverse of ``described``."""
    if description is None:
        return None
    given = dict(description)
    match given.pop("type"):
        case "Box":
            shape, dtype = tuple(given["shape"]), given["dtype"]
            low, high = (np.full(shape, given[side], dtype) for side in ("low", "high"))
            return spaces.Box(low, high, shape, dtype)
        case "Discrete":
            if given["dtype"] == "int64":  # early Gymnasium 1.2 takes no dtype
                del given["dtype"]
            return spaces.Discrete(**given)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(**given)
        case "MultiBinary":
            return spaces.MultiBinary(**given)
        case "Text":
            return spaces.Text(**given)
        case "Dict":
            return spaces.Dict([(key, _part(part)) for key, part in given["spaces"]])
        case "Tuple":
            return spaces.Tuple(map(_part, given["spaces"]))
        case "OneOf":
            return spaces.OneOf(map(_part, given["spaces"]))
        case "Sequence":
            return spaces.Sequence(_part(given["space"]), stack=given["stack"])
        case "Graph":
            return spaces.Graph(rebuilt(given["nodes"]), rebuilt(given["edges"]))
    return None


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
