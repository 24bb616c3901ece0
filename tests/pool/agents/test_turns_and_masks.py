"""Turn-based envs that pay in different ways, and action masks in each form that envs give them."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import parallel_to_aec
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable import evaluation as maskable
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3 import A2C
from stable_baselines3.common.evaluation import evaluate_policy

from deeprl_tasks import Actor, ParallelizedTask, PettingZooTask, evaluate
from deeprl_tasks.adapters import to_sb3
from tests.pool.agents.envs import spread


class Rounds(AECEnv):
    """Each of three rounds pays 1 to "x" and 2 to "y", through ``rewards``, ``last`` or both."""

    metadata, possible_agents = {"name": "rounds"}, ["x", "y"]

    def __init__(self, through):
        self.through = through

    def observation_space(self, agent):
        return spaces.Discrete(2)

    action_space = observation_space

    def observe(self, agent):
        return 0

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves, self.infos = ["x", "y"], "x", 0, {"x": {}, "y": {}}
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys("xy", 0) for _ in range(4)
        )

    def step(self, action):
        if action is None:
            return self._was_dead_step(action)
        self._cumulative_rewards[self.agent_selection], self.moves = 0, self.moves + 1
        self.rewards = {"x": 0, "y": 0} if self.moves % 2 else {"x": 1, "y": 2}
        if self.through != "rewards":
            self._accumulate_rewards()
        if self.through == "last":
            self._clear_rewards()
        self.terminations, self.agent_selection = dict.fromkeys("xy", self.moves == 6), "xy"[self.moves % 2]


@pytest.mark.parametrize("through", ["rewards", "last", "both"])
def test_returns_are_what_the_env_pays_in_either_way(through):
    with ParallelizedTask(partial(Rounds, through), 1, processes=0) as tasks:
        columns = evaluate(tasks, lambda states: [[0, 0]], 2).columns
    assert (columns["r/x"].tolist(), columns["r/y"].tolist()) == ([3, 3], [6, 6])


def test_a_parallel_env_in_turns_pays_each_round_once():
    turns, parallel = PettingZooTask(parallel_to_aec(spread())), spread()
    turns.reset(seed=0), parallel.reset(seed=0)
    while parallel.agents:
        *waiting, paid = (turns.step(dict.fromkeys(turns.acting, 1))[1] for _ in range(3))
        assert paid == parallel.step(dict.fromkeys(parallel.agents, 1))[1]
        assert not any(reward for rewards in waiting for reward in rewards.values())


class Team(ParallelEnv):
    """Three steps, each of which pays 1 and allows "a" and "b" one action. "c" never joins."""

    metadata, possible_agents = {"name": "team"}, ["a", "b", "c"]

    def __init__(self, form="info"):
        self.form = form
        if form == "method":
            self.action_masks = lambda: {agent: self.mask(agent) for agent in self.agents}

    def observation_space(self, agent):
        step = spaces.Discrete(4)
        return spaces.Dict(step=step, action_mask=spaces.MultiBinary(4)) if self.form == "state" else step

    def action_space(self, agent):
        return spaces.MultiDiscrete([2, 4]) if self.form in ("list", "tuple") else spaces.Discrete(4)

    def mask(self, agent):
        mask = np.eye(4, dtype=np.int8)[(self.steps + "ab".index(agent)) % 4]
        if self.form in ("list", "tuple"):
            return {"list": list, "tuple": tuple}[self.form]([np.array([0, 1], np.int8), mask])
        return None if self.form == "None for b" and agent == "b" else mask

    def results(self):
        states, infos = dict.fromkeys("ab", self.steps), {agent: {} for agent in "ab"}
        for agent in "ab":
            if self.form == "state":
                states[agent] = {"step": self.steps, "action_mask": self.mask(agent)}
            elif self.form != "method" and (self.form, agent) != ("no key for b", "b"):
                infos[agent]["action_mask"] = self.mask(agent)
        return states, infos

    def reset(self, seed=None, options=None):
        self.steps, self.agents = 0, ["a", "b"]
        return self.results()

    def step(self, actions):
        for agent, action in actions.items():
            if not self.form.endswith(f" {agent}"):
                assert np.ravel(action)[-1] == (self.steps + "ab".index(agent)) % 4, "an illegal action"
        self.steps += 1
        self.agents = self.agents if self.steps < 3 else []
        states, infos = self.results()
        ended = dict.fromkeys("ab", not self.agents)
        return states, dict.fromkeys("ab", 1), ended, dict.fromkeys("ab", False), infos


FORMS = ["info", "state", "method", "list", "tuple", "None for b", "no key for b"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sweep(at_most=2)
def test_maskable_ppo_learns_and_is_evaluated_with_each_rows_mask(form):
    with ParallelizedTask(partial(Team, form), 2, processes=0) as tasks:
        envs, policy = to_sb3(tasks), "MultiInputPolicy" if form == "state" else "MlpPolicy"
        model = MaskablePPO(policy, envs, n_steps=4, batch_size=24, n_epochs=1, seed=0)
        assert maskable.evaluate_policy(model, envs, 6) == (3, 0)
        model.learn(24)
        masks = get_action_masks(envs)[:, -4:].astype(int).tolist()
    of_b = [1] * 4 if form.endswith("for b") else [0, 0, 1, 0]
    assert masks == [[0, 1, 0, 0], of_b, [1] * 4] * 2


def test_masks_follow_a_load():
    with ParallelizedTask(Team, 1, processes=0) as tasks:
        envs = to_sb3(tasks)
        envs.reset()
        envs.step(np.array([0, 1, 0]))
        snapshot = tasks.state_dict()
        envs.step(np.array([1, 2, 0]))
        tasks.load_state_dict(snapshot)
        assert envs.env_method("action_masks", indices=[1])[0].argmax() == 2


class Obedient(Actor):
    def act(self, seen, memory):
        if not isinstance(seen.action_mask, dict):
            return seen.action_mask.argmax(-1), None
        parts = [seen.action_mask[agent] for agent in "aba"]
        return np.array([[part.argmax(-1) for part in each] for each in parts]).transpose(2, 0, 1), None


@pytest.mark.parametrize("form", ["list", "tuple", "None for b"])
def test_an_actor_sees_ragged_and_absent_masks(form):
    with ParallelizedTask(partial(Team, form), 2, processes=0) as tasks:
        tasks.reset()
        if form == "None for b":
            assert tasks.reset_infos[0]["action_mask"].tolist() == [[1, 0, 0, 0], [1] * 4, [0] * 4]
        assert tasks.rollout(Obedient(), 7).rewards.sum() == 28


class Unmasked(Team):
    def step(self, actions):
        return super().step({})


def test_sb3s_evaluation_ends_although_an_agent_never_joins():
    with ParallelizedTask(Unmasked, 1, processes=0) as tasks:
        envs = to_sb3(tasks)
        assert evaluate_policy(A2C("MlpPolicy", envs), envs, return_episode_rewards=True) == ([3] * 10,) * 2
