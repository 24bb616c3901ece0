"""What clients may ask for: names, and options within limits.

A rule is plain data, which clients see as it is: a list of values and of ranges, ``{"min": 1, "max": 8}``.
A range with two integer ends takes only integers.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from deeprl_tasks.server.responses import Refusal
from deeprl_tasks.tasks.rpc.protocol import codes, tensors

Rule: TypeAlias = list[Any]
Rules: TypeAlias = Mapping[str, Rule]


def _between(low: float, high: float, *others: Any) -> Rule:
    return [{"min": low, "max": high}, *others]


def _flags(names: str) -> dict[str, Rule]:
    return {name: [False, True] for name in names.split()}


_TIME_LIMIT = _between(1, 1_000_000, None)
_ATARI = {
    "frame_skip": _between(1, 32),
    "sticky_actions": _between(0.0, 0.99, False, True, None),
    "max_frames": _TIME_LIMIT,
    "mode": _between(0, 255, None),
    "difficulty": _between(0, 3, None),
    **_flags("episode_life full_action_space clip_rewards scale_states scale_rewards"),
}
_PIXELS = {"history_length": _between(1, 32), "noop_max": _between(0, 300), "frame_size": _between(8, 256)}
_PROCGEN = {
    "distribution_mode": ["easy", "hard", "extreme", "memory", "exploration"],
    "num_levels": _between(0, 2**31 - 1),
    "start_level": _between(0, 2**31 - 1),
    **_flags("center_agent use_backgrounds use_monochrome_assets restrict_themes use_generated_assets"),
    **_flags("paint_vel_info use_sequential_levels"),
}

# Keyed by the class that `make` picks. No option here names a file or lets an env grow without bound.
_FAMILY_OPTIONS: dict[str, Rules] = {
    "ClassicalControl": {"max_steps": _TIME_LIMIT},
    **{name: {"max_episode_steps": _TIME_LIMIT} for name in ("GymTask", "Box2D", "Box2DContinuous")},
    "PixelAtari": {**_ATARI, **_PIXELS, **_flags("channels_last")},
    "RamAtari": {**_ATARI, "no_op": _between(0, 300)},
    "Procgen": _PROCGEN,
}
_FAMILY_RESET_OPTIONS: dict[str, Rules] = {
    "ClassicalControl": {name: _between(-10.0, 10.0) for name in ("low", "high", "x_init", "y_init")}
}


@dataclass(frozen=True)
class OptionRules:
    """The options that the operator has fixed or allowed, for all served tasks."""

    fixed: Mapping[str, Any] = field(default_factory=dict)
    allowed: Rules = field(default_factory=dict)
    allowed_at_reset: Rules = field(default_factory=dict)
    family_options: bool = True

    def offer(self, family_class: str | None) -> dict[str, Rules]:
        """One task's entry in the list that clients get."""
        family = (family_class if self.family_options else None) or ""
        options = {**_FAMILY_OPTIONS.get(family, {}), **self.allowed}
        return {
            "options": {key: rule for key, rule in options.items() if key not in self.fixed},
            "reset_options": {**_FAMILY_RESET_OPTIONS.get(family, {}), **self.allowed_at_reset},
        }


def check_options(options: Mapping[Any, Any], rules: Rules, kind: str = "option") -> None:
    for key, value in options.items():
        if key not in rules:
            offered = f"It offers {', '.join(sorted(rules))}" if rules else "It offers none"
            raise Refusal(codes.INVALID_ARGUMENT, f"This task has no {kind} {key!r:.80} here. {offered}.")
        if not any(_allows(choice, value) for choice in rules[key]):
            expected = " or ".join(map(_in_words, rules[key]))
            raise Refusal(codes.INVALID_ARGUMENT, f"{key} must be {expected}, but is {value!r:.80}.")


def seed_and_options(settings: Mapping[str, Any]) -> tuple[int | None, dict[str, Any]]:
    """A request's settings as Python values, of which a tensor with no payload is None."""
    plain = {}
    for key, tensor in settings.items():
        values = [None] if tensor.WhichOneof("payload") is None else tensors.unpack_proto(tensor).tolist()
        if len(values) != 1 or any(size != 1 for size in tensor.shape):
            found = f"{len(values)} in the shape {tensor.shape[:8]}"
            raise Refusal(codes.INVALID_ARGUMENT, f"Expected one value as {key!r:.80}, but found {found}.")
        plain[key] = values[0]
    return checked_seed(plain.pop("seed", None)), plain


def checked_seed(seed: Any) -> int | None:
    if seed is not None and (type(seed) is not int or seed < 0):
        raise Refusal(codes.INVALID_ARGUMENT, f"seed must be an integer of at least 0, but is {seed!r:.80}.")
    return seed


def _allows(choice: Any, value: Any) -> bool:
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(choice, dict):
        kinds = (int, float) if type(choice) is float else (type(choice),)
        return type(value) in kinds and bool(value == choice)
    kinds = (int,) if _takes_only_integers(choice) else (int, float)
    return type(value) in kinds and bool(choice["min"] <= value <= choice["max"])


def _in_words(choice: Any) -> str:
    if not isinstance(choice, dict):
        return repr(choice)
    kind = "an integer" if _takes_only_integers(choice) else "a number"
    return f"{kind} from {choice['min']} to {choice['max']}"


def _takes_only_integers(span: dict[str, Any]) -> bool:
    return type(span["min"]) is int and type(span["max"]) is int
