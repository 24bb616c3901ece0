"""LunarLander and BipedalWalker in a pool, beside the plain path, which runs Gymnasium's own code."""

import logging
import math
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.box2d import bipedal_walker, lunar_lander

from deeprl_tasks import ParallelizedTask, TaskError, make
from deeprl_tasks.kernels import accelerate, has_kernel
from tests.tasks.twins import Twins

LANDER, WALKER = "LunarLander-v3", "BipedalWalker-v3"


def random_lander(continuous, seed):
    def task_fn(rank):
        generator = np.random.default_rng([seed, rank])
        return make(
            LANDER,
            continuous=continuous,
            gravity=generator.uniform(-11.9, -3),
            enable_wind=bool(rank % 2),
            wind_power=generator.uniform(0, 20),
            turbulence_power=generator.uniform(0, 2),
            max_episode_steps=int(generator.integers(80, 300)),
        )

    return task_fn


def core(pool, function, ids=None):
    return pool.apply(lambda task: function(task.env.unwrapped), ids)


@pytest.mark.parametrize("continuous", [False, True])
def test_landers_with_random_options(continuous):
    with Twins(random_lander(continuous, seed=1), 6) as twins:
        twins.play(1000)
        twins.expect("kernel")
        assert twins.ends > 40
        for name in "prev_shaping", "helipad_x1", "helipad_x2", "helipad_y", "game_over":
            twins.both("get_attr", name)
        twins.both("get_attr", "wind_idx", [1])
        twins.both("render")


@pytest.mark.parametrize("continuous", [False, True])
def test_a_lander_comes_to_rest(continuous):
    with Twins(lambda: make(LANDER, continuous=continuous), 2) as twins, make(LANDER) as model:
        model.env.unwrapped.continuous, rewards = continuous, []
        for _ in range(600):
            actions = np.array([lunar_lander.heuristic(model.env, state) for state in twins.states])
            rewards += twins.step(actions=actions)[1].tolist()
        assert rewards.count(100) >= 2


def test_a_landers_frames_show_its_particles():
    with Twins(lambda: make(LANDER, render_mode="rgb_array"), 2) as twins:
        for _ in range(20):
            twins.play(9)
            twins.both("render")
        twins.expect("kernel")
        assert twins.ends and any(core(twins.fast, lambda env: len(env.particles)))


def test_walkers_with_random_actions():
    with Twins(lambda rank: make(WALKER, hardcore=rank > 1, max_episode_steps=150), 4) as twins:
        for _ in range(20):  # each frame draws another ray
            twins.play(30)
            twins.both("render", [0])
        twins.expect("kernel")
        assert twins.ends > 4


def test_walkers_meet_obstacles_and_both_ends_of_the_course():
    def carry(distance):
        def move(task):
            env = task.env.unwrapped
            ground = env.terrain_y[min(max(int(distance / bipedal_walker.TERRAIN_STEP) + 10, 0), 199)]
            shift = (distance + 4.6 - env.hull.position.x, ground + 3 - env.hull.position.y)
            for body in env.hull, *env.legs:
                body.position += shift

        return move

    with Twins("BipedalWalkerHardcore-v3", 2) as twins:
        for distance in range(8, 80, 6):
            twins.both("apply", carry(distance))
            twins.play(25)
        for distance, is_penalised in (-6, True), (86, False):
            twins.both("reset")
            twins.both("apply", carry(distance))
            _, rewards, dones, _ = twins.step()
            assert dones.all() and (rewards == -100).all() == is_penalised
        twins.expect("kernel")


def test_rays_pass_through_ground_whose_filter_was_changed():
    def hide(task):
        for body in task.env.unwrapped.terrain[::2]:
            body.fixtures[0].filterData.categoryBits = 2

    with Twins(WALKER, 2) as twins:
        twins.play(3)
        twins.both("apply", hide, [0])
        twins.play(3)
        twins.expect("kernel")
        assert (twins.states[0, 14:] == 1).sum() > (twins.states[1, 14:] == 1).sum()


@pytest.mark.parametrize(
    ("name", "module", "constants"),
    [
        (LANDER, lunar_lander, {"MAIN_ENGINE_POWER": 20, "SIDE_ENGINE_AWAY": -9, "LEG_DOWN": 15, "FPS": 40}),
        (WALKER, bipedal_walker, {"MOTORS_TORQUE": 55.5, "LIDAR_RANGE": 9, "SPEED_KNEE": 3}),
    ],
)
def test_the_modules_constants_count(name, module, constants, monkeypatch):
    with Twins(lambda: make(name, max_episode_steps=30), 2) as twins:
        twins.play(35)
        for constant, value in constants.items():
            monkeypatch.setattr(module, constant, value)
        twins.both("reset")
        twins.play(70)
        twins.expect("kernel")


@pytest.mark.parametrize("name", ["LunarLanderContinuous-v3", WALKER])
def test_a_wrapper_sees_clipped_actions(name):
    def pay_for_action(task):
        class Paid(gymnasium.Wrapper):
            def step(self, action):
                state, _, *rest = self.env.step(action)
                return state, float(action[0]), *rest

        task.env = Paid(task.env)

    with Twins(name, 1) as twins:
        twins.both("apply", pay_for_action)
        assert twins.step(actions=np.full((1, twins.fast.action_dim), 3.0))[1] == 1


@pytest.mark.parametrize("name", ["LunarLanderContinuous-v3", WALKER])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_actions_that_are_not_finite(name, value):
    def outcome(kernels):
        with ParallelizedTask(name, 1, processes=0, seed=0, kernels=kernels) as pool:
            pool.reset()
            try:
                steps = [pool.step(np.full((1, pool.action_dim), value)) for _ in range(3)]
            except TaskError as error:
                return type(error)
            return repr([(states.tolist(), rewards.tolist()) for states, rewards, *_ in steps])

    assert outcome(True) == outcome(False)


def test_the_kernel_stands_aside_for_another_gymnasium(monkeypatch, caplog):
    monkeypatch.setattr("deeprl_tasks.kernels.trial._faults", {})
    monkeypatch.setattr(lunar_lander, "math", SimpleNamespace(**{**vars(math), "tanh": math.atan}))
    with caplog.at_level(logging.WARNING), Twins(lambda: make(LANDER, enable_wind=True), 2) as twins:
        twins.play(5)
        twins.expect("plain")
    assert caplog.text.count("LunarLander runs without its kernel") == 1


def test_car_racing_has_no_kernel():
    with make("CarRacing-v3") as task:
        assert not has_kernel(accelerate(task.env).unwrapped)
