"""Independent tasks as the agents of one environment."""

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import ExitStack
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.monitor.recorder import RECENT_EPISODES, EpisodeRecorder, as_reward, reported_episode
from deeprl_tasks.monitor.results import Results
from deeprl_tasks.monitor.writer import LogDir, safe_name
from deeprl_tasks.tasks.agents import ALL, ByAgent, MultiAgentTask
from deeprl_tasks.tasks.base import TRUNCATED, BaseTask, Options, Transition, reset_task
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.gym.spaces import gymnasium_space
from deeprl_tasks.tasks.recording import recorders_of
from deeprl_tasks.tasks.registry import build_task, takes_log_dir

TaskFn: TypeAlias = str | Callable[..., Any]


class MultiTask(MultiAgentTask):
    """One agent per task, each with its own spaces. An episode is one whole game of each.

    States, actions, spaces and dims are dicts by label. A task is a callable or a name, as in a pool.
    """

    def __init__(self, task_fns: Mapping[Any, TaskFn], log_dir: LogDir = None) -> None:
        super().__init__()
        _check_task_fns(task_fns)
        self._players: dict[Hashable, _Player] = {}
        with ExitStack() as built:
            for label, task_fn in task_fns.items():
                self._players[label] = _Player(task_fn, log_dir)
                built.callback(self._players[label].task.close)
            self._closers = built.pop_all()
        #: The tasks by label.
        self.tasks = MappingProxyType({label: player.task for label, player in self._players.items()})
        self.agents = []
        self.state_dim = {label: task.state_dim for label, task in self.tasks.items()}
        self.action_dim = {label: task.action_dim for label, task in self.tasks.items()}
        self._set_spaces(
            {label: gymnasium_space(task.observation_space) for label, task in self.tasks.items()},
            {label: gymnasium_space(task.action_space) for label, task in self.tasks.items()},
        )
        limits = [task.max_steps for task in self.tasks.values()]
        self.max_steps = None if None in limits else max(filter(None, limits), default=None)

    def seed(self, random_seed: int) -> None:
        """Seed the next reset, and ``sample_action``. Each agent gets a stream of its own."""
        streams = np.random.SeedSequence(whole_number("seed", random_seed)).spawn(len(self._players))
        for player, stream in zip(self._players.values(), streams, strict=True):
            player.seed(int(stream.generate_state(1)[0]) % 2**31)  # some simulators take only an int32

    def reset(self, *, seed: int | None = None, options: Options = None) -> ByAgent:
        """Start a new game for every agent. Each task gets the same ``options``."""
        if seed is not None:
            self.seed(seed)
        self.agents = []
        states = {label: player.start(options) for label, player in self._players.items()}
        self.reset_info = {label: dict(task.reset_info) for label, task in self.tasks.items()}  # type: ignore[misc]
        self.agents = list(self._players)
        return states

    def step(self, action: Mapping[Any, Any]) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent]:  # type: ignore[override]
        """Return the states, rewards, dones and infos of the agents that were playing.

        ``dones["__all__"]`` is true once every game has ended. Actions for finished agents are ignored.
        """
        actions = self._checked(action)
        # If a task raises, the others are out of step, so only a reset may follow.
        self.agents = []
        results = {label: self._players[label].step(each) for label, each in actions.items()}
        states, rewards, dones, infos = (
            {label: result[field] for label, result in results.items()} for field in range(4)
        )
        self.agents = [label for label, done in dones.items() if not done]
        return states, rewards, {**dones, ALL: not self.agents}, infos

    def sample_action(self) -> ByAgent:
        """A random action for each agent that is still playing."""
        return {label: self.tasks[label].sample_action() for label in self.agents}

    def render(self) -> Any:
        """The tasks' frames side by side."""
        frames = [task.render() for task in self.tasks.values()]
        height = max(len(frame) for frame in frames)
        return np.hstack([np.pad(frame, ((0, height - len(frame)), (0, 0), (0, 0))) for frame in frames])

    def close(self) -> None:
        """Close every task, even if one of them fails to."""
        self._closers.close()

    def _envs(self) -> list[Any]:
        return [env for task in self.tasks.values() for env in task._envs()]

    def _inner_tasks(self) -> Iterable[BaseTask]:
        return self.tasks.values()

    def _all_recorders(self) -> Iterable[EpisodeRecorder]:
        return [recorder for player in self._players.values() for recorder in player.recorders()]

    def _checked_for(self, agent: Any, action: Any) -> Any:
        return self._players[agent].checked(action)

    def episode_results(self) -> Results:
        """The latest 10,000 finished episodes of all agents."""
        recorders = [player.recorder for player in self._players.values()]
        rows = [(*episode, recorder.name) for recorder in recorders for episode in recorder.recent]
        rows = sorted(rows, key=lambda row: row[2])[-RECENT_EPISODES:]
        return Results(*([row[field] for row in rows] for field in range(4)))  # type: ignore[arg-type]


class _Player:
    """One task, played in whole games."""

    def __init__(self, task_fn: TaskFn, log_dir: LogDir) -> None:
        logs_itself = callable(task_fn) and takes_log_dir(task_fn)
        self.task = build_task(task_fn, log_dir if logs_itself else None)
        self.recorder = EpisodeRecorder(safe_name(self.task.name), None if logs_itself else log_dir)
        self.next_seed: int | None = None

    def seed(self, seed: int) -> None:
        self.next_seed = seed
        self.task.seed(seed)

    def start(self, options: Options) -> Any:
        seed, self.next_seed = self.next_seed, None
        # All agents get the same options, so a task that takes none is no error.
        takes_options = options and envs.accepts(self.task.reset, "options")
        self.task.abandon_game()
        self.recorder.begin()
        return reset_task(self.task, seed, copy.deepcopy(options) if takes_options else None)

    def recorders(self) -> list[EpisodeRecorder]:
        return [self.recorder, *recorders_of(self.task)]

    def checked(self, action: Any) -> Any:
        """Check the action, unless the task has its own ``step``, which may take other actions."""
        return self.task._checked(action) if type(self.task).step is BaseTask.step else action

    def step(self, action: Any) -> Transition:
        state, reward, done, info = self.task.step(action)
        reward, info = as_reward(reward), dict(info or {})
        self.recorder.add(reward)
        if done and self.task.game_continues:
            resumed = self.task.reset()
            if not reported_episode(self.task.reset_info):
                info.pop(TRUNCATED, None)
                return resumed, reward, False, info
            info["episode"] = self.task.reset_info["episode"]  # the game ended in the reset's own steps
        if done:
            info = {TRUNCATED: False, "game": self.recorder.name, **self.recorder.finish(info)}
        return state, reward, bool(done), info


def _check_task_fns(task_fns: Any) -> None:
    example = "such as {'pole': 'CartPole-v1'}"
    if not isinstance(task_fns, Mapping):
        raise TypeError(f"Expected a dict from labels to tasks, {example}, but found {task_fns!r}.")
    if not task_fns:
        raise ValueError(f"Expected at least one task, {example}, but the dict is empty.")
    if ALL in task_fns:
        raise ValueError(f"{ALL!r} marks the end of all games in `dones`. Give that task another label.")
    for label, task_fn in task_fns.items():
        if not (isinstance(task_fn, str) or callable(task_fn)):
            raise TypeError(
                f"Expected a task's name or a function that builds one for {label!r}, but found {task_fn!r}."
            )
