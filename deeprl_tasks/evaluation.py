"""Scoring a policy over a fixed number of whole episodes, and the loop that ``deeprl-tasks run`` shares."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.errors import NotReady
from deeprl_tasks.monitor.recorder import EpisodeCounter, as_reward, is_episode_sum, reported_episode
from deeprl_tasks.monitor.results import Results
from deeprl_tasks.pool.caller.episode_log import keyword_columns
from deeprl_tasks.pool.parallelized import ParallelizedTask, Seed
from deeprl_tasks.pool.protocol.actions import Actions, action_checker, one_per_task, take
from deeprl_tasks.pool.protocol.agents.actions import AgentsActionChecker
from deeprl_tasks.pool.protocol.agents.layout import ACTING, FLAGS, PRESENT, has
from deeprl_tasks.pool.protocol.agents.spaces import JoinedSpace
from deeprl_tasks.pool.protocol.batches import stacked, with_rows
from deeprl_tasks.pool.protocol.layout import Layout, space_like
from deeprl_tasks.pool.protocol.rollout.policies import Policy, check_policy
from deeprl_tasks.pool.settings import checked_keywords
from deeprl_tasks.pool.worker.agents import AgentPacker
from deeprl_tasks.pool.worker.rollout.driver import Driver
from deeprl_tasks.tasks.agents import MultiAgentTask
from deeprl_tasks.tasks.base import BaseTask, Info, reset_task
from deeprl_tasks.tasks.gym.spaces import gymnasium_space
from deeprl_tasks.tasks.recording import normalizing_layers
from deeprl_tasks.tasks.rewards import reward_parts


class PlayedStep(NamedTuple):
    """One step of ``play``. ``dones`` and ``infos`` have an entry for each of ``tasks``."""

    tasks: NDArray[np.intp]
    dones: NDArray[np.bool_]
    infos: Sequence[Info]
    #: The task, the return and the length of each episode that ended.
    episodes: list[tuple[int, float, int]]


def evaluate(
    tasks: ParallelizedTask | BaseTask,
    policy: Policy,
    episodes: int,
    *,
    seed: Seed = None,
    info_keywords: Sequence[str] = (),
) -> Results:
    """Reset ``tasks``, a pool or one task, and play ``episodes`` whole episodes with ``policy``.

    Each task gets its share of the episodes beforehand, so that short ones are not favoured. ``policy``
    always sees a row for every task, and an actor gets a memory of its own. Normalisers learn nothing
    meanwhile, and the episodes are logged to a file marked as evaluation.

    The results' columns are ``task``, which says who played, the parts of each return, such as
    ``r/<agent>``, and the last info's values for the pool's ``info_keywords`` and for these.
    """
    episodes = whole_number("episodes", episodes, minimum=1)
    check_policy(policy)
    tasks = _checked_tasks(tasks)
    lone = _AgentsPoolOfOne if isinstance(tasks, MultiAgentTask) else _PoolOfOne
    pool: Any = lone(tasks, episodes) if isinstance(tasks, BaseTask) else tasks
    keywords = [*pool.info_keywords, *checked_keywords(info_keywords)]
    started = time.monotonic()
    with ExitStack() as afterwards:
        afterwards.callback(setattr, tasks, "inside_evaluate", False)
        tasks.inside_evaluate = True
        if isinstance(tasks, ParallelizedTask) and any(
            ids := _call_or_reset(tasks, tasks.apply, _has_statistics)
        ):
            # Unlike `apply`, `set_attr` also reaches a task that is rebuilt or replayed meanwhile.
            afterwards.callback(_call_or_reset, tasks, tasks.set_attr, "inside_evaluate", False, ids)
            tasks.set_attr("inside_evaluate", True, ids)
        states = pool.reset(seed=seed)
        if not pool.autoreset:
            afterwards.callback(setattr, pool, "autoreset_mode", pool.autoreset_mode)
            pool.autoreset = True
        rows = []
        for step in play(pool, states, Driver.for_pool(policy, pool), shares(episodes, len(pool))):
            for task, total, length in step.episodes:
                info = step.infos[int(step.tasks.searchsorted(task))]
                rows.append((task, total, length, time.monotonic() - started, _values_in(info, keywords)))
    players, returns, lengths, times, values = zip(*rows, strict=True)
    columns = keyword_columns([*dict.fromkeys(name for each in values for name in each)], values)
    if "task" in columns:
        columns["info.task"] = columns.pop("task")
    return Results(
        returns, lengths, times, [pool.names[task] for task in players], {"task": players} | columns
    )


def shares(budget: int, count: int) -> NDArray[np.int64]:
    """``budget``, shared evenly among ``count`` tasks."""
    return budget // count + (np.arange(count) < budget % count)


def play(
    pool: ParallelizedTask, states: Any, driver: Driver, left: NDArray[np.int64], in_episodes: bool = True
) -> Iterator[PlayedStep]:
    """Go on from ``states`` for as many episodes, or else steps, as each task has ``left``.

    ``left`` is counted down before each yield. A task with none left stands still, and so logs no more.
    The policy is still asked for the actions of all tasks, so that a recurrent one keeps its rows.
    """
    count, layout, checked = len(pool), Layout(pool.observation_space), action_checker(pool.action_space)
    checked_for_agents = pool.action_spaces and AgentsActionChecker(JoinedSpace(pool.action_spaces))
    while (playing := left.nonzero()[0]).size:
        given = driver.actions(states, pool.acting, pool.present)
        actions = checked_for_agents(given, pool.acting) if checked_for_agents else checked(given, count)
        ids = None if playing.size == count else playing.tolist()
        moved, rewards, dones, infos = pool.step(actions if ids is None else take(actions, ids), ids)
        states = moved if ids is None else with_rows(layout, states, ids, moved)
        driver.observe(rewards, dones, infos, ids)
        episodes = [
            (int(playing[row]), *episode)
            for row in dones.nonzero()[0].tolist()
            if (episode := reported_episode(infos[row]))  # a lost life and a restart have none
        ]
        if episodes or not in_episodes:
            left[[task for task, _, _ in episodes] if in_episodes else playing] -= 1
        yield PlayedStep(playing, dones, infos, episodes)


def _checked_tasks(tasks: Any) -> ParallelizedTask | BaseTask:
    if isinstance(tasks, ParallelizedTask | BaseTask):
        return tasks
    if isinstance(pool := getattr(tasks, "pool", None), ParallelizedTask):  # as behind `to_torch`
        return pool
    raise TypeError(f"Expected a pool or a task, such as make('CartPole-v1'), but found {tasks!r}.")


def _values_in(info: Info, keywords: Sequence[str]) -> Info:
    """What an episode's last info has for the columns of the results."""
    sums = {key: value for key, value in info["episode"].items() if is_episode_sum(key)}
    return {keyword: info.get(keyword) for keyword in keywords} | sums


def _call_or_reset(pool: ParallelizedTask, method: Callable[..., Any], *arguments: Any) -> Any:
    """Call a method of the pool. If the pool has lost a worker, reset it first, which replaces that."""
    try:
        return method(*arguments)
    except NotReady:
        pool.reset()
        return method(*arguments)


def _has_statistics(task: BaseTask) -> bool:
    return bool(normalizing_layers(task))


class _PoolOfOne:
    """Gives a lone task as much of a pool's interface as ``evaluate`` uses, for so many ``episodes``."""

    autoreset, info_keywords = True, ()
    acting: Any = None
    present: Any = None
    action_spaces: Any = None

    def __init__(self, task: BaseTask, episodes: int) -> None:
        self._task, self._episodes_left, self._counter = task, episodes, EpisodeCounter()
        self.names, self.action_space = [task.name], gymnasium_space(task.action_space)
        self.reward_parts = reward_parts(task)

    @property
    def reset_infos(self) -> list[Info]:
        return [self._task.reset_info]

    def apply(self, function: Callable[[BaseTask], Any]) -> list[Any]:
        return [function(self._task)]

    def __len__(self) -> int:
        return 1

    def reset(self, seed: Seed = None) -> Any:
        self._task.abandon_game()
        state = reset_task(self._task, None if seed is None else whole_number("seed", seed))
        space = gymnasium_space(self._task.observation_space)
        self.observation_space = space_like(state) if space is None else space
        self._layout = Layout(self.observation_space)
        return stacked(self._layout, [state])

    def step(
        self, actions: Actions, _ids: Any
    ) -> tuple[Any, NDArray[np.float64], NDArray[np.bool_], list[Info]]:
        task = self._task
        state, reward, done, info = task.step(one_per_task(actions)[0])
        self._counter.add(reward)
        rewards = np.array([reward if np.size(reward) > 1 else as_reward(reward)], np.float64)
        dones, info = np.array([done], bool), info or {}
        if not done:
            return stacked(self._layout, [state]), rewards, dones, [info]
        if task.game_continues:
            state = task.reset()
            if not reported_episode(task.reset_info):
                return stacked(self._layout, [state]), rewards, dones, [{"reset_info": task.reset_info}]
            info = {**info, **task.reset_info}  # the game has ended in the reset's own steps
        self._episodes_left -= 1
        info = self._counter.finish(info)
        states = self.reset() if self._episodes_left else None
        return states, rewards, dones, [info | {"reset_info": task.reset_info}]


class _AgentsPoolOfOne(_PoolOfOne):
    """The same for a task with several agents, whose states, rewards and masks the pool's packer joins."""

    def __init__(self, task: Any, episodes: int) -> None:
        super().__init__(task, episodes)
        self._packer = AgentPacker(task, global_state=False)
        # The public methods, so that the task goes on counting and logging its own episodes.
        hooks = replace(task.pool_hooks(), step=task.step, reset=partial(reset_task, task))
        self._hooks, agents = self._packer.around(hooks), self._packer.agents
        self.observation_space, self.action_space = agents.observations.space, agents.actions.space
        self.action_spaces, self.reward_parts = task.action_spaces, len(agents.names)

    def reset(self, seed: Seed = None) -> Any:
        self._packer.returns[:], self._length = 0, 0
        return self._states(self._hooks.reset(None if seed is None else whole_number("seed", seed), None))

    def step(self, actions: Actions, _ids: Any) -> Any:
        packed, rewards, done, info = self._hooks.step(one_per_task(actions)[0])
        states, self._length = self._states(packed), self._length + 1
        if done:
            parts = dict(zip(self._packer.keys, self._packer.returns.tolist(), strict=True))
            info["episode"] = {"r": sum(parts.values()), "l": self._length} | parts
            self._episodes_left -= 1
            states = self.reset() if self._episodes_left else None
            info["reset_info"] = self._task.reset_info
        return states, rewards[None], np.array([done]), [info]

    def _states(self, packed: Any) -> Any:
        self.acting, self.present = (has(packed[FLAGS][None], flag) for flag in (ACTING, PRESENT))
        return stacked(Layout(self.observation_space), [self._packer.agents.states_in(packed)])
