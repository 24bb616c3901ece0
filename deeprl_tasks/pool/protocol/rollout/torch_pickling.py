"""How the parts of a torch policy are pickled, where torch's own way is slow or refuses."""

import copyreg
import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import numpy as np
from numpy.typing import NDArray


def reduce_torch(torch: Any, value: Any) -> tuple[Any, ...] | None:
    """What ``__reduce__`` should give for ``value``, or None to pickle it as usual."""
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return _reduce_tensor(torch, value)
    if isinstance(value, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        with _without_deprecation():
            torch.jit.save(value, stream := io.BytesIO())
        return _load_script, (np.frombuffer(stream.getbuffer(), np.uint8),)
    if (original := uncompiled(value)) is not value:
        return _same, (original,)
    if isinstance(value, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(value):
        # Torch makes a class for each such module, and its `__getstate__` raises. The class travels by value.
        return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
    return None


def uncompiled(value: Any) -> Any:
    """What ``torch.compile`` made ``value`` from, or else ``value``.

    Workers get the original. Each rollout has a new copy of the policy, which they would compile again.
    """
    if (dynamo := sys.modules.get("torch._dynamo.eval_frame")) is None:
        return value
    if isinstance(value, dynamo.OptimizedModule):
        return value.get_submodule("_orig_mod")
    return dynamo.innermost_fn(value) if isinstance(value, FunctionType) else value


def _reduce_tensor(torch: Any, tensor: Any) -> tuple[Any, ...] | None:
    """As a numpy array of its bytes, which pickle hands over without a copy."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        return None
    data = tensor.detach().resolve_conj().resolve_neg()
    shape, strides = tuple(data.shape), data.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if not data.numel():
        return None
    contents = data.as_strided((span,), (1,)).cpu().view(torch.uint8).numpy()
    is_parameter = type(tensor) is torch.nn.Parameter
    form = data.dtype, shape, strides, str(data.device), tensor.requires_grad, is_parameter
    return _load_tensor, (contents, *form), vars(tensor) or None, None, None, _set_attributes


def _load_tensor(
    contents: NDArray[np.uint8],
    dtype: Any,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    device: str,
    requires_grad: bool,
    is_parameter: bool,
) -> Any:
    import torch

    data = torch.from_numpy(contents)
    if not is_parameter:
        data = data.clone()  # torch cannot resize numpy's memory, and a policy may resize its scratch space
    tensor = data.view(dtype).to(device).as_strided(shape, strides).detach()
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _load_script(contents: NDArray[np.uint8]) -> Any:
    import torch

    with _without_deprecation():
        return torch.jit.load(io.BytesIO(contents.tobytes()))


def _same(value: Any) -> Any:
    return value


@contextmanager
def _without_deprecation() -> Iterator[None]:
    """Torch warns of each use of TorchScript. The user has had that warning when they traced the module."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        yield
