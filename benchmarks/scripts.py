"""Races the envs of training scripts in the drop-in classes, against their namesakes and EnvPool.

    python benchmarks/scripts.py [--only TEXT...] [--rounds N] [--window SECONDS]

`make bench` runs this. It prints our speed over each peer's, and then the targets that the project has set.
"""

import multiprocessing
import sys
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

import gymnasium
import numpy as np
import stacks
from rows import TIMES, chosen, print_table, ratio_text, row_parser, speed_text, spread_text

from deeprl_tasks import ParallelizedTask, adapters
from deeprl_tasks.cli.bench.loops import START_METHOD, env_loop, side_by_side
from deeprl_tasks.cli.bench.native import fastest_env_pool
from deeprl_tasks.cli.bench.race import Contender, Spread, race, ratio, windows_of
from deeprl_tasks.common.cores import usable_cores

ENVS, BATCHES = 8, 509
# The peers. "In process" is SyncVectorEnv or DummyVecEnv, "Subprocess" is AsyncVectorEnv or SubprocVecEnv.
ENVPOOL, IN_PROCESS, SUBPROCESS, LOOP, LIMIT = "EnvPool", "In process", "Subprocess", "Plain loop", "Limit"
PEERS = ENVPOOL, IN_PROCESS, SUBPROCESS, LOOP, LIMIT


class Script(NamedTuple):
    """How a script builds its envs."""

    #: Adds our classes and the Python peers to a `Field`.
    start: Callable
    #: EnvPool's id and arguments for the same game.
    envpool: tuple[str, dict] | None = None
    count: int = ENVS
    #: How many of EnvPool's steps one step of the script takes. All of them count.
    repeat: int = 1


class Target(NamedTuple):
    peer: str
    ratio: float
    #: One of our classes. By default it is the faster one, which the script's author would choose.
    ours: str | None = None


class Field:
    """The contenders of one row, which all get the same actions."""

    def __init__(self, stack, count, repeat):
        self.stack, self.count, self.repeat = stack, count, repeat
        self.contenders, self.batches = [], []

    def draw_actions(self, space):
        space.seed(0)
        self.batches = [np.array([space.sample() for _ in range(self.count)]) for _ in range(BATCHES)]

    def add_vector(self, name, envs):
        self.stack.enter_context(closing(envs)).reset()
        self.contenders.append(Contender(name, windows_of(envs.step, self.batches, self.count * self.repeat)))

    def add_loops(self, env_fn):
        """For envs with discrete actions, which a loop takes fastest as Python ints."""

        def loop(first, stride):
            batches = [batch[first::stride].tolist() for batch in self.batches]
            return partial(env_loop, env_fn=env_fn, batches=batches, seed=first)

        cores = min(usable_cores(), self.count)
        limit = side_by_side([loop(core, cores) for core in range(cores)], self.stack)
        self.contenders += [Contender(LIMIT, limit), Contender(LOOP, loop(0, 1)(self.stack))]

    def add_envpool(self, task_id, settings):
        started = fastest_env_pool(task_id, settings, self.batches, usable_cores(), self.stack)
        self.contenders.append(Contender(ENVPOOL, *started))


# In each of these, the peers that fork start first: their children must not hold our pipes.


def in_gymnasium(env_fn, field, loops=False):
    with env_fn() as env:
        field.draw_actions(env.action_space)
    if loops:
        field.add_loops(env_fn)
    env_fns = [env_fn] * field.count
    field.add_vector(SUBPROCESS, gymnasium.vector.AsyncVectorEnv(env_fns, context=START_METHOD))
    field.add_vector(IN_PROCESS, gymnasium.vector.SyncVectorEnv(env_fns))
    for name in ("SyncVectorEnv", "AsyncVectorEnv"):
        field.add_vector(name, getattr(adapters, name)(env_fns))


def in_sb3(maker, env_id, field):
    from stable_baselines3.common import env_util, vec_env

    make = partial(getattr(env_util, maker), env_id, field.count, seed=0)
    theirs = make(vec_env_cls=vec_env.SubprocVecEnv, vec_env_kwargs={"start_method": START_METHOD})
    field.draw_actions(theirs.action_space)
    field.add_vector(SUBPROCESS, theirs)
    field.add_vector(IN_PROCESS, make())
    for name in ("DummyVecEnv", "SubprocVecEnv"):
        field.add_vector(name, make(vec_env_cls=getattr(adapters, name)))


def in_pool(env_fn, field):
    with env_fn() as env:
        field.draw_actions(env.action_space)
    field.add_loops(env_fn)
    field.add_vector("ParallelizedTask", ParallelizedTask(lambda: env_fn(), field.count, seed=0))


def gymnasium_script(stack, env_id):
    return Script(partial(in_gymnasium, partial(stack, env_id)), (env_id, {}))


def sb3_script(env_id):
    return Script(partial(in_sb3, "make_vec_env", env_id), (env_id, {}))


def envpool_game(game, frames):
    return f"{game}-v5", {"stack_num": frames, "episodic_life": True, "reward_clip": True}


def cleanrl_game(game):
    env_fn = partial(stacks.cleanrl_atari, f"ale_py:{game}NoFrameskip-v4")
    return Script(partial(in_gymnasium, env_fn), envpool_game(game, 4))


def sb3_game(game):
    return Script(partial(in_sb3, "make_atari_env", f"ale_py:{game}NoFrameskip-v4"), envpool_game(game, 1))


def paper_script(domain, task):
    envpool = f"{domain.title()}{task.title()}-v1", {}
    env_fn = partial(stacks.dm_control, domain, task)
    return Script(partial(in_gymnasium, env_fn), envpool, repeat=stacks.ACTION_REPEAT)


def own_cartpoles(count):
    return Script(partial(in_pool, partial(stacks.own, "OwnCartPole-v0")), count=count)


SCRIPTS = {
    "CleanRL: CartPole": gymnasium_script(stacks.cleanrl_discrete, "CartPole-v1"),
    "CleanRL: HalfCheetah": gymnasium_script(stacks.cleanrl_continuous, "HalfCheetah-v4"),
    "CleanRL: Hopper": gymnasium_script(stacks.cleanrl_continuous, "Hopper-v4"),
    "CleanRL: Pong": cleanrl_game("Pong"),
    "CleanRL: Breakout": cleanrl_game("Breakout"),
    "SB3: CartPole": sb3_script("CartPole-v1"),
    "SB3: Hopper": sb3_script("Hopper-v4"),
    "SB3: Pong": sb3_game("Pong"),
    "shimmy: cheetah-run": paper_script("cheetah", "run"),
    "shimmy: walker-walk": paper_script("walker", "walk"),
    "shimmy: humanoid-walk": paper_script("humanoid", "walk"),
    "shimmy: cartpole-swingup": paper_script("cartpole", "swingup"),
    "shimmy: finger-spin": paper_script("finger", "spin"),
    "shimmy: quadruped-run": paper_script("quadruped", "run"),
    "Own wrapper: Hopper": gymnasium_script(stacks.under_own_wrapper, "Hopper-v5"),
    "Own env: LunarLander": Script(partial(in_gymnasium, partial(stacks.own, "OwnLander-v0"), loops=True)),
    f"Own env: CartPole {TIMES} 8": own_cartpoles(8),
    f"Own env: CartPole {TIMES} 64": own_cartpoles(64),
}
TARGETS = {
    "CleanRL: CartPole": [Target(ENVPOOL, 1.5), Target(IN_PROCESS, 1.5)],
    "CleanRL: HalfCheetah": [Target(ENVPOOL, 1.1), Target(IN_PROCESS, 2.5, "SyncVectorEnv")],
    "CleanRL: Hopper": [Target(ENVPOOL, 1.0)],
    "CleanRL: Pong": [Target(ENVPOOL, 1.1)],
    "SB3: Hopper": [Target(ENVPOOL, 1.1)],
    "SB3: Pong": [Target(ENVPOOL, 1.2)],
    "shimmy: cheetah-run": [Target(ENVPOOL, 1.2, "AsyncVectorEnv")],
    "shimmy: walker-walk": [Target(ENVPOOL, 1.2, "AsyncVectorEnv")],
    "shimmy: humanoid-walk": [Target(ENVPOOL, 1.0, "AsyncVectorEnv")],
    "Own wrapper: Hopper": [Target(ENVPOOL, 1.1)],
    "Own env: LunarLander": [Target(IN_PROCESS, 1.4), Target(LIMIT, 0.7)],
    f"Own env: CartPole {TIMES} 8": [Target(LOOP, 1.15)],
    f"Own env: CartPole {TIMES} 64": [Target(LIMIT, 0.72)],
}


def measure(label, window, rounds):
    """For each of our classes, its steps per second and its ratio to each peer."""
    warnings.filterwarnings("ignore", ".*is out of date")
    script = SCRIPTS[label]
    with ExitStack() as stack:
        field = Field(stack, script.count, script.repeat)
        script.start(field)
        if script.envpool:
            field.add_envpool(*script.envpool)
        race(field.contenders, window, rounds)
    peers = [each for each in field.contenders if each.name in PEERS]
    return {
        ours.name: (Spread.of(ours.rates).median, {peer.name: ratio(ours, peer) for peer in peers})
        for ours in field.contenders
        if ours.name not in PEERS
    }


def speed_rows(labels, options, results):
    """Runs the races, and also puts each one that succeeds into ``results``."""
    for label in labels:
        # Peers fork and start threads, so each row has a new process.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                results[label] = process.submit(measure, label, options.window, options.rounds).result()
            except Exception:
                traceback.print_exc()
        for name, (rate, ratios) in results.get(label, {}).items():
            cells = (ratio_text(ratios[peer].median) if peer in ratios else "" for peer in PEERS)
            yield [label, name, speed_text(rate), *cells]


def target_rows(results):
    for label, classes in results.items():
        for target in TARGETS.get(label, ()):
            name = target.ours or max(classes, key=lambda name: classes[name][0])
            found = classes[name][1][target.peer]
            verdict = "met" if found.median >= target.ratio else "missed"
            yield [label, name, target.peer, spread_text(found), f"{target.ratio:g}", verdict]


def main():
    parser = row_parser(__doc__, rounds=11, window=0.15)
    options = parser.parse_args()
    labels, results = chosen(parser, options, SCRIPTS), {}
    print_table(["Script", "Our class", "Steps/s", *PEERS], speed_rows(labels, options, results))
    print_table(
        ["Script", "Our class", "Over", "Ratio (quartiles)", "Target", "Verdict"], target_rows(results)
    )
    if failed := [label for label in labels if label not in results]:
        sys.exit(f"These rows failed, with the errors above: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
