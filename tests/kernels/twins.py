"""Two like stacks of wrappers, one of them accelerated. Nothing that a user can read may tell them apart."""

import sys
import warnings

import gymnasium
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from deeprl_tasks import accelerate
from deeprl_tasks.common.layers import layers
from deeprl_tasks.kernels.trial import fingerprint
from deeprl_tasks.monitor.recorder import EpisodeCounter


def _opened(value):
    """The data of the objects that a fingerprint would know only by their type."""
    kind = type(value).__name__
    if isinstance(value, RunningMeanStd):
        return [value.mean, value.var, value.count]
    if isinstance(value, EpisodeCounter):
        return [value.total, value.length, [episode[:2] for episode in value.recent]]
    if kind == "MjData":
        return [value.time, value.qpos, value.qvel, value.ctrl, value.xpos, value.cfrc_ext]
    if kind == "b2World":
        return [(*body.position, body.angle, *body.linearVelocity) for body in value.bodies if body.mass]
    if kind == "ALEInterface":
        return [value.getRAM(), value.getEpisodeFrameNumber()]
    if kind == "list" and value and hasattr(value[0], "fraction"):
        return [(ray.fraction, *ray.p1, *ray.p2) for ray in value]
    return value


def attributes(env):
    """For each layer, its attributes by name."""
    named = (sorted(each for each in vars(layer).items() if not callable(each[1])) for layer in layers(env))
    return [{name: _opened(value) for name, value in each} for each in named]


def called_by(command):
    """The frames of the Python functions that ``command()`` calls."""
    frames, previous = [], sys.getprofile()
    sys.setprofile(lambda frame, event, _: frames.append((frame, frame.f_back)) if event == "call" else None)
    try:
        command()
    finally:
        sys.setprofile(previous)
    return frames


def names_called_by(command):
    return {frame.f_code.co_qualname for frame, _ in called_by(command)}


def layers_on_their_own_step(env, action):
    """Takes a step, and returns the layers whose class's ``step`` ran other than as part of their kernel."""
    frames, found = called_by(lambda: env.step(action)), []
    for layer in layers(env):
        kernel = getattr(getattr(layer.step, "function", None), "__code__", None)
        own = type(layer).step.__code__
        calls = [back for frame, back in frames if frame.f_code is own and frame.f_locals["self"] is layer]
        # ALE's kernel has the env's own step play the frames, and only reads the screen itself.
        if own is not kernel and any(back.f_code.co_name != "without_screen" for back in calls):
            found.append(layer)
    return found


class Twins:
    def __init__(self, build, seed=0):
        self.plain, self.fast = build(), accelerate(build())
        self.generator = np.random.default_rng(seed)
        self.ends = 0
        # What each has returned or held, to see whether it is overwritten later.
        self._kept = ([], [])

    def both(self, command, may_fail=False):
        """Returns the accelerated env's answer, or its error."""
        outcomes = []
        for env, kept in zip((self.plain, self.fast), self._kept, strict=True):
            with warnings.catch_warnings(record=True, action="always") as heard:
                try:
                    result = command(env)
                except Exception as error:
                    if not may_fail:
                        raise
                    result = error
            held = attributes(env)
            outcome = {"result": result, "warnings": {each.category for each in heard} - {DeprecationWarning}}
            outcome["warnings"] = sorted(each.__name__ for each in outcome["warnings"])
            outcome["earlier"] = list(kept)
            for depth, each in enumerate(held):
                outcome |= {(depth, name): fingerprint({name: value}) for name, value in each.items()}
            outcomes.append(outcome | {name: fingerprint(outcome[name]) for name in ("result", "earlier")})
            kept[:] = [result, held]
        expected, found = outcomes
        differing = [name for name in expected | found if expected.get(name) != found.get(name)]
        assert not differing, (
            f"{self.plain}: {[(each, expected.get(each), found.get(each)) for each in differing]!s:.2000}"
        )
        return result

    def reset(self, **options):
        return self.both(lambda env: env.reset(**options))

    def action(self):
        """In any of the usual types. Continuous ones may be zero or out of bounds."""
        space, generator = self.plain.action_space, self.generator
        if isinstance(space, gymnasium.spaces.Discrete):
            return (int, np.int64)[generator.integers(2)](generator.integers(space.n))
        action = generator.normal(size=space.shape) * (generator.random(space.shape) > 0.05)
        return action.astype((np.float32, np.float64)[generator.integers(2)])

    def step(self, action=None, may_fail=False):
        action = self.action() if action is None else action

        def step(env):
            given = action.copy() if isinstance(action, np.ndarray) else action
            return env.step(given), given

        result = self.both(step, may_fail)
        return result if isinstance(result, Exception) else result[0]

    def play(self, steps):
        for _ in range(steps):
            if any(self.step()[2:4]):
                self.ends += 1
                self.reset()

    def observed(self, observe):
        """Steps both. ``observe(env, action)`` steps the accelerated env, and its answer is returned."""
        action = self.action()
        self.plain.step(action)
        found = observe(self.fast, action)
        self.both(lambda env: None)
        return found

    def names_called(self):
        """The Python functions that a step of the accelerated env calls."""
        return self.observed(lambda env, action: names_called_by(lambda: env.step(action)))
