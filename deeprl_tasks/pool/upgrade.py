"""Opens what earlier releases of the pool stored."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

#: The modules that users' pickles name, each with its class and the module that has that class now.
_MOVED = {
    "infos": ("Infos", "protocol.infos"),
    "rollout": ("Rollout", "caller.rollout.result"),
    "rollout.result": ("Rollout", "caller.rollout.result"),
}
_MODES = {True: "SameStep", False: "Disabled"}


class _MovedModule(ModuleType):
    """Imports its class only when a pickle asks for it, so that a worker does not import the caller."""

    def __getattr__(self, name: str) -> Any:
        moved, home = _MOVED[self.__name__.removeprefix(f"{__package__}.")]
        if name != moved:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__package__}.{home}"), name)


def keep_pickled_names() -> None:
    for old in _MOVED:
        sys.modules[f"{__package__}.{old}"] = _MovedModule(f"{__package__}.{old}")


def rollout(attributes: dict[str, Any]) -> dict[str, Any]:
    """Of a pickled ``Rollout``."""
    return {"infos": {}} | attributes


def snapshot(tree: Any) -> None:
    """Add the entries that earlier snapshots lack."""
    tree.setdefault("undelivered", [])
    steps = {"steps": 0, "global_steps": np.zeros_like(tree["log"]["tasks"])}
    tree["log"] = {"keywords": {}, "monitor_files": {}, "new": 0, "is_read": False} | steps | tree["log"]


def task_record(record: dict[str, Any], specs: Any) -> None:
    """Rewrite a task's record of version 1 or 2. ``specs`` are those of the loading pool."""
    if "carry" not in record and record.get("episode", (0, 0))[1]:
        record["carry"] = {"starts": False, "reward": 0.0, "mask": None, "memory": []}
    origin = record.get("origin")
    if origin is None or "automatic" in origin:
        return
    origin |= {"autoreset": _MODES[bool(origin.get("autoreset"))], "automatic": False}
    if specs.as_given:
        keywords = _keywords_in(origin.get("options"))
        origin["automatic"] = not keywords and origin.get("seed") is None
        if keywords.get("seed") is not None:
            origin["seed"] = keywords["seed"]
        origin["options"] = keywords.get("options") if keywords else origin.get("options")
    record["events"] = [
        _event(kind, _drop_in_event(kind, event, specs.action_space) if specs.as_given else event)
        for kind, event in record.get("events", ())
    ]


def _event(kind: str, event: Any) -> tuple[str, Any]:
    if kind == "reset":  # only after a lost life
        return "start", (None, event, False)
    if kind == "seed":
        return "call", ("seed", event)
    return kind, _MODES[bool(event)] if kind == "autoreset" else event


def _keywords_in(options: Any) -> dict[str, Any]:
    """The drop-in classes passed the keywords of a reset among its options."""
    return dict(options.get("reset keywords", {})) if isinstance(options, dict) else {}


def _drop_in_event(kind: str, event: Any, action_space: Any) -> Any:
    if kind == "reset" and (keywords := _keywords_in(event)):
        return keywords.get("options")
    if kind == "actions" and isinstance(event, list):
        return [each.get("action as given", each) if type(each) is dict else each for each in event]
    # Single numbers that were not int64s each had a row of their own.
    is_column = kind == "actions" and action_space.shape == () and getattr(event, "ndim", 0) == 2
    return event[:, 0] if is_column else event
