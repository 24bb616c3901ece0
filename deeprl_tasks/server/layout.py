"""A task's spaces as the protocol's specs, and its states and actions as tensors."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from deeprl_tasks.common.json_values import plain
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.tasks.gym.spaces import array_bounds, compact
from deeprl_tasks.tasks.rpc.protocol import pb, tensor_specs, tensors

# The protocol has no 16-bit types.
_WIDER = {"float16": "float32", "int16": "int32", "uint16": "uint32"}


class _Leaf:
    """One tensor. It holds JSON text where the protocol has nothing like its space."""

    def __init__(self, path: tuple[Any, ...], space: Any) -> None:
        self.path = path
        self._space = space
        self._bounds = array_bounds(space)
        self._name = ".".join(map(str, path))
        self._shape: tuple[int, ...] = () if self._bounds is None else space.shape
        self._dtype = np.dtype(str if self._bounds is None else _WIDER.get(space.dtype.name, space.dtype))
        self._packer = tensors.get_packer(self._dtype)

    def spec(self) -> Any:
        dtype = tensors.np_type_to_data_type(self._dtype)
        spec = pb.TensorSpec(name=self._name, shape=self._shape, dtype=dtype)
        if self._bounds is not None and self._dtype.kind != "b":
            sides = (None if np.isinf(side).all() else compact(side) for side in self._bounds)
            tensor_specs.set_bounds(spec, *sides)
        return spec

    def pack(self, value: Any, tensor: Any) -> None:
        if self._bounds is None and not isinstance(self._space, spaces.Text):
            value = json.dumps(plain(value), default=repr)
        array = np.asarray(value, self._dtype)
        if array.size != math.prod(self._shape):
            raise RuntimeError(f"Expected {self._name} to have shape {self._shape}, but found {array.shape}.")
        self._packer.pack(tensor, array)
        if self._shape:
            tensor.shape.extend(self._shape)

    def unpack(self, tensor: Any) -> Any:
        """An action that was left out has no ``tensor``, and gets the allowed value nearest to zero."""
        if self._bounds is None:
            return self._from_text("" if tensor is None else str(self._array(tensor)))
        low, high = self._bounds
        array = np.clip(np.zeros_like(low), low, high) if tensor is None else self._array(tensor)
        if not ((low <= array) & (array <= high)).all():
            raise ValueError(f"Expected {self._name} from {low} to {high}, but found {array}.")
        return int(array) if isinstance(self._space, spaces.Discrete) else np.array(array, self._space.dtype)

    def _array(self, tensor: Any) -> Any:
        payload = tensor.WhichOneof("payload")
        if payload != self._packer.name:
            raise ValueError(f"Expected {self._packer.name} as {self._name}, but found {payload}.")
        flat, shape = self._packer.unpack(tensor), tuple(tensor.shape)
        # Check the shape before broadcasting, or a tiny request could claim a huge array.
        same = len(shape) == len(self._shape) and all(
            size in (-1, own) for size, own in zip(shape, self._shape, strict=True)
        )
        if not same or shape.count(-1) > 1 or flat.size not in (1, math.prod(self._shape)):
            found = f"{flat.size} values in the shape {shape[:8]}"
            raise ValueError(f"Expected {self._name} to have shape {self._shape}, but found {found}.")
        return np.full(self._shape, flat[0]) if flat.size == 1 else flat.reshape(self._shape)

    def _from_text(self, text: str) -> Any:
        if self._space is None:
            return json.loads(text or "null")
        if isinstance(self._space, spaces.Text) and (not text or text in self._space):
            return text
        raise ValueError(
            f"Expected {self._name} in {self._space}, but found {text!r:.80}. "
            "The extension's step call takes actions of every space."
        )


class TensorLayout:
    """A task's specs, with one tensor per innermost space, named as in "observation.goal" or "action.0"."""

    def __init__(self, observation_space: Any, action_space: Any, extras: Sequence[str]) -> None:
        self.extras = extras
        self._action_layout = Layout(action_space)
        signals = [
            _Leaf(("reward",), spaces.Box(-np.inf, np.inf, (), np.float64)),
            _Leaf(("discount",), spaces.Box(0.0, 1.0, (), np.float64)),
            *(_Leaf((name,), None) for name in extras),
        ]
        self._observations = dict(enumerate([*_leaves(("observation",), observation_space), *signals], 1))
        self._actions = dict(enumerate(_leaves(("action",), action_space), 1))
        self.specs = pb.ActionObservationSpecs(
            actions={uid: leaf.spec() for uid, leaf in self._actions.items()},
            observations={uid: leaf.spec() for uid, leaf in self._observations.items()},
        )

    def checked_uids(self, requested: Sequence[int]) -> set[int]:
        uids = set(requested)
        _check_uids("observation", uids, self._observations)
        return uids

    def action(self, given: Mapping[int, Any]) -> Any:
        _check_uids("action", set(given), self._actions)
        return self._action_layout.join([leaf.unpack(given.get(uid)) for uid, leaf in self._actions.items()])

    def step_response(self, state: int, uids: set[int], found: Mapping[str, Any]) -> bytes:
        response = pb.EnvironmentResponse()
        step = response.step
        step.state = state
        for uid in uids:
            leaf = self._observations[uid]
            value: Any = found
            for key in leaf.path:
                value = value[key]
            leaf.pack(value, step.observations[uid])
        serialised: bytes = response.SerializeToString()
        return serialised


def _check_uids(kind: str, uids: set[int], known: Mapping[int, _Leaf]) -> None:
    if not uids <= known.keys():
        raise ValueError(f"There is no {kind} with the UID {min(uids - known.keys())}, only {list(known)}.")


def _leaves(path: tuple[Any, ...], space: Any) -> Iterator[_Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves((*path, key), part)
    else:
        yield _Leaf(path, space)
