"""The family DMControl, and snapshots of dm_control's tasks."""

from functools import partial

import gymnasium
import numpy as np
import pytest

from deeprl_tasks import DMControl, GymTask, ParallelizedTask, SnapshotError, make
from deeprl_tasks.errors import UnknownTask
from deeprl_tasks.kernels.trial import fingerprint
from deeprl_tasks.tasks.families.dmc import NAMES
from deeprl_tasks.tasks.state.layers import TaskState
from tests.kernels.test_dm_control import ALL_TASKS, shimmy, suite

draws = pytest.mark.needs("OSMesa or EGL")


def actions_for(task, count):
    return np.random.default_rng(0).uniform(-1, 1, (count, task.action_dim))


def flat(observation):
    return np.concatenate([np.ravel(part) for part in observation.values()])


def test_the_names_are_the_suites():
    assert sorted(NAMES) == sorted(f"dmc:{domain}-{task}" for domain, task in suite.ALL_TASKS)
    assert make("dmc:cup-catch").name == "dmc-ball_in_cup-catch"
    assert DMControl("finger-turn-hard").name == "dmc-finger-turn_hard"
    with pytest.raises(UnknownTask, match="Did you mean dmc:walker-walk"):
        make("dmc:walker-wlak")


@pytest.mark.parametrize(
    "option",
    [{"action_repeat": 0}, {"frame_stack": 1.5}, {"size": (1, 2, 3)}, {"camera": "above"}, {"max_steps": 0}],
)
def test_a_bad_option_is_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        DMControl("pendulum-swingup", **option)


@pytest.mark.parametrize("repeat", [1, 3])
def test_an_episode_is_the_originals_with_summed_rewards_and_ends_in_a_truncation(repeat):
    task, original = (
        DMControl("cheetah-run", action_repeat=repeat),
        suite.load("cheetah", "run", {"random": 7}),
    )
    assert np.array_equal(task.reset(seed=7), flat(original.reset().observation))
    for count, action in enumerate(actions_for(task, task.max_steps), 1):
        steps = [original.step(action) for _ in range(min(repeat, 1000 - original._step_count))]
        state, reward, done, info = task.step(action)
        assert np.array_equal(state, flat(steps[-1].observation)) and done == (count == task.max_steps)
        assert reward == sum(np.float64(step.reward) for step in steps)
    assert steps[-1].last() and info["TimeLimit.truncated"]


def test_max_steps_may_exceed_the_suites_limit():
    task = DMControl("pendulum-swingup", action_repeat=600, max_steps=3)
    task.reset()
    assert [task.step([0.0])[2] for _ in range(3)] == [False, False, True]


def test_lqr_has_one_model_and_terminates_at_rest():
    one, other = DMControl("lqr-lqr_2_1"), DMControl("lqr-lqr_2_1")
    assert not np.array_equal(one.reset(), other.reset()) and one.max_steps == 1000
    physics = one.env.unwrapped.physics
    assert np.array_equal(physics.model.jnt_stiffness, other.env.unwrapped.physics.model.jnt_stiffness)
    physics.reset()
    assert one.step([0.0])[2:] == (True, {"TimeLimit.truncated": False})


def test_dict_states_and_stacks():
    parts, stacked = DMControl("walker-walk", flatten=False), DMControl("walker-walk", frame_stack=2)
    state = parts.reset(seed=2**40)
    assert list(state) == list(parts.observation_space) == ["orientations", "height", "velocity"]
    assert state in parts.observation_space
    assert np.array_equal(stacked.reset(seed=2**40), np.tile(flat(state), 2))


@draws
@pytest.mark.slow
def test_pixels_in_workers_are_dm_controls_frames_and_are_filmed(tmp_path):
    options = {"pixels": True, "size": (24, 32), "camera": "back", "frame_stack": 2, "action_repeat": 2}
    with ParallelizedTask(partial(DMControl, "walker-walk", **options), 3, processes=2) as tasks:
        tasks.record_video(tmp_path, ids=[0])
        tasks.reset(seed=[4, 5, 6])
        states = tasks.step(np.ones((3, 6)))[0]
        tasks.stop_recording()
        assert tasks.video_paths() and set(tasks.paths) == {"kernel"}
    original = suite.load("walker", "walk", {"random": 5})
    original.reset()
    first = original.physics.render(24, 32, "back")
    original.step(np.ones(6)), original.step(np.ones(6))
    frames = np.concatenate([first, original.physics.render(24, 32, "back")], axis=2)
    assert states.dtype == np.uint8 and np.array_equal(states[1], frames.transpose(2, 0, 1)) and first.any()


def assert_resumes(build, observe=lambda task: None):
    """At an episode's start and within it, a task in another episode goes on just like the saved one."""
    one, other = build(), build()
    other.reset(seed=1)
    observe(other)
    for steps in (0, 7):
        one.reset(seed=2)
        for action in actions_for(one, steps):
            one.step(action)
        assert TaskState(one).native
        TaskState(other).set(TaskState(one).get())
        assert TaskState(other).settings() == TaskState(one).settings()
        expected, found = (
            fingerprint([observe(task), *map(task.step, actions_for(task, 6)), task.reset()])
            for task in (one, other)
        )
        assert expected == found


def model_of(task):
    return task.env.unwrapped.physics.model.to_bytes()


def through_shimmy(domain, task):
    return GymTask(shimmy.DmControlCompatibilityV0(suite.load(domain, task)))


@pytest.mark.slow
@pytest.mark.parametrize(("domain", "task"), ALL_TASKS)
def test_every_task_resumes_with_its_whole_model(domain, task):
    assert_resumes(partial(DMControl, f"{domain}-{task}"), model_of)


@pytest.mark.parametrize("task", [("reacher", "hard"), ("quadruped", "run"), ("lqr", "lqr_6_2")])
def test_a_users_shimmy_env_has_its_own_state(task):
    assert_resumes(partial(through_shimmy, *task))


@draws
@pytest.mark.slow
@pytest.mark.parametrize("name", ["quadruped-escape", "swimmer-swimmer6"])
def test_a_restored_task_shows_the_same_pixels(name):
    assert_resumes(partial(DMControl, name, pixels=True, size=32, frame_stack=2), DMControl.render)


def test_a_wrapper_of_dm_controls_is_replayed_since_it_may_have_state():
    from dm_control.suite.wrappers import action_noise

    env = shimmy.DmControlCompatibilityV0(action_noise.Wrapper(suite.load("pendulum", "swingup")))
    assert not TaskState(GymTask(gymnasium.wrappers.FlattenObservation(env))).native


def test_a_pool_loads_across_an_episodes_end_and_refuses_another_task():
    def pool(task):
        return ParallelizedTask(partial(through_shimmy, "walker", task), 2, processes=0, seed=0)

    with pool("walk") as tasks, pool("walk") as copy, pool("run") as other:
        tasks.reset()
        tasks.set_attr("env._env._step_count", 997)
        actions = np.ones((2, 6))
        tasks.step(actions)
        copy.load_state_dict(saved := tasks.state_dict())
        results = [[fingerprint(each.step(actions)[:3]) for _ in range(4)] for each in (tasks, copy)]
        assert results[0] == results[1] and copy.get_attr("env._env._step_count") == [2, 2]
        with pytest.raises(SnapshotError, match="_move_speed"):
            other.load_state_dict(saved)
