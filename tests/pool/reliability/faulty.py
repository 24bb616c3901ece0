"""An env whose every state can be predicted, and traps that make it fail at chosen places."""

import ctypes
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

#: The entries of a state.
RANK, KEY, TIME, DIGEST, LEVEL = range(5)
#: Faults with a wrong result: a value for the info, and how the reset fails. Numbers go by shared memory.
_GARBAGE = {
    "wrong-numbers": (1.5, "raise"),
    "wrong-text": ("text", "raise"),
    "wrong-then-killed": (1.5, "kill"),
}


def key_from(seed):
    """The key of the episode that follows a reset with this seed, or the episode with this key."""
    return int(np.random.default_rng(seed).integers(2**40))


class Walk(gymnasium.Env):
    """Its state names the task and the episode, and sums up every action since the reset."""

    observation_space = spaces.Box(0, np.inf, (5,), np.float64)
    action_space = spaces.Discrete(4)

    def __init__(self, rank, traps=None, length=None):
        self.rank, self.traps, self.length = rank, traps, length
        self.gain = 1
        self.begin(0, 0)
        self.spring("build")

    def begin(self, key, level):
        self.key, self.level, self.time, self.digest = key, level, 0, key % 1009
        return self.observe()

    def observe(self):
        return np.array([self.rank, self.key, self.time, self.digest, self.level], np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        key = int(self.np_random.integers(2**40))
        self.np_random = np.random.default_rng(key)
        self.spring("reset")
        vars(self).pop("fail_next_reset", lambda: None)()
        return self.begin(key, (options or {}).get("level", 0)), {"key": key}

    def step(self, action):
        self.time += 1
        self.digest = (self.digest * 31 + int(action) + 1) % 1_000_003
        sprung = self.spring("step")
        info = {"rank": self.rank, "key": self.key, "time": self.time}
        if sprung == "bulky":
            info["ballast"] = bytes(2**20)
        if sprung in _GARBAGE:
            return self.garbage(*_GARBAGE[sprung])
        state = self.observe()[: 4 if sprung == "misfit" else None]
        ended = self.time == (self.length or 2 + self.key % 11)
        cut_short = self.key % 2 == 1
        return state, float(self.gain * (self.digest % 7)), ended and not cut_short, ended and cut_short, info

    def garbage(self, value, reset_fault):
        """A result that is wrong in every field. The step fails only afterwards, in its automatic reset."""
        self.fail_next_reset = FAULTS[reset_fault]
        return self.observe() + 1000, 1000.0, True, False, {"garbage": value, "time": -1}

    def close(self):
        if self.traps:
            self.traps.note(f"closed {self.rank}")
        self.spring("close")

    def poke(self, ballast=b""):
        self.spring("call")
        return self.rank, len(ballast)

    def choose_gain(self, gain):
        self.gain = gain

    def raise_gain(self, amount):
        self.gain += amount

    def spring(self, place):
        return self.traps and self.traps.spring(self.rank, place)


class SavedWalk(Walk):
    """The same with a native state, so that it is resumed without a replay of its episode."""

    def get_state(self):
        self.spring("save")
        return [self.key, self.level, self.time, self.digest, self.gain]

    def set_state(self, state):
        self.spring("restore")
        self.key, self.level, self.time, self.digest, self.gain = state


class Traps:
    """Faults that wait in a folder, so that they outlast the worker that they end."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)

    def set(self, rank, place, *faults):
        """The next visits to ``place`` meet ``faults`` in turn. "pass" does nothing."""
        self._write(self.folder / f"{rank}.{place}", faults)

    def left(self):
        return sorted(path.name for path in self.folder.glob("[0-9]*"))

    def clear(self):
        for name in self.left():
            (self.folder / name).unlink()

    def spring(self, rank, place):
        path = f"{self.folder}/{rank}.{place}"
        if not os.path.exists(path):
            return None
        fault, *later = Path(path).read_text().split()
        self._write(Path(path), later)
        FAULTS[fault]()
        return fault

    def note(self, event):
        with open(self.folder / "events", "a") as file:
            file.write(f"{event}\n")

    def events(self):
        with suppress(FileNotFoundError):
            return (self.folder / "events").read_text().splitlines()
        return []

    def _write(self, path, faults):
        if faults:
            draft = path.with_name(f"draft-{path.name}")
            draft.write_text(" ".join(faults))
            draft.replace(path)
        else:
            path.unlink()


class Unpicklable(Exception):
    def __init__(self):
        super().__init__("it holds a lock")
        self.lock = threading.Lock()


class Unloadable(Exception):
    """Pickles, but its constructor refuses the arguments that the pickle gives it."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def throw(error):
    raise error


def segfault():
    if os.name == "nt":
        os.abort()  # there ctypes turns a bad address into an exception
    ctypes.string_at(0)


def sleep_for_ever():
    time.sleep(3600)


def hold_the_gil():
    """Stuck in native code, where no Python thread or signal handler can run."""
    if os.name != "nt":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])  # it would end the sleep
    while True:
        if os.name == "nt":
            ctypes.PyDLL("kernel32").Sleep(3_600_000)
        ctypes.PyDLL(None).sleep(3600)


def ignore_interrupts():
    """Stuck where other threads can run, but nothing gets this one out."""
    while True:
        with suppress(BaseException):
            sleep_for_ever()


FAULTS = {
    "raise": lambda: throw(ZeroDivisionError("the trap has sprung")),
    "unpicklable": lambda: throw(Unpicklable()),
    "unloadable": lambda: throw(Unloadable("this", "that")),
    "sys-exit": lambda: throw(SystemExit(5)),
    "exit": lambda: os._exit(7),
    "kill": lambda: os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM)),
    "segfault": segfault,
    "sleep": sleep_for_ever,
    "deaf": ignore_interrupts,
    "native": hold_the_gil,
    "dawdle": lambda: time.sleep(0.4),
    "ctrl-c": lambda: throw(KeyboardInterrupt()),
    # The env itself acts on these.
    **dict.fromkeys(("pass", "bulky", "misfit", *_GARBAGE), lambda: None),
}
