"""What a pool must return: plain Gymnasium envs, stepped by hand."""

import copy
from collections.abc import Mapping

import numpy as np
from gymnasium import spaces

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def assert_same(found, expected, where="value"):
    """Equal in type, dtype, shape and every bit of content."""
    assert type(found) is type(expected), f"{where}: {found!r} is not like {expected!r}"
    if isinstance(expected, Mapping):
        assert found.keys() == expected.keys(), where
        for key in expected:
            assert_same(found[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), where
        for position, (one, other) in enumerate(zip(found, expected, strict=True)):
            assert_same(one, other, f"{where}[{position}]")
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, where, strict=True)
    else:
        assert found == expected, where


def batched(space, values):
    """One value of ``space`` per task, in the form that a pool gives and takes."""
    if isinstance(space, spaces.Dict):
        return {key: batched(part, [value[key] for value in values]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(batched(part, [value[key] for value in values]) for key, part in enumerate(space))
    if isinstance(space, _ARRAYS):
        return np.array(values, space.dtype).reshape(len(values), *space.shape)
    return tuple(values)


def row(space, batch, position):
    if isinstance(space, spaces.Dict):
        return {key: row(part, batch[key], position) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(row(part, batch[key], position) for key, part in enumerate(space))
    return batch[position]


def without_times(infos):
    """Plain dicts, less the one entry that no two runs share."""
    infos = copy.deepcopy(list(infos))
    for info in infos:
        if "episode" in info:
            assert info["episode"].pop("t") >= 0
    return infos


class ByHand:
    """One env, with the episode bookkeeping that a pool promises."""

    def __init__(self, env, autoreset=True):
        self.env, self.autoreset = env, autoreset
        self.options = None
        self.episodes = []

    def reset(self, seed=None):
        self.state, self.reset_info = copy.deepcopy(self.env.reset(seed=seed, options=self.options))
        self.total, self.length, self.finished = 0.0, 0, False
        return self.state

    def step(self, action):
        self.state, reward, terminated, truncated, info = copy.deepcopy(self.env.step(action))
        self.total += float(reward)
        self.length += 1
        self.finished = done = bool(terminated or truncated)
        if done:
            space = self.env.observation_space
            info["terminal_observation"] = row(space, batched(space, [self.state]), 0)
            info["TimeLimit.truncated"] = not terminated
            info["episode"] = {"r": self.total, "l": self.length}
            self.episodes.append((self.total, self.length))
            if self.autoreset:
                self.reset()
                info["reset_info"] = self.reset_info
        return self.state, float(reward), done, info


def assert_step(space, found, transitions):
    """``found`` is what a pool returned; ``transitions`` has what each task's ``ByHand`` did."""
    states, rewards, dones, infos = ([each[field] for each in transitions] for field in range(4))
    assert_same(found[0], batched(space, states), "states")
    assert_same(found[1], np.array(rewards, np.float64), "rewards")
    assert_same(found[2], np.array(dones, bool), "dones")
    assert_same(without_times(found[3]), infos, "infos")


def assert_plays_like(pool, env_fn, steps):
    """Seed ``pool`` and plain envs alike, and compare random play. Returns the number of episodes."""
    seeds = list(range(10, 10 + len(pool)))
    plain = [ByHand(env_fn()) for _ in seeds]
    space, action_space = plain[0].env.observation_space, plain[0].env.action_space
    action_space.seed(0)
    first = pool.reset(seed=seeds)
    expected = batched(space, [each.reset(seed) for each, seed in zip(plain, seeds, strict=True)])
    results = []
    for _ in range(steps):
        actions = [_as_given(action_space, action_space.sample()) for _ in plain]
        found = pool.step(batched(action_space, actions))
        results.append((found, [each.step(action) for each, action in zip(plain, actions, strict=True)]))
    # Only now, so that a result which a later step has overwritten shows.
    assert_same(first, expected, "first states")
    for found, transitions in results:
        assert_step(space, found, transitions)
    return sum(len(each.episodes) for each in plain)


def _as_given(space, action):
    """A pool hands over a discrete action as a Python int."""
    if isinstance(space, spaces.Dict):
        return {key: _as_given(part, action[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_as_given(part, action[key]) for key, part in enumerate(space))
    return int(action) if isinstance(space, spaces.Discrete) else action
