"""Values come back from a file with their types, and a foreign or oversized file is refused harmlessly."""

import copy
import json
import random
import tracemalloc
import zlib
from collections import OrderedDict
from itertools import islice
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest

from deeprl_tasks import SnapshotError
from deeprl_tasks.pool.caller.snapshots import codec, files
from tests.released.cases import Drift, change_before_and_during_an_episode
from tests.tasks.state.copying import inline, play_pool, stored


@pytest.mark.parametrize(
    "value",
    [
        OrderedDict(b=1, a=2),
        Path("a/b"),
        PurePosixPath("a/b"),
        PureWindowsPath("C:/a"),
        np.str_(""),
        np.bytes_(b""),
        np.longlong(3),
        np.int64(3),
        np.ulonglong(3),
        np.longdouble(0.5),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_keeps_its_type(value, caplog):
    assert (type(stored(value)), stored(value)) == (type(value), value)
    assert not caplog.messages


@pytest.mark.parametrize(
    "generator",
    [
        random.Random(1),
        np.random.RandomState(1),
        np.random.RandomState(np.random.PCG64(1)),
        np.random.Generator(np.random.MT19937(1)),
    ],
)
def test_a_generator_keeps_its_type_and_its_place(generator):
    loaded = stored(generator)
    assert (type(loaded), loaded.random()) == (type(generator), generator.random())


class Metres(np.float64):
    pass


class Folder(PurePosixPath):
    pass


@pytest.mark.parametrize(("value", "kind"), [(Metres(2), np.float64), (Folder("a"), type(Path()))])
def test_a_value_that_cannot_keep_its_type_still_saves_with_a_warning(value, kind, caplog):
    assert type(stored([value])[0]) is kind
    assert f"{type(value).__name__} in the snapshot will load as a {kind.__name__}" in caplog.text


def test_a_value_that_contains_itself_is_refused_when_saving():
    loop = []
    loop.append(loop)
    with pytest.raises(codec.NotPlainData, match="contains itself"):
        codec.encode(loop)


def spoilt(tree):
    """Copies of ``tree``, each with one entry missing or replaced by something foreign."""
    yield from (None, -1, "text", [None], {7: "text"}, np.zeros((2, 2)))
    if isinstance(tree, dict | list):
        for key in list(tree) if isinstance(tree, dict) else range(min(len(tree), 1)):
            shorter = copy.copy(tree)
            del shorter[key]
            yield shorter
            for part in spoilt(tree[key]):
                changed = copy.copy(tree)
                changed[key] = part
                yield changed
    elif isinstance(tree, bytes):
        yield from map(codec.encode, spoilt(codec.decode(tree)))


@pytest.mark.parametrize("stride", [11, pytest.param(1, marks=pytest.mark.slow)])
def test_a_well_formed_foreign_file_loads_or_leaves_the_pool_as_it_was(tmp_path, stride):
    with inline(Drift, 2, log_dir=tmp_path, seed=0) as pool:
        pool.reset()
        change_before_and_during_an_episode(pool)
        saved = {**files.unseal(pool.state_dict(), ""), "normalizers": [[{}]]}
        play_pool(pool, 3)
        present = pool.state_dict()
        expected, refusals = play_pool(pool, 2), 0
        for tree in islice(spoilt(saved), 0, None, stride):
            pool.load_state_dict(present)
            try:
                pool.load_state_dict(files.seal(tree))
            except SnapshotError:
                refusals += 1
                assert play_pool(pool, 2) == expected
    assert refusals > 100 / stride


def state_dict_of(text, contents=b""):
    return {"version": 1, "data": zlib.compress(len(text).to_bytes(8, "little") + text + contents, 1)}


def many_lists(count):
    return json.dumps(["list", *[["list"]] * count]).encode()


def many_views(count, size):
    return json.dumps(["list", *[["bytes", 0, size]] * count]).encode()


BOMBS = {
    "zeros": lambda: state_dict_of(b"null", bytes(2**27)),
    "objects": lambda: state_dict_of(many_lists(500_000)),
    "objects in tasks": lambda: files.seal({"tasks": [codec.encode([[]] * 50_000)] * 10}),
    "the same bytes again": lambda: state_dict_of(many_views(200, 2**20), bytes(2**20)),
}


@pytest.mark.parametrize("kind", BOMBS)
def test_a_file_that_inflates_too_far_is_refused_in_bounded_memory(kind, monkeypatch, tmp_path):
    files.write(tmp_path / "bomb", BOMBS[kind]())
    monkeypatch.setenv(files.LIMIT_VARIABLE, "32")
    with inline("FrozenLake-v1") as pool:
        tracemalloc.start()
        try:
            with pytest.raises(SnapshotError, match=r"limit of 32 MiB|more bytes than it holds"):
                pool.load(tmp_path / "bomb")
            assert tracemalloc.get_traced_memory()[1] < 32 * 2**20
        finally:
            tracemalloc.stop()


def test_the_save_warns_of_the_limit_and_a_user_can_raise_it(monkeypatch, caplog):
    monkeypatch.setenv("DEEPRL_TASKS_MAX_SNAPSHOT_MIB", "1")
    with inline(Drift) as pool:
        pool.reset(options={"table": np.zeros(2**18)})
        state = pool.state_dict()
        assert "raise DEEPRL_TASKS_MAX_SNAPSHOT_MIB" in caplog.text
        with pytest.raises(SnapshotError, match="DEEPRL_TASKS_MAX_SNAPSHOT_MIB"):
            pool.load_state_dict(state)
        monkeypatch.setenv("DEEPRL_TASKS_MAX_SNAPSHOT_MIB", "8")
        pool.load_state_dict(state)
        monkeypatch.setenv("DEEPRL_TASKS_MAX_SNAPSHOT_MIB", "8G")
        with pytest.raises(ValueError, match="whole number"):
            pool.load_state_dict(state)
