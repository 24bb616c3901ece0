"""Kernels inside the real pool, where nothing but speed may give them away."""

import sys

import gymnasium
import numpy as np
import pytest

from deeprl_tasks import ClassicalControl, ParallelizedTask, TaskError, load_results
from deeprl_tasks.pool.worker.batch import Batch
from deeprl_tasks.tasks.gym.classic import ClassicEngine
from tests.tasks.classic.oracle import (
    NAMES,
    WIDE_STARTS,
    Oracle,
    build,
    draw_actions,
    require_kernel,
    same_bits,
)

COUNT, LIMIT = 5, 12
SEEDS = [11, 12, 13, 14, 15]
STRENGTHS = {"CartPole-v1": "gravity", "MountainCar-v0": "force", "MountainCarContinuous-v0": "power"}


def on_engine(pool):
    """For each task, whether the batch engine holds it. ``paths`` says "kernel" for a layer's kernel too."""

    def find(task):
        frame = sys._getframe()
        while not isinstance(frame.f_locals.get("self"), Batch):
            frame = frame.f_back
        return getattr(frame.f_locals["self"].engine, "active", False)

    return pool.apply(find)


class Mirror:
    """A pool, and Gymnasium's envs that are given the same commands."""

    def __init__(self, name, task_fn=None, **settings):
        self.name = name
        require_kernel(name)
        task_fn = task_fn or (lambda log_dir: build(name, LIMIT, log_dir))
        self.pool = ParallelizedTask(task_fn, COUNT, seed=SEEDS, **settings)
        self.oracles = [Oracle(name, LIMIT) for _ in SEEDS]
        self.generator = np.random.default_rng(0)

    def __enter__(self):
        firsts = [oracle.reset(seed) for oracle, seed in zip(self.oracles, SEEDS, strict=True)]
        assert same_bits(self.pool.reset(), firsts)
        return self

    def __exit__(self, *exception):
        self.pool.close()

    def some(self):
        return self.generator.permutation(COUNT)[: self.generator.integers(1, COUNT)].tolist()

    def step(self, ids=None):
        chosen = range(COUNT) if ids is None else ids
        dtype = (np.float16, np.float32, np.float64)[self.generator.integers(3)]
        actions = draw_actions(self.generator, self.name, len(chosen), dtype)
        states, rewards, dones, infos = self.pool.step(actions, ids)
        for row, task in enumerate(chosen):
            state, reward, end = self.oracles[task].step(actions[row], self.pool.autoreset)
            assert same_bits(states[row], state)
            assert (rewards[row], dones[row]) == (reward, end is not None)
            info = infos[row]
            if end is None:
                assert info == {}
            else:
                assert same_bits(info["terminal_observation"], end[0])
                assert (info["episode"]["r"], info["episode"]["l"], info["TimeLimit.truncated"]) == end[1:]
        return dones

    def play(self, steps):
        for _ in range(steps):
            self.step()

    def reset(self, ids):
        assert same_bits(self.pool.reset(ids), [self.oracles[task].reset() for task in ids])

    def set_options(self, options, ids):
        self.pool.set_options(options, ids)
        for task in ids:
            self.oracles[task].options = options

    def set_attr(self, name, value, ids):
        self.pool.set_attr(name, value, ids)
        for task in ids:
            setattr(self.oracles[task].core, name, value)

    def check_state(self, ids):
        for task, state in zip(ids, self.pool.get_attr("state", ids), strict=True):
            assert same_bits(state, self.oracles[task].core.state)


@pytest.mark.parametrize("processes", [0, 1, 2])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sweep
def test_any_mix_of_commands_equals_gymnasium(name, processes, tmp_path):
    # A forked worker need not import Gymnasium again.
    start_method = "fork" if processes and name != "CartPole-v1" else None
    with Mirror(name, processes=processes, start_method=start_method, log_dir=tmp_path) as mirror:
        attribute = STRENGTHS.get(name, "dt")
        usual = getattr(mirror.oracles[0].core, attribute)
        commands = [
            *[mirror.step] * 8,
            lambda: mirror.play(LIMIT),
            lambda: mirror.step(mirror.some()),
            lambda: mirror.step(mirror.some()),
            lambda: mirror.reset(mirror.some()),
            lambda: mirror.check_state(mirror.some()),
            lambda: mirror.set_options(WIDE_STARTS[name], mirror.some()),
            lambda: mirror.set_attr(attribute, usual * mirror.generator.uniform(0.5, 1.5), mirror.some()),
        ]
        for choice in mirror.generator.integers(len(commands), size=150):
            commands[choice]()
        assert on_engine(mirror.pool) == [True] * COUNT

    logged = load_results(tmp_path)
    played = sorted((length, total) for oracle in mirror.oracles for total, length in oracle.episodes)
    assert len(played) > 30
    np.testing.assert_allclose(sorted(zip(logged.lengths, logged.returns, strict=True)), played, atol=1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_frames_show_where_the_kernel_is(name):
    with Mirror(name, processes=0) as mirror:
        mirror.play(LIMIT + 3)
        oracle = mirror.oracles[2]
        oracle.core.render_mode = "rgb_array"
        assert np.array_equal(mirror.pool.render([2])[0], oracle.env.render())
        mirror.play(3)
        assert on_engine(mirror.pool) == [True] * COUNT


@pytest.mark.parametrize("name", ["CartPole-v1", "Acrobot-v1"])
def test_without_autoreset(name, tmp_path):
    with Mirror(name, processes=0, autoreset=False, log_dir=tmp_path) as mirror:
        for _ in range(3 * LIMIT):
            if finished := np.flatnonzero(mirror.step()).tolist():
                mirror.check_state(finished)
                mirror.reset(finished)
        assert on_engine(mirror.pool) == [True] * COUNT
    assert len(load_results(tmp_path).returns) == sum(len(oracle.episodes) for oracle in mirror.oracles)


@pytest.mark.parametrize("processes", [0, 2])
def test_an_episode_crosses_from_the_engine_to_the_layers_and_back(processes, tmp_path):
    with Mirror("CartPole-v1", processes=processes, log_dir=tmp_path) as mirror:
        mirror.play(5)
        mirror.set_attr("gravity", np.float32(20), [0])
        assert on_engine(mirror.pool)[:: COUNT - 1] == [False, bool(processes)]
        mirror.play(LIMIT)
        mirror.set_attr("gravity", 20.0, [0])
        assert on_engine(mirror.pool) == [True] * COUNT
        mirror.play(2 * LIMIT)


def test_a_seed_given_in_mid_episode_starts_the_next():
    with Mirror("Pendulum-v1", processes=0) as mirror:
        mirror.play(2)
        mirror.pool.call("seed", 7, ids=[1])
        states = [mirror.pool.step(np.zeros((COUNT, 1)))[0] for _ in range(LIMIT - 2)]
        assert same_bits(states[-1][1], Oracle("Pendulum-v1", LIMIT).reset(7))


def test_options_that_the_env_refuses_are_its_error():
    with Mirror("CartPole-v1", processes=0) as mirror:
        mirror.pool.set_options({"low": 1, "high": 0})
        with pytest.raises(TaskError, match="bound"):
            for _ in range(LIMIT):
                mirror.pool.step([0] * COUNT)


class Penalised(ClassicalControl):
    def step(self, action):
        state, reward, done, info = super().step(action)
        return state, reward - 3, done, info


def wrapped(log_dir):
    task = ClassicalControl(log_dir=log_dir)
    task.env = gymnasium.wrappers.TransformReward(task.env, lambda reward: reward - 3)
    return task


@pytest.mark.parametrize("task_fn", [Penalised, wrapped])
def test_subclasses_and_wrappers_are_honoured(task_fn):
    with ParallelizedTask(["CartPole-v0", task_fn], 2, processes=0) as pool:
        pool.reset()
        assert pool.step([0, 0])[1].tolist() == [1, -2]
        assert pool.paths == ["kernel"] * 2


def test_kernels_can_be_turned_off():
    with Mirror("CartPole-v1", processes=0, kernels=False) as mirror:
        mirror.play(2 * LIMIT)
        assert mirror.pool.paths == ["plain"] * COUNT


def test_time_limits_may_differ_within_a_batch():
    task_fn = lambda rank: ClassicalControl("MountainCar-v0", max_steps=rank + 1)  # noqa: E731
    with ParallelizedTask(task_fn, 3, processes=0) as pool:
        pool.reset()
        dones = [pool.step([1, 1, 1])[2].tolist() for _ in range(3)]
        assert dones == [[True, False, False], [True, True, False], [True, False, True]]
        assert pool.paths == ["kernel"] * 3


def test_recording_sees_every_step(tmp_path):
    with Mirror("CartPole-v1", processes=0) as mirror:
        mirror.pool.record_video(tmp_path, ids=[0])
        assert not on_engine(mirror.pool)[0]
        mirror.play(LIMIT)
        mirror.pool.stop_recording()
        mirror.play(LIMIT)
        assert mirror.pool.video_paths()
        assert on_engine(mirror.pool) == [True] * COUNT


def test_a_task_whose_actions_pass_unchecked_is_left_to_its_layers():
    def with_another_action_dim(log_dir):
        task = build("CartPole-v1", LIMIT, log_dir)
        task.action_dim = 5
        return task

    with Mirror("CartPole-v1", with_another_action_dim, processes=0) as mirror:
        mirror.play(LIMIT)
        assert on_engine(mirror.pool) == [False] * COUNT


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_a_bare_env_gets_the_engine_once_gymnasium_has_checked_it(name, monkeypatch):
    steps, step = [], ClassicEngine.step
    monkeypatch.setattr(ClassicEngine, "step", lambda *arguments: steps.append(step(*arguments)))
    with Mirror(name, lambda: gymnasium.make(name, max_episode_steps=LIMIT), processes=0) as mirror:
        mirror.play(2 * LIMIT)
        assert len(steps) == 2 * LIMIT - 3
        assert all(mirror.pool.get_attr("checked_step"))
