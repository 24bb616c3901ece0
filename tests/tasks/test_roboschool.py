import gc
import subprocess
import sys
from itertools import islice

import gymnasium
import numpy as np
import pytest

from deeprl_tasks import ParallelizedTask, Roboschool, make
from tests.pool.envs import Counter
from tests.tasks.contract import TRUNCATED, random_actions, same

ROBOTS = {
    "InvertedPendulum": (5, 1),
    "InvertedPendulumSwingup": (5, 1),
    "InvertedDoublePendulum": (9, 1),
    "Reacher": (9, 2),
    "Hopper": (15, 3),
    "Walker2d": (22, 6),
    "HalfCheetah": (26, 6),
    "Ant": (28, 8),
    "Humanoid": (44, 17),
    "HumanoidFlagrun": (44, 17),
    "HumanoidFlagrunHarder": (44, 17),
}


def bullet_id(robot):
    return f"{robot.replace('Walker2d', 'Walker2D')}BulletEnv-v0"


def steps(task_or_env, count, seed=0):
    """States and rewards, going on after a fall: a robot on the ground has the most contacts."""
    actions = islice(random_actions(task_or_env.action_space, seed), count)
    return [(state, float(reward)) for state, reward, *_ in map(task_or_env.step, actions)]


@pytest.mark.parametrize("robot", ROBOTS)
def test_both_names_give_the_robot(robot):
    for name in (f"Roboschool{robot}-v1", bullet_id(robot)):
        with make(name) as task:
            assert (type(task), task.name) == (Roboschool, name)
            assert (task.state_dim, task.action_dim) == ROBOTS[robot]
            assert task.max_steps == (150 if robot == "Reacher" else 1000)


@pytest.mark.parametrize("robot", ROBOTS)
def test_every_episode_is_that_of_a_new_env_with_the_same_generator(robot):
    with Roboschool(bullet_id(robot)) as task:
        generator = np.random.default_rng(3)
        for seed in (3, None):
            with gymnasium.make(bullet_id(robot)) as env:
                env.unwrapped.np_random = env.unwrapped.robot.np_random = generator
                assert same(task.reset(seed=seed), env.reset()[0])
                # PyBullet's own humanoids do not always repeat themselves once their limbs collide.
                assert same(steps(task, 10), steps(env, 10))
            steps(task, 60)


@pytest.mark.parametrize("robot", ["Ant", "Humanoid", "HumanoidFlagrunHarder"])
@pytest.mark.sweep(at_most=1)
def test_long_episodes_do_not_depend_on_earlier_ones(robot):
    with Roboschool(bullet_id(robot)) as used:
        used.reset(seed=9)
        steps(used, 170)
        for seed in range(3):
            with Roboschool(bullet_id(robot)) as fresh:
                assert same(used.reset(seed=seed), fresh.reset(seed=seed))
                assert same(steps(used, 170, seed), steps(fresh, 170, seed))


def test_a_generator_assigned_to_the_env_is_used():
    with Roboschool("RoboschoolHopper-v1") as task:
        expected = task.reset(seed=4)
        task.env.unwrapped.np_random = np.random.default_rng(4)
        assert same(task.reset(), expected)


def test_robots_in_one_process_do_not_disturb_each_other():
    with Roboschool("RoboschoolAnt-v1") as ant:
        ant.reset(seed=0)
        expected = steps(ant, 10), steps(ant, 10)
    with Roboschool("RoboschoolHopper-v1") as hopper, Roboschool("RoboschoolAnt-v1") as ant:
        hopper.reset(seed=1)
        ant.reset(seed=0)
        steps(hopper, 10)
        first = steps(ant, 10)
        hopper.reset()
        hopper.close()
        assert same((first, steps(ant, 10)), expected)


def test_a_closed_or_dropped_task_frees_only_its_own_physics_server():
    closed, dropped, kept = (Roboschool("RoboschoolReacher-v1") for _ in range(3))
    closed.reset()
    dropped.reset()
    server = dropped.env.unwrapped.physicsClientId
    closed.close()
    kept.reset()  # it gets the closed task's server number
    del closed, dropped
    gc.collect()
    assert not sys.modules["pybullet"].isConnected(server)
    assert len(steps(kept, 1)) == 1
    kept.close()


def test_actions_are_clipped_also_in_the_reward():
    with Roboschool("RoboschoolHopper-v1") as task:
        results = []
        for action in ([7.0, -np.inf, 0.5], [1.0, -1.0, 0.5]):
            task.reset(seed=0)
            results.append(task.step(action))
        assert same(*results)
        with pytest.raises(ValueError, match="nan"):
            task.step([0, np.nan, 0])


def test_the_time_limit_is_a_truncation():
    with Roboschool("RoboschoolReacher-v1") as task:
        task.reset(seed=0)
        *earlier, (_, _, done, info) = (task.step([0, 0]) for _ in range(150))
    assert done and info[TRUNCATED] and not any(step[2] for step in earlier)


@pytest.mark.parametrize("build", [Roboschool, make])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("RoboschoolAtlasForwardWalk-v1", "no counterpart"),
        ("RoboschoolPong-v1", "no counterpart"),
        ("RoboschoolHoper-v1", "Did you mean RoboschoolHopper-v1"),
    ],
)
def test_names_without_a_robot_are_explained(build, name, message):
    with pytest.raises(ValueError, match=message):
        build(name)


def test_nothing_reaches_the_terminal_but_the_users_own_words():
    code = (
        "import sys, deeprl_tasks\n"
        "task = deeprl_tasks.make('RoboschoolHumanoidFlagrunHarder-v1')\n"
        "task.reset(); task.step(task.sample_action()); task.reset(); task.render()\n"
        "print('out'); print('err', file=sys.stderr)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("out\n", "err\n")


LATE_CONNECTION = """
import pybullet
from tests.pool.envs import Counter

class Late(Counter):
    def reset(self, **arguments):
        pybullet.connect(pybullet.DIRECT)
        return super().reset(**arguments)
"""


@pytest.mark.parametrize(
    ("client", "processes"), [("default", 2), ("at reset", 2), ("wrapped", 1), ("robot", 1), ("none", 1)]
)
def test_tasks_on_pybullet_share_a_process_only_if_each_has_its_own_world(monkeypatch, client, processes):
    import pybullet
    from pybullet_utils.bullet_client import BulletClient

    exec(LATE_CONNECTION, script := {})

    def build():
        env = script["Late"]() if client == "at reset" else Counter()
        if client in ("default", "wrapped"):
            env.client = (BulletClient if client == "wrapped" else pybullet.connect)(pybullet.DIRECT)
        return env

    monkeypatch.setenv("DEEPRL_TASKS_PROCESSES", "1")
    with ParallelizedTask(
        {"robot": "RoboschoolHopper-v1", "none": Counter}.get(client, build), 2, start_method="fork"
    ) as pool:
        assert len(set(pool.pids)) == processes
