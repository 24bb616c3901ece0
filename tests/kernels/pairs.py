"""An accelerated env beside a plain one. They must answer every command alike, and end up alike."""

import gymnasium
import numpy as np

from deeprl_tasks.kernels import accelerate, has_kernel
from deeprl_tasks.kernels.trial import fingerprint


class Pair:
    """``inside(env)`` gives what to compare besides the env's plain attributes."""

    def __init__(self, name, inside=lambda env: None, **options):
        self.plain, self.fast = (gymnasium.make(name, **options).unwrapped for _ in range(2))
        assert has_kernel(accelerate(self.fast))
        self.inside, self.generator, self.ends = inside, np.random.default_rng(0), 0
        self.both(lambda env: env.reset(seed=1))

    def both(self, command, may_fail=False):
        outcomes = []
        for env in self.plain, self.fast:
            try:
                result = command(env)
            except Exception as error:
                if not may_fail:
                    raise
                result = repr(error)
            found = {name: value for name, value in vars(env).items() if not callable(value)}
            found.update(result=result, inside=self.inside(env))
            outcomes.append({name: fingerprint(value) for name, value in found.items()})
        expected, found = outcomes
        assert expected == found, [
            (expected.get(name), found.get(name))
            for name in expected | found
            if expected.get(name) != found.get(name)
        ]
        return result

    def set(self, **attributes):
        self.both(lambda env: vars(env).update(attributes))

    def action(self):
        """In any of the usual types. Continuous ones may be zero or out of bounds."""
        space, generator = self.plain.action_space, self.generator
        if isinstance(space, gymnasium.spaces.Discrete):
            return (int, np.int64, np.int32)[generator.integers(3)](generator.integers(space.n))
        action = generator.normal(size=space.shape) * (generator.random(space.shape) > 0.1)
        return action.astype((np.float16, np.float32, np.float64)[generator.integers(3)])

    def step(self, action, may_fail=False):
        return self.both(lambda env: env.step(action), may_fail)

    def play(self, steps, limit=200, options=None):
        for count in range(1, steps + 1):
            terminated = self.step(self.action())[2]
            self.ends += terminated
            if terminated or count % limit == 0:
                self.both(lambda env: env.reset(options=options))

    def uses_kernel(self):
        """Whether the kernel takes an ordinary step itself."""
        action = self.action()
        result = self.fast.step.function(action)
        if result is NotImplemented:
            return False
        assert fingerprint(result) == fingerprint(self.plain.step(action))
        return True
