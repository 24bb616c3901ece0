"""A replay finds generators wherever an env keeps them, and a failed one says which layer is at fault."""

import random
import re
from functools import partial
from types import SimpleNamespace

import gymnasium
import mujoco
import numpy as np
import pytest

from deeprl_tasks import GymTask, SnapshotError, make
from deeprl_tasks.tasks.state.layers import TaskState
from tests.pool.snapshots.envs import Unrepeatable, Walk
from tests.tasks.state.copying import (
    actions_for,
    assert_loads_in_each_episode,
    inline,
    play,
    play_pool,
    stored,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*DISPLAY environment variable")


class Forwarding(gymnasium.Env):
    """Its generator is a simulator's, behind a property that cannot be set."""

    observation_space, action_space = gymnasium.spaces.Discrete(1000), gymnasium.spaces.Discrete(2)
    np_random = property(lambda self: self.simulator.generator)

    def __init__(self, new_generator):
        self.simulator = SimpleNamespace(generator=new_generator())

    def reset(self, *, seed=None, options=None):
        return self.step(0)[0], {}

    def step(self, action):
        return int(1000 * self.np_random.random()), 0.0, False, False, {}


@pytest.mark.parametrize(
    "new_generator",
    [
        np.random.default_rng,
        np.random.RandomState,
        random.Random,
        lambda: np.random.RandomState(np.random.PCG64()),
    ],
)
def test_a_generator_behind_a_property_is_restored(new_generator):
    assert_loads_in_each_episode(lambda: gymnasium.wrappers.TimeLimit(Forwarding(new_generator), 5), 5)


@pytest.mark.parametrize(
    "name",
    [
        "shimmy:dm_control/cartpole-swingup-v0",
        "shimmy:dm_control/reacher-hard-v0",
        "shimmy:dm_control/reach_site_features-v0",
    ],
)
def test_dm_control_loads_in_any_episode(name):
    assert_loads_in_each_episode(partial(make, name, max_episode_steps=4), 4)


def test_franka_kitchen_loads_in_any_episode(monkeypatch):
    # gymnasium-robotics 1.4.2 compares this enum with numpy's integers, which mujoco 4.2 finds unequal.
    members = {name: int(member) for name, member in mujoco.mjtJoint.__members__.items()}
    monkeypatch.setattr(mujoco, "mjtJoint", SimpleNamespace(**members))
    assert_loads_in_each_episode(partial(make, "gymnasium_robotics:FrankaKitchen-v1", max_episode_steps=4), 4)


class Noise(gymnasium.Wrapper):
    """Leaves no trace in its attributes."""


def replayed(task_fn):
    """The state of a new task that has replayed another's second episode, and what the other carried."""
    saved, loading = task_fn(), task_fn()
    actions = actions_for(saved, 3)
    saved.reset(seed=0)
    play(saved, actions)
    TaskState(loading).set(stored(TaskState(saved).get_origin()))
    for task in (saved, loading):
        task.reset()
        play(task, actions_for(task, 3))
    return TaskState(loading), stored(TaskState(saved).get_carried())


@pytest.mark.parametrize(
    ("env_fn", "cause"),
    [
        (lambda: Noise(Walk(0)), r"another state\. Walk or Noise depends.*get_state"),
        (lambda: Noise(gymnasium.make("CartPole-v1")), r"another state\. Noise depends"),
        (
            lambda: Noise(gymnasium.make("BipedalWalker-v3")),
            r"Box2D.*deeprl_tasks\.make\('BipedalWalker-v3'\)",
        ),
    ],
)
def test_a_failed_replay_names_the_layer(env_fn, cause):
    state, carried = replayed(lambda: GymTask(env_fn()))
    assert state.replay_problem(carried) is None
    assert re.search(cause, state.replay_problem(carried, "state"))


@pytest.mark.parametrize(
    ("env_fn", "cause"),
    [
        (
            lambda: gymnasium.wrappers.TimeLimit(Unrepeatable(0), 20),
            "Unrepeatable differs in position",
        ),
        (lambda: gymnasium.make("BipedalWalker-v3", max_episode_steps=20), r"deeprl_tasks\.make\("),
    ],
)
def test_a_pool_gives_that_cause(env_fn, cause):
    with inline(env_fn, seed=0) as pool:
        pool.reset()
        with pytest.raises(SnapshotError, match=cause):
            for _ in range(10):  # a reused Box2D world changes only some episodes
                play_pool(pool, 50)
                pool.load_state_dict(pool.state_dict())


def test_a_task_from_make_is_not_told_to_use_make():
    state, carried = replayed(partial(make, "BipedalWalker-v3"))
    assert "make(" not in state.replay_problem(carried, "state")


def test_a_generator_that_differs_is_a_problem_unless_the_snapshot_did_not_record_it():
    task = GymTask(Forwarding(np.random.RandomState))
    state = TaskState(task)
    carried = state.get_carried()
    task.reset()
    assert "random generator. Forwarding differs in np_random" in state.replay_problem(carried)
    assert state.replay_problem({"own": [], "fields": [], "generators": []}) is None
