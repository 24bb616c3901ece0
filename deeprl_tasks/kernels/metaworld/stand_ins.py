"""Quicker versions of the general functions that Meta-World's tasks call, for single numbers and vectors."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import scipy
from metaworld.utils import reward_utils
from scipy.spatial.transform import Rotation

from deeprl_tasks.kernels.mujoco.simulation import length

_FLOAT = np.dtype(np.float64)
_CAN_SKIP_CHECKS = np.lib.NumpyVersion(scipy.__version__) >= "1.17.0"


def tolerance(x: Any, bounds: Any, margin: Any = 0.0, sigmoid: str = "gaussian", **more: Any) -> Any:
    low, high = bounds
    is_usual = isinstance(x, float) and isinstance(margin, float) and margin > 1e-50 and low <= high
    if more or not is_usual or sigmoid != "long_tail":
        return reward_utils.tolerance(x, bounds, margin, sigmoid, **more)
    if low <= x <= high:
        return 1.0
    # The factor 3 makes the value 0.1 at the margin.
    return 1 / (float((low - x if x < low else x - high) / margin * 3.0) ** 2 + 1)


def norm(x: Any, ord: Any = None) -> Any:
    is_usual = type(x) is np.ndarray and x.dtype is _FLOAT and x.strides == (8,) and ord in (None, 2)
    return length(x) if is_usual else np.linalg.norm(x, ord)


def from_matrix(matrix: Any) -> Any:
    """SciPy's time goes into checks. MuJoCo's matrices come from quaternions: only the scale can be off."""
    is_valid = _CAN_SKIP_CHECKS and abs(matrix[0].dot(matrix[0]) - 1) < 1e-9
    return Rotation.from_matrix(matrix, assume_valid=True) if is_valid else Rotation.from_matrix(matrix)


def _changed(module: Any, **functions: Any) -> SimpleNamespace:
    return SimpleNamespace(**vars(module) | functions)


#: What a task's methods see in place of these globals of their module.
GLOBALS = {
    "np": _changed(np, linalg=_changed(np.linalg, norm=norm), hstack=partial(np.concatenate, axis=None)),
    "reward_utils": _changed(reward_utils, tolerance=tolerance),
    "tolerance": tolerance,
    "Rotation": SimpleNamespace(from_matrix=from_matrix),
}
