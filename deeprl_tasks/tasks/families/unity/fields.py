"""One action or observation of a server: its space, and its values as tensors."""

import math
import string
from typing import Any

import numpy as np
from gymnasium import spaces

from deeprl_tasks.common.notices import notice
from deeprl_tasks.tasks.rpc.protocol import pb, tensor_specs, tensors

_CHANNEL_COUNTS = (1, 3, 4)
_LONGEST_TEXT = 4096


def is_supported(spec: Any) -> bool:
    if spec.dtype == pb.STRING:
        return math.prod(spec.shape) == 1
    return spec.dtype not in (pb.PROTO, pb.INVALID_DATA_TYPE) and -1 not in spec.shape[1:]


def is_image(spec: Any) -> bool:
    shape = spec.shape
    if spec.dtype != pb.UINT8 or len(shape) != 3 or -1 in shape:
        return False
    return shape[0] in _CHANNEL_COUNTS or shape[2] in _CHANNEL_COUNTS


class Field:
    """One action or observation. ``limits`` replaces the server's ``(low, high)``, except where None."""

    def __init__(self, uid: int, spec: Any, limits: Any = None, is_action: bool = False) -> None:
        self.uid = uid
        self.name: str = spec.name
        self._shape = tuple(spec.shape)
        self._dtype = tensors.data_type_to_np_type(spec.dtype)
        self.space: Any
        if spec.dtype == pb.STRING:
            self.space = spaces.Text(_LONGEST_TEXT, min_length=0, charset=string.printable)
            return
        varies = self._shape[:1] == (-1,)
        shape = self._shape[1:] if varies else self._shape
        self._low, self._high, bounded = self._bounds(spec, limits, shape)
        single = math.prod(shape) == 1 if is_action else self._shape == ()
        count = int(self._high.max()) - int(self._low.min()) + 1 if self._dtype.kind != "f" and single else 0
        if bounded and 0 < count < 2**63:
            self.space = spaces.Discrete(count, start=int(self._low.min()))
        elif varies:
            self.space = spaces.Sequence(spaces.Box(self._low, self._high, shape, self._dtype), stack=True)
        elif is_action and not shape:  # agents expect a vector
            self.space = spaces.Box(self._low[None], self._high[None], (1,), self._dtype)
        else:
            self.space = spaces.Box(self._low, self._high, shape, self._dtype)
        if is_action and not bounded and self._dtype.kind != "f":
            notice(f"The action {self.name!r} has no bounds. Give bounds={{{self.name!r}: (low, high)}}.")

    def read(self, response: Any) -> Any:
        values = self._values(response)
        if isinstance(self.space, spaces.Text):
            return str(values[0])
        if isinstance(self.space, spaces.Discrete):
            return np.int64(values[0])
        return values.reshape(self._shape).astype(self._dtype)

    def packed(self, action: Any) -> Any:
        """Floats are clipped, since servers refuse what is out of bounds. Integers are checked."""
        if isinstance(self.space, spaces.Text):
            if not isinstance(action, str):
                raise ValueError(f"Expected a string for {self.name!r}, but found {action!r}.")
            return tensors.pack_tensor(np.reshape(action, self._shape))
        array = np.asarray(action)
        fits = array.shape == self._shape or array.size == 1 == math.prod(self._shape)
        if fits and array.dtype.kind in "biuf":
            array = array.reshape(self._shape)
            if self._dtype.kind == "f":
                return tensors.pack_tensor(np.clip(array, self._low, self._high), self._dtype)
            if ((self._low <= array) & (array <= self._high) & (array % 1 == 0)).all():
                return tensors.pack_tensor(array, self._dtype)
        raise ValueError(f"Expected a value in {self.space} for {self.name!r}, but found {action!r}.")

    def _values(self, response: Any) -> Any:
        """The flat payload. The protocol lets one element stand for all."""
        if self.uid not in response.observations:
            raise RuntimeError(f"The server left the observation {self.name!r} out of its answer.")
        tensor = response.observations[self.uid]
        values = tensors.unpack_proto(tensor)
        size = abs(math.prod(tensor.shape if -1 in self._shape else self._shape))
        if values.size == 1:
            return values.repeat(size)
        if values.size != size and -1 not in self._shape:
            raise RuntimeError(f"Expected {size} values in {self.name!r}, but the server sent {values.size}.")
        return values

    def _bounds(self, spec: Any, limits: Any, shape: tuple[int, ...]) -> tuple[Any, Any, bool]:
        """The low and high bounds, and whether the server or the caller has given both."""
        sides: list[Any] = [False, True]
        known = [True, True]
        if self._dtype.kind != "b":
            declared = tensor_specs.bounds(spec)
            known = [spec.HasField("min"), spec.HasField("max")]
            sides = [declared.min, declared.max]
            if self._dtype.kind == "f":
                sides = [sides[0] if known[0] else -np.inf, sides[1] if known[1] else np.inf]
        try:
            for index, given in zip((0, 1), (None, None) if limits is None else limits, strict=True):
                if given is not None:
                    sides[index], known[index] = given, True
            with np.errstate(invalid="ignore"):
                low, high = (np.broadcast_to(side, shape).astype(self._dtype) for side in sides)
            exact = self._dtype.kind == "f" or ((low == sides[0]) & (high == sides[1])).all()
            if exact and (low <= high).all():
                return low, high, all(known) or (known[1] and self._dtype.kind == "u")
        except (TypeError, ValueError, OverflowError):
            pass
        raise ValueError(
            f"bounds[{self.name!r}] must be (low, high), in that order and fitting {self._dtype} of shape "
            f"{shape}, but is {limits!r}."
        )


class Image(Field):
    """An observation that is read as height, width, channels, with the top row first."""

    def __init__(self, uid: int, spec: Any, flip: bool | None) -> None:
        super().__init__(uid, spec)
        channels_first = self._shape[2] not in _CHANNEL_COUNTS
        # Some players declare the channels first, yet send a texture as Unity holds it.
        texture = channels_first and "INTERLEAVED" in self.name.upper()
        self._planar = channels_first and not texture
        self._flip = texture if flip is None else flip
        shape = (*self._shape[1:], self._shape[0]) if channels_first else self._shape
        self.space = spaces.Box(0, 255, shape, np.uint8)

    def read(self, response: Any) -> Any:
        values = self._values(response)
        if self._planar:
            image = values.reshape(self._shape).transpose(1, 2, 0)
        else:
            image = values.reshape(self.space.shape)
        return (image[::-1] if self._flip else image).copy()
