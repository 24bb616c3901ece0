"""A choice of normalisers, fitted to a space: it maps whole states, however they are nested."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from deeprl_tasks.normalizers.base import Normalizer, Stage
from deeprl_tasks.tasks.gym import masks
from deeprl_tasks.tasks.gym.spaces import Space

#: A normaliser or a function on batches; a list to apply in turn; a dict of choices by key; or None.
Choice: TypeAlias = Callable[[Any], Any] | Sequence[Any] | Mapping[Any, Any] | None

Mapper: TypeAlias = Callable[[Any], Any]

DESIRED_GOAL, ACHIEVED_GOAL = "desired_goal", "achieved_goal"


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


def bind_states(space: Space, states: Any, goals: Any, path: str = "") -> tuple[Mapper, Space]:
    """Like ``bind``, but the goals in a Dict are left to ``goals``, which keeps both on one scale."""
    if not (isinstance(space, spaces.Dict) and DESIRED_GOAL in space.spaces):
        return bind(space, states, path)
    keys = [key for key in (DESIRED_GOAL, ACHIEVED_GOAL) if key in space.spaces]
    chosen = by_key(space, states, spared=keys)
    if goals and any(chosen.get(key) for key in keys):
        raise ValueError(f"Both states= and goals= have a normaliser for {keys}. Keep one of them.")
    bound = {key: bind(part, chosen.get(key), f"{path}[{key!r}]") for key, part in space.items()}
    if not goals:
        return _joined(space, bound)
    map_goal, goal_space = bind(space[DESIRED_GOAL], goals, path)
    keys = [key for key in keys if space[key].shape == space[DESIRED_GOAL].shape]
    map_rest, result = _joined(space, bound | dict.fromkeys(keys, (_unchanged, goal_space)))
    normalizers = normalizers_in(goals)

    def apply(values: Any) -> Any:
        # Both are learnt from before either is mapped, so that equal goals stay equal.
        for key in keys:
            map_goal(values[key])
        with frozen(normalizers):
            return map_rest(values) | {key: map_goal(values[key]) for key in keys}

    return apply, result


def bind(space: Space, choice: Any, path: str = "") -> tuple[Mapper, Space]:
    """A function on values of ``space``, with any axes in front, and the space of its results."""
    if not choice:
        return _unchanged, space
    if isinstance(space, spaces.Dict | spaces.Tuple):
        chosen = by_key(space, choice)
        return _joined(
            space,
            {key: bind(part, chosen.get(key), f"{path}[{key!r}]") for key, part in _parts(space).items()},
        )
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

    return apply, result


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


def _joined(space: Space, bound: dict[Any, tuple[Mapper, Space]]) -> tuple[Mapper, Space]:
    mappers = [(key, mapper) for key, (mapper, _) in bound.items()]
    if isinstance(space, spaces.Tuple):
        joined: Space = spaces.Tuple([part for _, part in bound.values()])
        return lambda values: tuple(mapper(values[key]) for key, mapper in mappers), joined
    joined = spaces.Dict([(key, part) for key, (_, part) in bound.items()])
    return lambda values: {key: mapper(values[key]) for key, mapper in mappers}, joined
