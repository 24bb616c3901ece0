"""Infos as bytes: they come back with their types, and the usual ones need no message."""

import enum
import sys
from collections import OrderedDict

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from deeprl_tasks import ParallelizedTask
from deeprl_tasks.kernels.trial import fingerprint
from deeprl_tasks.pool.protocol import packed
from deeprl_tasks.pool.transports.channel import Channel
from tests.pool.conftest import on_transports


class Phase(enum.Enum):
    UP, DOWN = range(2)


class Level(enum.IntEnum):
    LOW, HIGH = range(2)


DTYPES = st.sampled_from(list(map(np.dtype, "?bhilBHILefdFD")))
PLAIN = st.recursive(
    st.one_of(
        st.none(),
        st.booleans(),
        st.integers(-(2**63), 2**63 - 1),
        st.floats(),
        st.text(max_size=9),
        st.sampled_from([*Phase, *Level]),
        DTYPES.flatmap(arrays.from_dtype),
        arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
    ),
    lambda parts: (
        st.lists(parts) | st.lists(parts).map(tuple) | st.dictionaries(st.text() | st.booleans(), parts)
    ),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(PLAIN)
def test_plain_data_is_packed_and_comes_back_in_bits_and_types(value):
    data = packed.pack({"value": value})
    assert data.startswith(b"{")
    for unpack in (packed.unpack, packed.unpack_in_python):
        assert fingerprint(unpack(data)) == fingerprint({"value": value})
        assert repr(unpack(data)) == repr({"value": value})


@pytest.mark.parametrize(
    "value",
    [
        2**64,
        "\ud800",
        b"bytes",
        {1},
        OrderedDict(a=1),
        np.eye(3).T,
        np.ones(2, ">f4"),
        np.str_("a"),
        "a" * 70_000,
    ],
    ids=lambda value: type(value).__name__,
)
def test_anything_else_is_pickled(value):
    assert repr(packed.unpack(packed.pack({"value": value}))) == repr({"value": value})


def test_a_value_that_holds_itself_comes_back():
    info = {}
    info["self"] = info
    found = packed.unpack(packed.pack(info))
    assert found["self"] is found


def test_a_value_that_was_cut_short_is_an_error():
    data = packed.pack({"a": [np.ones(2), "text", np.float32(1), 1.0, 2]})
    for size in range(1, len(data)):
        with pytest.raises(ValueError, match="cut short"):
            packed.unpack(data[:size])


class Talker(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {"said": "a" * getattr(self, "size", 1)}

    def step(self, action):
        self.size = 20_000 if action else 5
        info = {"said": "b" * self.size, "phase": Phase.UP, "parts": {"mask": np.ones(9, bool)}}
        return 1, 0.0, True, False, info


def test_text_enums_nested_dicts_and_ends_need_no_message(open_pool, monkeypatch):
    pool = open_pool(Talker, 2, processes=1)
    pool.reset()
    with monkeypatch.context() as patch:
        patch.delattr(Channel, "receive")
        info = pool.step([0, 0])[3][1]
    assert (info["said"], info["phase"], info["reset_info"]) == ("bbbbb", Phase.UP, {"said": "aaaaa"})


@on_transports("inline", "pipes", "python")
def test_infos_too_long_for_their_row_arrive_too(make_pool):
    pool = make_pool(Talker, 3)
    pool.reset()
    steps = [(actions, pool.step(actions)[3]) for actions in ([0, 1, 0], [1, 0, 1], [0, 0, 0])]
    for actions, infos in steps:
        sizes = [20_000 if action else 5 for action in actions]
        assert [len(info["said"]) for info in infos] == sizes
        assert [len(info["reset_info"]["said"]) for info in infos] == sizes


def test_a_new_pool_gives_the_members_of_an_enum_that_was_defined_anew(monkeypatch):
    class Reports(gymnasium.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"phase": sys.modules[__name__].Reloaded.EARLY}

    for _ in range(2):
        kind = enum.Enum("Reloaded", ["EARLY"], module=__name__)
        monkeypatch.setattr(sys.modules[__name__], "Reloaded", kind, raising=False)
        with ParallelizedTask(lambda: Reports(gymnasium.make("CartPole-v1")), 1, processes=0) as tasks:
            tasks.reset()
            assert tasks.step([0])[3][0]["phase"] is kind.EARLY


@pytest.mark.parametrize("read", [packed.unpack, packed.unpack_in_python])
@pytest.mark.parametrize("kind", [np.int32, np.int64, np.longlong, np.uint32])
def test_a_number_keeps_its_size_if_it_was_a_c_long_on_another_system(read, kind):
    data = bytearray(packed.pack(kind(7)))
    assert type(read(bytes(data))) is kind
    data[1] = np.dtype("l" if np.issubdtype(kind, np.signedinteger) else "L").num
    assert (read(bytes(data)), read(bytes(data)).dtype) == (7, np.dtype(kind))
