"""What every family of tasks promises. A family's test class inherits it and gives ``make_task``."""

import copy
import csv
import json
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from deeprl_tasks import ParallelizedTask

TRUNCATED = "TimeLimit.truncated"


class Step(NamedTuple):
    state: Any
    reward: float
    done: bool
    info: dict
    #: The state that the agent acts on next: after ``done``, the one from the reset.
    next_state: Any
    ends_episode: bool


def same(first, second):
    """Whether two trees of values agree in type and in every bit."""
    return data_equivalence(first, second, exact=True)


def random_actions(space, seed):
    space = copy.deepcopy(space)
    space.seed(seed)
    while True:
        yield space.sample()


def play(task, seed):
    """An endless run of a task that has been reset, with the random actions of ``seed``."""
    for action in random_actions(task.action_space, seed):
        state, reward, done, info = task.step(action)
        ends_episode = done and not task.game_continues
        yield Step(state, reward, done, info, task.reset() if done else state, ends_episode)


def episodes(task, seed, count):
    """The steps of ``count`` whole episodes, in one list."""
    steps = []
    for step in islice(play(task, seed), 5000):
        steps.append(step)
        count -= step.ends_episode
        if not count:
            return steps
    pytest.fail("The episodes are too long for these tests. Give the task a time limit.")


def trace(task, seed):
    """All that an agent learns from in two episodes, starting with ``reset(seed=seed)``."""
    return [task.reset(seed=seed), *(learned(step) for step in episodes(task, 0, 2))]


def learned(step):
    return step.state, step.reward, step.done, step.info.get(TRUNCATED, False), step.next_state


def arrays_in(state):
    return list(state.values()) if isinstance(state, dict) else [state]


def row(batch, index):
    return {key: part[index] for key, part in batch.items()} if isinstance(batch, dict) else batch[index]


def monitor_files(folder):
    """The (return, length) rows in ``folder``, by the task that the file's header names."""
    found = {}
    for path in sorted(folder.glob("*.monitor.csv")):
        header, *lines = path.read_text().splitlines()
        rows = [(float(line["r"]), int(line["l"])) for line in csv.DictReader(lines)]
        found.setdefault(json.loads(header[1:])["env_id"], []).extend(rows)
    return found


class TaskContract:
    """Episodes should take at most a few hundred steps."""

    state_dim: Any
    action_dim: int
    #: True if a reset takes steps of its own, which count in the monitor.
    resets_take_steps = False

    @staticmethod
    def make_task(log_dir=None):
        raise NotImplementedError

    @pytest.fixture
    def task(self):
        with self.make_task() as task:
            yield task

    def test_dims_are_plain_values_that_fit_the_spaces(self, task):
        assert json.dumps([task.state_dim, task.action_dim]) == json.dumps([self.state_dim, self.action_dim])
        assert task.state_dim == self.state_dim
        assert isinstance(task.observation_space, spaces.Space)
        if isinstance(task.action_space, spaces.Discrete):
            assert task.action_space.n == self.action_dim
        else:
            assert task.action_space.shape == (self.action_dim,)

    def test_the_name_is_safe_in_a_file_name(self, task):
        assert task.name.replace("-", "").replace("_", "").isalnum()

    def test_steps_have_the_promised_types(self, task):
        forms = [(array.shape, array.dtype) for array in arrays_in(task.observation_space.sample())]
        first = task.reset(seed=0)
        assert type(task.reset_info) is dict
        steps = episodes(task, 0, 1)
        for state in (first, *(step.state for step in steps)):
            assert [(array.shape, array.dtype) for array in arrays_in(state)] == forms
        assert task.observation_space.contains(first)
        for step in steps:
            assert (type(step.reward), type(step.done), type(step.info)) == (float, bool, dict)
            assert type(step.info.get(TRUNCATED)) is (bool if step.done else type(None))

    def test_no_episode_outlasts_max_steps(self, task):
        task.reset(seed=0)
        assert len(episodes(task, 0, 1)) <= task.max_steps

    def test_states_are_the_callers_to_keep(self, task):
        kept = [task.reset(seed=0)]
        copies = copy.deepcopy(kept)
        for action in islice(random_actions(task.action_space, 0), 5):
            state, _, done, _ = task.step(action)
            kept.append(state)
            copies.append(copy.deepcopy(state))
            if done:
                task.reset()
        task.reset()
        assert same(kept, copies)

    def test_writing_into_a_state_changes_nothing(self, task):
        expected = trace(task, 0)
        found = []
        for array in arrays_in(task.reset(seed=0)):
            array.fill(0)
        for step in islice(play(task, 0), len(expected) - 1):
            found.append(copy.deepcopy(learned(step)))
            for array in (*arrays_in(step.state), *arrays_in(step.next_state)):
                array.fill(0)
        assert same(found, expected[1:])

    def test_a_seed_gives_the_same_episodes_on_a_fresh_and_a_used_task(self, task):
        other_seed = trace(task, 2)
        task.step(task.sample_action())
        with self.make_task() as fresh:
            expected = trace(fresh, 1)
        assert same(trace(task, 1), expected)
        assert not same(other_seed, expected)

    def test_seed_takes_effect_at_the_next_reset_only(self, task):
        expected = trace(task, 3)
        task.seed(np.int64(3))
        assert same(trace(task, None), expected)
        assert not same(trace(task, None), expected)

    def test_seed_fixes_the_sampled_actions(self, task):
        def sampled(seed):
            task.seed(seed)
            return [task.sample_action() for _ in range(30)]

        assert same(sampled(4), sampled(4))
        assert not same(sampled(4), sampled(5))

    def test_a_bad_action_is_refused_before_the_task_moves(self, task):
        expected = trace(task, 0)
        task.reset(seed=0)
        discrete = isinstance(task.action_space, spaces.Discrete)
        for action in (-1, self.action_dim, 0.5) if discrete else (np.zeros(self.action_dim + 1),):
            with pytest.raises(ValueError, match="Expected"):
                task.step(action)
        assert same([learned(step) for step in episodes(task, 0, 2)], expected[1:])

    def test_the_monitor_has_one_row_per_finished_episode(self, tmp_path):
        with self.make_task(log_dir=tmp_path) as task:
            task.reset(seed=0)
            steps = episodes(task, 0, 2)
            task.step(task.sample_action())
            task.reset()  # an episode that is cut off gets no row
        reported = [
            (step.info["episode"]["r"], step.info["episode"]["l"]) for step in steps if step.ends_episode
        ]
        assert sum("episode" in step.info for step in steps) == 2
        files = monitor_files(tmp_path)
        assert list(files) == [task.name]
        np.testing.assert_allclose(files[task.name], reported, atol=1e-6, rtol=0)
        total, length = np.sum(reported, axis=0)
        assert total == pytest.approx(sum(step.reward for step in steps))
        assert length > len(steps) if self.resets_take_steps else length == len(steps)

    def test_render_gives_an_rgb_frame_and_changes_nothing(self, task):
        expected = trace(task, 0)
        task.reset(seed=0)
        frames, found = [task.render()], []
        for step in islice(play(task, 0), len(expected) - 1):
            found.append(learned(step))
            if len(found) in (1, 7):
                frames.append(task.render())
        assert same(found, expected[1:])
        assert {(frame.ndim, frame.shape[-1], frame.dtype.name) for frame in frames} == {(3, 3, "uint8")}
        assert not all(same(frame, frames[0]) for frame in frames)

    def test_closing_twice_is_harmless(self, task):
        task.reset()
        task.close()
        task.close()

    def test_pooled_tasks_play_and_log_what_lone_ones_do(self, tmp_path):
        seeds = [5, 6]
        with self.make_task(log_dir=tmp_path / "lone") as task:
            first, runs = [], []
            for seed in seeds:
                first.append(task.reset(seed=seed))
                count = len(runs[0]) if runs else None
                runs.append(list(islice(play(task, seed), count)) if runs else episodes(task, seed, 2))
        actions = [random_actions(task.action_space, seed) for seed in seeds]
        with ParallelizedTask(self.make_task, 2, tmp_path / "pool", seed=seeds, processes=1) as pool:
            assert (pool.name, pool.state_dim, pool.action_dim) == (
                task.name,
                self.state_dim,
                self.action_dim,
            )
            states = pool.reset()
            assert same([row(states, 0), row(states, 1)], first)
            for steps in zip(*runs, strict=True):
                states, rewards, dones, infos = pool.step([next(each) for each in actions])
                for index, (step, info) in enumerate(zip(steps, infos, strict=True)):
                    state = row(states, index)
                    last = info["terminal_observation"] if dones[index] else state
                    found = (
                        last,
                        float(rewards[index]),
                        bool(dones[index]),
                        info.get(TRUNCATED, False),
                        state,
                    )
                    assert same(found, learned(step))
                    assert info.keys() >= step.info.keys()
        lone, pooled = (sorted(monitor_files(tmp_path / name)[task.name]) for name in ("lone", "pool"))
        assert pooled == lone

    def test_a_pool_goes_on_exactly_from_a_snapshot(self, task):
        task.reset(seed=7)
        length = len(episodes(task, 7, 1))

        def run(pool, seed, count):
            return [pool.step([each])[:3] for each in islice(random_actions(task.action_space, seed), count)]

        with ParallelizedTask(self.make_task, 1, seed=[7], processes=0) as pool:
            pool.reset()
            states, _, _ = run(pool, 7, length + 3)[-1]
            snapshot = pool.state_dict()
            expected = run(pool, 8, length + 3)
        with ParallelizedTask(self.make_task, 1, processes=0) as pool:
            assert same(pool.load_state_dict(snapshot), states)
            assert same(run(pool, 8, length + 3), expected)
