"""What a pool costs beside its steps: start-up, idle CPU, memory, many tasks, and the record of actions."""

import time
from collections.abc import Callable
from statistics import median

import psutil

from deeprl_tasks import BaseTask, ClassicalControl, ParallelizedTask, make

NAME = "CartPole-v1"


def start_seconds(kernels: bool) -> float:
    began = time.perf_counter()
    with ParallelizedTask(NAME, 8, kernels=kernels) as pool:
        pool.reset()
        pool.step(pool.sample_actions())
        return time.perf_counter() - began


def over_all_processes(read: Callable[[psutil.Process], float]) -> float:
    return sum(map(read, [psutil.Process(), *psutil.Process().children(recursive=True)]))


def idle_and_memory() -> None:
    with ParallelizedTask(NAME, 8, kernels=False) as pool:
        pool.reset()
        sizes = []
        for _ in range(4):
            for _ in range(250_000 // len(pool)):
                pool.step(pool.sample_actions())
            sizes.append(over_all_processes(lambda process: process.memory_info().rss) / 2**20)
        print("MiB in all processes after each 250,000 steps:", *(f"{size:.1f}" for size in sizes))
        time.sleep(0.1)
        before = over_all_processes(lambda process: sum(process.cpu_times()[:2]))
        time.sleep(3)
        used = over_all_processes(lambda process: sum(process.cpu_times()[:2])) - before
        print(f"CPU seconds in 3 idle seconds: {used:.2f}")


def cost_ratio(first: ParallelizedTask, second: ParallelizedTask, rounds: int, task_steps: int) -> float:
    """The median cost of a task's step in ``first`` over that in ``second``, taking turns."""

    def seconds(pool: ParallelizedTask) -> float:
        batches = [pool.sample_actions() for _ in range(task_steps // len(pool))]
        began = time.perf_counter()
        for actions in batches:
            pool.step(actions)
        return time.perf_counter() - began

    with first, second:
        first.reset()
        second.reset()
        return median(seconds(first) / seconds(second) for _ in range(rounds))


def without_record(task: BaseTask) -> BaseTask:
    """``task``, posing as one with a state of its own, of whose episodes a pool keeps no record."""
    methods = {"get_state": lambda self: None, "set_state": lambda self, state: None}
    task.__class__ = type("Unrecorded", (type(task),), methods)
    return task


class Recorded(ClassicalControl):
    """A pool keeps a record for any subclass, which it cannot know to hold no more state."""


def main() -> None:
    for kernels in (True, False):
        taken = median(start_seconds(kernels) for _ in range(3))
        print(f"Seconds to the first step of 8 tasks, {kernels=}: {taken:.2f}")
    idle_and_memory()
    many, few = (ParallelizedTask(NAME, count, kernels=False) for count in (1024, 64))
    print(f"Cost of a task's step at 1,024 tasks over that at 64: {cost_ratio(many, few, 21, 16384):.2f}")
    for label, task_fn in {
        NAME: lambda: Recorded(NAME),
        "LunarLander-v3": lambda: make("LunarLander-v3"),
    }.items():
        recorded, unrecorded = (
            ParallelizedTask(build, 8, seed=0, processes=0, kernels=False)
            for build in (task_fn, lambda build=task_fn: without_record(build()))
        )
        ratio = cost_ratio(recorded, unrecorded, 61, 2048)
        print(f"Cost of {label} with the record over that without: {ratio:.3f}")


if __name__ == "__main__":
    main()
