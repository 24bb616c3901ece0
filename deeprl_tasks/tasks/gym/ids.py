"""Gymnasium's ids: finding the env behind one, retired or not, and building it."""

import difflib
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from deeprl_tasks.common.extras import require
from deeprl_tasks.common.notices import notice
from deeprl_tasks.errors import UnknownTask

# The modules that Gymnasium's own packages of envs need. Each has an extra of the same name.
SIMULATORS = {"box2d": ("Box2D",), "mujoco": ("mujoco", "imageio")}


def find_spec(env_id: str) -> EnvSpec | None:
    """The spec registered as ``env_id``, or else its newest version, if that id is retired or has none."""
    spec = gymnasium.registry.get(env_id)
    if spec is not None and not _is_retired(spec):
        return spec
    stem, _, version = env_id.rpartition("-v")
    if not version.isdigit():
        stem, version = env_id, "-1"
    successors = [
        spec
        for spec in gymnasium.registry.values()
        if spec.id == f"{stem}-v{spec.version}" and (spec.version or 0) > int(version)
    ]
    return max(successors, key=lambda spec: spec.version or 0, default=None)


def _is_retired(spec: EnvSpec) -> bool:
    # Gymnasium keeps the mujoco-py ids registered, with a function that only raises.
    # Pusher-v4 refuses MuJoCo 3.
    return spec.id == "Pusher-v4" or getattr(spec.entry_point, "__name__", "") == "_raise_mujoco_py_error"


def package_of(env_id: str) -> str | None:
    """The package of Gymnasium's that implements ``env_id``, such as "box2d"; None for anyone else's."""
    spec = find_spec(env_id)
    entry_point = spec.entry_point if spec else None
    if isinstance(entry_point, str) and entry_point.startswith("gymnasium.envs."):
        return entry_point.replace(":", ".").split(".")[2]
    return None


def ids_in(package: str) -> list[str]:
    prefix = f"gymnasium.envs.{package}"
    specs = [spec for spec in gymnasium.registry.values() if str(spec.entry_point).startswith(prefix)]
    return [spec.id for spec in specs if not _is_retired(spec)]


def unknown_name(name: str, known: Iterable[str]) -> UnknownTask:
    spellings = {candidate.lower(): candidate for candidate in known}
    close = [spellings[match] for match in difflib.get_close_matches(name.lower(), spellings, n=4)]
    hint = f"Did you mean {', '.join(close)}?" if close else "`deeprl-tasks list` shows the names."
    return UnknownTask(f"No task is named {name!r}. {hint}")


def make_env(env_id: str, **make_kwargs: Any) -> tuple[Any, str]:
    """Build the env for ``env_id``, which may start with "module:". Returns it with the id it has today."""
    module, _, env_id = env_id.rpartition(":")
    if module:
        import_named_module(module)
    # Gymnasium's checks only warn, or repeat ours, and they cost time in every step.
    make_kwargs.setdefault("disable_env_checker", True)
    spec = find_spec(env_id)
    if spec is None:
        if env_id in old_gym_ids():
            return _make_old_env(env_id, make_kwargs), env_id
        raise unknown_name(env_id, gymnasium.registry)
    if spec.id != env_id and not spec.id.startswith(f"{env_id}-v"):
        notice(f"{env_id} is retired; using its successor {spec.id}.")
    package = package_of(spec.id) or ""
    for simulator in SIMULATORS.get(package, ()):
        require(simulator, package)
    # Given a spec, Gymnasium does not warn that a working id such as CartPole-v0 is out of date.
    return gymnasium.make(spec, **make_kwargs), spec.id


def import_named_module(module: str) -> Any:
    """Import a module that the user named as part of a task's name."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        remedy = (
            "Drop the .py" if module.endswith(".py") else "Install it, or run from the folder that holds it"
        )
        raise UnknownTask(f"There is no module {module!r}. {remedy}.") from error


def old_gym_ids() -> dict[str, Any]:
    """The specs in old Gym's registry, if the program has imported it."""
    registry = getattr(sys.modules.get("gym.envs.registration"), "registry", {})
    specs: dict[str, Any] = getattr(registry, "env_specs", registry)
    return specs


def _make_old_env(env_id: str, make_kwargs: dict[str, Any]) -> Any:
    if not hasattr(old_gym_ids()[env_id], "disable_env_checker"):  # before Gym 0.24
        del make_kwargs["disable_env_checker"]
    return sys.modules["gym"].make(env_id, **make_kwargs)
