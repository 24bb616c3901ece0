"""A normaliser that scales rewards by the spread of the discounted return."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeprl_tasks.normalizers.base import Array, Normalizer, Stage, as_numbers, bounds_of, box, checked_clip
from deeprl_tasks.normalizers.running import Moments
from deeprl_tasks.tasks.gym.spaces import Space

# Both are Stable-Baselines3's: what is added to the variance, and the weight of the first guess at it.
_EPSILON = 1e-8
_FIRST_WEIGHT = 1e-4


class ReturnNormalizer(Normalizer):
    """Divides rewards by the standard deviation of the discounted return so far, within ``clip`` of 0.

    It gives the rewards of Stable-Baselines3's ``VecNormalize``. No mean is subtracted, so signs are kept.
    """

    def __init__(self, gamma: float = 0.99, clip: float | None = 10) -> None:
        if isinstance(gamma, bool) or not (isinstance(gamma, Real) and 0 <= float(gamma) <= 1):
            raise ValueError(f"gamma must be a number from 0 to 1, but is {gamma!r}.")
        self.gamma: float = float(gamma)
        self.clip: float | None = checked_clip(clip)
        #: None until the shape of a reward is known.
        self._moments: Moments | None = None
        #: Those of direct calls. Each normalised task or pool has its own, so they can share this object.
        self._returns: Array | None = None

    def __call__(self, values: ArrayLike, dones: ArrayLike = False) -> Any:
        """Scale the rewards of one step, a row per task. ``dones`` says whose episodes it ended."""
        array = as_numbers(values)
        rewards = np.atleast_1d(array)
        self._expect(rewards.shape[1:])
        if np.shape(dones) not in ((), rewards.shape[:1]):
            raise ValueError(f"Expected {len(rewards)} dones, one per reward, but found {dones!r}.")
        if self._returns is None:
            self._returns = np.zeros(rewards.shape)
        if self._returns.shape == rewards.shape:
            self._returns = self.advance(self._returns, rewards)
            self._returns[np.asarray(dones, bool)] = 0
        elif not self.read_only:
            raise ValueError(
                f"Expected rewards of shape {self._returns.shape}, as in the calls before, but found "
                f"{rewards.shape}. Give other tasks a normaliser of their own, or use normalize()."
            )
        return self._scale(rewards).reshape(array.shape)[()]

    def advance(self, returns: Array, rewards: Array) -> Array:
        """The discounted ``returns`` after one more step, which are learnt from. Unchanged if read-only."""
        if self.read_only:
            return returns
        returns = returns * self.gamma + rewards
        self._moments = self._expect(returns.shape[1:]).including(returns)
        return returns

    def state_dict(self) -> dict[str, Any]:
        """The ``count``, ``mean`` and ``variance`` of the returns, and after direct calls the ``returns``."""
        state = {} if self._moments is None else self._moments.as_dict()
        return state if self._returns is None else state | {"returns": self._returns.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        try:
            loaded = Moments.from_dict(state) if state else None
            returns = np.array(state["returns"], float) if "returns" in state else None
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(
                f"Expected what ReturnNormalizer.state_dict() returned, but found {repr(state)[:80]}."
            ) from error
        if loaded is not None:
            self._expect(loaded.mean.shape)
        elif self._moments is not None:
            loaded = Moments.unseen(self._moments.mean.shape, _FIRST_WEIGHT)
        self._moments, self._returns = loaded, returns

    def _bind(self, space: Space, path: str) -> tuple[Stage, Space]:
        """The stage only scales. Whoever knows the tasks' episodes calls ``advance``."""
        shape = bounds_of(space)[0].shape
        self._expect(shape)
        limit = np.full(shape, self.clip or np.inf)
        return self._scale, box(-limit, limit, np.float64)

    def _expect(self, shape: tuple[int, ...]) -> Moments:
        if self._moments is None:
            self._moments = Moments.unseen(shape, _FIRST_WEIGHT)
        if self._moments.mean.shape != shape:
            raise ValueError(
                f"This ReturnNormalizer is for rewards of shape {self._moments.mean.shape}, but these have "
                f"shape {shape}. Give them a normaliser of their own."
            )
        return self._moments

    def _scale(self, rewards: Array) -> Array:
        scaled: Array = rewards / np.sqrt(self._expect(rewards.shape[1:]).variance + _EPSILON)
        return scaled if self.clip is None else np.minimum(np.maximum(scaled, -self.clip), self.clip)
