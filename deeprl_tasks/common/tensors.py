"""Reading torch's and JAX's arrays, without importing either library."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

_NUMPY = (np.ndarray, np.generic)
_PLAIN = frozenset((int, float, bool, str, np.int64, np.int32, np.float64, np.float32))


def to_numpy(value: Any, keep_torch: bool = False) -> Any:
    """``value`` with numpy arrays in place of torch's and JAX's, also inside lists, tuples and dicts.

    Gradients are dropped, and floats that numpy lacks, such as bfloat16, become float32. The arrays may
    share memory with the originals. With ``keep_torch``, a torch tensor is treated alike but stays a tensor.
    """
    if isinstance(value, _NUMPY):
        return _widened(value) if value.dtype.isbuiltin == 2 else value
    if type(value) is list or type(value) is tuple:
        if _PLAIN.issuperset(map(type, value)):
            return value
        return type(value)([to_numpy(part, keep_torch) for part in value])
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        if value.is_floating_point() and value.dtype not in (torch.float32, torch.float64, torch.float16):
            value = value.float()
        return value.detach().cpu() if keep_torch else value.numpy(force=True)
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.Array):
        return to_numpy(np.asarray(value))
    if type(value) is dict or (isinstance(value, Mapping) and not keep_torch):
        return {key: to_numpy(part, keep_torch) for key, part in value.items()}
    return value


def _widened(array: Any) -> Any:
    """For the dtypes that JAX adds to numpy, whose ``isbuiltin`` is 2."""
    return array.astype(np.float32) if np.can_cast(array.dtype, np.float32) else array
