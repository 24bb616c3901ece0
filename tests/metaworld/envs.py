"""Meta-World's envs as users build them, and its scripted experts."""

import warnings

import gymnasium
import metaworld
import numpy as np
from metaworld.policies import ENV_POLICY_MAP

NAMES = [name.removesuffix("-v3") for name in metaworld.ALL_V3_ENVIRONMENTS]


def with_random_goals(name, seed=0):
    """As TD-MPC2 and many later papers build it, but on the env's own generator."""
    env = metaworld.ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE[f"{name}-v3-goal-observable"](seed=seed)
    env._freeze_rand_vec, env.seeded_rand_vec = False, True
    return env


def registered(name, seed=0, **options):
    options |= {"env_name": f"{name}-v3", "seed": seed, "num_goals": 4, "disable_env_checker": True}
    return gymnasium.make("Meta-World/MT1", **options)


def expert(name):
    """A function of the state. Its actions often lie beyond the bounds."""
    policy = ENV_POLICY_MAP[f"{name}-v3"]()

    def act(state):
        with warnings.catch_warnings(action="ignore"):
            return np.array(policy.get_action(state[:39].copy()))

    return act
