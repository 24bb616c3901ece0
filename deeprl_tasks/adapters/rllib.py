"""Tasks for RLlib: all games as the agents of one env, or one game per worker, and their returns."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import gymnasium

from deeprl_tasks.adapters.multi_agent import MultiTaskEnv
from deeprl_tasks.common.extras import install_command
from deeprl_tasks.common.notices import notice
from deeprl_tasks.errors import MissingDependency
from deeprl_tasks.monitor.recorder import reported_episode
from deeprl_tasks.monitor.writer import LogDir
from deeprl_tasks.tasks.agents import ALL, ByAgent
from deeprl_tasks.tasks.multi import MultiTask, TaskFn

_PLAYER = "player"
_EPISODES_AVERAGED = 100


def _rllib_class(module: str, name: str) -> Any:
    """RLlib's class or, if RLlib is not installed, a stand-in whose constructor says how to get it."""
    try:
        return getattr(import_module(module), name)
    except ImportError as error:  # plain Ray has RLlib's modules, but not what they need
        problem = f"This needs RLlib. Run `{install_command('rllib')}`. Importing it failed with: {error}"

    def refuse(self: object) -> None:
        raise MissingDependency(problem)

    return type(name, (), {"__init__": refuse})


MultiAgentEnv = _rllib_class("ray.rllib.env.multi_agent_env", "MultiAgentEnv")
RLlibCallback = _rllib_class("ray.rllib.callbacks.callbacks", "RLlibCallback")


def to_rllib(multi: MultiTask) -> Any:
    """``multi`` as an RLlib ``MultiAgentEnv``. Closing that closes ``multi``."""
    return _MultiAgentEnv(multi)


def rllib_game_per_worker(task_fns: Sequence[TaskFn], log_dir: LogDir = None) -> Callable[[Any], Any]:
    """An env creator for ``ray.tune.register_env``: the first worker plays the first task, and so on in turn.

    An episode is a whole game. Workers share one policy, so the tasks need the same spaces.
    """
    if isinstance(task_fns, str) or not isinstance(task_fns, Sequence):
        raise TypeError(f"Expected a list of tasks, such as ['Pong', 'Breakout'], but found {task_fns!r}.")
    if not task_fns:
        raise ValueError("Expected at least one task, but the list is empty.")
    return partial(_worker_env, tuple(task_fns), log_dir)


class RLlibGameReturns(RLlibCallback):  # type: ignore[misc, valid-type]
    """Logs ``game_return_mean`` and ``game_len_mean`` by task name, over each game's last 100 episodes."""

    def on_episode_end(
        self, *, episode: Any, metrics_logger: Any, prev_episode_chunks: Any = None, **_: Any
    ) -> None:
        # An agent may have finished in an earlier sampling round than the whole episode.
        last_infos = {
            agent: part.get_infos(-1)
            for chunk in (*(prev_episode_chunks or ()), episode)
            for agent, part in getattr(chunk, "agent_episodes", {_PLAYER: chunk}).items()
            if part.is_done
        }
        for info in last_infos.values():
            if "game" in info and (reported := reported_episode(info)):
                for metric, value in zip(("game_return_mean", "game_len_mean"), reported, strict=True):
                    key = (metric, info["game"])
                    metrics_logger.log_value(key, value, reduce="mean", window=_EPISODES_AVERAGED)


class _MultiAgentEnv(MultiTaskEnv, MultiAgentEnv):  # type: ignore[misc, valid-type]
    """A ``MultiTask`` with RLlib's flags for the end of all agents."""

    def step(self, action_dict: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        states, rewards, terminated, truncated, infos = super().step(action_dict)
        # RLlib wants an agent listed for as long as a step's dicts mention it.
        self.agents = list(states)
        over = not self._multi.agents
        # If any agent was truncated, report the whole as truncated. RLlib would pass a termination on
        # to that agent, which would then not bootstrap.
        truncated[ALL] = over and any(truncated.values())
        terminated[ALL] = over and not truncated[ALL]
        return states, rewards, terminated, truncated, infos


def _worker_env(task_fns: Sequence[TaskFn], log_dir: LogDir, env_config: Any) -> "_OneGame":
    workers = max(env_config.num_workers or 0, 1)
    if workers < len(task_fns):
        notice(f"RLlib has workers for only {workers} of the {len(task_fns)} games. Raise num_env_runners.")
    # Remote workers count from 1. Number 0 is the driver, which samples only when it is alone.
    turn = max((env_config.worker_index or 0) - 1, 0)
    return _OneGame(MultiTask({_PLAYER: task_fns[turn % len(task_fns)]}, log_dir))


class _OneGame(gymnasium.Env[Any, Any]):
    """A ``MultiTask`` of one agent as a plain env, so that an episode is a whole game."""

    def __init__(self, multi: MultiTask) -> None:
        self._env = env = MultiTaskEnv(multi)
        self.metadata, self.render_mode = env.metadata, env.render_mode
        self.observation_space = env.observation_spaces[_PLAYER]
        self.action_space = env.action_spaces[_PLAYER]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        return tuple(part[_PLAYER] for part in self._env.reset(seed, options))

    def step(self, action: Any) -> Any:
        return tuple(part[_PLAYER] for part in self._env.step({_PLAYER: action}))

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()
