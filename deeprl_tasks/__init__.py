"""Environments for reinforcement-learning agents, alone or in a fast pool."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that a worker imports only what its tasks need.
_HOMES = {
    "BaseTask": "tasks.base",
    "BeoGym": "tasks.beogym",
    "Box2D": "tasks.box2d",
    "Box2DContinuous": "tasks.box2d",
    "ClassicalControl": "tasks.classic",
    "GymTask": "tasks.gym_task",
    "MultiTask": "tasks.multi",
    "NotReady": "errors",
    "ParallelizedTask": "pool.parallelized",
    "Pendulum": "tasks.classic",
    "PixelAtari": "tasks.atari",
    "PolicyOutput": "pool.policies",
    "ProcessWrapper": "pool.worker",
    "Procgen": "tasks.procgen",
    "RamAtari": "tasks.atari",
    "RemoteTask": "tasks.remote",
    "Results": "monitor.results",
    "Roboschool": "tasks.roboschool",
    "Rollout": "pool.rollout",
    "SnapshotError": "errors",
    "TaskError": "errors",
    "TaskTimeout": "errors",
    "Unity": "tasks.unity",
    "WorkerDied": "errors",
    "evaluate": "evaluation",
    "load_results": "monitor.results",
    "load_runs": "monitor.runs",
    "paper_table": "monitor.tables",
    "plot_curves": "monitor.plots",
    "summary_table": "monitor.tables",
    "make": "tasks.registry",
}

__all__ = sorted(_HOMES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
