"""GymTask and the classic control tasks, alone."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

from deeprl_tasks import ClassicalControl, GymTask, ParallelizedTask, Pendulum, load_results
from tests.pool.envs import Counter, Scripted
from tests.pool.oracle import assert_same
from tests.pool.scripts import run_script


def episode(task, policy=lambda state: 0):
    """The length of one episode, and its last info."""
    state, done, length = task.reset(seed=0), False, 0
    while not done:
        state, _, done, info = task.step(policy(state))
        length += 1
    return length, info


def balance(state):
    return int(state @ [0.1, 0.5, 5, 1] > 0)


@pytest.mark.parametrize("name", ["MountainCarContinuous-v0", "FrozenLake-v1", "Blackjack-v1", "Hopper-v5"])
def test_it_plays_like_the_env(name):
    with GymTask(name) as task, gymnasium.make(name) as env:
        task.seed(0)
        for seed in (4, None):
            assert_same((task.reset(seed=seed), task.reset_info), env.reset(seed=seed))
            done = False
            while not done:
                action = task.sample_action()
                state, reward, terminated, truncated, info = env.step(action)
                if done := bool(terminated or truncated):
                    info["TimeLimit.truncated"] = not terminated
                assert_same(task.step(action), (state, float(reward), done, info))


def test_keywords_go_to_gymnasium_make():
    task = GymTask("FrozenLake-v1", map_name="8x8", max_episode_steps=7)
    assert (task.state_dim, task.action_dim, task.max_steps) == (64, 4, 7)


def test_a_built_env_is_taken_as_it_is():
    env = gymnasium.make("CartPole-v1")
    assert (GymTask(env).env, GymTask(env).name) == (env, "CartPole-v1")
    assert (GymTask(Counter()).name, GymTask(Counter()).max_steps) == ("Counter", None)
    with pytest.raises(TypeError, match="max_episode_steps"):
        GymTask(env, max_episode_steps=3)


@pytest.mark.parametrize("wrong", [None, 3, Counter, lambda: Counter()])
def test_what_is_no_env_is_refused(wrong):
    with pytest.raises(TypeError, match="env"):
        GymTask(wrong)


def test_the_name_is_safe_in_a_file_name(monkeypatch, tmp_path):
    spec = gymnasium.envs.registration.EnvSpec("Lab/Counter-v0", Counter)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert GymTask(spec.id, tmp_path).name == "Lab-Counter-v0"
    assert [path.name.startswith("Lab-Counter-v0") for path in tmp_path.iterdir()] == [True]


@pytest.mark.parametrize(("limit", "truncated"), [(2, True), (3, False), (4, False)])
def test_only_an_episode_that_is_cut_short_is_truncated(limit, truncated):
    assert episode(GymTask(TimeLimit(Counter(3), limit))) == (
        min(limit, 3),
        {"TimeLimit.truncated": truncated},
    )


def test_step_does_not_reset_and_logs_an_episode_once(tmp_path):
    task = GymTask(Counter(), tmp_path)
    task.reset()
    task.step(0)
    assert episode(task)[1]["episode"]["r"] == 3
    assert task.step(0)[0].tolist() == [0, 4]
    assert load_results(tmp_path).lengths.tolist() == [3]


def test_rewards_become_floats():
    task = GymTask(Scripted())
    task.reset()
    for task.env.reward in (np.array([2.0]), np.float32(2), 2):
        assert_same(task.step(0)[1], 2.0)


def test_a_float_action_of_another_shape_is_refused():
    task = GymTask("Hopper-v5")
    task.reset()
    for action in (0.0, np.zeros(2), np.zeros((1, 3))):
        with pytest.raises(ValueError, match=r"\(3,\)"):
            task.step(action)


def test_render_needs_no_render_mode():
    task, env = GymTask("CartPole-v1"), gymnasium.make("CartPole-v1", render_mode="rgb_array")
    task.reset(seed=0)
    env.reset(seed=0)
    assert_same(task.render(), env.render())


@pytest.mark.parametrize(
    ("arguments", "limit"),
    [((), 200), (("CartPole-v0", 300), 300), (("CartPole-v1",), 200), (("CartPole-v1", None), 500)],
)
def test_classical_controls_time_limit(arguments, limit):
    task = ClassicalControl(*arguments)
    assert task.max_steps == limit
    assert episode(task, balance) == (limit, {"TimeLimit.truncated": True})


@pytest.mark.parametrize("max_steps", [0, 1.5, "runs/a"])
def test_a_bad_time_limit_is_refused(max_steps):
    with pytest.raises((ValueError, TypeError), match="max_steps"):
        ClassicalControl("CartPole-v1", max_steps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_pendulum_doubles_and_clips_its_actions(dtype):
    task, env = Pendulum(), gymnasium.make("Pendulum-v1")
    assert (task.action_space, task.state_dim, task.action_dim) == (spaces.Box(-1, 1, (1,)), 3, 1)
    task.reset(seed=0)
    env.reset(seed=0)
    with ParallelizedTask(Pendulum, 1, processes=0, kernels=False) as pool:
        pool.reset(seed=[0])
        for given, torque in [(0.3, 0.6), (-0.7, -1.4), (5, 2), (-1.1, -2)]:
            state, reward, *_ = env.step(np.array([torque], dtype))
            assert_same(task.step(np.array([given], dtype))[:2], (state, float(reward)))
            states, rewards, *_ = pool.step(np.array([[given]], dtype))
            assert_same((states[0], rewards[0]), (state, np.float64(reward)))


@pytest.mark.needs("OSMesa or EGL")
def test_an_env_that_another_env_draws_is_rendered(tmp_path):
    source = """
        from deeprl_tasks import make

        with make("gymnasium_robotics:PointMaze_UMaze-v3") as task:
            task.reset()
            frame = task.render()
            print(frame.shape, frame.any(), task.env.unwrapped.point_env.render_mode)
    """
    assert run_script(tmp_path, source).stdout.endswith("(480, 480, 3) True None\n")
