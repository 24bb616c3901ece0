"""``accelerate``: gives each layer of an env its kernel, and tells which layers have none."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeVar

from deeprl_tasks.common.layers import class_at, layers
from deeprl_tasks.common.notices import remark
from deeprl_tasks.kernels import methods
from deeprl_tasks.kernels.kernel import Unsupported
from deeprl_tasks.kernels.methods import has_kernel as has_kernel
from deeprl_tasks.kernels.table import kernel_for
from deeprl_tasks.kernels.trial import require_trial

E = TypeVar("E")


def accelerate(env: E) -> E:
    """Give each known layer of ``env`` a faster step with the same results, and return the same ``env``.

    Other layers run their own code, and an INFO record of the logger "deeprl_tasks" names them.
    """
    if not (hasattr(env, "step") and hasattr(env, "reset")) or isinstance(env, type):
        raise TypeError(f"Expected an env, such as gymnasium.make('CartPole-v1'), but found {env!r:.80}.")
    report_missing(missing_kernels(env))
    return env


def report_missing(missing: Iterable[tuple[str, str]]) -> None:
    for name, reason in missing:
        remark(f"{name} has no kernel, because {reason}. It runs its own code.")


def missing_kernels(env: Any) -> list[tuple[str, str]]:
    """Accelerate ``env``. Returns the class of each layer that is left without a kernel, and the reason."""
    missing = []
    for layer in reversed(_all_layers(env)):
        try:
            _accelerate_layer(layer)
        except Unsupported as reason:
            missing.append((type(layer).__name__, str(reason)))
    return missing


def _all_layers(env: Any) -> list[Any]:
    """shimmy and dm_control's wrappers keep the env that they hold in ``_env``."""
    found = list(layers(env))
    with suppress(AttributeError, IndexError):
        held = object.__getattribute__(found[-1], "_env")  # it may be a slot
        found += _all_layers(held) if isinstance(held, class_at("dm_env.Environment") or ()) else []
    return found


def _accelerate_layer(layer: Any) -> None:
    if not methods.was_installed(layer):
        kernel = kernel_for(type(layer))
        try:
            built = methods.build(layer, kernel)
        except (AttributeError, KeyError, TypeError) as error:  # as under another version of its library
            raise Unsupported(f"it is not built as its kernel expects ({error})") from error
        require_trial(layer, kernel)
        methods.install(layer, built)
    elif not has_kernel(layer):
        raise Unsupported("one of its methods has been replaced")
