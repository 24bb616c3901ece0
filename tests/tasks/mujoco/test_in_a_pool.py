"""The MuJoCo kernels inside a pool, where nothing but speed may give them away."""

import os
import signal
from functools import partial
from operator import methodcaller
from pathlib import Path

import gymnasium
import mujoco
import numpy as np
import pytest
from gymnasium.envs.mujoco import hopper_v5, mujoco_env

from deeprl_tasks import GymTask, ParallelizedTask, TaskError, TaskTimeout, load_results, make
from tests.tasks.mujoco.comparing import COUNT, NAMES, Twins, bits, random_options

KERNEL, PLAIN = ["kernel"] * COUNT, ["plain"] * COUNT
hopper = partial(make, "Hopper-v5", max_episode_steps=15)


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    """MuJoCo writes its warnings to a file in the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", NAMES)
def test_the_usual_env_gives_gymnasiums_own_steps(name):
    env, generator = gymnasium.make(gymnasium.spec(name), max_episode_steps=60), np.random.default_rng(1)
    with ParallelizedTask(partial(make, name, max_episode_steps=60), 1, seed=[5], processes=0) as pool:
        assert bits(pool.reset()[0]) == bits(env.reset(seed=5)[0])
        for action in generator.uniform(-1, 1, (130, pool.action_dim)).astype(np.float32):
            states, rewards, dones, (ours,) = pool.step(action[None])
            state, reward, terminated, truncated, info = env.step(action)
            if terminated or truncated:
                assert bits(ours.pop("terminal_observation")) == bits(state)
                assert ours.pop("TimeLimit.truncated") == (not terminated)
                state, reset_info = env.reset()
                assert bits(ours.pop("reset_info")) == bits(reset_info)
                del ours["episode"]
            assert (rewards[0], dones[0]) == (reward, terminated or truncated)
            assert bits([states[0], ours]) == bits([state, info])
        assert pool.paths == ["kernel"]


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sweep
def test_random_options_for_each_task(name, seed):
    with Twins(lambda rank: make(name, **random_options(name, seed, rank))) as twins:
        for _ in range(60):
            twins.step()
            twins.step(twins.some(), scale=3.0)
        assert twins.fast.paths == KERNEL
        assert twins.ends >= COUNT


def heavier(task):
    model = task.env.unwrapped.model
    model.body_mass[1:] *= 1.1
    model.geom_friction[:, 0] *= 0.9


def other_model(task):
    env = task.env.unwrapped
    env.model = mujoco.MjModel.from_xml_path(env.fullpath)
    env.data = mujoco.MjData(env.model)
    mujoco.mj_forward(env.model, env.data)


@pytest.mark.parametrize(("name", "processes"), [("Hopper-v5", 2), ("Humanoid-v5", 2), ("Ant-v4", 0)])
@pytest.mark.sweep(at_most=1)
def test_any_mix_of_commands(name, processes, tmp_path):
    folders = (tmp_path / "fast", tmp_path / "plain")
    with Twins(partial(make, name, max_episode_steps=15), processes, folders) as twins:
        draw = twins.generator.uniform

        def on_some(method, *arguments):
            ids = twins.some()
            twins.both(lambda pool: getattr(pool, method)(*arguments, ids=ids))

        commands = [
            *[lambda: twins.play(3)] * 6,
            lambda: twins.step(twins.some()),
            lambda: twins.both(methodcaller("reset", twins.some())),
            lambda: on_some("call", "seed", 7),
            lambda: on_some("get_attr", "data.cfrc_ext"),
            lambda: on_some("set_attr", "_ctrl_cost_weight", draw()),
            lambda: on_some("set_attr", "frame_skip", int(draw(2, 6))),
            lambda: on_some("set_attr", "model.opt.timestep", draw(0.001, 0.004)),
            lambda: on_some("set_attr", "model.opt.gravity", np.array([0, 0, -draw(3, 12)])),
            lambda: on_some("set_attr", "data.qvel", twins.plain.get_attr("data.qvel")[0] / 2),
            lambda: on_some("apply", heavier),
            lambda: on_some("apply", other_model),
        ]
        for choice in twins.generator.permutation(len(commands) * 5) % len(commands):
            commands[choice]()
        assert twins.fast.paths == KERNEL
    ours, theirs = map(load_results, folders)
    assert len(ours.returns) == twins.ends > 10
    assert bits([ours.returns, ours.lengths]) == bits([theirs.returns, theirs.lengths])


def test_each_task_may_have_its_own_xml_file(tmp_path):
    usual = Path(mujoco_env.expand_model_path("hopper.xml")).read_text()
    for rank in range(COUNT):
        changed = usual.replace('gear="200.0"', f'gear="{50 + 70 * rank}"').replace("RK4", "Euler")
        assert changed != usual
        (tmp_path / f"{rank}.xml").write_text(changed)
    with Twins(lambda rank: hopper(xml_file=str(tmp_path / f"{rank}.xml"))) as twins:
        twins.play(40)
        assert twins.fast.paths == KERNEL


def test_commands_find_the_contact_forces_that_the_rules_do_not_read():
    with Twins(partial(hopper, max_episode_steps=30)) as twins:
        forces = []
        for _ in range(40):
            twins.step(scale=0.1)
            forces += twins.both(lambda pool: pool.get_attr("data.cfrc_ext"))
            twins.both(lambda pool: pool.get_attr("data.cacc"))
        assert np.any(forces) and twins.ends


def test_without_autoreset():
    with Twins(hopper, autoreset=False) as twins:
        for _ in range(40):
            if finished := np.flatnonzero(twins.step()).tolist():
                twins.both(lambda pool: pool.reset(finished))
        assert twins.fast.paths == KERNEL


@pytest.mark.parametrize("name", ["Ant-v5", "Hopper-v5", "Humanoid-v4", "InvertedPendulum-v5"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_actions_that_make_the_simulation_unstable(name):
    with Twins(name) as twins:
        for value in (np.nan, 1e30, -np.inf, 0.0):
            actions = np.full((COUNT, twins.plain.action_dim), value, np.float32)
            twins.both(lambda pool, actions=actions: pool.step(actions)[:3])
            twins.play(2)


@pytest.mark.parametrize("name", ["Ant-v5", "Humanoid-v5", "Reacher-v4"])
def test_snapshots_and_captures_move_between_the_paths(name):
    with Twins(partial(make, name, max_episode_steps=15)) as twins:
        for source, target in ((twins.fast, twins.plain), (twins.plain, twins.fast)):
            twins.play(7)
            target.step(target.sample_actions())
            target.load_state_dict(source.state_dict())
            twins.play(10)
            target.step(target.sample_actions())
            target.restore(source.capture())
            twins.play(10)
        twins.both(lambda pool: pool.clone(0, [1, 2]))
        twins.play(20)
        assert twins.fast.paths == KERNEL


def test_a_rollout_equals_the_plain_one():
    def rollout(pool):
        played = pool.rollout(lambda states: np.tanh(states[:, :3]), 40)
        return played.states, played.rewards, played.dones, pool.reset_infos

    with Twins(hopper, processes=2) as twins:
        twins.both(rollout)
        twins.play(3)


def test_a_killed_worker_resumes_on_the_kernel():
    with Twins(hopper, processes=1, on_failure="resume") as twins:
        twins.both(lambda pool: pool.set_attr("model.opt.timestep", 0.003, [1]))
        twins.play(25)
        os.kill(twins.fast.pids[0], signal.SIGKILL)
        twins.play(25)
        assert twins.fast.paths == KERNEL


@pytest.mark.ray
def test_on_ray(ray_cluster):
    with Twins(partial(make, "Humanoid-v5"), processes=1, backend="ray") as twins:
        twins.play(60)
        assert twins.fast.paths == KERNEL and twins.ends


@pytest.mark.needs("OSMesa or EGL")
@pytest.mark.slow
def test_a_video_has_the_same_frames(tmp_path):
    with Twins(partial(hopper, width=48, height=48), processes=1) as twins:
        twins.fast.record_video(tmp_path, ids=[0])
        twins.play(5)
        assert twins.fast.paths == KERNEL
        twins.fast.stop_recording()
        assert twins.fast.video_paths()
        twins.play(5)
        assert twins.fast.paths == KERNEL
        with ParallelizedTask(
            partial(hopper, width=48, height=48), COUNT, processes=1, kernels=False
        ) as other:
            other.load_state_dict(twins.plain.state_dict())
            assert bits(twins.fast.render([1])) == bits(other.render([1]))


class Penalised(GymTask):
    def step(self, action):
        state, reward, done, info = super().step(action)
        return state, reward - 3, done, info


class Lazy(hopper_v5.HopperEnv):
    def control_cost(self, action):
        return 1.0


def wrap(task):
    task.env = gymnasium.wrappers.TransformReward(task.env, lambda reward: reward - 3)


CHANGES = {
    "wrapper": wrap,
    "task's subclass": lambda task: setattr(task, "__class__", Penalised),
    "env's subclass": lambda task: setattr(task.env.unwrapped, "__class__", Lazy),
    "method": lambda task: setattr(task.env.unwrapped, "control_cost", lambda action: 1.0),
    "bounds per joint": lambda task: setattr(task.env.unwrapped, "_healthy_state_range", (-np.ones(10), 9)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_counts_and_costs_the_kernel_only_if_it_replaces_the_envs_code(change):
    with Twins(hopper) as twins:
        twins.play(5)
        twins.both(lambda pool: pool.apply(CHANGES[change], [1]))
        twins.play(20)
        path = "plain" if change in ("env's subclass", "method") else "kernel"
        assert twins.fast.paths == ["kernel", path, "kernel"]


def test_a_patched_property_takes_the_plain_path(monkeypatch):
    monkeypatch.setattr(hopper_v5.HopperEnv, "is_healthy", property(lambda env: True))
    with Twins(hopper) as twins:
        assert twins.fast.paths == PLAIN


def test_a_failure_in_the_simulation_names_its_task(monkeypatch):
    real = mujoco.mj_step

    def step(model, data, nstep):
        if model.opt.density:
            raise mujoco.FatalError("out of memory")
        real(model, data, nstep)

    with ParallelizedTask(hopper, COUNT, processes=0) as pool:
        pool.reset()
        pool.set_attr("model.opt.density", 1.0, [1])
        monkeypatch.setattr(mujoco, "mj_step", step)
        with pytest.raises(TaskError, match=r"(?i)task 1 .*out of memory"):
            pool.step(np.zeros((COUNT, 3)))
        monkeypatch.setattr(mujoco, "mj_step", real)
        pool.reset()
        pool.step(np.zeros((COUNT, 3)))
        assert pool.paths == KERNEL


def test_a_hang_in_the_simulation_names_its_task():
    with ParallelizedTask("HalfCheetah-v5", 4, seed=0, processes=1, timeout=2) as pool:
        pool.reset()
        pool.set_attr("frame_skip", 10**8, ids=[3])
        with pytest.raises(TaskTimeout) as caught:
            pool.step(pool.sample_actions())
        assert caught.value.index == 3
