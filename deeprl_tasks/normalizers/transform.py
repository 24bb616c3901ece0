"""A choice of normalisers, fitted to a space: it maps whole states, however they are nested."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike, NDArray

from deeprl_tasks.normalizers.base import Normalizer, Stage
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.tasks.gym import masks
from deeprl_tasks.tasks.gym.spaces import Space

#: A normaliser or a function on batches; a list to apply in turn; a dict of choices by key; or None.
Choice: TypeAlias = Callable[[Any], Any] | Sequence[Any] | Mapping[Any, Any] | None

Mapper: TypeAlias = Callable[[Any], Any]
#: Which values are there, along the axes in front of them. None means all.
Present: TypeAlias = NDArray[np.bool_] | None

DESIRED_GOAL, ACHIEVED_GOAL = "desired_goal", "achieved_goal"


@dataclass(frozen=True)
class Bound:
    """A function on values of the space ``raw``, with any axes in front, and the ``space`` of its results."""

    map: Mapper
    raw: Space
    space: Space

    def __call__(self, values: Any, present: Present = None) -> Any:
        """Zeros that are not ``present`` are not learnt from, and stay zeros."""
        if present is None or np.count_nonzero(present) == present.size:  # which is faster than `all`
            return self.map(values)
        layout = self._layout
        leaves = list(zip(layout.leaves, layout.split(values, "the states"), strict=True))
        # An env may pay an absent agent, and a task that awaits its reset still shows the last states.
        for leaf, part in leaves:
            if not leaf.loose:
                present = present | np.asarray(part).any(tuple(range(present.ndim, np.ndim(part))))
        # Values of no fixed size pass through every mapper unchanged.
        chosen = [part if leaf.loose else np.asarray(part)[present] for leaf, part in leaves]
        mapped = zip(layout.leaves, layout.split(self.map(layout.join(chosen)), "the states"), strict=True)
        return layout.join([rows if leaf.loose else _among_zeros(rows, present) for leaf, rows in mapped])

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self.raw)


def _among_zeros(rows: NDArray[Any], present: NDArray[np.bool_]) -> NDArray[Any]:
    whole = np.zeros(np.shape(present) + rows.shape[1:], rows.dtype)
    whole[present] = rows
    return whole[()]


class _Function(Normalizer):
    """A plain function on batches, as a normaliser."""

    def __init__(self, function: Mapper) -> None:
        self._function = function

    def __call__(self, values: ArrayLike) -> Any:
        return self._function(values)


def checked_choice(name: str, choice: Choice) -> Any:
    """``choice`` as a list of normalisers, or a dict of such."""
    if isinstance(choice, Mapping):
        return {key: checked_choice(f"{name}[{key!r}]", part) for key, part in choice.items()}
    listed: Any = [] if choice is None else choice if isinstance(choice, list | tuple) else [choice]
    for each in listed:
        if isinstance(each, type) or not callable(each):
            raise TypeError(
                f"{name} must be a normaliser, such as MinMaxNormalizer(), a function, or a list or dict of "
                f"these, but is {choice!r}."
            )
    return [each if isinstance(each, Normalizer) else _Function(each) for each in listed]


def normalizers_in(choice: Any) -> list[Normalizer]:
    if isinstance(choice, dict):
        return [each for part in choice.values() for each in normalizers_in(part)]
    return list(choice)


@contextmanager
def frozen(normalizers: Sequence[Normalizer]) -> Iterator[None]:
    learning = [each for each in normalizers if not each.read_only]

    def thaw() -> None:
        for each in learning:
            each.unset_read_only()

    try:
        for each in learning:
            each.set_read_only()
        yield
        thaw()
    except BaseException:  # which may be a Ctrl-C in the middle of either loop
        thaw()
        raise


def bind(space: Space, choice: Any, path: str = "") -> Bound:
    """Fit a checked ``choice`` to ``space``. ``path`` tells the normalisers which part of a state that is."""
    if not choice:
        return Bound(_unchanged, space, space)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return _joined(space, bind_parts(space, by_key(space, choice), path))
    if isinstance(choice, dict):
        raise ValueError(f"Normalisers were given for the keys {list(choice)}, but {space} has no keys.")
    stages: list[Stage] = []
    result = space
    for normalizer in choice:
        stage, result = normalizer._bind(result, path)  # noqa: SLF001 (private to this package)
        stages.append(stage)
    shape, dtype, new_shape = space.shape or (), space.dtype, result.shape or ()
    is_discrete = isinstance(result, spaces.Discrete)

    def apply(values: Any) -> Any:
        array = np.asarray(values, dtype)
        batch = array.reshape((-1, *shape))
        for stage in stages:
            batch = stage(batch)
        array = np.asarray(batch).reshape(array.shape[: array.ndim - len(shape)] + new_shape)
        return array[()] if is_discrete else array

    return Bound(apply, space, result)


def bind_parts(
    space: Space, chosen: Mapping[Any, Any], path: str = "", bind: Callable[..., Bound] = bind
) -> dict[Any, Bound]:
    return {key: bind(part, chosen.get(key), f"{path}[{key!r}]") for key, part in _parts(space).items()}


def bind_states(space: Space, states: Any, path: str = "", *, goals: Any) -> Bound:
    """Like ``bind``, but the goals in a Dict are left to ``goals``, which keeps both on one scale."""
    if not (isinstance(space, spaces.Dict) and DESIRED_GOAL in space.spaces):
        return bind(space, states, path)
    keys = [key for key in (DESIRED_GOAL, ACHIEVED_GOAL) if key in space.spaces]
    chosen = by_key(space, states, spared=keys)
    if goals and any(chosen.get(key) for key in keys):
        raise ValueError(f"Both states= and goals= have a normaliser for {keys}. Keep one of them.")
    parts = bind_parts(space, chosen, path)
    if not goals:
        return _joined(space, parts)
    goal, normalizers = bind(space[DESIRED_GOAL], goals, path), normalizers_in(goals)
    keys = [key for key in keys if space[key].shape == goal.raw.shape]
    rest = _joined(space, parts | dict.fromkeys(keys, replace(goal, map=_unchanged)))

    def apply(values: Any) -> Any:
        # Both are learnt from before either is mapped, so that equal goals stay equal.
        for key in keys:
            goal(values[key])
        with frozen(normalizers):
            return rest(values) | {key: goal(values[key]) for key in keys}

    return replace(rest, map=apply)


def _unchanged(values: Any) -> Any:
    return values


def _parts(space: Any) -> dict[Any, Space]:
    return dict(space.spaces if isinstance(space, spaces.Dict) else enumerate(space.spaces))


def by_key(space: Any, choice: Any, spared: Sequence[str] = ()) -> dict[Any, Any]:
    """The choice for each part. A choice for the whole goes to each Box, so masks and labels are kept."""
    parts = _parts(space)
    if isinstance(choice, dict):
        if unknown := [key for key in choice if key not in parts]:
            raise ValueError(f"Expected normalisers for keys among {list(parts)}, but found {unknown}.")
        return choice
    chosen = {
        key: choice for key, part in parts.items() if key not in (*spared, masks.KEY) and _has_box(part)
    }
    if choice and not chosen:
        raise ValueError(
            f"{space} has no Box to normalise, goals and masks aside. Choose its parts with a dict."
        )
    return chosen


def _has_box(space: Space) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return any(_has_box(part) for key, part in _parts(space).items() if key != masks.KEY)
    return isinstance(space, spaces.Box)


def _joined(space: Space, parts: dict[Any, Bound]) -> Bound:
    mappers = [(key, part.map) for key, part in parts.items()]
    if isinstance(space, spaces.Tuple):
        joined: Space = spaces.Tuple([part.space for part in parts.values()])
        return Bound(lambda values: tuple(mapper(values[key]) for key, mapper in mappers), space, joined)
    joined = spaces.Dict([(key, part.space) for key, part in parts.items()])
    return Bound(lambda values: {key: mapper(values[key]) for key, mapper in mappers}, space, joined)
