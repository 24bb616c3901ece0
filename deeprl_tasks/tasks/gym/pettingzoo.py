"""A PettingZoo env, parallel or turn-based, as a task."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from deeprl_tasks.monitor.recorder import EpisodeRecorder, add_episode, as_reward
from deeprl_tasks.monitor.writer import LogDir, safe_name
from deeprl_tasks.tasks.agents import ALL, ByAgent, MultiAgentTask
from deeprl_tasks.tasks.base import TRUNCATED, Info, Options, checked_action
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.gym.spaces import copy_of, gymnasium_space
from deeprl_tasks.tasks.state.formats import saved_as

_CLASSES = ("pettingzoo.utils.env.ParallelEnv", "pettingzoo.utils.env.AECEnv")

#: The states, rewards, terminations, truncations and infos of a step, as a parallel env returns them.
_Results = tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]


def is_pettingzoo_env(candidate: Any) -> bool:
    """Whether this is one of PettingZoo's envs, or has their interface."""
    # A wrapper that plays one agent may derive from their classes, but has a single action space.
    if isinstance(candidate, type) or not callable(getattr(candidate, "action_space", None)):
        return False
    is_theirs = any(isinstance(candidate, envs.class_at(path) or ()) for path in _CLASSES)
    return is_theirs or hasattr(candidate, "possible_agents")


@saved_as("PettingZooTask")
class PettingZooTask(MultiAgentTask):
    """A task over a PettingZoo env. In a turn-based one, a step is one agent's move."""

    _recorder: EpisodeRecorder | None = None
    _saved_fields = (*MultiAgentTask._saved_fields, "_scores", "_paid", "sitting_out")

    def __init__(self, env: Any, log_dir: LogDir = None) -> None:
        super().__init__()
        self.name = safe_name(getattr(env, "metadata", {}).get("name", type(envs.innermost(env)).__name__))
        agents = list(getattr(env, "possible_agents", ()))
        if not agents or len({*map(str, agents), ALL}) != len(agents) + 1:
            raise TypeError(
                f"Expected {self.name} to list each agent that may ever play once in `possible_agents`, "
                f"but found {agents or 'none'}. Set it in the env's constructor. "
                f"Names must differ as text, and none may be {ALL!r}."
            )
        self.agents = []
        #: Each agent's return and number of steps since it joined.
        self._scores: dict[Any, tuple[float, int]] = {}
        #: In a turn-based env, what each agent has been paid since its latest turn began.
        self._paid: dict[Any, float] = {}
        self.turn_based = hasattr(env, "agent_iter")
        self._set_spaces(
            {agent: gymnasium_space(env.observation_space(agent)) for agent in agents},
            {agent: gymnasium_space(env.action_space(agent)) for agent in agents},
        )
        self._episode_counter.part_names = self.possible_agents
        self.env = self.set_monitor(env, log_dir)

    def step(self, action: Mapping[Any, Any]) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent]:  # type: ignore[override]
        """Return the states, rewards, dones and infos by agent. Actions of other agents are ignored."""
        states, rewards, dones, infos = self._play(self._checked(action))
        return {agent: copy_of(state) for agent, state in states.items()}, rewards, dones, infos

    def _unchecked_step(self) -> Callable[[Any], Any]:
        return self._play if getattr(self.step, "__func__", None) is PettingZooTask.step else self.step

    def _play(self, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent]:
        before = set(self.agents)
        self.agents = []  # if the env raises, only a reset may follow
        states, rewards, terminations, truncations, infos = (
            self._take_turn(actions) if self.turn_based else self._parts(self.env.step(actions), "step", 5)
        )
        listed = dict.fromkeys(self.env.agents)
        self._check_names(listed, states, rewards)
        infos, dones = dict(infos), {}
        for agent in self.possible_agents:
            ended = agent not in listed or terminations.get(agent) or truncations.get(agent)
            # Some envs go on reporting the end of an agent that has left.
            if agent in before or (not ended and agent in states):
                dones[agent] = bool(ended)
                if ended:
                    cut_short = bool(truncations.get(agent) and not terminations.get(agent))
                    infos[agent] = {**(infos.get(agent) or {}), TRUNCATED: cut_short}
        playing = [agent for agent, done in dones.items() if not done]
        self._check_states(playing, states)
        states = {agent: states[agent] for agent in dones if agent in states}
        rewards = dict.fromkeys(dones, 0.0) | {agent: as_reward(each) for agent, each in rewards.items()}
        self.agents, dones[ALL] = playing, not playing
        self.sitting_out = tuple(agent for agent in self.sitting_out if agent not in dones)
        self._count(before, rewards, dones, infos)
        return states, rewards, dones, infos

    def sample_action(self) -> ByAgent:
        """A random action for each agent that must act."""
        return {agent: self.env.action_space(agent).sample() for agent in self.acting}

    def set_monitor(self, env: Any, log_dir: LogDir) -> Any:
        """Log this task's episodes in ``log_dir``. It needs no wrapper, so ``env`` is returned as it is."""
        if log_dir is not None:
            self._recorder = EpisodeRecorder(self.name, log_dir)
            self._recorder.part_names = self.possible_agents
        return env

    def render(self) -> Any:
        """The current frame, as an RGB array."""
        # These envs keep their render mode in several layers.
        layers = [layer for layer in envs.layers(self.env) if "render_mode" in vars(layer)]
        return envs.render_env(self.env, drawing=layers)

    def _restart(self, seed: int | None, options: Options) -> tuple[Any, Info]:
        env, self.agents, self._scores = self.env, [], {}
        self._paid = dict.fromkeys(self.possible_agents, 0.0)
        if self._recorder is not None:
            self._recorder.begin()
        result = env.reset(seed=seed, **({} if options is None else {"options": options}))
        self._check_names(env.agents)
        if not env.agents:
            raise ValueError(
                f"Expected {self.name} to have an agent in `agents` after a reset, but it has none."
            )
        states, infos = (
            ({agent: env.observe(agent) for agent in env.agents}, env.infos)
            if self.turn_based
            else self._parts(result, "reset", 2)
        )
        self._check_names(states)
        self._check_states(env.agents, states)
        self.agents = [agent for agent in self.possible_agents if agent in env.agents]
        self.sitting_out = tuple(agent for agent in self.possible_agents if agent not in env.agents)
        return {agent: states[agent] for agent in self.agents}, infos

    def _take_turn(self, actions: ByAgent) -> _Results:
        """Make one move, and then the empty moves with which PettingZoo takes out the agents that ended."""
        env = self.env
        env.step(*actions.values())
        states, rewards, terminations, truncations, infos = {}, self._rewards_of_move(), {}, {}, {}
        while env.agents and (env.terminations[agent := env.agent_selection] or env.truncations[agent]):
            if agent in states:
                raise ValueError(
                    f"Expected {agent!r} to leave `agents` in the step(None) after its end, but it stayed. "
                    "Have the env's step call _was_dead_step for such an agent."
                )
            states[agent], infos[agent] = copy_of(env.observe(agent)), env.infos[agent]
            terminations[agent], truncations[agent] = env.terminations[agent], env.truncations[agent]
            env.step(None)
            for other, reward in self._rewards_of_move().items():
                rewards[other] = rewards.get(other, 0) + reward
        states |= {agent: env.observe(agent) for agent in env.agents}
        return states, rewards, terminations, truncations, {**infos, **env.infos}

    def _rewards_of_move(self) -> ByAgent:
        """The env's ``rewards``. The agent whose turn begins also gets what only ``last()`` pays it."""
        env, paid = self.env, self._paid
        rewards = {agent: as_reward(reward) for agent, reward in env.rewards.items()}
        paid.update({agent: paid[agent] + reward for agent, reward in rewards.items() if agent in paid})
        if env.agents:
            agent = env.agent_selection
            with suppress(AttributeError, KeyError):  # some envs pay through `rewards` alone
                owed = as_reward(env.last(observe=False)[1])
                if owed and not math.isclose(owed, paid[agent], rel_tol=1e-5, abs_tol=1e-6):
                    rewards[agent] = rewards.get(agent, 0.0) + owed - paid[agent]
            paid[agent] = 0.0
        return rewards

    def _acting(self) -> list[Any]:
        return [self.env.agent_selection] if self.turn_based and self.agents else self.agents

    def _checked_for(self, agent: Any, action: Any) -> Any:
        return checked_action(action, self.action_spaces[agent])

    def _parts(self, result: Any, method: str, count: int) -> Any:
        if not isinstance(result, tuple | list) or len(result) != count:
            raise TypeError(
                f"Expected {self.name}'s {method} to return {count} dicts, but found {result!r:.80}. "
                "Update the env to PettingZoo's present interface."
            )
        return result

    def _check_names(self, *found: Any) -> None:
        for agents in found:
            if strangers := [agent for agent in agents if agent not in self.action_spaces]:
                raise ValueError(
                    f"Expected only agents from possible_agents, {list(self.possible_agents)!r:.200}, but "
                    f"{self.name} returned {strangers[0]!r}. List every agent that may ever play there."
                )

    def _check_states(self, playing: list[Any], states: ByAgent) -> None:
        if missing := [agent for agent in playing if agent not in states]:
            raise ValueError(
                f"Expected an observation for each agent in `agents`, but {missing[0]!r} has none."
            )

    def _count(self, played: set[Any], rewards: ByAgent, dones: ByAgent, infos: ByAgent) -> None:
        for agent, reward in rewards.items():
            total, length = self._scores.get(agent, (0.0, 0))
            total, length = self._scores[agent] = total + reward, length + (agent in played)
            if dones.get(agent):
                add_episode(infos[agent], {"r": total, "l": length})
                del self._scores[agent]
        # A pool counts the task's episodes itself, but not the one in which a lone task is evaluated.
        if self._was_reset and not self.inside_evaluate:
            return
        parts = np.array([rewards.get(agent, 0.0) for agent in self.possible_agents])
        for counter in filter(None, (self._episode_counter, self._recorder)):
            counter.add_parts(parts)
            if dones[ALL]:
                counter.finish({})
