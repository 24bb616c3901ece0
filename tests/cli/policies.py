"""Policies that keep state in every way that ``run --resume`` saves, and that can stop their run."""

import random
import signal
from pathlib import Path

import numpy as np

from deeprl_tasks import Actor

GENERATOR = np.random.default_rng(0)
#: The tests set this to the number of further calls after which a policy sends SIGTERM to its own process.
calls_left = None


def count_call():
    global calls_left
    if calls_left is not None and (calls_left := calls_left - 1) == 0:
        signal.raise_signal(signal.SIGTERM)


def global_generators(states):
    count_call()
    return (np.random.randint(2, size=len(states)) + random.randrange(2)) % 2


def module_generator(states):
    count_call()
    return GENERATOR.integers(2, size=len(states))


def closure():
    generators = [random.Random(1)]
    return lambda states: count_call() or [generators[0].randrange(2) for _ in states]


class LateGenerator:
    def __call__(self, states):
        count_call()
        if not hasattr(self, "generator"):
            self.generator = np.random.RandomState(2)
        return self.generator.randint(2, size=len(states))


class Counts:
    def __init__(self):
        self.calls = 0

    def __call__(self, states):
        count_call()
        self.calls += 1
        return np.full(len(states), self.calls // 3 % 2)

    def get_state(self):
        return self.calls

    def set_state(self, state):
        self.calls = state


class Unsaveable(Counts):
    def get_state(self):
        return object()


class Remembers(Actor):
    """Its actions depend on its memory, the last rewards, the starts and a generator."""

    def __init__(self):
        self.generator = np.random.default_rng(np.random.randint(1000))

    def start(self, observation_space, action_space):
        return {"sum": np.zeros((), np.int64)}

    def act(self, seen, memory):
        count_call()
        rewards = seen.rewards.reshape(len(seen.ids), -1).sum(axis=1).astype(int)
        total = memory["sum"] + self.generator.integers(3, size=len(seen.ids)) + rewards
        return (total // 3 + seen.starts) % 2, {"sum": total}


def torch_generators():
    import torch

    torch.manual_seed(3)
    own = torch.Generator().manual_seed(4)

    def act(states):
        count_call()
        return (torch.randint(2, (len(states),)) + torch.randint(2, (len(states),), generator=own)) % 2

    return act


def from_file(game, path):
    action = int(Path(path).read_text())
    return lambda states: np.full(len(states), action)


def constant(states, game, action=0):
    return np.full(len(states), action if game == "tests.faulty:Walk" else 0)
