"""Plays PettingZoo envs as their own manual says, and compares a pool's results with that."""

import numpy as np

from tests.tasks.contract import same


class ByHand:
    """One env. ``states`` has the latest observation of each agent in the game."""

    def __init__(self, env, seed):
        self.env, self.turns = env, hasattr(env, "agent_iter")
        self.reset(seed)

    @property
    def acting(self):
        return [self.env.agent_selection] if self.turns else list(self.env.agents)

    def reset(self, seed=None):
        result = self.env.reset(seed=seed)
        self.states = {each: self.env.observe(each) for each in self.env.agents} if self.turns else result[0]
        self.returns, self.length = dict.fromkeys(self.env.possible_agents, 0.0), 0

    def step(self, actions):
        """Returns the rewards, and for each agent that ended, its last state and whether it terminated."""
        env, ends = self.env, {}
        if self.turns:
            env.step(actions[env.agent_selection])
            rewards = dict(env.rewards)
            while env.agents and any((last := env.last())[2:4]):
                ends[env.agent_selection] = last[0], last[2]
                env.step(None)
            states = {agent: env.observe(agent) for agent in env.agents}
        else:
            states, rewards, terminations, truncations, _ = env.step(
                {each: actions[each] for each in env.agents}
            )
            ends = {
                each: (states[each], terminations[each])
                for each in states
                if terminations[each] or truncations[each]
            }
        self.states = {agent: states[agent] for agent in env.agents}
        self.length += 1
        for agent, reward in rewards.items():
            self.returns[agent] += reward
        return rewards, ends


def of_agent(spaces, batch, task, agent):
    """One agent's value in one task of a batch. ``spaces`` has all agents' own."""
    first, *others = spaces.values()
    if any(other != first for other in others):
        return at(batch[agent], task)
    return at(at(batch, task), list(spaces).index(agent))


def at(batch, index):
    return {key: at(part, index) for key, part in batch.items()} if isinstance(batch, dict) else batch[index]


def is_zero(state):
    return (
        all(map(is_zero, state.values())) if isinstance(state, dict) else state is None or not np.any(state)
    )


def legal_actions(tasks, states, generator):
    actions = tasks.sample_actions()
    if isinstance(states, dict) and "action_mask" in states:
        actions = (states["action_mask"] * generator.random(states["action_mask"].shape)).argmax(-1)
    return actions


def check_position(tasks, states, envs):
    for task, env in enumerate(envs):
        assert tasks.acting[task].tolist() == [agent in env.acting for agent in tasks.agents]
        assert tasks.present[task].tolist() == [agent in env.states for agent in tasks.agents]
        for agent in tasks.agents:
            state = of_agent(tasks.observation_spaces, states, task, agent)
            assert same(env.states[agent], state) if agent in env.states else is_zero(state)
        if tasks.global_states is not None:
            assert same(env.env.state(), at(tasks.global_states, task))


def check_step(tasks, actions, result, envs):
    """Step ``envs`` too, and compare. Returns how many agents left a game that went on."""
    states, rewards, dones, infos = result
    terminated, truncated, left = infos.array("terminated"), infos.array("truncated"), 0
    for task, env in enumerate(envs):
        expected, ends = env.step(
            {each: of_agent(tasks.action_spaces, actions, task, each) for each in tasks.agents}
        )
        info = infos[task]
        assert rewards[task].tolist() == [expected.get(agent, 0) for agent in tasks.agents]
        assert terminated[task].tolist() == [agent in ends and ends[agent][1] for agent in tasks.agents]
        assert truncated[task].tolist() == [agent in ends and not ends[agent][1] for agent in tasks.agents]
        last = {
            name: each["terminal_observation"]
            for name, each in info["agents"].items()
            if "terminal_observation" in each
        }
        assert same({agent: ends[agent][0] for agent in tasks.agents if agent in ends}, last)
        assert dones[task] == (not env.env.agents) == ("episode" in info)
        if dones[task]:
            parts = {f"r/{agent}": total for agent, total in env.returns.items()}
            assert info["episode"] == {
                "r": np.sum([*parts.values()]),
                "l": env.length,
                "t": info["episode"]["t"],
                **parts,
            }
            assert info["TimeLimit.truncated"] == truncated[task].any()
            env.reset()
        else:
            left += len(ends)
    check_position(tasks, states, envs)
    return left


def play_beside(tasks, build, steps, seed=3):
    """Returns the numbers of episodes, and of agents that left in the middle of one."""
    envs = [ByHand(build(), seed + task) for task in range(len(tasks))]
    states, generator = (
        tasks.reset(seed=[seed + task for task in range(len(tasks))]),
        np.random.default_rng(0),
    )
    check_position(tasks, states, envs)
    episodes = left = 0
    for _ in range(steps):
        actions = legal_actions(tasks, states, generator)
        states, _, dones, _ = result = tasks.step(actions)
        episodes, left = episodes + dones.sum(), left + check_step(tasks, actions, result, envs)
    return episodes, left
