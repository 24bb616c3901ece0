"""The family MetaWorld: its options, its sets, and success rates from the episode to the report."""

import json
from functools import partial

import numpy as np
import pytest
from click.testing import CliRunner
from metaworld import env_dict

from deeprl_tasks import MetaWorld, ParallelizedTask, evaluate, load_results, make
from deeprl_tasks.cli.report.main import command as report
from deeprl_tasks.errors import UnknownTask
from tests.metaworld.envs import expert, with_random_goals
from tests.tasks.contract import TRUNCATED, TaskContract
from tests.test_docs import META_WORLD, run_examples


class TestContract(TaskContract):
    make_task = staticmethod(partial(MetaWorld, "basketball", max_steps=12, size=32))
    state_dim, action_dim = 39, 4

    @pytest.mark.needs("OSMesa or EGL")
    def test_render_gives_an_rgb_frame_and_changes_nothing(self, task):
        super().test_render_gives_an_rgb_frame_and_changes_nothing(task)


def test_it_is_the_original_with_repeated_actions_and_a_truncation_after_500_steps():
    original, act = with_random_goals("door-open"), expert("door-open")
    original.np_random = np.random.default_rng(4)
    with ParallelizedTask(partial(make, "metaworld:door-open", action_repeat=2), 1, processes=0) as tasks:
        states = tasks.reset(seed=[4])
        assert tasks.paths == ["kernel"] and np.array_equal(states[0], original.reset()[0])
        for count in range(250):
            action = act(states[0]).clip(-1, 1)
            first, second = original.step(action), original.step(action)
            states, rewards, dones, infos = tasks.step(action[None])
            assert rewards[0] == float(first[1]) + float(second[1]) and dones[0] == (count == 249)
            assert np.array_equal(infos[0].get("terminal_observation", states[0]), second[0])
        assert second[3] and infos[0][TRUNCATED] and infos[0]["episode"]["success"] == 1


def test_the_sets_are_meta_worlds_own_and_share_a_pool():
    for ours, theirs in ((MetaWorld.MT10, env_dict.MT10_V3), (MetaWorld.MT50, env_dict.MT50_V3)):
        assert [f"{name.removeprefix('metaworld:')}-v3" for name in ours] == list(theirs)
    task_fns = [partial(MetaWorld, name, one_hot="MT10") for name in MetaWorld.MT10[1:4]]
    with ParallelizedTask(task_fns, 3, processes=1) as tasks:
        tasks.reset()
        assert np.array_equal(tasks.step(tasks.sample_actions())[0][:, 39:], np.eye(10)[1:4])


@pytest.mark.parametrize(
    ("name", "options", "error", "words"),
    [
        ("metaworld:pick-plaec", {}, UnknownTask, "metaworld:pick-place"),
        ("metaworld:reach", {"camera": "roof"}, ValueError, "corner2"),
        ("metaworld:hammer", {"one_hot": "MT10"}, ValueError, "hammer"),
        ("metaworld:reach", {"reward_version": "v3"}, ValueError, "v2"),
        ("metaworld:reach", {"action_repeat": 0}, ValueError, "action_repeat"),
    ],
)
def test_a_wrong_option_is_refused(name, options, error, words):
    with pytest.raises(error, match=words):
        make(name, **options)


@pytest.mark.needs("OSMesa or EGL")
def test_pixels_are_stacked_in_workers_and_come_back_in_a_clone():
    task_fn = partial(MetaWorld, "push", pixels=True, size=(24, 32), frame_stack=2, action_repeat=4)
    with ParallelizedTask(task_fn, 2, seed=0, processes=2) as tasks:
        first, actions = tasks.reset(), np.ones((2, 4), np.float32)
        second = tasks.step(actions)[0]
        assert second.shape == (2, 6, 24, 32) and second.dtype == np.uint8 and first.std() > 10
        assert np.array_equal(second[:, :3], first[:, 3:]) and (second[:, 3:] != first[:, 3:]).any()
        tasks.clone(0)
        assert np.array_equal(*tasks.step(actions)[0])


class ReachAndLeave:
    """With the first task's arm, touches the goal and then goes away. The others stand still."""

    def __init__(self):
        self.count, self.act = 0, expert("reach")

    def __call__(self, states):
        actions, self.count = np.zeros((len(states), 4), np.float32), self.count + 1
        actions[0] = self.act(states[0]).clip(-1, 1) if (self.count - 1) % 100 < 75 else -1
        return actions


def test_a_success_at_any_step_counts_in_evaluate():
    task_fn = partial(MetaWorld, "reach", max_steps=100)
    with ParallelizedTask(task_fn, 2, processes=1) as tasks:
        results = evaluate(tasks, ReachAndLeave(), 4, seed=0)
    assert results.columns["success"].tolist() == (results.columns["task"] == 0).tolist()
    assert results.success_rate == 0.5 and "success rate 50.0%" in repr(results)
    with task_fn() as task:
        assert evaluate(task, ReachAndLeave(), 1, seed=0).success_rate == 1


def test_pools_and_lone_tasks_log_success_for_the_report(tmp_path):
    task_fn, policy = partial(MetaWorld, "reach", max_steps=100), ReachAndLeave()
    with ParallelizedTask(task_fn, 2, tmp_path / "pool", seed=0, processes=1) as tasks:
        states = tasks.reset()
        for _ in range(100):
            states, _, _, infos = tasks.step(policy(states))
        assert infos[0]["success"] == 0 and tasks.episode_results().success_rate == 0.5
    with task_fn(tmp_path / "single") as task:
        state = task.reset(seed=0)
        for _ in range(100):
            state = task.step(policy([state])[0])[0]

    def run(*options):
        return CliRunner().invoke(report, [str(tmp_path), *options], catch_exceptions=False).stdout

    assert [row["success_rate"] for row in json.loads(run("--json"))["runs"]] == [0.5, 1]
    assert "success" in run() and "Success rate" in run("--column", "success")
    rows = json.loads(run("--json", "--normalize", "metaworld", "--pattern", "{kind}", "--step", "end"))[
        "groups"
    ]
    assert rows[1]["mean"] == pytest.approx(load_results(tmp_path / "single").mean_return / 5000)


@pytest.mark.needs("OSMesa or EGL")
def test_the_manuals_examples_run(tmp_path):
    run_examples(META_WORLD, tmp_path)
