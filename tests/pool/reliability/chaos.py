"""Kills, stalls and breaks a pool's workers at random, while a model checks all that it returns and logs.

    python -m tests.pool.reliability.chaos --faults 500 --seed 0

The seed fixes the faults. Where exactly a signal lands is up to the scheduler.
"""

import argparse
import logging
import os
import random
import resource
import signal
import tempfile
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil

from deeprl_tasks import GymTask, NotReady, ParallelizedTask, PolicyOutput, TaskError, evaluate
from deeprl_tasks.pool.protocol import compiled
from tests.pool.reliability.faulty import DIGEST, SavedWalk, Traps, Walk
from tests.pool.reliability.model import KEYWORDS, Model, training_files
from tests.pool.reliability.watching import is_running, wait_until

MODES = ("raise", "restart", "resume")
#: How workers are started, and whether the C extension is in use.
WORKERS = {"spawn": ("spawn", "1"), "fork": ("fork", "1"), "python": ("fork", "0")}

_TASKS, _PROCESSES, _TIMEOUT = 7, 3, 1.0
_EVERY_TASK = list(range(_TASKS))
# Each names a method of Chaos, with its share of the deck that faults are dealt from.
_DECK = {
    "exception": 3,
    "wrong_result": 2,
    "crash": 3,
    "kill_from_outside": 5,
    "kill_in_mid_reply": 1,
    "kill_in_mid_request": 1,
    "crash_twice": 1,
    "crash_and_spoil_the_rebuild": 1,
    "hang": 1,
    "stop_from_outside": 1,
    "stop_in_mid_reply": 1,
    "full_disk": 1,
    "ctrl_c": 2,
    "kill_between_save_and_load": 1,
    "kill_in_a_collector": 1,
    "crash_in_an_evaluation": 1,
}


def build(folder, log_dir, rank):
    """Tasks are resumed natively or by replay, and monitored by themselves or by the pool."""
    env = (SavedWalk if rank % 2 else Walk)(rank, Traps(folder))
    return GymTask(env, log_dir if rank % 3 else None)


def choose_gain(gain, task):
    task.env.unwrapped.gain = gain


def policy(states):
    return PolicyOutput(states[:, DIGEST].astype(int) % 4, {"digest": states[:, DIGEST]})


class Chaos:
    def __init__(self, pool, mode, traps, log_dir, seed):
        self.pool, self.mode, self.traps, self.log_dir = pool, mode, traps, log_dir
        self.model = Model(_TASKS)
        self.random = random.Random(seed)
        #: The action that each pending task was sent.
        self.pending = {}
        self.threads = []
        #: The tasks that share the victim's process, while a fault is under way.
        self.neighbours = []
        self.in_rollout = False
        self.reset(_EVERY_TASK, self.seeds(_EVERY_TASK), None)

    def play(self, fault, seed):
        """Some calls, one fault, more calls, and then a proof that the pool is whole."""
        self.random.seed(seed)
        victim, pids = self.random.randrange(_TASKS), self.pool.pids
        worker = psutil.Process(pids[victim])
        for _ in range(self.random.randrange(10)):
            self.any_call()
        self.neighbours = [task for task in _EVERY_TASK if pids[task] == worker.pid]
        if self.mode == "restart":
            self.model.exposed.update(self.neighbours)
        fatal = getattr(self, fault)(victim, worker)
        for _ in range(self.random.randrange(4, 16)):
            self.any_call()
        self.attempt(self.drain)
        wait_until(lambda: self.attempt(self.step, _EVERY_TASK) or not self.outstanding(), pause=0)
        wait_until(
            lambda: self.attempt(self.step, _EVERY_TASK) or not (fatal and is_running(worker)), pause=0
        )
        for _ in range(2):  # one may meet the fault, and the next still hears of the restart
            self.attempt(self.step, _EVERY_TASK)
        assert not fatal or worker.pid not in self.pool.pids
        assert all(self.pool.pids[task] == pids[task] for task in _EVERY_TASK if task not in self.neighbours)
        self.neighbours = []
        self.model.exposed.clear()
        self.model.counts["faults"] += 1
        self.model.counts[fault] += 1

    def outstanding(self):
        self.threads = [thread for thread in self.threads if thread.is_alive()]
        return self.threads or self.traps.left()

    # Faults. Each returns whether it ends the worker.

    def exception(self, victim, worker):
        place, fault = self.random.choice([("step", "raise"), ("step", "misfit"), ("reset", "unpicklable")])
        self.traps.set(victim, place, fault)
        return False

    def wrong_result(self, victim, worker):
        fault = self.random.choice(["wrong-numbers", "wrong-text", "wrong-then-killed"])
        self.traps.set(victim, "step", fault)
        return fault == "wrong-then-killed"

    def full_disk(self, victim, worker):
        """The episode file may grow by only a few bytes, which cuts the next row short."""
        self.drain()
        size = training_files(self.log_dir)[-1].stat().st_size
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size + self.random.randrange(1, 20), limits[1]))
        try:
            with suppress(OSError):
                while True:
                    self.step(_EVERY_TASK)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        self.make_whole()
        return False

    def ctrl_c(self, victim, worker):
        """It comes at a random moment of a step, a ``recv`` or a rollout."""

        def interrupt_inside_the_pool(number, frame):
            frames = [each for each, _ in traceback.walk_stack(frame)]
            inside = {each.f_code.co_name for each in frames if "scheduler" in each.f_code.co_filename}
            if inside & {"step", "receive", "ask"}:
                signal.signal(number, signal.SIG_IGN)
                raise KeyboardInterrupt

        self.drain()
        self.neighbours = _EVERY_TASK  # a worker whose message is cut in two is replaced
        before = signal.signal(signal.SIGINT, interrupt_inside_the_pool)
        with suppress(KeyboardInterrupt):
            while True:
                if not self.outstanding():
                    self.later(self.random.uniform(0, 0.003), partial(os.kill, os.getpid(), signal.SIGINT))
                if self.random.random() < 0.3:
                    self.send(_EVERY_TASK)
                    self.recv(1)
                    self.drain()
                else:
                    self.rollout() if self.random.random() < 0.1 else self.step(_EVERY_TASK)
        for thread in self.threads:
            thread.join()
        signal.signal(signal.SIGINT, before)
        self.make_whole()
        return False

    def crash(self, victim, worker):
        self.traps.set(
            victim, self.random.choice(["step", "reset"]), self.random.choice(["exit", "segfault"])
        )
        return True

    def hang(self, victim, worker):
        self.traps.set(victim, self.random.choice(["step", "reset"]), self.random.choice(["sleep", "native"]))
        return True

    def crash_twice(self, victim, worker):
        self.traps.set(victim, "step", "kill", "kill")
        self.model.exposed.add(victim)  # if both come at one step, it is restarted
        return True

    def crash_and_spoil_the_rebuild(self, victim, worker):
        self.traps.set(victim, "build", self.random.choice(["raise", "kill"]))
        return self.kill_from_outside(victim, worker)

    def kill_from_outside(self, victim, worker):
        self.later(self.random.uniform(0, 0.005), worker.kill)
        return True

    def stop_from_outside(self, victim, worker):
        def stop():
            worker.suspend()
            # A worker has a minute to load a policy, which is too long to wait for.
            deadline = time.monotonic() + 3 * _TIMEOUT
            while self.in_rollout and is_running(worker):
                time.sleep(0.05)
                if self.in_rollout and time.monotonic() > deadline:
                    worker.kill()

        self.later(self.random.uniform(0, 0.005), stop)
        return True

    def kill_in_mid_reply(self, victim, worker, number=signal.SIGKILL):
        """The reply is larger than the pipe, so the worker is still writing while the parent is away."""
        self.drain()
        self.traps.set(victim, "step", "bulky")
        written = worker.io_counters().write_chars
        self.send([victim])
        wait_until(lambda: worker.io_counters().write_chars > written + 4096)
        worker.send_signal(number)
        return True

    def stop_in_mid_reply(self, victim, worker):
        return self.kill_in_mid_reply(victim, worker, signal.SIGSTOP)

    def kill_in_mid_request(self, victim, worker):
        self.drain()
        worker.suspend()
        self.later(0.05, worker.kill)
        self.attempt(self.call, [victim], bytes(2**20), again=True)
        return True

    def kill_between_save_and_load(self, victim, worker):
        self.drain()
        self.pool.save(path := self.log_dir / "snapshot")
        saved = self.model.get_state()
        self.set_gain(_EVERY_TASK, 9)
        self.step(_EVERY_TASK)
        worker.kill()
        states = self.attempt(self.pool.load, path, again=True)
        self.model.set_state(saved)
        np.testing.assert_array_equal(states, [env.observe() for env in self.model.envs])
        return True

    def kill_in_a_collector(self, victim, worker):
        def collect():
            with self.pool.collect(policy, self.random.randint(1, 40), ahead=2) as rollouts:
                self.later(self.random.uniform(0, 0.01), worker.kill)
                for _ in range(4):
                    self.model.check_rollout(next(rollouts))
            return True

        self.drain()
        if self.attempt(collect):
            self.make_whole()  # the last rollouts were dropped
        return True

    def crash_in_an_evaluation(self, victim, worker):
        """Training goes on from where it was, whatever becomes of the evaluation."""
        self.drain()
        self.traps.set(victim, "step", "kill")
        with suppress(TaskError) if self.mode == "raise" else nullcontext():
            assert len(evaluate(self.pool, policy, _TASKS)) == _TASKS
        return True

    def later(self, seconds, act):
        def act_if_it_is_there():
            with suppress(psutil.NoSuchProcess):
                act()

        self.threads.append(threading.Timer(seconds, act_if_it_is_there))
        self.threads[-1].start()

    # Calls on the pool.

    def any_call(self):
        free = [task for task in _EVERY_TASK if task not in self.pending]
        some = self.random.sample(free, self.random.randint(1, len(free))) if free else []
        kind = self.random.choice(
            ["step", "step", "subset", "send", "recv", "reset", "set", "call", "rollout"]
        )
        if kind in ("step", "rollout") or not some:
            self.attempt(self.drain)
            self.attempt(self.rollout if kind == "rollout" else partial(self.step, _EVERY_TASK))
        elif kind == "recv" and self.pending:
            self.attempt(self.recv, self.random.randint(1, len(self.pending)))
        elif kind == "reset":
            level = self.random.choice([None, self.random.randrange(9)])
            self.attempt(
                lambda: self.reset(some, self.random.choice([None, self.seeds(some)]), level), again=True
            )
        elif kind == "set":
            self.attempt(self.set_gain, some, self.random.randrange(1, 9), again=True)
        elif kind == "call":
            self.attempt(self.call, some, b"", again=True)
        else:
            self.attempt(self.step if kind == "subset" else self.send, some)

    def attempt(self, call, *arguments, again=False):
        """Make a call, and go on after an error as a user would. ``again`` repeats it until it works."""
        while True:
            try:
                return call(*arguments)
            except TaskError as error:
                if error.index not in self.neighbours:
                    raise
                # Only a call that was cut off may fail when the pool carries on.
                if not (
                    self.mode == "raise"
                    or (self.mode == "restart" and call in (self.call, self.set_gain, self.pool.load))
                ):
                    raise
                self.model.counts["errors"] += 1
            if self.mode == "raise":
                self.make_whole()
            if not again:
                return None

    def make_whole(self):
        self.pending.clear()
        try:
            self.pool.step(np.zeros(_TASKS, int))
        except NotReady:
            self.model.exposed.update(_EVERY_TASK)
        else:
            raise AssertionError("The pool stepped after a failure.")
        # A reset that failed may have given some tasks its options.
        options = [{"level": level} for level in self.model.levels]
        states = self.attempt(lambda: self.pool.reset(options=options))
        for task, state in enumerate(() if states is None else states):
            self.model.check_reset(task, state)
        self.model.exposed.clear()

    def seeds(self, tasks):
        return [self.random.getrandbits(60) for _ in tasks]

    def actions(self, tasks):
        return [self.random.randrange(4) for _ in tasks]

    def step(self, tasks):
        actions = self.actions(tasks)
        self.model.check_result(
            tasks, actions, self.pool.step(actions, None if tasks is _EVERY_TASK else tasks)
        )

    def send(self, tasks):
        actions = self.actions(tasks)
        self.pool.send(actions, tasks)
        self.pending.update(zip(tasks, actions, strict=True))

    def recv(self, min_ready):
        tasks, result = self.pool.recv(min_ready)
        assert len(tasks) >= min_ready
        self.model.check_result(tasks, [self.pending.pop(task) for task in tasks], result)

    def drain(self):
        if self.pending:
            self.recv(len(self.pending))

    def reset(self, tasks, seeds, level):
        states = self.pool.reset(tasks, seed=seeds, options=None if level is None else {"level": level})
        for task, state, seed in zip(tasks, states, seeds or [None] * len(tasks), strict=True):
            if level is not None:
                self.model.levels[task] = level
            self.model.check_reset(task, state, seed)

    def set_gain(self, tasks, gain):
        self.random.choice(
            [
                partial(self.pool.set_attr, "gain", gain),
                partial(self.pool.call, "choose_gain", gain),
                partial(self.pool.apply, partial(choose_gain, gain)),
            ]
        )(ids=tasks)
        for task in tasks:
            self.model.envs[task].gain = gain

    def call(self, tasks, ballast):
        assert self.pool.call("poke", ballast, ids=tasks) == [(task, len(ballast)) for task in tasks]

    def rollout(self):
        self.in_rollout = True
        try:
            rollout = self.pool.rollout(policy, self.random.randint(1, 40))
        finally:
            self.in_rollout = False
        np.testing.assert_array_equal(rollout.extras["digest"], rollout.states[..., DIGEST])
        np.testing.assert_array_equal(rollout.actions, rollout.extras["digest"] % 4)
        self.model.check_rollout(rollout)


def run(mode, workers, faults, seed):
    """Play this many faults on one pool. Returns counts of what was done and checked."""
    dealer, deck = random.Random(f"{seed} {mode} {workers}"), []
    start_method, is_compiled = WORKERS[workers]
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, {compiled.VARIABLE: is_compiled}):
        log_dir, traps = Path(folder, "log"), Traps(Path(folder, "traps"))
        with ParallelizedTask(
            partial(build, traps.folder),
            _TASKS,
            log_dir,
            processes=_PROCESSES,
            start_method=start_method,
            timeout=_TIMEOUT,
            on_failure=mode,
            max_restarts=1000,
            info_keywords=KEYWORDS,
        ) as pool:
            chaos = Chaos(pool, mode, traps, log_dir, dealer.random())
            for _ in range(faults):
                deck = deck or dealer.sample(list(_DECK), sum(_DECK.values()), counts=_DECK.values())
                chaos.play(deck.pop(), dealer.random())
                chaos.model.check_rows(log_dir)
    return chaos.model.counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=500, help="in all, shared among nine pools")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    pools = [(mode, workers) for mode in MODES for workers in WORKERS]
    columns = ("faults", "transitions", "rows", "errors", "restarts")
    print(f"{'on_failure':12}{'workers':8}" + "".join(f"{name:>13}" for name in columns))
    total = Counter()
    with ProcessPoolExecutor(len(pools), initializer=logging.disable) as executor:
        shares = [len(range(place, arguments.faults, len(pools))) for place in range(len(pools))]
        runs = [
            executor.submit(run, *pool, share, arguments.seed)
            for pool, share in zip(pools, shares, strict=True)
        ]
        for (mode, workers), future in zip(pools, runs, strict=True):
            total += (counts := future.result())
            print(f"{mode:12}{workers:8}" + "".join(f"{counts[name]:13,}" for name in columns))
    print(f"{'all':20}" + "".join(f"{total[name]:13,}" for name in columns))
    print(", ".join(f"{fault.replace('_', ' ')} {total[fault]}" for fault in _DECK))
    print("Every transition and monitor row matched the model.")


if __name__ == "__main__":
    main()
