"""Two pools of the same tasks, one with kernels and one without, that must answer every command alike."""

from contextlib import ExitStack

import numpy as np
from gymnasium import spaces

from deeprl_tasks import ParallelizedTask, load_results
from tests.pool.oracle import assert_same, without_times


class Twins(ExitStack):
    """``fast`` gets the ``settings``. ``plain`` runs in the caller. ``folder`` is for episode files."""

    def __init__(self, task_fn, count, seed=0, folder=None, autoreset=True, **settings):
        super().__init__()
        self.count, self.folder, self.generator, self.ends = count, folder, np.random.default_rng(seed), 0
        self.fast, self.plain = (
            self.enter_context(
                ParallelizedTask(
                    task_fn, count, seed=seed, autoreset=autoreset, log_dir=folder and folder / name, **own
                )
            )
            for name, own in (
                ("fast", {"processes": 0, **settings}),
                ("plain", {"processes": 0, "kernels": False}),
            )
        )
        self.states = self.both("reset")

    def both(self, method, *arguments, **keywords):
        found, expected = (getattr(pool, method)(*arguments, **keywords) for pool in (self.fast, self.plain))
        assert_same(found, expected, method)
        assert_same(without_times(self.fast.reset_infos), without_times(self.plain.reset_infos))
        return found

    def some(self):
        return self.generator.permutation(self.count)[: self.generator.integers(1, self.count)].tolist()

    def draw(self, count):
        """Random actions. Continuous ones come in any precision, and some are zero or out of bounds."""
        space, generator = self.plain.action_space, self.generator
        if isinstance(space, spaces.Discrete):
            return generator.integers(space.n, size=count)
        actions = generator.normal(size=(count, *space.shape))
        actions[generator.random(actions.shape) < 0.1] *= 0
        return actions.astype((np.float16, np.float32, np.float64)[generator.integers(3)])

    def step(self, ids=None, actions=None):
        actions = self.draw(self.count if ids is None else len(ids)) if actions is None else actions
        found, expected = self.fast.step(actions, ids), self.plain.step(actions, ids)
        assert_same(found[:3], expected[:3])
        assert_same(without_times(found[3]), without_times(expected[3]))
        assert [list(info) for info in found[3]] == [list(info) for info in expected[3]]
        self.states, self.ends = found[0], self.ends + found[2].sum()
        if finished := self.plain.finished:
            self.both("render", finished)
            self.both("reset", finished)
        return found

    def play(self, steps):
        for _ in range(steps):
            self.step()

    def roll_out(self, steps):
        actions = self.draw(1)
        policy = lambda states: actions.repeat(len(states), 0)  # noqa: E731
        found, expected = self.fast.rollout(policy, steps), self.plain.rollout(policy, steps)
        for field in "states", "rewards", "dones", "truncated", "next_states", "terminal_observations":
            assert_same(getattr(found, field), getattr(expected, field), field)

    def swap_snapshots(self):
        """Each pool goes on from the other's snapshot, taken a few steps ago."""
        of_fast, of_plain = self.fast.state_dict(), self.plain.state_dict()
        self.play(2)
        assert_same(self.fast.load_state_dict(of_plain), self.plain.load_state_dict(of_fast))

    def swap_captures(self):
        of_fast, of_plain = self.fast.capture([0]), self.plain.capture([0])
        assert_same(self.fast.restore(of_plain, [1]), self.plain.restore(of_fast, [1]))

    def mix_commands(self, rounds, steps):
        """Each kind of command ``rounds`` times, in random order, with some steps after each."""
        commands = [
            lambda: [self.step(self.some()) for _ in range(5)],
            lambda: self.both("reset", self.some()),
            lambda: self.both("call", "seed", 7, ids=self.some()),
            lambda: self.both("render", self.some()),
            lambda: self.both("clone", 0, [self.count - 1]),
            lambda: self.roll_out(5),
            self.swap_snapshots,
            self.swap_captures,
        ]
        for choice in self.generator.permutation(rounds * len(commands)):
            commands[choice % len(commands)]()
            self.play(steps)
            self.expect("kernel")

    def expect(self, path):
        assert (self.fast.paths, self.plain.paths) == ([path] * self.count, ["plain"] * self.count)

    def compare_files(self):
        self.close()
        found, expected = (load_results(self.folder / name) for name in ("fast", "plain"))
        assert len(expected.lengths)
        assert sorted(zip(found.lengths, found.returns, strict=True)) == sorted(
            zip(expected.lengths, expected.returns, strict=True)
        )
