"""Measures the collector: against ``rollout`` with a learner that waits, a large update, and TorchRL.

    python benchmarks/collector.py [overlap] [update] [torchrl] [--rounds N] [--tasks NAME...]
    tests/isolated.sh python benchmarks/collector.py overlap --backend ray

Contenders take turns, since a machine's speed drifts, and each ratio is the median of those within a round.
"""

import argparse
import statistics
import time
import warnings
from contextlib import ExitStack
from functools import partial

import gymnasium
import numpy as np
import psutil
import torch
from torch import nn

from deeprl_tasks import ParallelizedTask
from deeprl_tasks.cli.bench.race import Contender, race, ratio
from deeprl_tasks.cli.bench.vectors import paused_between
from deeprl_tasks.common.cores import usable_cores

TASKS_PER_CORE = 8
#: The steps of each task in a rollout.
STEPS = {"HalfCheetah-v5": 128, "Pong": 32}
#: TorchRL 0.15's wrapper for EnvPool expects old Gym's spaces, and does not start with EnvPool 1.2.
TORCHRL_ENVS = {
    "HalfCheetah-v5": ("SerialEnv", "SyncVectorEnv"),
    "Pong": ("SerialEnv", "SyncVectorEnv", "ALE's vector env"),
}
WINDOW_SECONDS = 1.0
UPDATE_BYTES = 10 * 2**20


class Pixels(nn.Module):
    def __init__(self):
        super().__init__()
        convolutions = nn.Conv2d(4, 8, 8, 4), nn.ReLU(), nn.Conv2d(8, 16, 4, 2), nn.ReLU()
        self.layers = nn.Sequential(
            *convolutions, nn.Flatten(), nn.Linear(1296, 64), nn.ReLU(), nn.Linear(64, 6)
        )

    def forward(self, states):
        return self.layers(states / 255).argmax(-1)


class Joints(nn.Module):
    def __init__(self):
        super().__init__()
        hidden = nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
        self.layers = nn.Sequential(*hidden, nn.Linear(64, 6), nn.Tanh())

    def forward(self, states):
        return self.layers(states.float())


NETWORKS = {"HalfCheetah-v5": Joints, "Pong": Pixels}


def contender(name, take, ahead=0):
    """``take()`` returns the steps of one more batch. The ``ahead`` played between turns do not count."""

    def window(seconds):
        for _ in range(ahead):
            take()
        steps, calls, start = 0, 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds or calls % max(ahead, 1):
            steps, calls = steps + take(), calls + 1
        time.sleep(1.5 * ahead * elapsed / calls)  # or its workers would still be playing in the next turn
        return steps / elapsed

    return Contender(name, window)


def report(title, contenders, rounds):
    race(contenders, WINDOW_SECONDS, rounds)
    print(f"\n{title}")
    for each in contenders:
        spread = ratio(contenders[0], each)
        compared = f"; the first is {spread.median:.2f} x this ({spread.low:.2f} to {spread.high:.2f})"
        rate = statistics.median(each.rates)
        print(f"  {each.name:32}{rate:9,.0f} steps/s{compared * (each is not contenders[0])}")


def open_pool(stack, name, backend):
    cores = usable_cores()
    pool = ParallelizedTask(
        name, TASKS_PER_CORE * cores, seed=0, processes=cores, backend=backend, copy=False
    )
    stack.enter_context(pool).reset()
    return pool


def seconds_of(call):
    """On the clock, and of this process's CPU time."""
    start, cpu_start = time.perf_counter(), time.process_time()
    call()
    return time.perf_counter() - start, time.process_time() - cpu_start


def overlap(name, backend, rounds):
    """The learner sleeps as long as a rollout takes, as when it waits for a GPU."""
    with ExitStack() as stack:
        pool, network, steps = open_pool(stack, name, backend), NETWORKS[name](), STEPS[name]
        pause = statistics.median(seconds_of(partial(pool.rollout, network, steps))[0] for _ in range(7))

        def learn(rollout):
            time.sleep(pause)
            return rollout.rewards.size

        def collecting(seconds):
            with pool.collect(network, steps) as rollouts:
                rate = contender("", lambda: learn(next(rollouts)), ahead=1).window(seconds)
            pool.reset()
            return rate

        blocking = contender("rollout", lambda: learn(pool.rollout(network, steps)))
        title = f"{name} x {len(pool)}, {steps} steps, with a learner that sleeps {pause * 1e3:.0f} ms"
        report(title, [Contender("collect, ahead=1", collecting), blocking], rounds)


class Loaded(Joints):
    """Has ``size`` more bytes of weights. It reads each page of them, and computes next to nothing."""

    def __init__(self, size):
        super().__init__()
        self.load = nn.ParameterList(torch.zeros(size // 4 // 8) for _ in range(8))

    def forward(self, states):
        return super().forward(states) + sum(weights[::1024].sum() for weights in self.load)


def update(backend, rounds):
    """What more weights add to a rollout of one step, and what one copy of them takes."""
    networks = Loaded(UPDATE_BYTES), Loaded(32)
    source, target = np.ones((2, UPDATE_BYTES), np.uint8)
    with ExitStack() as stack:
        pool, turns = open_pool(stack, "HalfCheetah-v5", backend), []
        calls = [*(partial(pool.rollout, each, 1) for each in networks), partial(np.copyto, target, source)]
        for _ in range(60 * rounds):
            turns.append(list(map(seconds_of, calls)))
    large, small, copy = np.moveaxis(turns, 1, 0)
    print(
        f"\n{UPDATE_BYTES >> 20} MiB of weights. One copy of them takes {np.median(copy[:, 0]) * 1e3:.2f} ms."
    )
    for where, added, base in zip(
        ("On the clock", "In the caller's CPU time"),
        np.median(large - small, 0),
        np.median(small, 0),
        strict=True,
    ):
        print(f"  {where}, they add {added * 1e3:.2f} ms to a rollout of {base * 1e3:.2f} ms.")


def gymnasium_env(name):
    if name != "Pong":
        return gymnasium.make(name, disable_env_checker=True)
    import ale_py

    gymnasium.register_envs(ale_py)
    game = gymnasium.make("PongNoFrameskip-v4", disable_env_checker=True)
    return gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.AtariPreprocessing(game), 4)


def torchrl_env(kind, name):
    """One worker's envs, in each of the ways that TorchRL offers."""
    from torchrl.envs import GymWrapper, SerialEnv, set_gym_backend

    warnings.simplefilter("ignore")
    set_gym_backend("gymnasium").set()
    wrapped = partial(GymWrapper, categorical_action_encoding=True)
    if kind == "SerialEnv":
        return SerialEnv(TASKS_PER_CORE, lambda: wrapped(gymnasium_env(name)))
    if kind == "ALE's vector env":
        import ale_py

        vector = ale_py.AtariVectorEnv("pong", TASKS_PER_CORE, num_threads=1, autoreset_mode="SameStep")
        return wrapped(vector)
    env_fn = partial(gymnasium_env, name)
    return wrapped(gymnasium.vector.SyncVectorEnv([env_fn] * TASKS_PER_CORE, autoreset_mode="SameStep"))


def torchrl_contender(stack, kind, name, network):
    from tensordict.nn import TensorDictModule
    from torchrl.collectors import MultiAsyncCollector

    collector = MultiAsyncCollector(
        [partial(torchrl_env, kind, name)] * usable_cores(),
        TensorDictModule(network, ["observation"], ["action"]),
        frames_per_batch=TASKS_PER_CORE * STEPS[name],
        trust_policy=True,
    )
    stack.callback(collector.shutdown)
    batches = iter(collector)

    def take():
        collector.update_policy_weights_()
        return next(batches).numel()

    running = contender("", take, ahead=usable_cores())
    workers = [psutil.Process(process.pid) for process in collector.procs]
    for worker in workers:
        stack.callback(worker.resume)
    return Contender(f"TorchRL, {kind}", paused_between(running.window, workers))


def torchrl(name, kinds, rounds):
    """Both have a process per core, update the weights for each batch, and have no learner."""
    with ExitStack() as stack:
        pool, network = open_pool(stack, name, "process"), NETWORKS[name]()
        rollouts = stack.enter_context(pool.collect(network, STEPS[name]))
        contenders = [contender("collect, ahead=1", lambda: next(rollouts).rewards.size, ahead=1)]
        contenders += [torchrl_contender(stack, kind, name, network) for kind in kinds]
        for each in contenders:
            each.window(0.1)
        report(f"{name} x {len(pool)}, {STEPS[name]} steps", contenders, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help="overlap, update or torchrl; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tasks", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--backend", choices=("process", "ray"), default="process")
    arguments = parser.parse_args()
    parts = arguments.parts or ["overlap", "update", "torchrl"]
    if arguments.rounds < 1 or set(parts) - {"overlap", "update", "torchrl"}:
        parser.error("The parts are overlap, update and torchrl, and --rounds must be above 0")

    torch.set_num_threads(1)
    torch.manual_seed(0)
    for name in arguments.tasks if "overlap" in parts else ():
        overlap(name, arguments.backend, arguments.rounds)
    if "update" in parts:
        update(arguments.backend, arguments.rounds)
    for name in arguments.tasks if "torchrl" in parts else ():
        torchrl(name, TORCHRL_ENVS[name], arguments.rounds)


if __name__ == "__main__":
    main()
