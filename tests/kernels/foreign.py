"""Wrappers of the kinds that users write. None has a kernel, and each relies on the layers below."""

import gymnasium
import numpy as np


def simulator_state(env):
    """What a wrapper can read from the simulator between two steps."""
    if hasattr(env, "data"):
        return {
            "qpos": env.data.qpos.copy(),
            "forces": env.data.cfrc_ext.copy(),
            "xpos": env.data.xpos.copy(),
        }
    if hasattr(env, "world"):
        lidar = [ray.fraction for ray in getattr(env, "lidar", ())]
        return {"shaping": env.prev_shaping, "lidar": lidar, "contact": env.legs[1].ground_contact}
    if hasattr(env, "ale"):
        return {"ram": env.ale.getRAM(), "lives": env.ale.lives()}
    return {"state": env.state}


def disturb(env):
    """Change the simulator's state."""
    if hasattr(env, "data"):
        env.data.qvel[0] += 0.1
        env.model.body_mass[1] *= 1.01
    elif hasattr(env, "world"):
        env.legs[0].ApplyForceToCenter((3.0, 1.0), True)
    elif hasattr(env, "ale"):
        env.ale.act(0)
    else:
        env.state = np.array(env.state) * 0.9


class StepsTwice(gymnasium.Wrapper):
    def step(self, action):
        first = self.env.step(action)
        if first[2] or first[3]:
            return first
        state, reward, terminated, truncated, info = self.env.step(action)
        return state, first[1] + reward, terminated, truncated, {**info, "first": first[0]}


class KeepsOldStates(gymnasium.Wrapper):
    """Holds the very objects that it was given."""

    def __init__(self, env):
        super().__init__(env)
        self.old = []

    def step(self, action):
        result = self.env.step(action)
        self.old = [*self.old[-2:], (result[0], result[4])]
        return result


class EditsInPlace(gymnasium.Wrapper):
    def step(self, action):
        state, reward, terminated, truncated, info = self.env.step(action)
        state[0] = state[-1]
        info["edits"] = info.get("edits", 0) + 1
        return state, reward, terminated, truncated, info


class ReadsTheSimulator(gymnasium.Wrapper):
    def step(self, action):
        *values, info = self.env.step(action)
        return *values, {**info, **simulator_state(self.unwrapped)}


class DisturbsTheSimulator(gymnasium.Wrapper):
    def step(self, action):
        disturb(self.unwrapped)
        return self.env.step(action)


class UsesOtherTypes(gymnasium.Wrapper):
    """Returns a list, with numpy's flags and a reward whose type changes."""

    count = 0

    def step(self, action):
        state, reward, terminated, truncated, info = self.env.step(action)
        self.count += 1
        kind = (np.float32, int, float, np.float64, np.int64)[self.count % 5]
        return [state, kind(reward), np.bool_(terminated), np.bool_(truncated), info]


class EndsEarly(gymnasium.Wrapper):
    def step(self, action):
        state, reward, terminated, truncated, info = self.env.step(action)
        return state, reward, terminated or self.np_random.random() < 0.1, truncated, info


class LikeTimeLimit(gymnasium.wrappers.TimeLimit):
    """A subclass of a known wrapper."""

    def __init__(self, env):
        super().__init__(env, 17)

    def step(self, action):
        self._elapsed_steps += 1
        return super().step(action)


FOREIGN = (
    StepsTwice,
    KeepsOldStates,
    EditsInPlace,
    ReadsTheSimulator,
    DisturbsTheSimulator,
    UsesOtherTypes,
    EndsEarly,
    LikeTimeLimit,
)
