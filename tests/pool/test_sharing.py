"""Sharing a process never changes a result, and a task's function gets only what it asked for."""

import importlib
import inspect
import os
import sys
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces

from deeprl_tasks import GymTask, TaskError, load_results
from deeprl_tasks.tasks.registry import build_task
from tests.pool.envs import Counter

FORK = {"start_method": "fork"} if hasattr(os, "fork") else {}


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    monkeypatch.setenv("DEEPRL_TASKS_PROCESSES", "1")


def holding(**attributes):
    """Gives a function that builds an env with these attributes. A worker can load it without pytest."""

    def build():
        env = Counter()
        vars(env).update(attributes)
        return env

    return build


def test_each_task_has_its_own_copy_of_what_is_captured(open_pool):
    class Tally(Counter):
        calls = 0

        def count(self):
            type(self).calls += 1
            self.seen.append(None)
            return self.calls, len(self.seen)

    env = Tally()
    env.seen = []
    pool = open_pool(lambda: env, 3)
    assert pool.call("count") == [(1, 1)] * 3 and len(set(pool.pids)) == 1
    assert pool.apply(lambda task: isinstance(task.env, Tally)) == [True] * 3


def test_large_arrays_are_each_tasks_own_and_in_memory_once(open_pool):
    table = np.ones((2**20, 6))  # 48 MiB
    build = holding(table=table, columns=table[:, ::2], times=np.zeros(2**21, "datetime64[s]"))
    pool = open_pool([build, partial(build)], 8, processes=2)
    pool.apply(lambda task: task.env.table.__setitem__((0, 0), 5), 3)
    totals = pool.apply(lambda task: (task.env.table.sum() - 6 * 2**20, task.env.columns.sum() / 2**20))
    assert totals == [(4 * (task == 3), 3) for task in range(8)]
    assert pool.apply(lambda task: str(task.env.times.max()), 0) == ["1970-01-01T00:00:00"]
    if sys.platform == "linux":
        small = psutil.Process(open_pool(Counter, 4).pids[0]).memory_full_info().uss
        assert psutil.Process(pool.pids[0]).memory_full_info().uss < small + table.nbytes


def test_a_memmap_stays_a_memmap(open_pool, tmp_path):
    np.save(tmp_path / "prices.npy", np.arange(12.0).reshape(3, 4))
    read, shared, private, changed = (
        np.load(tmp_path / "prices.npy", mode) for mode in ("r", "r+", "c", "c")
    )
    changed[0, 0] = -1
    pool = open_pool(holding(part=read[:0:-1, 1::2], shared=shared, private=private, changed=changed), 2)

    def describe(task):
        part = task.env.part
        return type(part), os.path.basename(part.filename), part.flags.writeable, part.tolist()

    assert pool.apply(describe) == [(np.memmap, "prices.npy", False, [[9, 11], [5, 7]])] * 2
    pool.apply(lambda task: (task.env.shared.put(1, 50), task.env.private.put(2, 60)), 0)
    assert read[0, 1] == 50
    assert pool.apply(lambda task: (task.env.private[0, 2], task.env.changed[0, 0])) == [(60, -1), (2, -1)]


@pytest.mark.parametrize("placement", [{"processes": 0}, *([FORK] if FORK else [])])
def test_where_nothing_is_copied_the_same_env_twice_is_an_error(open_pool, placement):
    env = Counter()
    with pytest.raises(TaskError, match="tasks 0 and 1 the same"):
        open_pool(lambda: gymnasium.Wrapper(env), 2, **placement)


def open_once(crash=False):
    if getattr(sys, "emulator_open", False):
        if crash:
            os._exit(3)
        raise RuntimeError("the emulator is open already")
    sys.emulator_open = True
    return Counter()


def with_variable(rank):
    os.environ["SIM_SLOT"] = str(rank)
    return Counter()


def in_folder(rank):
    os.chdir(os.path.dirname([np, gymnasium][rank].__file__))
    return Counter()


@pytest.mark.parametrize(
    ("task_fn", "cause"),
    [
        (open_once, "open already"),
        (partial(open_once, crash=True), "code 3"),
        (with_variable, "SIM_SLOT"),
        (in_folder, "working directory"),
    ],
)
def test_tasks_that_need_a_process_each_get_one(open_pool, caplog, monkeypatch, task_fn, cause):
    monkeypatch.setenv("SIM_SLOT", "0")  # so the first constructor changes nothing
    pool = open_pool(task_fn, 2, **FORK)
    (message,) = caplog.messages
    assert len(set(pool.pids)) == 2 and cause in message
    if task_fn is with_variable:
        assert pool.apply(lambda task: os.environ["SIM_SLOT"]) == ["0", "1"]


def test_with_explicit_processes_the_cause_is_named(open_pool, caplog):
    with pytest.raises(TaskError, match=r"(?s)open already.*only once in a process, drop processes=1"):
        open_pool(open_once, 2, processes=1, **FORK)
    assert len(set(open_pool(with_variable, 2, processes=1, **FORK).pids)) == 1
    (message,) = caplog.messages
    assert "SIM_SLOT" in message and "processes=1" in message


def test_a_variable_that_is_set_once_or_to_one_value_is_no_conflict(open_pool, caplog, tmp_path, monkeypatch):
    (tmp_path / "like_cv2.py").write_text("import os; os.environ['PATH'] += os.pathsep")
    monkeypatch.syspath_prepend(tmp_path)

    def build(rank):
        os.environ["ALWAYS"] = "1"
        if rank == 1:
            importlib.import_module("like_cv2")
        if rank == 2:
            os.environ["ONLY_FOR_THE_LAST"] = "1"
        return Counter()

    assert len(set(open_pool(build, 3, **FORK).pids)) == 1 and not caplog.messages


def test_a_variable_that_is_set_only_around_an_import_is_no_conflict(
    open_pool, caplog, tmp_path, monkeypatch
):
    (tmp_path / "like_pygame.py").touch()
    monkeypatch.syspath_prepend(tmp_path)

    def draw(task):
        os.environ["DRIVER"] = "dummy"
        importlib.import_module("like_pygame")
        del os.environ["DRIVER"]

    pool = open_pool(Counter, 2, **FORK)
    pool.apply(draw)
    assert len(set(pool.pids)) == 1 and not caplog.messages


def test_names_for_the_global_generators_are_no_conflict(open_pool, caplog, tmp_path, monkeypatch):
    (tmp_path / "with_draws.py").write_text(
        "import random, numpy\n"
        "draw, bits, pick, normal = random.random, random.getrandbits, random.choice, numpy.random.randn\n"
        "held = [draw, pick, normal, random._inst, numpy.random.mtrand._rand]"
    )
    (tmp_path / "imported_late.py").touch()
    monkeypatch.syspath_prepend(tmp_path)

    def build(rank):
        # An import has the worker look at the modules while the task's own generators are in use.
        importlib.import_module("imported_late" if rank else "with_draws")
        return Counter()

    assert len(set(open_pool(build, 2).pids)) == 1 and not caplog.messages


def test_a_constructor_that_fails_by_itself_is_a_plain_error(open_pool, caplog):
    with pytest.raises(TaskError, match=r"Task 30 .*ZeroDivisionError"):
        open_pool(lambda rank: Counter(1 + 0 // (rank - 30)), 64, **FORK)
    assert not caplog.messages


def test_values_that_partial_has_bound_stay(open_pool, tmp_path):
    def build(rank, log_dir):
        return holding(got=(rank, log_dir))()

    task_fns = [partial(build, rank=100), partial(build, log_dir=None), build]
    pool = open_pool(task_fns, 3, tmp_path, processes=0)
    assert pool.get_attr("got") == [(100, tmp_path), (1, None), (2, tmp_path)]


@pytest.mark.parametrize(
    "task_fn",
    [
        lambda **options: gymnasium.make("CartPole-v1", max_episode_steps=2, **options),
        lambda **options: GymTask("CartPole-v1", options.get("log_dir"), max_episode_steps=2),
        lambda log_dir: gymnasium.make("CartPole-v1", max_episode_steps=2),
        lambda log_dir: GymTask("CartPole-v1", f"{log_dir}-other", max_episode_steps=2),
        lambda log_dir: GymTask("CartPole-v1", log_dir / "inner", max_episode_steps=2),
    ],
    ids=["forwards", "reads", "ignores", "logs elsewhere", "logs inside"],
)
def test_whoever_gives_a_log_dir_gets_one_log(open_pool, tmp_path, task_fn):
    with open_pool(task_fn, 1, tmp_path / "pool", processes=0) as pool:
        pool.reset(), pool.step([0]), pool.step([0])
    with build_task(task_fn, tmp_path / "task") as task:
        task.reset(), task.step(0), task.step(0)
    for folder in ("pool", "task"):
        (file,) = (tmp_path / folder).rglob("*.monitor.csv")
        assert load_results(file.parent).lengths.tolist() == [2]


def test_spaces_may_differ_in_their_bounds(open_pool):
    def box(rank, size=2):
        return spaces.Box(-1 - rank, 9 - rank, (size,))

    def build(rank, size=2):
        return holding(observation_space=spaces.Dict(at=box(rank, size)), action_space=box(rank))()

    pool = open_pool(build, 3, processes=0)
    assert pool.observation_space["at"] == spaces.Box(-3, 9, (2,)) and pool.action_space == box(0)
    with pytest.raises(ValueError, match="same observation_space"):
        open_pool(lambda rank: build(rank, 2 + rank), 2, processes=0)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64])
@pytest.mark.parametrize("at_top", [False, True])
def test_ranges_are_checked_for_every_integer_dtype(open_pool, dtype, at_top):
    limits = np.iinfo(dtype)
    first = limits.max - 119 if at_top else limits.min
    cases = [(spaces.MultiDiscrete([120], start=[first], dtype=dtype), (1, 1))]
    if "dtype" in inspect.signature(spaces.Discrete).parameters:  # not in Gymnasium 1.2.0
        cases.append((spaces.Discrete(120, start=first, dtype=dtype), (1,)))
    for space, shape in cases:
        pool = open_pool(
            holding(action_space=space, step=lambda action: (np.zeros(2), 0, 0, 0, {})), 1, processes=0
        )
        pool.reset()
        for action in (first, first + 119):
            pool.step(np.full(shape, action, dtype))
        for action in (first - 1, limits.min) if at_top else (first + 120, limits.max):
            with pytest.raises(ValueError, match="Expected actions"):
                pool.step(np.full(shape, action, dtype))
