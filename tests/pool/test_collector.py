"""``collect`` gives the rollouts that ``rollout`` would, each with the policy of ``ahead`` calls before."""

import copy
import enum
import gc
import threading
import time
from collections import namedtuple

import numpy as np
import psutil
import pytest
from gymnasium import spaces

from deeprl_tasks import (
    Actor,
    NotReady,
    ParallelizedTask,
    PolicyOutput,
    SnapshotError,
    TaskError,
    load_results,
)
from deeprl_tasks.normalizers import RescaleNormalizer, normalize
from deeprl_tasks.pool.caller.snapshots import codec, files
from deeprl_tasks.pool.protocol import shared_memory as memory
from tests.pool.conftest import on_transports
from tests.pool.envs import Counter, Sampler, Scripted, Walk
from tests.pool.reliability.watching import wait_until
from tests.pool.test_actors import fields

Memory = namedtuple("Memory", "total")


class Learner(Actor):
    """Plays ``Walk`` by its weights, its memory and its generator."""

    def __init__(self):
        self.weights, self.version, self.generator = np.ones(3), 0, np.random.default_rng()

    def start(self, observation_space, action_space):
        return Memory(0.0)

    def act(self, seen, memory):
        total = memory.total + seen.states @ self.weights + self.generator.normal(size=len(seen.ids))
        extras = {"version": np.full(len(total), self.version), "total": total}
        return PolicyOutput(np.sign(total).astype(int), extras), Memory(total)

    def learn(self, rollout):
        self.weights += np.cos(rollout.states).mean((0, 1))
        self.version += 1


def train(rollouts, learner, count, pause=0.0):
    found = []
    for _ in range(count):
        found.append(fields(rollout := next(rollouts)))
        learner.learn(rollout)
        time.sleep(pause)
    return found


def zeros(states):
    return np.zeros(len(states), int)


@on_transports("inline", "pipes", "python", "ray")
@pytest.mark.parametrize("ahead", [0, 1, 3])
@pytest.mark.sweep
def test_each_rollout_is_played_with_the_policy_of_ahead_calls_before(make_pool, ahead):
    pool, runs = make_pool(Walk, 4), []
    for pause in (0, 0.03):
        pool.reset(seed=0)
        with pool.collect(learner := Learner(), 7, ahead=ahead, info_keys=["steps"]) as rollouts:
            runs.append(train(rollouts, learner, 7, pause))
    assert [each["extras"]["version"].max() for each in runs[0]] == [max(0, k - ahead) for k in range(7)]

    pool.reset(seed=0)
    versions, expected = [Learner()], []
    for place in range(7):
        rollout = pool.rollout(versions[max(0, place - ahead)], 7, ["steps"])
        expected.append(fields(rollout))
        versions.append(Learner())
        versions[-1].weights, versions[-1].version = versions[-2].weights.copy(), place
        versions[-1].learn(rollout)
    np.testing.assert_equal(runs, [expected, expected])


class Noting(Counter):
    """Writes a byte to a file at each step."""

    path = None

    def step(self, action):
        with open(self.path, "ab") as file:
            file.write(b".")
        return super().step(action)


@on_transports("pipes", "python", "ray")
@pytest.mark.parametrize("ahead", [1, 3])
def test_the_workers_play_ahead_rollouts_while_the_caller_is_away(make_pool, tmp_path, ahead):
    pool, steps = make_pool(Noting, 2, log_dir=tmp_path), tmp_path / "steps"
    pool.set_attr("path", steps)
    pool.reset()
    with pool.collect(zeros, 6, ahead=ahead) as rollouts:
        for delivered in (1, 2):
            next(rollouts)
            wait_until(lambda count=delivered: steps.stat().st_size >= 12 * (count + ahead))
            assert len(pool.episode_results()) == len(load_results(tmp_path)) == 4 * delivered
        pool.state_dict()
        assert steps.stat().st_size == 12 * (2 + ahead)
    pool.reset()
    assert len(pool.episode_results()) == len(load_results(tmp_path)) == 8


@on_transports("inline", "pipes", "ray")
@pytest.mark.parametrize(("ahead", "copy"), [(1, True), (2, False)])
@pytest.mark.sweep
def test_a_checkpoint_resumes_to_the_same_stream(make_pool, tmp_path, ahead, copy):
    def opened():
        return make_pool(Walk, 4, tmp_path, seed=0, copy=copy, info_keywords=["steps"])

    def rest(rollouts, learner):
        return [
            codec.encode(each | {"memory": each["memory"].total})
            for _ in range(4)
            for each in train(rollouts, learner, 1)
        ]

    pool, learner = opened(), Learner()
    pool.reset()
    with pool.collect(learner, 9, ahead=ahead, info_keys=["position"]) as rollouts:
        train(rollouts, learner, 3)
        saved, weights = pool.state_dict(), learner.weights.copy()
        expected = rest(rollouts, learner)
    results = pool.episode_results()
    pool.close()

    pool, learner.weights, learner.version = opened(), weights, 3
    pool.load_state_dict(saved)
    pool.load_state_dict(pool.state_dict())
    with pool.collect(learner, 9, ahead=ahead, info_keys=["position"]) as rollouts:
        assert rest(rollouts, learner) == expected
    for found in (pool.episode_results(), load_results(tmp_path)):
        np.testing.assert_equal((found.lengths, found.columns), (results.lengths, results.columns))


@pytest.fixture
def stored(open_pool):
    """A pool that has loaded two undelivered rollouts of two steps, and the snapshot."""
    pool = open_pool(lambda: Counter(100), 2, processes=0)
    pool.reset()
    with pool.collect(zeros, 2, ahead=2) as rollouts:
        next(rollouts)
        saved = pool.state_dict()
    pool.load_state_dict(saved)
    return pool, saved


def test_stored_rollouts_come_before_any_step(stored):
    pool, _ = stored
    for arguments in [(3,), (2, ["lives"])]:
        with pytest.raises(ValueError, match="reset"):
            pool.rollout(zeros, *arguments)
    for first_step in (2, 4):
        with pytest.raises(NotReady, match="collect"):
            pool.step([0, 0])
        assert pool.rollout(zeros, 2).states[0, 0, 1] == first_step
    assert pool.step([0, 0])[0][0, 1] == 7


def test_a_reset_drops_stored_rollouts_and_says_so(stored, caplog):
    pool, _ = stored
    pool.reset(0)
    assert "dropped" in caplog.text
    assert pool.rollout(zeros, 3).states[0, :, 1].tolist() == [0, 6]


def test_a_damaged_stored_rollout_is_refused(stored):
    pool, saved = stored
    for damage in ({"episodes": [{"r": 1.0, "l": 1, "task": 9}]}, {"rewards": None}):
        tree = files.unseal(saved, "")
        record = codec.decode(tree["undelivered"][0])
        record["rollout"] |= damage
        with pytest.raises(SnapshotError, match="undelivered"):
            pool.load_state_dict(files.seal(tree | {"undelivered": [codec.encode(record)]}))
    assert pool.rollout(zeros, 2).states[0, 0, 1] == 2


@on_transports("fork")
def test_stored_rollouts_keep_nested_states_and_text(make_pool):
    space = spaces.Dict(number=spaces.Discrete(4), word=spaces.Text(4))
    pool = make_pool(lambda: Sampler(space, space), 3, seed=0)
    pool.reset()
    with pool.collect(lambda states: states, 5) as rollouts:
        next(rollouts)
        saved, expected = pool.state_dict(), fields(next(rollouts))
    pool.load_state_dict(saved)
    np.testing.assert_equal(fields(pool.rollout(lambda states: states, 5)), expected)


@pytest.mark.parametrize("ahead", [0, 1, 3])
def test_in_this_process_a_policy_that_cannot_be_pickled_plays_itself_with_the_same_lag(ahead):
    class Device:
        def __init__(self):
            self.handle, self.version, self.seen = threading.Lock(), 0, []

        def __call__(self, states):
            self.seen.append(states[0, 1])
            return PolicyOutput(zeros(states), {"version": np.full(len(states), self.version)})

    device, versions = Device(), []
    with normalize(ParallelizedTask(lambda: Counter(100), 2, processes=0), RescaleNormalizer(-1)) as pool:
        pool.reset()
        with pool.collect(device, 2, ahead=ahead) as rollouts:
            for device.version in range(6):
                versions.append(set(next(rollouts).extras["version"].flat))
    assert versions == [{max(0, number - ahead)} for number in range(6)]
    assert device.seen == [-step for step in range(2 * (6 + ahead))]


class Course(Counter):
    """Shows its level in its rewards."""

    level = 0

    def promote(self, level):
        self.level = level
        return level

    def step(self, action):
        state, _, *rest = super().step(action)
        return state, self.level, *rest


@on_transports("inline", "pipes", "ray")
@pytest.mark.parametrize("ahead", [0, 1, 3])
def test_a_curriculum_takes_effect_with_the_next_rollout_that_is_ordered(make_pool, ahead):
    pool, levels = make_pool(lambda: Course(100), 2), []
    pool.reset()
    with pool.collect(zeros, 2, ahead=ahead) as rollouts:
        for update in range(1, 7):
            rollout = next(rollouts)
            assert rollout.states[0, 0, 1] == 2 * (update - 1)
            levels.append(set(rollout.rewards.flat))
            if update % 2:
                pool.set_attr("level", update)
            else:
                assert pool.call("promote", update) == pool.get_attr("level") == [update] * 2
            with pytest.raises(TaskError, match="lacking"):
                pool.call("lacking")
    assert levels == [{max(0, number - ahead)} for number in range(6)]


@on_transports("inline", "pipes")
def test_options_that_are_set_during_a_stream_reach_the_resets_of_a_fixed_rollout(make_pool):
    class Offset(Counter):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)[0] + (options or {}).get("offset", 0), {}

    pool = make_pool(lambda: Offset(2), 2)
    pool.reset()
    with pool.collect(zeros, 2) as rollouts:
        first = next(rollouts).next_states
        pool.set_options({"offset": 5})
        assert [(next(rollouts).next_states - first).max() for _ in range(2)] == [0, 5]
        with pytest.raises(NotReady, match="collector"):
            pool.autoreset = False


@on_transports("inline", "pipes", "ray")
def test_other_calls_are_refused_during_a_stream_which_then_goes_on(make_pool):
    pool = make_pool(lambda: Counter(100), 2)
    pool.reset()
    saved, captured = pool.state_dict(), pool.capture()
    with pool.collect(zeros, 2) as rollouts:
        for first_step in (0, 2):
            for name, *arguments in [
                *(["step", [0, 0]], ["send", [0, 0]], ["recv"], ["reset"], ["latest_states"]),
                *(["capture"], ["restore", captured], ["clone", 0], ["load_state_dict", saved]),
                *(["rollout", zeros, 1], ["collect", zeros, 1]),
            ]:
                with pytest.raises(NotReady, match="collector"):
                    getattr(pool, name)(*arguments)
            assert next(rollouts).states[0, 0, 1] == first_step
    with pytest.raises(NotReady, match="closed"):
        next(rollouts)
    with pytest.raises(NotReady, match="reset"):
        pool.step([0, 0])
    pool.load_state_dict(saved)
    assert pool.step([0, 0])[0][0, 1] == 1


@on_transports("inline", "fork")
def test_a_collector_that_drops_nothing_leaves_the_pool_ready(make_pool):
    pool = make_pool(lambda: Counter(100), 2)
    pool.reset()
    pool.collect(zeros, 5).close()
    for _ in pool.collect(zeros, 5, ahead=0):
        break
    assert pool.step([0, 0])[0][0, 1] == 6


@on_transports("pipes")
def test_what_follows_a_dropped_rollout_does_not_depend_on_how_far_it_got(make_pool):
    pool, states = make_pool(Walk, 4), []
    for wait in (lambda: None, pool.state_dict):
        pool.reset(seed=0)
        with pool.collect(zeros, 300, ahead=3) as rollouts:
            next(rollouts)
            wait()
        states.append(pool.reset())
    np.testing.assert_equal(*states)


@on_transports("pipes", "python", "ray")
def test_leaving_stops_an_endless_rollout_and_keeps_the_workers(make_pool, transport, monkeypatch):
    def dawdle(states):
        time.sleep(pause)
        return zeros(states)

    monkeypatch.setattr("deeprl_tasks.pool.transports.base._ABANDON_SECONDS", 60.0)
    pool = make_pool(Counter, 2)
    pool.reset()
    pids, threads, opened = pool.pids, set(threading.enumerate()), []
    for _ in range(3):
        with pool.collect(dawdle, 2000, ahead=1) as rollouts:
            pause = 0
            next(rollouts)
            pause = 0.1
            next(rollouts)
        assert pool.reset()[:, 1].tolist() == [0, 0]
        opened.append([psutil.Process(pid).num_fds() for pid in (None, *pids)])
    assert pool.pids == pids
    # Not equality: what earlier tests left may go away meanwhile.
    assert transport == "ray" or (
        set(threading.enumerate()) <= threads and np.less_equal(opened[2], opened[1]).all()
    )


@on_transports("pipes")
def test_closing_the_pool_or_forgetting_the_collector_ends_the_stream(make_pool):
    pool, threads = make_pool(Counter, 2), set(threading.enumerate())
    pool.reset()
    next(pool.collect(zeros, 2000, ahead=4))
    gc.collect()
    pool.reset()
    next(rollouts := pool.collect(zeros, 2000, ahead=4))
    pool.close()
    assert set(threading.enumerate()) <= threads
    with pytest.raises(NotReady):
        next(rollouts)


@on_transports("pipes")
@pytest.mark.parametrize("copy", [True, False])
def test_memory_is_that_of_ahead_plus_one_rollouts_and_policies(make_pool, copy):
    frames = spaces.Box(0, 255, (64, 64), np.uint8)
    pool, weights = make_pool(lambda: Sampler(frames, spaces.Discrete(2)), 4, copy=copy), np.zeros(2**17)
    pool.reset()
    transport = pool._scheduler.transport
    links = [transport.connection(share).channel for share in transport.shares]
    at_start = sum(link.traffic for link in links)
    with pool.collect(
        lambda states: PolicyOutput(zeros(states), {"w": weights[-2:]}), 16, ahead=2
    ) as rollouts:
        last = next(rollouts).next_states
        for place in range(1, 9):
            weights[:] = place
            rollout = next(rollouts)
            pool.state_dict()  # the rollouts that follow are written now, and must leave this one alone
            np.testing.assert_equal(rollout.states[0], last)
            assert (rollout.extras["w"] == max(0, place - 2)).all()
            shared = np.frombuffer(transport.site.rollouts.open(1), np.uint8)
            assert np.shares_memory(rollout.states, shared) != copy
            last = rollout.next_states
    assert len(shared) == 3 * rollout.states.nbytes
    assert len(transport.site.weights.open(1)) <= 3 * weights.nbytes
    assert sum(link.traffic for link in links) - at_start < 2 * weights.nbytes


@on_transports("pipes", "ray")
def test_a_policys_code_is_sent_again_only_when_it_changes(make_pool, monkeypatch):
    pool, learner, codes = make_pool(Walk, 2), Learner(), []
    kind = type(pool._scheduler.transport.connection(range(1)))
    pool.reset()
    send = kind.send
    monkeypatch.delattr(Memory, "__slotnames__", raising=False)  # a cache that the first copy leaves
    with monkeypatch.context() as patch, pool.collect(learner, 2, ahead=0) as rollouts:
        patch.setattr(kind, "send", lambda *given: (codes.append(given[1].policy.code), send(*given)))
        for version in (0, 0, 0, 1, 1):
            learner.weights, learner.version = np.random.rand(6)[::2], version
            assert next(rollouts).extras["version"].max() == version
            copy.copy(Memory(0))
    assert list(map(bool, codes[::2])) == [True, False, False, True, False]


@on_transports("inline", "pipes", "ray")
def test_what_a_policy_writes_into_its_weights_is_gone_after_each_rollout(make_pool, monkeypatch):
    pool, weights = make_pool(Counter, 2), np.zeros(2**14)

    def policy(states):
        weights[:] += 1
        return PolicyOutput(zeros(states), {"count": weights[: len(states)]})

    pool.reset()
    for _ in range(2):
        with pool.collect(policy, 3) as rollouts:
            assert [next(rollouts).extras["count"].max() for _ in range(4)] == [3] * 4
        pool.reset()
        monkeypatch.setattr(memory, "_available_bytes", lambda: 0)  # from now on, they take the pipe
        weights = np.zeros(2**16)


@on_transports("fork")
def test_bad_arguments_and_a_policy_that_cannot_be_sent_spoil_nothing(make_pool):
    pool, learner = make_pool(Walk, 2), Learner()
    with pytest.raises(NotReady, match="reset"):
        pool.collect(learner, 2)
    pool.reset()
    for arguments in (
        {"ahead": -1},
        {"ahead": 0.5},
        {"info_keys": [1]},
        {"info_keys": None},
        {"info_keys": {"a": str}},
    ):
        with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
            pool.collect(learner, 2, **arguments)
    with pool.collect(learner, 2) as rollouts:
        first, learner.lock = next(rollouts), threading.Lock()
        with pytest.raises(TypeError, match="Cannot send"):
            next(rollouts)
        del learner.lock
        np.testing.assert_equal(next(rollouts).states[0], first.next_states)


@on_transports("inline", "pipes", "python", "ray")
@pytest.mark.parametrize(
    ("task", "keys"), [(Walk, ["steps", "position", "absent"]), ("HalfCheetah-v5", ["x_velocity"])]
)
def test_info_keys_give_the_numbers_of_each_steps_infos(make_pool, open_pool, task, keys):
    pool, twin = make_pool(task, 3, seed=0), open_pool(task, 3, seed=0, processes=0, kernels=False)
    action = np.zeros(pool.action_space.shape, pool.action_space.dtype)
    pool.reset(), twin.reset()
    found = pool.rollout(lambda states: [action] * len(states), 12, info_keys=keys).infos
    infos = [twin.step([action] * 3)[3] for _ in range(12)]
    assert list(found) == keys
    for key in keys:
        gap = np.full(found[key].shape[2:], np.nan)
        np.testing.assert_equal(found[key], [[info.get(key, gap) for info in each] for each in infos])
    assert not np.isnan(found[keys[0]]).all()


class Level(enum.Enum):
    HARD = 1


class Winning(Scripted):
    def step(self, action):
        return *super().step(action)[:4], {"is_success": np.True_, "level": Level.HARD}


@on_transports("inline", "fork", "ray")
def test_info_keywords_reach_episodes_and_results_as_they_do_the_files(make_pool, tmp_path):
    pool = make_pool([Winning, Scripted], 2, tmp_path, info_keywords=["is_success", "level"])
    pool.reset()
    for _ in range(3):
        pool.step([0, 0])
    with pool.collect(zeros, 3) as rollouts:
        won, lacking = next(rollouts).episodes
        saved = pool.state_dict()
    assert (won["is_success"], won["level"]) == (True, Level.HARD) and np.isnan(lacking["is_success"])
    pool.load_state_dict(saved)
    pool.rollout(zeros, 3)
    for results in (pool.episode_results(), load_results(tmp_path)):
        winning = results.games == "Winning"
        assert [column[winning].tolist() for column in results.columns.values()] == [
            [1] * 3,
            ["Level.HARD"] * 3,
        ]
        assert np.isnan(results.columns["is_success"][~winning]).tolist() == [True] * 3
