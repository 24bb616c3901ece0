"""A space as a flat list of leaves, each of which becomes one array with a row per task."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from deeprl_tasks.tasks.gym.spaces import Space

_FIXED_SIZE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


@dataclass(frozen=True)
class Leaf:
    """One innermost space. It is ``loose`` if its values have no fixed size, like those of Text."""

    #: The keys that lead to it, as in ``['arm'][0]``.
    path: str
    space: Space
    loose: bool
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, path: str, space: Space) -> "Leaf":
        if isinstance(space, _FIXED_SIZE):
            # An unpickled dtype is a copy, which numpy compares and assigns much more slowly than its own.
            return cls(path, space, False, tuple(space.shape or ()), np.dtype(np.dtype(space.dtype).str))
        return cls(path, space, True, (), np.dtype(object))

    def numbers(self, value: Any, what: str, count: int | None = None) -> NDArray[Any]:
        """``value`` as an array of this leaf's shape, or of ``count`` of them. Nothing is broadcast."""
        shape = self.shape if count is None else (count, *self.shape)
        try:
            array = np.asarray(value)
        except ValueError:
            found = "rows of different lengths"
        else:
            if array.dtype.kind not in "biuf":
                found = _brief(value)
            elif array.shape != shape:
                found = f"shape {array.shape}"
            else:
                return array
        raise ValueError(
            f"Expected {what}{self.path} to be numbers of shape {shape}, for {self.space}, but found {found}."
        )

    def fitted(self, value: Any, what: str) -> NDArray[Any]:
        """``value`` as an array that can be assigned to one of this leaf's shape and dtype."""
        array = self.numbers(value, what)
        return (
            array
            if array.dtype == self.dtype or np.can_cast(array.dtype, self.dtype)
            else self.cast(array, what)
        )

    def cast(self, array: NDArray[Any], what: str, dtype: Any = None) -> NDArray[Any]:
        """A copy of ``array`` in this leaf's dtype. Floats may be rounded; nothing else may change."""
        with np.errstate(all="ignore"):
            cast = array.astype(dtype or self.dtype)
        changed = np.isinf(cast) & np.isfinite(array) if cast.dtype.kind == "f" else cast != array
        if changed.any():
            raise ValueError(
                f"Expected {what}{self.path} to fit {cast.dtype}, for {self.space}, "
                f"but found the {array.dtype} value {array[changed].flat[0]}."
            )
        return cast


class Layout:
    """Takes values of a space apart into leaves, and puts them together again.

    The layout of a pool's states also says how many ``reward_parts`` its buffers need room for.
    """

    def __init__(self, space: Space, reward_parts: int = 0) -> None:
        self.space, self.reward_parts = space, reward_parts
        self.nested = isinstance(space, spaces.Dict | spaces.Tuple)
        self.leaves = list(_leaves(space, ""))
        #: Whether a value is just one array. Most are, and take shorter paths.
        self.flat = not self.nested and not self.leaves[0].loose

    @property
    def loose_paths(self) -> tuple[str, ...]:
        return tuple(leaf.path for leaf in self.leaves if leaf.loose)

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.space, self.reward_parts)

    def split(self, value: Any, what: str, exact: bool = True) -> list[Any]:
        """Unless ``exact``, a dict may have keys that its space lacks. They are left out."""
        return list(_split(self.space, value, what, exact)) if self.nested else [value]

    def join(self, parts: Sequence[Any]) -> Any:
        return _join(self.space, iter(parts)) if self.nested else parts[0]


def _leaves(space: Space, path: str) -> Iterator[Leaf]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield Leaf.of(path, space)
        return
    for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
        yield from _leaves(part, f"{path}[{key!r}]")


def _split(space: Space, value: Any, what: str, exact: bool) -> Iterator[Any]:
    if isinstance(space, spaces.Dict):
        has_all = isinstance(value, Mapping) and value.keys() >= space.spaces.keys()
        if not has_all or (exact and len(value) > len(space.spaces)):
            found = f"the keys {list(value)}" if isinstance(value, Mapping) else _brief(value)
            raise ValueError(f"Expected {what} to be a dict with the keys {list(space)}, but found {found}.")
        for key, part in space.spaces.items():
            yield from _split(part, value[key], f"{what}[{key!r}]", exact)
    elif isinstance(space, spaces.Tuple):
        if not isinstance(value, tuple | list | np.ndarray) or len(value) != len(space):
            raise ValueError(f"Expected {what} to be a tuple of {len(space)}, but found {_brief(value)}.")
        for position, part in enumerate(space.spaces):
            yield from _split(part, value[position], f"{what}[{position}]", exact)
    else:
        yield value


def _join(space: Space, parts: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _join(part, parts) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_join(part, parts) for part in space.spaces)
    return next(parts)


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def space_like(state: Any) -> Space:
    """The widest space whose values are laid out like ``state``, for a task that declares none."""
    if isinstance(state, Mapping):
        return spaces.Dict([(key, space_like(part)) for key, part in state.items()])
    if isinstance(state, tuple) and not all(np.isscalar(part) and part != str(part) for part in state):
        return spaces.Tuple([space_like(part) for part in state])
    try:
        array = np.asarray(state)
    except ValueError:
        return spaces.Space()
    if array.dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, array.shape, array.dtype.type)
    if array.dtype.kind == "b":
        return spaces.Box(0, 1, array.shape, array.dtype.type)
    if array.dtype.kind in "iu":
        limits = np.iinfo(array.dtype)
        return spaces.Box(limits.min, limits.max, array.shape, array.dtype.type)
    return spaces.Space()
