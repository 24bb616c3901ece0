"""Real multi-agent envs, and small ones whose agents come and go."""

import os
import signal
from functools import partial
from importlib import import_module
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from deeprl_tasks import MultiTask, RamAtari


def real(module, turns=False, **options):
    def build():
        found = import_module(module)
        return (found.env if turns else found.parallel_env)(**options)

    return build


KAZ = "pettingzoo.butterfly.knights_archers_zombies.knights_archers_zombies"
spread = real("mpe2.simple_spread_v4", max_cycles=6)
connect_four = real("pettingzoo.classic.connect_four.connect_four", turns=True)

#: Each with enough steps to cross the end of an episode.
REAL = {
    "simple_spread": (spread, 15),
    "simple_spread in turns": (
        real("mpe2.simple_spread_v4", True, max_cycles=3, continuous_actions=True),
        20,
    ),
    "simple_adversary": (real("mpe2.simple_adversary_v3", max_cycles=6), 15),
    "speaker_listener": (real("mpe2.simple_speaker_listener_v4", max_cycles=6), 15),
    "pursuit": (real("pettingzoo.sisl.pursuit.pursuit", max_cycles=5, n_pursuers=3, n_evaders=4), 12),
    "knights_archers_zombies": (real(KAZ, spawn_delay=2, max_zombies=20), 170),
    "connect_four": (connect_four, 45),
}


def two_games():
    limits = {"Breakout": 25, "Boxing": 40}
    return MultiTask({game: partial(RamAtari, game, max_frames=4 * steps) for game, steps in limits.items()})


class Relay(ParallelEnv):
    """ "a" plays steps 1 and 2, "b" joins after step 1, and "b" and "c" are cut short at step 4.

    A state is the step's number and a random draw. The reward is the action plus a tenth of that number.
    With ``fault``, the first third step that finds that file removes it and kills the process.
    """

    metadata = {"name": "relay"}  # noqa: RUF012

    def __init__(self, fault=None):
        self.possible_agents, self.fault = ["a", "b", "c"], fault
        self.np_random = np.random.default_rng()

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3, start=1)

    def observe(self, agent):
        return np.array([self.steps + 1, self.np_random.random()], np.float32)

    def state(self):
        return {"steps": np.array([self.steps], np.int32), "playing": np.int64(len(self.agents))}

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        self.steps, self.agents = 0, ["a", "c"]
        return {agent: self.observe(agent) for agent in self.agents}, {"a": {"first": True}, "c": {}}

    def step(self, actions):
        assert list(actions) == self.agents
        self.steps += 1
        if self.steps == 3 and self.fault and Path(self.fault).exists():
            Path(self.fault).unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        moved = ["a", "b", "c"] if self.steps == 1 else self.agents
        terminations = {agent: agent == "a" and self.steps == 2 for agent in moved}
        truncations = dict.fromkeys(moved, self.steps == 4)
        self.agents = [agent for agent in moved if not (terminations[agent] or truncations[agent])]
        rewards = {agent: actions.get(agent, 0) + self.steps / 10 for agent in moved}
        infos = {agent: {"at": self.steps} if agent == "c" else {} for agent in moved}
        return {agent: self.observe(agent) for agent in moved}, rewards, terminations, truncations, infos


class SavedRelay(Relay):
    """Has a state of its own, so it is saved without a replay."""

    def get_state(self):
        return self.steps, self.agents, self.np_random.bit_generator.state

    def set_state(self, state):
        self.steps, self.agents, self.np_random.bit_generator.state = state


class NestedRelay(Relay):
    """Its states are dicts, with a part that has no fixed size."""

    def observation_space(self, agent):
        return spaces.Dict(
            numbers=super().observation_space(agent), word=spaces.Text(9), step=spaces.Discrete(9)
        )

    def observe(self, agent):
        return {
            "numbers": super().observe(agent),
            "word": agent * (1 + self.steps),
            "step": np.int64(self.steps),
        }


class UnevenRelay(NestedRelay):
    """Agent "a" has other spaces than the rest."""

    def observation_space(self, agent):
        return super().observation_space(agent) if agent == "a" else spaces.Discrete(9)

    def action_space(self, agent):
        return spaces.Discrete(2) if agent == "a" else super().action_space(agent)

    def observe(self, agent):
        return super().observe(agent) if agent == "a" else np.int64(self.steps + 1)


class TwoGoals(gymnasium.Env):
    """Three steps, each with the reward (action, -step)."""

    observation_space, action_space = spaces.Discrete(9), spaces.Discrete(3)
    reward_space = spaces.Box(-9, 9, (2,))

    def reset(self, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return self.steps, np.array([action, -self.steps], np.float32), self.steps == 3, False, {}

    def get_state(self):
        return self.steps

    def set_state(self, state):
        self.steps = state


class Costly(TwoGoals):
    """Six values a step, with the step's number as the cost."""

    reward_space = None

    def step(self, action):
        state, _, terminated, _, info = super().step(action)
        return state, 1.0, self.steps, False, terminated, info
