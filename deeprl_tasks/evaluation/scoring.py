"""Scoring a policy over a fixed number of whole episodes, and the loop that ``deeprl-tasks run`` shares."""

import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv
from numpy.typing import NDArray

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.evaluation.lending import borrowed_pool
from deeprl_tasks.evaluation.policy import evaluation_mode, seed_for_evaluation
from deeprl_tasks.evaluation.wrapped import View, unwrap
from deeprl_tasks.monitor.recorder import is_episode_sum, reported_episode
from deeprl_tasks.monitor.results import Results
from deeprl_tasks.pool.caller.episode_log import keyword_columns
from deeprl_tasks.pool.parallelized import ParallelizedTask, Seed
from deeprl_tasks.pool.protocol.actions import action_checker, take
from deeprl_tasks.pool.protocol.agents.actions import AgentsActionChecker
from deeprl_tasks.pool.protocol.agents.spaces import JoinedSpace
from deeprl_tasks.pool.protocol.batches import with_rows
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.pool.protocol.rollout.policies import Policy, check_policy
from deeprl_tasks.pool.settings import checked_keywords
from deeprl_tasks.pool.worker.rollout.driver import Driver
from deeprl_tasks.tasks.base import Info
from deeprl_tasks.tasks.state.generators import global_states, set_global_states


class PlayedStep(NamedTuple):
    """One step of ``play``. ``dones`` and ``infos`` have an entry for each of ``tasks``."""

    tasks: NDArray[np.intp]
    dones: NDArray[np.bool_]
    infos: Sequence[Info]
    #: The task, the return and the length of each episode that ended.
    episodes: list[tuple[int, float, int]]


def evaluate(
    tasks: Any,
    policy: Policy,
    episodes: int,
    *,
    seed: Seed = None,
    info_keywords: Sequence[str] = (),
) -> Results:
    """Play ``episodes`` whole episodes with ``policy``, and then put ``tasks`` back where they were.

    ``tasks`` is a pool, one task, or a drop-in class, also under its library's own wrappers. Each task gets
    its share of the episodes beforehand, so that short ones are not favoured. ``policy`` always sees a row
    for every task, and an actor gets a memory of its own. Normalisers and torch modules learn nothing
    meanwhile, and the episodes are logged to a file marked as evaluation.

    The results' columns are ``task``, which says who played, the parts of each return, such as
    ``r/<agent>``, and the last info's values for the pool's ``info_keywords`` and for these.
    """
    episodes = whole_number("episodes", episodes, minimum=1)
    check_policy(policy)
    asked, started, rows = checked_keywords(info_keywords), time.monotonic(), []
    afterwards = ExitStack()
    try:
        with afterwards:
            afterwards.callback(set_global_states, global_states())
            inner, view = unwrap(tasks, afterwards)
            pool, seeds = afterwards.enter_context(borrowed_pool(inner, seed))
            seed_for_evaluation(seeds)
            keywords, states = [*pool.info_keywords, *asked], pool.reset()
            driver = Driver.for_pool(policy, pool, None if inner is tasks else _spaces_of(tasks))
            driver.ask = afterwards.enter_context(evaluation_mode(policy, driver.ask))
            for step in play(pool, states, driver, shares(episodes, len(pool)), view=view):
                for task, total, length in step.episodes:
                    info = step.infos[int(step.tasks.searchsorted(task))]
                    rows.append((task, total, length, time.monotonic() - started, _values_in(info, keywords)))
    except KeyboardInterrupt as interrupt:
        # If it came just as a block was entered or left, only the traceback holds that block, still open.
        traceback.clear_frames(interrupt.__traceback__)
        afterwards.close()
        raise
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
    pool: ParallelizedTask,
    states: Any,
    driver: Driver,
    left: NDArray[np.int64],
    in_episodes: bool = True,
    view: View = View(),  # noqa: B008 (it is a tuple)
) -> Iterator[PlayedStep]:
    """Go on from ``states`` for as many episodes, or else steps, as each task has ``left``.

    ``left`` is counted down before each yield. A task with none left stands still, and so logs no more.
    The policy is still asked for the actions of all tasks, so that a recurrent one keeps its rows.
    """
    count, layout, checked = len(pool), Layout(pool.observation_space), action_checker(pool.action_space)
    checked_for_agents = pool.action_spaces and AgentsActionChecker(JoinedSpace(pool.action_spaces))
    starts = np.ones(count, bool)
    while (playing := left.nonzero()[0]).size:
        given = view.actions(driver.actions(view.states(states, starts), pool.acting, pool.present))
        actions = checked_for_agents(given, pool.acting) if checked_for_agents else checked(given, count)
        ids = None if playing.size == count else playing.tolist()
        moved, rewards, dones, infos = pool.step(actions if ids is None else take(actions, ids), ids)
        states = moved if ids is None else with_rows(layout, states, ids, moved)
        starts[playing] = dones
        driver.observe(rewards, dones, infos, ids)
        episodes = [
            (int(playing[row]), *episode)
            for row in dones.nonzero()[0].tolist()
            if (episode := reported_episode(infos[row]))  # a lost life and a restart have none
        ]
        if episodes or not in_episodes:
            left[[task for task, _, _ in episodes] if in_episodes else playing] -= 1
        yield PlayedStep(playing, dones, infos, episodes)


def _spaces_of(envs: Any) -> tuple[Any, Any]:
    """Of one env's states and actions."""
    if isinstance(envs, VectorEnv):
        return envs.single_observation_space, envs.single_action_space
    return envs.observation_space, envs.action_space


def _values_in(info: Info, keywords: Sequence[str]) -> Info:
    """What an episode's last info has for the columns of the results."""
    sums = {key: value for key, value in info["episode"].items() if is_episode_sum(key)}
    return {keyword: info.get(keyword) for keyword in keywords} | sums
