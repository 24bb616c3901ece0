"""Measures what the adapters cost on LunarLander, and SB3 PPO's wall time on three kinds of vector env.

    python benchmarks/adapters.py [--tasks N] [--rounds N] [--only steps|drop-in|ppo]

Contenders take turns, since a machine's speed drifts. Each ratio is a median over rounds, with its quartiles.
"""

import argparse
import time
from contextlib import ExitStack, closing
from functools import partial

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from deeprl_tasks import ParallelizedTask, adapters
from deeprl_tasks.adapters import to_gymnasium
from deeprl_tasks.cli.bench.race import Contender, Spread, race, ratio, windows_of

NAME = "LunarLander-v3"
WINDOW_SECONDS = 0.1
PPO_ROLLOUT_STEPS = 256


def reset_by_mask(envs):
    def step(actions):
        _, _, terminated, truncated, _ = envs.step(actions)
        if (done := terminated | truncated).any():
            envs.reset(options={"reset_mask": done})

    return step


def steppers(stack, count):
    """Each contender's name and step function, over a pool of its own."""
    from deeprl_tasks.adapters import to_sb3

    def started(adapt):
        envs = adapt(stack.enter_context(ParallelizedTask(NAME, count, seed=0)))
        envs.reset()
        return envs

    yield "the pool", started(lambda tasks: tasks).step
    for mode in AutoresetMode:
        envs = started(lambda tasks, mode=mode: to_gymnasium(tasks, mode))
        yield (
            f"to_gymnasium, {mode.name}",
            reset_by_mask(envs) if mode is AutoresetMode.DISABLED else envs.step,
        )
    yield "to_sb3", started(to_sb3).step


def compare_steps(count, rounds):
    with ParallelizedTask(NAME, count, seed=0, processes=0) as tasks:
        batches = [tasks.sample_actions() for _ in range(1000)]
    with ExitStack() as stack:
        contenders = [
            Contender(name, windows_of(step, batches, count), "") for name, step in steppers(stack, count)
        ]
        race(contenders, WINDOW_SECONDS, rounds, lambda *_: None)
    print(f"{NAME}, {count} tasks: steps per second, and the share of the pool's")
    for each in contenders:
        report(each.name, f"{Spread.of(each.rates).median:,.0f}", ratio(each, contenders[0]))


def compare_drop_ins(count, rounds):
    from stable_baselines3.common.vec_env import SubprocVecEnv

    env_fns = [partial(gymnasium.make, NAME)] * count
    batches = np.random.default_rng(0).integers(4, size=(1000, count))
    print(f"{NAME}, {count} tasks: steps per second of each drop-in class, and the ratio to its namesake")
    pairs = {
        f"AsyncVectorEnv, {mode.name}": (
            adapters.AsyncVectorEnv,
            gymnasium.vector.AsyncVectorEnv,
            {"autoreset_mode": mode},
        )
        for mode in (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP)
    } | {"SubprocVecEnv": (adapters.SubprocVecEnv, SubprocVecEnv, {"start_method": "fork"})}
    for name, (*classes, arguments) in pairs.items():
        with ExitStack() as stack:
            contenders = []
            for kind in classes:
                envs = stack.enter_context(closing(kind(env_fns, **arguments)))
                envs.reset()
                contenders.append(Contender(name, windows_of(envs.step, batches, count), ""))
            race(contenders, WINDOW_SECONDS, rounds, lambda *_: None)
        report(name, f"{Spread.of(contenders[0].rates).median:,.0f}", ratio(*contenders))


def compare_ppo(count, rounds):
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    from deeprl_tasks.adapters import to_sb3

    torch.set_num_threads(1)
    env_fns = [lambda: Monitor(gymnasium.make(NAME))] * count
    builders = {
        "to_sb3": lambda: to_sb3(ParallelizedTask(NAME, count)),
        "to_sb3, processes=0": lambda: to_sb3(ParallelizedTask(NAME, count, processes=0)),
        "DummyVecEnv": lambda: DummyVecEnv(env_fns),
        # Its default start method would import torch again in every process. Start-up is not timed.
        "SubprocVecEnv": lambda: SubprocVecEnv(env_fns, start_method="fork"),
    }
    steps = PPO_ROLLOUT_STEPS * count
    seconds = {name: [] for name in builders}
    with ExitStack() as stack:
        models = {}
        for name, build in builders.items():
            envs = stack.enter_context(closing(build()))
            # Short rollouts give more turns.
            models[name] = PPO("MlpPolicy", envs, n_steps=PPO_ROLLOUT_STEPS, n_epochs=4, seed=0, device="cpu")
            models[name].learn(steps)
        for _ in range(rounds):
            for name, model in models.items():
                start = time.perf_counter()
                model.learn(steps, reset_num_timesteps=False)
                seconds[name].append(time.perf_counter() - start)
    print(
        f"SB3 PPO on {NAME}, {count} tasks: seconds for {steps * rounds:,} steps, and the ratio to to_sb3's"
    )
    for name, turns in seconds.items():
        ratios = [turn / ours for turn, ours in zip(turns, seconds["to_sb3"], strict=True)]
        report(name, f"{sum(turns):.2f}", Spread.of(ratios))


def report(name, figure, spread):
    print(f"  {name:26}{figure:>9}   {spread.median:.2f} ({spread.low:.2f} to {spread.high:.2f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=18, help="the PPO comparison takes a third as many")
    parser.add_argument("--only", choices=["steps", "drop-in", "ppo"])
    args = parser.parse_args()
    if args.only in (None, "steps"):
        compare_steps(args.tasks, args.rounds)
    if args.only in (None, "drop-in"):
        compare_drop_ins(args.tasks, args.rounds)
    if args.only in (None, "ppo"):
        compare_ppo(args.tasks, max(args.rounds // 3, 1))


if __name__ == "__main__":
    main()
