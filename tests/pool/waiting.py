"""Envs that wait, hang and crash on cue. A file's existence is the cue, so no test counts on timing."""

import asyncio
import os
import random
import re
import threading
import time
from pathlib import Path
from random import gauss

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.random import rand

WORLD = []


def wait_for(path):
    while not Path(path).exists():
        time.sleep(0.005)


def is_first_time(path):
    try:
        Path(path).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Chat(gymnasium.Env):
    """The state has the actions so far, each with global random numbers. An action is "verb argument"."""

    observation_space = action_space = spaces.Text(10_000)

    def __init__(self, folder=None, rank=0):
        self.folder, self.rank = folder, rank

    def reset(self, seed=None, options=None):
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
        self.obey((options or {}).get("do", ""))
        self.said = []
        return self._state("start"), {}

    def step(self, action):
        self.obey(action)
        state = self._state(action.partition(" ")[0])
        return state, float(len(self.said)), action == "end", False, {"messages": [{"role": "user"}]}

    def obey(self, order):
        verb, _, argument = order.partition(" ")
        path = Path(self.folder or "", argument)
        if verb == "await":
            wait_for(path)
        elif verb == "meet":  # goes on only when that many tasks are here at once
            Path(f"{path}-{self.rank}").touch()
            while len(list(path.parent.glob(f"{argument}-*"))) < int(argument[1:]):
                time.sleep(0.005)
        elif verb == "raise":
            raise KeyError(argument)
        elif verb in ("hang", "spin", "hold", "die") and (argument == "always" or is_first_time(path)):
            if verb == "hang":
                wait_for(path.with_name("wake"))
                self.said.append("late")
            while verb == "spin":
                pass
            if verb == "hold":  # keeps the GIL
                re.match("(a+)+b", "a" * 99)
            if verb == "die":
                os._exit(3)
        return order

    def close(self):
        if self.folder:
            Path(self.folder, f"closed-{self.rank}").touch()

    def _state(self, verb):
        time.sleep(0)  # lets another thread draw in between
        self.said.append(
            f"{verb} {random.randint(0, 999)} {gauss(0, 1):.3f} {rand():.3f} {np.random.randn():.3f}"
        )
        return "\n".join(self.said)


class AsyncChat(Chat):
    """Notes each thread that it runs on."""

    def __init__(self, folder=None, rank=0):
        super().__init__(folder, rank)
        self.threads = {threading.get_ident()}

    async def reset(self, seed=None, options=None):
        await self.pause()
        return super().reset(seed, options)

    async def step(self, action):
        await self.pause()
        await asyncio.sleep(3600 * (action == "await never"))
        return await asyncio.to_thread(super().step, action)

    async def pause(self):
        await asyncio.sleep(0)
        self.threads.add(threading.get_ident())
        return self.threads

    async def close(self):
        await self.pause()
        super().close()


def played_alone(seed, actions):
    """The states of a ``Chat`` that has this process to itself. Only the actions' verbs count."""
    env = Chat()
    return [env.reset(seed)[0], *(env._state(action.partition(" ")[0]) for action in actions)]
