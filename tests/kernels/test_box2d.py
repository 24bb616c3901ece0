"""The kernels of LunarLander and BipedalWalker, with whatever may happen between two steps."""

import math
import sys

import Box2D
import numpy as np
import pytest
from gymnasium.envs.box2d import bipedal_walker, lunar_lander

from deeprl_tasks.kernels import box2d
from tests.kernels.leaks import live_blocks
from tests.kernels.pairs import Pair

LANDER, CONTINUOUS, WALKER = "LunarLander-v3", "LunarLanderContinuous-v3", "BipedalWalker-v3"
each_env = pytest.mark.parametrize("name", [LANDER, CONTINUOUS, WALKER])


def own(thing):
    return sorted((name, value) for name, value in vars(thing).items() if name != "this")


def body_of(env):
    return env.hull if hasattr(env, "hull") else env.lander


def inside(env):
    """The moving bodies and the rays, with the attributes that the env has given them."""
    bodies = [body_of(env), *env.legs, *getattr(env, "particles", ())] if body_of(env) else []
    return (
        [(*body.position, body.angle, *body.linearVelocity, body.mass, own(body)) for body in bodies],
        [(*getattr(ray, "p1", ()), own(ray)) for ray in getattr(env, "lidar", ())],
        (env.world.bodyCount, own(env.world)),
    )


def pair_of(name, **options):
    return Pair(name, inside, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (LANDER, {}),
        (LANDER, {"enable_wind": True, "gravity": -11.5, "render_mode": "rgb_array"}),
        (CONTINUOUS, {"enable_wind": True, "wind_power": 7, "render_mode": "rgb_array"}),
        (WALKER, {"hardcore": True}),
    ],
)
@pytest.mark.parametrize("steps", [220, pytest.param(600, marks=pytest.mark.slow)])
def test_episodes_equal_gymnasiums_in_bits_and_types(name, options, steps):
    pair = pair_of(name, **options)
    pair.play(steps, limit=130)
    assert pair.ends and pair.uses_kernel()
    pair.both(lambda env: env.reset(seed=5))
    pair.both(lambda env: env.render_mode and env.render())


@each_env
@pytest.mark.parametrize("value", [None, 3, 2.5, np.float32(2.5)])
def test_any_previous_shaping(name, value):
    pair = pair_of(name)
    for _ in range(6):
        pair.set(prev_shaping=value)
        pair.play(1)


@pytest.mark.parametrize("kind", [float, np.float64])
@pytest.mark.parametrize(
    ("name", "module", "constants"),
    [
        (
            CONTINUOUS,
            lunar_lander,
            "FPS SCALE MAIN_ENGINE_POWER SIDE_ENGINE_AWAY SIDE_ENGINE_HEIGHT LEG_DOWN",
        ),
        (WALKER, bipedal_walker, "FPS MOTORS_TORQUE SPEED_KNEE LIDAR_RANGE VIEWPORT_W"),
    ],
)
def test_the_modules_constants_may_change_at_any_step(name, module, constants, kind, monkeypatch):
    pair = pair_of(name)
    for constant in constants.split():
        monkeypatch.setattr(module, constant, kind(getattr(module, constant) * 1.13))
        pair.both(lambda env: env.step(np.full(env.action_space.shape, 0.7, np.float16)))
        pair.both(lambda env: env.reset())
        monkeypatch.undo()
        pair.both(lambda env: env.reset())


def test_a_float32_that_changes_the_landers_precision():
    pair = pair_of(LANDER)
    pair.set(helipad_y=np.float32(3))
    assert not pair.uses_kernel()
    pair.play(3)


@each_env
@pytest.mark.filterwarnings("ignore")
def test_unusual_actions_get_the_envs_own_answer(name):
    pair = pair_of(name)
    size = (*pair.plain.action_space.shape, 1)[0]
    arrays = [np.full(size, 2), np.full(size, -128, np.int8), np.ones(size + 1), np.ones(2 * size)[::2]]
    for action in True, -1, 4, np.array(1), None, [0.7] * size, *arrays, np.full(size, math.inf):
        pair.step(action, may_fail=True)


@each_env
def test_results_are_fresh_arrays(name):
    pair = pair_of(name)
    first, second = (pair.step(pair.action())[0] for _ in range(2))
    assert first.flags.owndata and not np.shares_memory(first, second)


@each_env
def test_a_push_and_another_generator_between_two_steps(name):
    def meddle(env):
        body = body_of(env)
        body.angle, body.linearVelocity = 0.4, (1, 2)
        env.np_random = np.random.Generator(np.random.Philox(1))

    pair = pair_of(name)
    pair.play(2)
    pair.both(meddle)
    assert pair.uses_kernel()
    pair.play(4, limit=2)


def test_rays_follow_a_filter_that_changes_in_mid_episode():
    def hide(env):
        for body in env.terrain:
            body.fixtures[0].filterData.categoryBits = 2

    pair = pair_of(WALKER)
    assert pair.step(pair.action())[0][14] < 1
    pair.both(hide)
    assert pair.step(pair.action())[0][14] == 1 and pair.uses_kernel()


def test_a_ray_of_no_length_is_box2ds_error(monkeypatch):
    pair = pair_of(WALKER)
    monkeypatch.setattr(bipedal_walker, "LIDAR_RANGE", 0)
    assert "AssertionError" in pair.step(pair.action(), may_fail=True)


class Impacts(Box2D.b2ContactListener):
    def __init__(self, env):
        super().__init__()
        self.env = env

    def PostSolve(self, contact, impulse):
        self.env.game_over = True


@pytest.mark.parametrize(
    "change",
    [
        lambda env: setattr(env.world, "contactListener", Impacts(env)),
        lambda env: setattr(env.world.contactListener, "PostSolve", Impacts(env).PostSolve),
        lambda env: setattr(env.world, "contactListener", None),
        lambda env: setattr(env.lidar[3], "ReportFixture", lambda *hit: -1),
        lambda env: setattr(type(env.lidar[0]), "ReportFixture", lambda *hit: -1),
    ],
)
def test_a_walkers_callbacks_may_be_replaced(change):
    pair = pair_of(WALKER)
    pair.both(change)
    assert pair.uses_kernel()
    pair.play(30, limit=25)


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize(("name", "module"), [(LANDER, lunar_lander), (WALKER, bipedal_walker)])
@pytest.mark.sweep
def test_the_listeners_class_may_be_patched(name, module, is_early, monkeypatch):
    pair = pair_of(name)
    monkeypatch.setattr(module.ContactDetector, "BeginContact", lambda self, contact: None)
    pair = pair_of(name) if is_early else pair
    pair.play(130)
    assert not pair.plain.game_over and any(each.touching for each in pair.plain.world.contacts)


@each_env
@pytest.mark.skipif(sys.platform == "win32", reason="there Box2D hides the methods that the kernels call")
def test_no_callback_runs_in_python(name):
    pair, called = pair_of(name), set()
    actions = [pair.action() for _ in range(130)]
    sys.setprofile(lambda frame, event, _: event == "call" and called.add(frame.f_code.co_name))
    try:
        for action in actions:
            pair.fast.step(action)
    finally:
        sys.setprofile(None)
    assert pair.fast.world.contactCount and called.isdisjoint(
        {"step", "BeginContact", "EndContact", "ReportFixture"}
    )


@each_env
def test_steps_leak_nothing(name):
    pair = pair_of(name, render_mode="rgb_array", **({} if name == WALKER else {"enable_wind": True}))
    env, actions = pair.fast, [pair.action() for _ in range(200)]

    def blocks():
        env.reset(seed=0)
        held = env.world, body_of(env), env.legs, env.legs[1], env.np_random, env.world.contactListener
        env.step(actions[0])
        before = list(map(sys.getrefcount, held))
        for action in actions:
            env.step(action)
        assert list(map(sys.getrefcount, held)) == before
        return live_blocks()

    counts = [blocks() for _ in range(3)]
    assert counts[2] - counts[1] < 100


def test_an_error_in_a_contacts_callback_passes_through_the_compiled_step():
    def refuse(contact):
        raise KeyError("no contact")

    pair = pair_of(WALKER)
    pair.both(lambda env: setattr(env.world.contactListener, "BeginContact", refuse))
    with pytest.raises(KeyError, match="no contact"):
        for _ in range(200):
            assert pair.fast.step.function(pair.action()) is not NotImplemented


@pytest.mark.parametrize("kernel", [box2d.LANDER, box2d.WALKER])
def test_the_trial_meets_an_episodes_end(kernel):
    for example in kernel.examples(None):
        env = example()
        env.reset(seed=0)
        env.action_space.seed(0)
        assert any(env.step(env.action_space.sample())[2] for _ in range(kernel.trial_steps // 2))
