"""Converts between a server's tensors and a task's settings, actions and states."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from deeprl_tasks.common.notices import notice
from deeprl_tasks.tasks.families.unity.fields import Field, Image, is_image, is_supported
from deeprl_tasks.tasks.rpc.protocol import pb, tensors

_SIGNALS = ("reward", "discount", "done")
# A known player has exactly these two actions, and declares no bounds for them.
_REFERENCE_BOUNDS = {"paddle": (0, 6), "jump": (0, 1)}


def packed_settings(argument: str, settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """Settings as tensors. Arrays keep their dtype; lists of integers become int32, as Unity reads them."""
    if not isinstance(settings, Mapping | None):
        raise TypeError(f"{argument} must be a dict of settings, but is {settings!r}.")
    packed = {}
    for key, value in (settings or {}).items():
        try:
            packed[key] = value if isinstance(value, pb.Tensor) else tensors.pack_tensor(_as_array(value))
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{argument}[{key!r}] must be a number, a string or an array of them, but is {value!r:.200}."
            ) from error
    return packed


def _as_array(value: Any) -> Any:
    array = np.asarray(value)
    if isinstance(value, list | tuple) and array.dtype == np.int64 and (array == array.astype("i4")).all():
        return array.astype(np.int32)
    return array


class Actions:
    """A server's actions as one space: the only action's own, a MultiDiscrete of integers, or a Dict."""

    def __init__(self, specs: Mapping[int, Any], bounds: Mapping[str, Any]) -> None:
        usable = _usable(specs, "action", lambda spec: is_supported(spec) and -1 not in spec.shape)
        if {spec.name for spec in specs.values()} == set(_REFERENCE_BOUNDS):
            usable.sort(key=lambda action: list(_REFERENCE_BOUNDS).index(action[1].name))  # not by UID
            bare = [spec.name for spec in specs.values() if not spec.HasField("max")]
            bounds = {**{name: _REFERENCE_BOUNDS[name] for name in bare}, **bounds}
        self._fields = [Field(uid, spec, bounds.get(spec.name), is_action=True) for uid, spec in usable]
        self.names = tuple(field.name for field in self._fields)
        parts = [field.space for field in self._fields]
        self.space: Any
        if len(parts) == 1:
            self.space = parts[0]
        elif all(isinstance(part, spaces.Discrete) for part in parts):
            self.space = spaces.MultiDiscrete([p.n for p in parts], start=[p.start for p in parts])
        else:
            self.space = spaces.Dict(list(zip(self.names, parts, strict=True)))

    def packed(self, action: Any) -> dict[int, Any]:
        if isinstance(action, Mapping) and set(action) == set(self.names):
            parts = [action[name] for name in self.names]
        elif len(self.names) == 1:
            parts = [action]
        elif isinstance(self.space, spaces.MultiDiscrete) and np.shape(action) == self.space.shape:
            parts = list(action)
        else:
            raise ValueError(f"Expected an action in {self.space} for {self.names}, but found {action!r}.")
        return {field.uid: field.packed(part) for field, part in zip(self._fields, parts, strict=True)}


class Observations:
    """A server's observations as a state: the only observation itself, or a dict of several."""

    def __init__(
        self,
        specs: Mapping[int, Any],
        chosen: str | Sequence[str] | None,
        bounds: Mapping[str, Any],
        flip_images: bool | None,
    ) -> None:
        uids = {spec.name: uid for uid, spec in sorted(specs.items())}
        if chosen is None:
            others = {uid: spec for uid, spec in specs.items() if spec.name not in _SIGNALS}
            names = [spec.name for _, spec in _usable(others, "observation", is_supported)]
        else:
            names = [chosen] if isinstance(chosen, str) else list(dict.fromkeys(chosen))
            offered = [name for name, uid in uids.items() if is_supported(specs[uid])]
            if not names or not set(names) <= set(offered):
                raise ValueError(f"Expected observations from {offered}, but found {names}.")
        self._fields = [
            Image(uid, specs[uid], flip_images) if is_image(specs[uid]) else Field(uid, specs[uid], limits)
            for uid, limits in ((uids[name], bounds.get(name)) for name in names)
        ]
        self._signals = [uids.get(name) for name in _SIGNALS]
        #: What to request in each step.
        self.uids = sorted({uids[name] for name in (*names, *_SIGNALS) if name in uids})
        parts = [(field.name, field.space) for field in self._fields]
        self.space: Any = parts[0][1] if len(parts) == 1 else spaces.Dict(parts)

    def state(self, response: Any) -> Any:
        if len(self._fields) == 1:
            return self._fields[0].read(response)
        return {field.name: field.read(response) for field in self._fields}

    def signals(self, response: Any) -> tuple[float, float | None, bool]:
        """The reward, the discount if the server has one, and whether a ``done`` observation is set."""
        reward, discount, done = (
            None if uid is None else tensors.unpack_proto(response.observations[uid]).item()
            for uid in self._signals
        )
        return float(reward or 0), discount, bool(done)

    def frame(self, response: Any) -> Any:
        """The first image, as RGB."""
        for field in self._fields:
            if isinstance(field, Image):
                image = field.read(response)
                return image.repeat(3, axis=2) if image.shape[2] == 1 else image[..., :3].copy()
        names = [field.name for field in self._fields]
        raise NotImplementedError(f"Cannot render: none of the observations {names} is an image.")


def _usable(specs: Mapping[int, Any], kind: str, fits: Any) -> list[tuple[int, Any]]:
    usable = [(uid, spec) for uid, spec in sorted(specs.items()) if fits(spec)]
    if not usable:
        found = [spec.name for spec in specs.values()]
        raise ValueError(f"Expected the server to declare an {kind} that fits a space, but found {found}.")
    for spec in specs.values():
        if not fits(spec):
            notice(f"The {kind} {spec.name!r} fits no Gymnasium space, so it is left out.")
    return usable
