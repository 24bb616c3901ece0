"""The envs on which the wrappers' kernels have their trials."""

from collections.abc import Callable
from typing import Any

from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.wrappers import TimeLimit

from deeprl_tasks.kernels.kernel import Builder, Kernel


def pendulum() -> Any:
    """A cheap env with continuous actions, whose episodes end within a trial."""
    return TimeLimit(PendulumEnv(), 5)


def wrapper_kernel(
    step: Builder,
    *arguments: Any,
    reset: Builder | None = None,
    replaces: tuple[str, ...] = (),
    envs: tuple[Callable[[], Any], ...] = (pendulum,),
) -> Kernel:
    """A kernel whose trial wraps each of ``envs`` in the layer's class, with these further arguments."""

    def examples(layer: Any) -> list[Callable[[], Any]]:
        return [lambda make=make: type(layer)(make(), *arguments) for make in envs]  # type: ignore[misc]

    return Kernel(step, examples, reset, replaces, trial_steps=12)
