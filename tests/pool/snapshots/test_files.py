import pickle
import random
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

from deeprl_tasks import SnapshotError
from deeprl_tasks.pool.caller.snapshots import codec
from tests.pool.snapshots.test_exact import inline

HERE = Path(__file__).parent

_arrays = numpy_st.arrays(
    st.sampled_from(["?", "u1", ">i4", "f2", "f8", "U3"]),
    numpy_st.array_shapes(min_dims=0, min_side=0, max_side=3),
)
_keys = st.none() | st.integers() | st.text(max_size=4) | st.binary(max_size=4)
_trees = st.recursive(
    _keys | st.booleans() | st.floats(allow_nan=False) | _arrays | st.builds(np.float32, st.integers(0, 9)),
    lambda parts: (
        st.lists(parts, max_size=3)
        | st.tuples(parts, parts)
        | st.dictionaries(_keys, parts, max_size=3)
        | st.builds(deque, st.lists(parts, max_size=2), st.just(4))
    ),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(_trees)
def test_data_comes_back_with_its_types(tree):
    with np.printoptions(floatmode="unique"):
        assert repr(codec.decode(codec.encode(tree))) == repr(tree)


@pytest.mark.parametrize(
    ("name", "task", "expected"),
    [
        (
            "cartpole",
            "CartPole-v1",
            [
                [-0.04143915, -0.00022078, 0.04108729, -0.01977758],
                [-0.06383901, -1.33591628, 0.0810442, 2.03146005],
            ],
        ),
        ("lake", "FrozenLake-v1", [0, 4]),
    ],
)
def test_files_of_version_1_still_load(name, task, expected):
    with inline(task) as pool:
        pool.load(HERE / f"version-1-{name}.snapshot")
        for _ in range(30):
            states, *_ = pool.step([1, 0])
    np.testing.assert_allclose(states, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:10], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:], "damaged"),
        (lambda data: pickle.dumps({"version": 1}), "not a pool's snapshot"),
        (lambda data: data[:22] + b"\x04" + data[23:], "version 4.*upgrade"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(spoil, cause, tmp_path):
    path = tmp_path / "bad.snapshot"
    path.write_bytes(spoil((HERE / "version-1-cartpole.snapshot").read_bytes()))
    with inline("CartPole-v1", kernels=False) as pool:
        with pytest.raises(SnapshotError, match=f"bad.snapshot.*{cause}"):
            pool.load(path)
        assert pool.reset().shape == (2, 4)


@pytest.mark.parametrize("state", [None, {"model": 1}, {"version": 1, "data": "text"}])
def test_something_else_than_a_state_dict_is_refused(state):
    with inline("FrozenLake-v1") as pool, pytest.raises(SnapshotError, match="state_dict"):
        pool.load_state_dict(state)


_SAVING_FOR_EVER = """
import sys, numpy
from deeprl_tasks import ParallelizedTask
pool = ParallelizedTask("FrozenLake-v1", 2, processes=0)
pool.reset()
state = pool.state_dict()
pool.state_dict = lambda: state  # so that nearly all the time goes into writing
pool.save(sys.argv[1])
print(flush=True)
while True:
    pool.save(sys.argv[1])
"""


def test_a_kill_in_mid_save_leaves_a_whole_file(tmp_path):
    path, chance = tmp_path / "new folder" / "pool.snapshot", random.Random(0)
    with inline("FrozenLake-v1") as pool:
        for _ in range(5):
            with subprocess.Popen(
                [sys.executable, "-c", _SAVING_FOR_EVER, path], stdout=subprocess.PIPE
            ) as saver:
                saver.stdout.readline()
                time.sleep(chance.uniform(0, 0.03))
                saver.kill()
            assert pool.load(path).shape == (2,)
