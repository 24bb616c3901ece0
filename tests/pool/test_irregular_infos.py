"""Rollouts carry text, message lists and other irregular infos as the envs gave them."""

import enum

import numpy as np
import pytest

from deeprl_tasks import SnapshotError
from deeprl_tasks.normalizers import RescaleNormalizer, normalize
from deeprl_tasks.pool.caller.snapshots import codec, files
from tests.pool.conftest import on_transports
from tests.pool.envs import Counter, Scripted

KEYS = ["text", "messages", "tokens", "verdict", "turn"]


class Mood(enum.Enum):
    CALM = 1


class Chat(Counter):
    def reset(self, *, seed=None, options=None):
        self.turn = 0
        return super().reset(seed=seed, options=options)

    def step(self, action):
        *result, _ = super().step(action)
        self.turn += 1
        text = f"{self.np_random.integers(100)} é\0" * 3000 ** (self.turn == 2)  # too long for its row
        info = {"text": text, "messages": [{"role": "user", "content": text}] * self.turn, "turn": self.turn}
        info["tokens"] = np.arange(self.turn, dtype=np.int32)
        return *result, info | ({"verdict": ("won", 1)} if self.turn == 3 else {})


def zeros(states):
    return [0] * len(states)


def assert_same(found, expected):
    assert repr(found) == repr(expected)  # which also shows the types


@on_transports("inline", "python", "fork", "ray")
def test_a_rollout_has_what_the_steps_would_give(make_pool, open_pool):
    pool, twin = make_pool(Chat, 3, seed=0), open_pool(Chat, 3, seed=0, processes=0)
    pool.reset(), twin.reset()
    found = pool.rollout(zeros, 5, KEYS).infos
    infos = [twin.step([0] * 3)[3] for _ in range(5)]
    assert [(array.dtype, array.shape) for array in found.values()] == [(object, (5, 3))] * 4 + [
        (float, (5, 3))
    ]
    for key in KEYS[:4]:
        assert_same(found[key].tolist(), [[info.get(key) for info in each] for each in infos])
    assert found["verdict"][2, 0] == ("won", 1)


@on_transports("inline", "fork")
def test_the_form_follows_from_the_values_of_all_workers(make_pool):
    pool = make_pool(Scripted, 3)
    infos = [
        {"lives": True, "tokens": [1, 2], "late": 2**60 + 1, "pair": [1, 2], "mood": Mood.CALM, "none": []},
        {"lives": np.float32(2), "tokens": [3, 4], "late": [[1], [2, 3]]},
        {"lives": "many", "tokens": [5], "pair": np.array([3, 4], np.uint8)},
    ]
    for task, info in enumerate(infos):
        pool.set_attr("info", info, ids=task)
    pool.reset()
    found = pool.rollout(zeros, 2, list(infos[0])).infos
    for key in ("lives", "tokens", "late", "mood"):
        assert_same(found[key].tolist(), [[info.get(key) for info in infos]] * 2)
    assert_same(found["pair"], np.array([[[1, 2], [np.nan] * 2, [3, 4]]] * 2))
    assert found["none"].shape == (2, 3, 0)


def test_a_key_can_be_asked_for_as_objects_whatever_its_values(open_pool):
    pool = open_pool(Chat, 2, processes=0)
    pool.reset()
    found = pool.rollout(zeros, 1, {"tokens": object, "verdict": object, "turn": None}).infos
    assert_same(found["tokens"].tolist(), [[np.zeros(1, np.int32)] * 2])
    assert_same([found["verdict"].tolist(), found["turn"].tolist()], [[[None] * 2], [[1.0] * 2]])


@on_transports("fork")
def test_they_come_back_from_the_snapshot_of_an_open_collector(make_pool, open_pool):
    pool, other = make_pool(Chat, 3, seed=0), open_pool(Chat, 3, processes=0)
    pool.reset()
    with pool.collect(zeros, 4, ahead=2, info_keys=KEYS) as rollouts:
        next(rollouts)
        saved = pool.state_dict()
        expected = [next(rollouts).infos for _ in range(3)]
    other.load_state_dict(saved)
    assert_same([other.rollout(zeros, 4, KEYS).infos for _ in range(3)], expected)

    snapshot = files.unseal(saved, "")
    damaged = codec.decode(snapshot["undelivered"][0])
    damaged["rollout"]["infos"]["text"].pop()
    with pytest.raises(SnapshotError, match="an info for each step"):
        other.load_state_dict(files.seal(snapshot | {"undelivered": [codec.encode(damaged)]}))


def test_a_snapshot_refuses_what_it_could_not_give_back(open_pool):
    pool = open_pool(lambda: type("Moody", (Scripted,), {"info": {"mood": Mood.CALM}})(), 1, processes=0)
    pool.reset()
    with pool.collect(zeros, 2, info_keys="mood") as rollouts:
        next(rollouts)
        with pytest.raises(SnapshotError, match="holds a Mood"):
            pool.state_dict()
        assert next(rollouts).infos["mood"][0, 0] is Mood.CALM


def test_normalised_and_torch_pools_pass_them_on(open_pool):
    torch = pytest.importorskip("torch")
    from deeprl_tasks.adapters import to_torch

    pool, twin = (open_pool(Chat, 2, seed=0, processes=0) for _ in range(2))
    view = to_torch(normalize(pool, RescaleNormalizer(2)))
    view.reset(), twin.reset()
    with view.collect(zeros, 4, info_keys=KEYS) as rollouts:
        found, expected = next(rollouts).infos, twin.rollout(zeros, 4, KEYS).infos
    assert torch.equal(found.pop("turn"), torch.from_numpy(expected.pop("turn")))
    assert_same(found, expected)
