"""Plays groups of episodes of a text game, each group from one cloned start, all at the same time.

    pip install textarena
    python examples/groups.py --kill

Training a language model with GRPO needs just this: several tries at one problem, each scored against the
others of its group. A script stands in for the model, and a pause for the time that a server would take.
With --kill, a worker is killed in mid-game, and the results are the same.
"""

import argparse
import asyncio
import random
import re
import string
import time

import gymnasium
import numpy as np
import psutil
import textarena

from deeprl_tasks import ParallelizedTask
from deeprl_tasks.adapters import to_asyncio


class Arena(gymnasium.Env):
    """One of TextArena's games for one player. The state is the conversation so far."""

    observation_space = action_space = gymnasium.spaces.Text(100_000, charset=string.printable)

    def __init__(self, name="GuessTheNumber-v0-hardcore", delay=0.0):
        self.name, self.delay = name, delay

    def reset(self, seed=None, options=None):
        # A new one, since its wrappers keep the messages of earlier games. It draws from Python's `random`.
        self.game = textarena.make(self.name)
        self.game.reset(num_players=1, seed=seed)
        return self.game.get_observation()[1], {}

    def step(self, action):
        time.sleep(self.delay)
        done, _ = self.game.step(action)
        state = self.game.get_observation()[1]
        rewards, notes = self.game.close() if done else ([0.0], [{}])
        return state, rewards[0], done, False, notes[0]


async def guess(conversation, generator):
    """Picks any number that the hints so far allow."""
    await asyncio.sleep(0.01)
    low, high = map(int, re.search(r"between (\d+) and (\d+)", conversation).groups())
    for number, hint in re.findall(r"\[(\d+)\]\s+\[GAME\] The target number is (\w+)", conversation):
        low, high = (int(number) + 1, high) if hint == "higher" else (low, int(number) - 1)
    return f"My guess is [{generator.randint(low, high)}]"


async def play(task, state, seed, moves):
    """The episode's reward, less a little for each move."""
    generator, score, done = random.Random(seed), 0.0, False
    while not done:
        state, reward, done, _ = await task.step(await guess(state, generator))
        score += reward - 0.05
        moves.release()
    return score


async def play_group(members, seed, moves):
    first, *others = members
    states = [await first.reset(seed=seed), *await asyncio.gather(*(each.clone(first) for each in others))]
    assert len(set(states)) == 1
    tries = (play(each, state, each.index, moves) for each, state in zip(members, states, strict=True))
    return await asyncio.gather(*tries)


async def kill_after(count, moves, pid):
    for _ in range(count):
        await moves.acquire()
    psutil.Process(pid).kill()
    print("Killed a worker.")


async def play_groups(tasks, size, kill):
    moves = asyncio.Semaphore(0)
    async with to_asyncio(tasks) as each:
        killing = asyncio.create_task(kill_after(len(each), moves, tasks.pids[0])) if kill else None
        starts = range(0, len(each), size)
        scores = await asyncio.gather(*(play_group(each[at : at + size], at, moves) for at in starts))
        if killing:
            await killing
    return np.array(scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--groups", type=int, default=8)
    parser.add_argument("--size", type=int, default=8, help="the episodes in a group")
    parser.add_argument("--delay", type=float, default=0.1, help="the seconds that each step waits")
    parser.add_argument("--kill", action="store_true", help="kill a worker in mid-game")
    options = parser.parse_args()
    with ParallelizedTask(
        lambda: Arena(delay=options.delay),
        options.groups * options.size,
        threads=True,
        autoreset=False,
        on_failure="resume",
        timeout=60,
    ) as tasks:
        scores = asyncio.run(play_groups(tasks, options.size, options.kill))
    for group, row in enumerate(scores):
        print(f"Group {group}: mean {row.mean():.2f}, advantages {np.round(row - row.mean(), 2).tolist()}")
    print(f"Mean return over {scores.size} episodes: {scores.mean():.3f}")


if __name__ == "__main__":
    main()
