"""Scoring a policy over a fixed number of whole episodes."""

import time
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.monitor.recorder import as_reward, reported_episode
from deeprl_tasks.monitor.results import Results
from deeprl_tasks.pool.data.actions import ActionChecker, one_per_task, take
from deeprl_tasks.pool.data.batches import stacked, with_rows
from deeprl_tasks.pool.data.layout import Layout, space_like
from deeprl_tasks.pool.parallelized import ParallelizedTask, Seed
from deeprl_tasks.pool.rollout.policies import PolicyOutput, on_arrays
from deeprl_tasks.tasks.base import BaseTask, reset_task
from deeprl_tasks.tasks.gym.spaces import gymnasium_space
from deeprl_tasks.tasks.multi import MultiTask

Policy: TypeAlias = Callable[[Any], Any]
#: The task that played an episode, its return and its length.
_Episode: TypeAlias = tuple[int, float, int]


def evaluate(
    tasks: ParallelizedTask | BaseTask, policy: Policy, episodes: int, *, seed: Seed = None
) -> Results:
    """Reset ``tasks``, a pool or one task, and play ``episodes`` whole episodes with ``policy``.

    Each task gets its share of the episodes beforehand, so that short ones are not favoured. ``policy``
    always sees a row for every task. The results' column ``task`` says who played each episode.
    """
    episodes = whole_number("episodes", episodes, minimum=1)
    if not callable(policy):
        raise TypeError(f"policy must be a function from states to actions, but is {policy!r}.")
    choose = on_arrays(policy)

    def act(states: Any) -> Any:
        output = choose(states)
        return output.actions if isinstance(output, PolicyOutput) else output

    if isinstance(tasks, ParallelizedTask):
        names, played = tasks.names, _play_pool(tasks, act, episodes, seed)
    elif isinstance(tasks, MultiTask):
        raise TypeError("A MultiTask has a return for each agent. Evaluate each of its `tasks` instead.")
    elif isinstance(tasks, BaseTask):
        seed = None if seed is None else whole_number("seed", seed)
        names, played = [tasks.name], _play_task(tasks, act, episodes, seed)
    else:
        raise TypeError(f"Expected a pool or a task, such as make('CartPole-v1'), but found {tasks!r}.")
    started = time.monotonic()
    players, returns, lengths, times = zip(
        *[(*each, time.monotonic() - started) for each in played], strict=True
    )
    return Results(returns, lengths, times, [names[task] for task in players], {"task": players})


def _play_pool(pool: ParallelizedTask, policy: Policy, episodes: int, seed: Seed) -> Iterator[_Episode]:
    count, checked = len(pool), ActionChecker(pool.action_space)
    owed = episodes // count + (np.arange(count) < episodes % count)
    # For tasks that use the key "episode" for something of their own.
    totals, lengths = np.zeros(count), np.zeros(count, int)
    states = pool.reset(seed=seed)
    layout = Layout(pool.observation_space)
    autoreset, pool.autoreset = pool.autoreset, True
    try:
        while (playing := owed.nonzero()[0]).size:
            if playing.size == count:
                states, rewards, dones, infos = pool.step(policy(states))
            else:
                # Tasks that have played their share stand still, and so log no further episodes.
                actions = take(checked(policy(states), count), playing.tolist())
                moved, rewards, dones, infos = pool.step(actions, playing)
                states = with_rows(layout, states, playing.tolist(), moved)
            totals[playing] += rewards
            lengths[playing] += 1
            for position in dones.nonzero()[0].tolist():
                task, info = int(playing[position]), infos[position]
                if "episode" in info:  # a lost life and a restart have none
                    owed[task] -= 1
                    yield task, *(reported_episode(info) or (float(totals[task]), int(lengths[task])))
                totals[task] = lengths[task] = 0
    finally:
        if not autoreset:
            pool.autoreset = False


def _play_task(task: BaseTask, policy: Policy, episodes: int, seed: int | None) -> Iterator[_Episode]:
    checked = ActionChecker(gymnasium_space(task.action_space))
    for episode in range(episodes):
        task.abandon_game()
        state = reset_task(task, None if episode else seed)
        space = gymnasium_space(task.observation_space)
        layout = Layout(space_like(state) if space is None else space)
        total, length = 0.0, 0
        while True:
            (action,) = one_per_task(checked(policy(stacked(layout, [state])), 1))
            state, reward, done, info = task.step(action)
            total, length = total + as_reward(reward), length + 1
            if done and task.game_continues:
                state, info = task.reset(), task.reset_info
                done = reported_episode(info) is not None  # the game may end in the reset's own steps
            if done:
                yield 0, *(reported_episode(info or {}) or (total, length))
                break
