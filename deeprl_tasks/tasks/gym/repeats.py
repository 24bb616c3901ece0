"""The options that papers on simulated robots share: action repeat, pixels and a stack of frames."""

from typing import Any

import numpy as np
from gymnasium import ObservationWrapper, Wrapper
from gymnasium.spaces import Box
from gymnasium.wrappers import FrameStackObservation, ReshapeObservation

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.tasks.gym.envs import render_env


def frame_size(size: int | tuple[int, int]) -> tuple[int, int]:
    """The height and the width, from both or from one number."""
    height, width = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    return whole_number("size", height, minimum=1), whole_number("size", width, minimum=1)


def with_repeats_and_pixels(
    env: Any, action_repeat: int, pixels: tuple[int, int] | None, frame_stack: int
) -> Any:
    """``pixels`` is the height and the width at which ``env`` draws, or None to keep its states.

    Stacked arrays are joined along their first axis, the oldest first. So three frames have nine channels.
    """
    if whole_number("action_repeat", action_repeat, minimum=1) > 1:
        env = ActionRepeat(env, int(action_repeat))
    if pixels:
        env = Pixels(env, pixels)
    if whole_number("frame_stack", frame_stack, minimum=1) > 1:
        env = FrameStackObservation(env, int(frame_stack))
        if isinstance(env.observation_space, Box):
            count, first, *rest = env.observation_space.shape
            env = ReshapeObservation(env, (count * first, *rest))
    return env


class ActionRepeat(Wrapper[Any, Any, Any, Any]):
    """Takes each action ``count`` times, or until the episode ends, and sums the rewards."""

    def __init__(self, env: Any, count: int) -> None:
        super().__init__(env)
        self.count = count

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self.count):
            state, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return state, total, terminated, truncated, info


class Pixels(ObservationWrapper[Any, Any, Any]):
    """Gives the env's frame as the state, with the channels first."""

    def __init__(self, env: Any, size: tuple[int, int]) -> None:
        super().__init__(env)
        self.observation_space = Box(0, 255, (3, *size), np.uint8)

    def observation(self, observation: Any) -> Any:
        return render_env(self.env).transpose(2, 0, 1).copy()
