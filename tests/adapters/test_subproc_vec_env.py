"""``adapters.SubprocVecEnv`` against Stable-Baselines3's own."""

import random
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit
from stable_baselines3 import A2C
from stable_baselines3.common import vec_env
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results

from deeprl_tasks.adapters import SubprocVecEnv
from tests.adapters.drop_in_envs import SPACES, Fragile, Gated, Witness, assert_same
from tests.pool.reliability.watching import wait_until

FORKS = {"processes": 2, "start_method": "fork"}


def random_call(chance, envs):
    indices = chance.choice([None, 1, [2, 0], [-1, 2]])
    others = [
        ("reset",),
        ("seed", 7),
        ("set_options", chance.choice([{"level": 2}, [{}, {"level": 1}, {}]])),
        ("get_attr", "name", indices),
        ("set_attr", "bonus", 3, indices),
        ("has_attr", chance.choice(["bonus", "name", "state_dim"])),
        ("env_method", "echo", 1),
        ("env_is_wrapped", chance.choice([TimeLimit, Monitor, Witness]), indices),
        ("get_images",),
    ]
    if chance.random() < 0.3:
        return chance.choice(others)
    actions = [envs.action_space.sample() for _ in range(envs.num_envs)]
    return "step", actions if isinstance(actions[0], dict | tuple) else chance.choice([np.array, list])(
        actions
    )


@pytest.mark.parametrize("seed", range(len(SPACES)))
@pytest.mark.sweep(at_most=3)
def test_any_calls_give_what_sb3_gives(seed):
    chance, names = random.Random(seed), list(SPACES)
    build = partial(Witness, names[seed - 1], names[seed])
    env_fns = [lambda rank=rank: TimeLimit(build(rank), 5) for rank in range(3)]
    with (
        closing(vec_env.SubprocVecEnv(env_fns, "fork")) as theirs,
        closing(SubprocVecEnv(env_fns, **FORKS)) as ours,
    ):
        for name in ("observation_space", "action_space", "metadata", "render_mode"):
            assert getattr(ours, name) == getattr(theirs, name)
        theirs.action_space.seed(seed)
        assert_same(ours.reset(), theirs.reset())
        for _ in range(150):
            name, *args = random_call(chance, theirs)
            assert_same(getattr(ours, name)(*args), getattr(theirs, name)(*args), name)
            assert_same(ours.reset_infos, theirs.reset_infos)
    assert {name for name in dir(vec_env.SubprocVecEnv) if name[0] != "_"} <= set(dir(SubprocVecEnv))


def test_a_step_runs_before_its_wait(tmp_path):
    (tmp_path / "open").touch()
    with closing(SubprocVecEnv([partial(Gated, tmp_path)], "forkserver")) as envs:
        envs.reset()
        (tmp_path / "open").unlink()
        envs.step_async(np.array([0]))
        wait_until((tmp_path / "step").exists)
        (tmp_path / "open").touch()
        assert envs.step_wait()[0].tolist() == [1]


def test_exceptions_keep_their_class():
    with closing(SubprocVecEnv([Fragile], processes=0)) as envs, pytest.raises(KeyError):
        envs.reset()
        envs.step(np.array([1]))


def test_an_agent_learns_the_same_weights_through_make_vec_env(tmp_path):
    def learn(kind, keywords, folder):
        envs = make_vec_env(
            "CartPole-v1", 2, 0, monitor_dir=folder, vec_env_cls=kind, vec_env_kwargs=keywords
        )
        with closing(envs):
            weights = A2C("MlpPolicy", envs, seed=0).learn(200).policy.parameters_to_vector()
        return weights, sorted(load_results(folder)["r"])

    assert_same(
        learn(SubprocVecEnv, FORKS, str(tmp_path / "ours")), learn(None, {}, str(tmp_path / "theirs"))
    )


def test_sb3s_atari_wrappers_play_the_same():
    import ale_py  # noqa: F401 (registers the games)

    build = partial(make_atari_env, "BreakoutNoFrameskip-v4", 1, 0)
    with closing(build()) as theirs, closing(build(vec_env_cls=SubprocVecEnv, vec_env_kwargs=FORKS)) as ours:
        for _ in range(2):
            assert_same(ours.reset(), theirs.reset())
            for _ in range(60):
                (states, _, dones, _), (expected, _, ends, _) = (
                    each.step(np.array([1])) for each in (ours, theirs)
                )
                assert_same((states, dones), (expected, ends))
