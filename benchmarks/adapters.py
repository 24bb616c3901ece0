"""Measures what the adapters cost, as shares of the speed of the pool that they wrap.

python benchmarks/adapters.py [--only TEXT...] [--rounds N] [--window SECONDS]
"""

from contextlib import ExitStack

from gymnasium.vector import AutoresetMode
from rows import chosen, print_table, row_parser, speed_text, spread_text

from deeprl_tasks import ParallelizedTask
from deeprl_tasks.adapters import to_gymnasium, to_sb3
from deeprl_tasks.cli.bench.race import Contender, Spread, race, ratio, windows_of

NAME, TASKS = "LunarLander-v3", 8
ADAPTERS = {
    **{
        f"to_gymnasium, {mode.name}": lambda pool, mode=mode: to_gymnasium(pool, mode)
        for mode in AutoresetMode
    },
    "to_sb3": to_sb3,
}


def reset_by_mask(envs):
    def step(actions):
        _, _, terminated, truncated, _ = envs.step(actions)
        if (done := terminated | truncated).any():
            envs.reset(options={"reset_mask": done})

    return step


def start(stack, name, adapt):
    pool = stack.enter_context(ParallelizedTask(NAME, TASKS, seed=0))
    envs = adapt(pool)
    envs.reset()
    step = reset_by_mask(envs) if name.endswith("DISABLED") else envs.step
    return Contender(name, windows_of(step, [pool.sample_actions() for _ in range(509)], TASKS))


def main():
    parser = row_parser(__doc__, rounds=18, window=0.1)
    options = parser.parse_args()
    with ExitStack() as stack:
        adapters = [start(stack, name, ADAPTERS[name]) for name in chosen(parser, options, ADAPTERS)]
        pool = start(stack, "the pool", lambda pool: pool)
        race([pool, *adapters], options.window, options.rounds)
    print_table(
        [f"Adapter, over {TASKS} of {NAME}", "Steps/s", "Share of the pool's speed (quartiles)"],
        [
            [each.name, speed_text(Spread.of(each.rates).median), spread_text(ratio(each, pool))]
            for each in adapters
        ],
    )


if __name__ == "__main__":
    main()
