"""What calls change, and what outlives an episode, comes back with no help from the user."""

import collections
import dataclasses
import enum
import logging
import os
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from deeprl_tasks import SnapshotError, evaluate
from deeprl_tasks.pool.worker import changes
from deeprl_tasks.tasks.state import contents
from tests.pool.reliability.watching import kill
from tests.pool.snapshots.envs import Unrepeatable, Walk
from tests.pool.snapshots.runs import play
from tests.pool.snapshots.test_exact import inline


class Phase(enum.Enum):
    EASY = 1
    HARD = 2


@dataclasses.dataclass(slots=True)
class Schedule:
    level: int = 0


class Curriculum(Walk):
    """Remembers earlier episodes in several kinds of place. Most of that shows only much later."""

    episodes = boost = 0

    def __init__(self):
        super().__init__(0.2)
        self.schedule, self.phase, self.visits = Schedule(), Phase.EASY, collections.Counter()
        self.table = self.same_table = np.zeros(3)
        self.recent = collections.deque(maxlen=4)
        self.helper = {"generator": np.random.default_rng(0), "shape": abs}

    def reset(self, **keywords):
        self.episodes += 1
        if not hasattr(self, "maze"):
            self.maze = np.random.random()
        self.schedule.level += self.episodes % 7 == 0
        self.phase = Phase.HARD if self.episodes == 9 else self.phase
        self.recent.append(self.helper["generator"].random())
        return super().reset(**keywords)

    def step(self, action):
        self.visits[int(action[0] > 0)] += 1
        self.table[self.episodes % 3] += 1
        self.boost = max(0, self.boost - 1)
        state, _, *rest = super().step(action)
        late = self.episodes // 30 + self.visits[1] // 90 + self.same_table.sum() // 170 + self.schedule.level
        return (
            state,
            self.helper["shape"](late + self.phase.value + sum(self.recent) + self.maze + self.boost),
            *rest,
        )

    def change(self, boost):
        self.boost += boost
        self.schedule.level += int(100 * np.random.random())

    def use_shape(self, power):
        self.helper["shape"] = lambda reward: reward**power


@pytest.mark.parametrize("spacing", [0, 10**9], ids=["origins at each reset", "one origin"])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_state_that_outlives_episodes_survives_a_chain_of_loads(monkeypatch, spacing, mode):
    monkeypatch.setattr(changes, "_SPACING", spacing)
    with (
        inline(Curriculum, 1, seed=0, autoreset=mode) as plain,
        inline(Curriculum, 1, seed=0, autoreset=mode) as hopping,
    ):
        pools, seen = (plain, hopping), ([], [])
        for step in range(300):
            for pool, results in zip(pools, seen, strict=True):
                if step == 0 or (pool.finished and mode is AutoresetMode.DISABLED):
                    pool.reset(seed=step if step % 2 == 0 else None)
                if step in (40, 41, 130):
                    pool.call("change", 3) if step < 100 else pool.call("use_shape", 2)
                if step == 200:
                    pool.set_attr("boost", 2)
                results.append(play(pool, 1))
            if step % 23 == 0:
                hopping.load_state_dict(hopping.state_dict())
        assert seen[0] == seen[1]


def heavier(task):
    task.env.unwrapped.model.body_mass[1:] *= 1.2
    task.env.unwrapped.model.opt.timestep /= 2


def slippery(task):
    for moves in task.env.unwrapped.P.values():
        moves[0] = moves[1]


CHANGES = {
    "MuJoCo": ("Hopper-v5", lambda pool: pool.apply(heavier)),
    "a table in a library's env": ("FrozenLake-v1", lambda pool: pool.apply(slippery)),
    "a call that draws": (Curriculum, lambda pool: pool.call("change", 50)),
    "a call that makes a function": (Curriculum, lambda pool: pool.call("use_shape", 2)),
    "a reset by a call": (Walk, lambda pool: pool.call("reset")),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_survives_a_resume_an_evaluation_and_a_load(open_pool, kind, tmp_path):
    task_fn, change = CHANGES[kind]
    twin, loaded = (open_pool(task_fn, 1, seed=0, processes=0) for _ in range(2))
    pool = open_pool(task_fn, 1, seed=0, processes=1, on_failure="resume", start_method="fork")
    for each in (pool, twin):
        each.reset()
        play(each, 3)
        change(each)
        play(each, 2)
    kill(pool.pids[0])
    assert play(pool, 2) == play(twin, 2)
    evaluate(pool, lambda _: twin.action_space.sample()[None], 1)
    pool.save(tmp_path / "snapshot")
    loaded.load(tmp_path / "snapshot")
    assert play(pool, 60) == play(loaded, 60) == play(twin, 60)


def test_a_restarted_task_keeps_a_function_that_apply_gave_it_but_a_snapshot_says_that_it_cannot(open_pool):
    pool = open_pool(Curriculum, 1, processes=1, on_failure="restart", start_method="fork")
    pool.reset()
    pool.apply(lambda task: task.env.helper.update(shape=lambda reward: -7.0))
    kill(pool.pids[0])
    assert [pool.step(pool.sample_actions())[1][0] for _ in range(2)] == [0, -7]
    with pytest.raises(SnapshotError, match="call a method"):
        pool.state_dict()


def test_a_call_is_not_made_again(tmp_path):
    class Billed(Walk):
        def pay(self):
            self.drift += 1
            with open(tmp_path / "bill", "a") as bill:
                bill.write("x")

    with inline(Billed, 1) as pool:
        pool.reset()
        pool.call("pay")
        pool.load_state_dict(pool.state_dict())
        assert pool.get_attr("drift") == [1] and (tmp_path / "bill").read_text() == "x"


def test_the_weights_of_a_torch_module_come_back():
    import torch

    class SelfPlay(Walk):
        def __init__(self):
            super().__init__()
            self.opponent = torch.nn.Linear(2, 2)

        def set_opponent(self, weights):
            self.opponent.load_state_dict(weights)

    wanted = torch.nn.Linear(2, 2)
    with inline(SelfPlay, 1) as pool:
        pool.reset()
        pool.call("set_opponent", wanted.state_dict())
        pool.load_state_dict(pool.state_dict())
        assert torch.equal(pool.get_attr("opponent")[0].weight, wanted.weight)


class Connected(Walk):
    """Gets a handle in its first reset, and opens something in its first step."""

    handle, is_open = None, False

    def reset(self, **keywords):
        self.handle = self.handle or os.urandom(8)
        return super().reset(**keywords)

    def step(self, action):
        if not self.is_open:
            self.connection, self.is_open = threading.Lock(), True
        with self.connection:
            return super().step(action)


def test_a_new_task_keeps_its_own_handles_and_connections():
    with inline(Connected, 1, seed=0) as pool, inline(Connected, 1) as other:
        for _ in range(2):
            pool.reset()
            play(pool, 5)
        other.load_state_dict(pool.state_dict())
        assert other.get_attr("handle") != pool.get_attr("handle")
        assert play(other, 100) == play(pool, 100)


class StandIn(gymnasium.Wrapper):
    def get_state(self):
        return self.unwrapped.position

    def set_state(self, state):
        self.unwrapped.position = state


class OnlyItself(gymnasium.Wrapper):
    def get_state(self):
        return 0

    def set_state(self, state):
        pass


class Remote(Unrepeatable):
    def __init__(self):
        super().__init__(0.0)
        self.connection = threading.Lock()


@pytest.mark.parametrize("env_fn", [lambda: Unrepeatable(0.0), Remote], ids=["plain", "with a connection"])
def test_a_wrapper_stands_in_for_the_env_whose_state_it_reads(env_fn):
    with inline(lambda: StandIn(gymnasium.wrappers.TimeLimit(env_fn(), 6)), seed=0) as pool:
        pool.reset()
        for _ in range(2):
            play(pool, 2)
            position = pool.get_attr("position")[0]
            pool.clone(0)
            np.testing.assert_equal(pool.get_attr("position"), [position] * 2)
        assert [pool.step(pool.sample_actions())[2].all() for _ in range(2)] == [False, True]
    with inline(lambda: OnlyItself(env_fn())) as pool, pytest.raises(SnapshotError, match="another state"):
        pool.reset()
        play(pool, 2)
        pool.clone(0)


def test_a_change_from_a_file_reaches_no_module_class_or_function():
    env = Walk()
    env.library, env.kind, env.function, env.logger = os, Walk, heavier, logging.getLogger()
    holders = ("library", "kind", "function", "logger", "__class__")
    contents.write([env], [((0, holder, "planted"), "set", 1) for holder in holders])
    assert not any(hasattr(getattr(env, holder), "planted") for holder in holders)


class LargeMap(Walk):
    """Marks one cell of a large table in each episode."""

    def __init__(self):
        super().__init__(0.3)
        self.table = np.zeros(2**20 + 1)
        self.marks = 0

    def reset(self, **keywords):
        self.marks += 1
        self.table[self.marks] = 1
        return super().reset(**keywords)


def test_a_few_changed_elements_of_a_large_array_come_back():
    with inline(LargeMap, 1, seed=0) as pool, inline(LargeMap, 1) as other:
        pool.reset()
        pool.apply(lambda task: task.env.table.put(-2, 5))
        play(pool, 20)
        other.load_state_dict(pool.state_dict())
        [table], [loaded] = pool.get_attr("table"), other.get_attr("table")
        assert table.sum() > 7 and np.array_equal(loaded, table)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_large_array_is_left_unread_only_if_nothing_can_write_to_it(frozen, monkeypatch):
    env, table, read = Walk(), np.zeros(2**20 + 1), []
    env.view = table[:]
    env.view.flags.writeable, table.flags.writeable = False, not frozen
    monkeypatch.setattr(contents.zlib, "crc32", read.append)
    contents.Contents([env])
    assert any(each is env.view for each in read) != frozen
