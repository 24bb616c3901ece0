"""A task's own state loads into a running task with another seed, which then goes on bit for bit."""

import gymnasium
import mujoco
import numpy as np
import pytest
from gymnasium import wrappers

from deeprl_tasks import GymTask, SnapshotError, make
from deeprl_tasks.tasks.gym.ids import ids_in
from deeprl_tasks.tasks.state.layers import TaskState
from tests.pool.snapshots.envs import StepBonus
from tests.tasks.state.copying import (
    actions_for,
    assert_loads_in_each_episode,
    inline,
    play,
    play_pool,
    stored,
)


def wrapped_hopper():
    env = wrappers.NormalizeObservation(gymnasium.make("Hopper-v5", max_episode_steps=40))
    return GymTask(wrappers.FrameStackObservation(wrappers.NormalizeReward(env), 3))


def short(name):
    return lambda: make(name, max_episode_steps=40)


TASK_FNS = {
    **{name: short(name) for name in (*ids_in("mujoco"), *ids_in("classic_control"))},
    "wrapped Hopper": wrapped_hopper,
    "Pong": lambda: make("ALE/Pong-v5", max_frames=300),
    "Procgen": lambda: make("procgen:bigfish"),
}


def running(task_fn, seed, steps):
    task = task_fn()
    task.reset(seed=seed)
    play(task, actions_for(task, steps, seed))
    return task


@pytest.mark.parametrize("kind", TASK_FNS)
def test_a_running_task_goes_on_as_the_saved_one(kind):
    source, target = running(TASK_FNS[kind], 0, 0), running(TASK_FNS[kind], 1, 13)
    assert TaskState(source).surely_native
    for seed in range(3):
        state, actions = stored(TaskState(source).get()), actions_for(source, 57, seed)
        expected = play(source, actions)
        for _ in range(2):  # the second load shows that playing has not changed `state`
            target.seed(99)
            TaskState(target).set(state)
            assert play(target, actions) == expected


def test_what_mujoco_derived_in_the_last_step_comes_back_too():
    source, target = (running(short("Humanoid-v5"), seed, 9) for seed in (0, 1))
    TaskState(target).set(TaskState(source).get())
    saved, loaded = source.env.unwrapped, target.env.unwrapped
    np.testing.assert_array_equal(loaded._get_obs(), saved._get_obs())
    np.testing.assert_array_equal(loaded.data.geom_xpos, saved.data.geom_xpos)


def test_the_state_of_another_model_is_refused_before_anything_moves():
    ant, hopper, twin = (running(short(name), 0, 3) for name in ("Ant-v5", "Hopper-v5", "Hopper-v5"))
    with pytest.raises(ValueError, match=r"Expected MuJoCo arrays.*Use the model"):
        TaskState(hopper).set(TaskState(ant).get())
    actions = actions_for(twin, 5)
    assert play(hopper, actions) == play(twin, actions)


def test_a_mujoco_snapshot_does_not_grow_with_the_episode():
    with inline("HalfCheetah-v5", seed=0) as pool:
        pool.reset()
        play_pool(pool, 5)
        early = len(pool.state_dict()["data"])
        play_pool(pool, 900)
        assert len(pool.state_dict()["data"]) < 1.2 * early


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda env: env.model.opt.gravity.fill(-1), r"model\.opt\.gravity"),
        (lambda env: env.model.body_mass.fill(2), r"model\.body_mass"),
        (lambda env: setattr(env, "_ctrl_cost_weight", 0.5), "_ctrl_cost_weight"),
    ],
)
def test_a_mujoco_env_with_other_constants_is_refused(change, cause):
    def changed():
        task = make("Hopper-v5")
        change(task.env.unwrapped)
        return task

    with inline("Hopper-v5") as pool, inline(changed) as other:
        pool.reset()
        with pytest.raises(SnapshotError, match=cause):
            other.load_state_dict(pool.state_dict())


class RandomMass(gymnasium.Wrapper):
    def reset(self, **kwargs):
        result = self.env.reset(**kwargs)
        self.unwrapped.model.body_mass[1] = self.np_random.uniform(3, 4)
        return result


def with_sleeping_bodies():
    env = gymnasium.make("Pusher-v5", max_episode_steps=9)
    env.unwrapped.model.opt.enableflags |= mujoco.mjtEnableBit.mjENBL_SLEEP
    return env


@pytest.mark.parametrize(
    ("env_fn", "native"),
    [
        (lambda: RandomMass(gymnasium.make("HalfCheetah-v5", max_episode_steps=9)), False),
        (with_sleeping_bodies, False),
        (lambda: StepBonus(gymnasium.make("Ant-v5", max_episode_steps=9)), True),
    ],
)
def test_mujoco_is_replayed_only_where_its_state_may_not_be_enough(env_fn, native):
    assert TaskState(GymTask(env_fn())).native is native
    assert_loads_in_each_episode(env_fn, 9)
