"""Values and spaces come back from the wire as they went in."""

import enum
from collections import OrderedDict

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from deeprl_tasks.tasks.gym.spaces import described, rebuilt
from deeprl_tasks.tasks.rpc import values

DTYPES = st.one_of(arrays.boolean_dtypes(), arrays.integer_dtypes(), arrays.floating_dtypes())
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
KEYS = st.text("ab") | st.integers() | st.tuples(st.integers(), st.booleans())
TREES = st.recursive(
    st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary(), ARRAYS)
    | DTYPES.flatmap(arrays.from_dtype),
    lambda items: st.lists(items) | st.lists(items).map(tuple) | st.dictionaries(KEYS, items),
    max_leaves=8,
)


def round_trip(value):
    return values.decode(values.encode(value))


def fingerprint(value):
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return dict, fingerprint(list(value.items()))
    return type(value), list(map(fingerprint, value)) if isinstance(value, list | tuple) else repr(value)


@given(TREES)
@settings(derandomize=True, deadline=None, database=None, max_examples=200)
def test_plain_data_keeps_its_types_and_bits(value):
    assert fingerprint(round_trip(value)) == fingerprint(value)


@given(st.binary(max_size=12))
@settings(derandomize=True, deadline=None, database=None)
def test_a_cut_message_is_a_value_error(data):
    with pytest.raises(ValueError, match="MessagePack"):
        values.decode(values.encode([data, np.zeros(2)])[:-1])


def test_other_objects_become_their_nearest_plain_form():
    level = enum.IntEnum("Level", "EASY").EASY
    sent = [OrderedDict(a=1), level, np.str_("a"), {1}, np.array([{}, None]), np.eye(2).T[::-1, 0], range(3)]
    assert data_equivalence(
        round_trip(sent), [{"a": 1}, 1, "a", {1}, [{}, None], np.array([0.0, 1]), "range(0, 3)"]
    )


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.float32([-np.inf, 0]), np.float32([1, np.inf])),
        spaces.Box(0, 2**63 - 2, (), np.int64),
        spaces.Box(0, 1, (2,), bool),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3]], np.int8, start=[[1, -1]]),
        spaces.MultiBinary((2, 3)),
        spaces.Text(4, min_length=0, charset="zya"),
        spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.Tuple([spaces.MultiBinary(2)]))]),
        spaces.Sequence(spaces.Box(0, 1), stack=True),
        spaces.Graph(spaces.Box(0, 1), spaces.Discrete(2)),
        spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1)]),
    ],
    ids=repr,
)
def test_a_space_comes_back_equal_and_samples_alike(space):
    copy = rebuilt(round_trip(described(space)))
    assert copy == space
    space.seed(0)
    copy.seed(0)
    assert fingerprint(round_trip(copy.sample())) == fingerprint(space.sample())
