"""Every kernel, by the exact class of the layer that it is for. A subclass may change anything, so it has none."""

from importlib import import_module

from deeprl_tasks.common.layers import class_at
from deeprl_tasks.kernels.kernel import Kernel, Unsupported

#: Each class as "module.Class", and its kernel as "module:NAME" within this package.
KERNELS: dict[str, str] = {
    # Classic control
    # ...
    # Box2D
    # ...
    # MuJoCo
    # ...
    # Atari and Procgen, and wrappers for images
    # ...
    # Other wrappers
    # ...
}


def kernel_for(kind: type) -> Kernel:
    """Imports the kernel, but no simulator that is not loaded yet. Raises ``Unsupported`` if there is none."""
    for path, place in KERNELS.items():
        if path.endswith(kind.__name__) and class_at(path) is kind:
            module, _, name = place.partition(":")
            try:
                kernel: Kernel = getattr(import_module(f"{__package__}.{module}"), name)
            except ImportError as error:
                raise Unsupported(f"its kernel cannot be imported ({error})") from error
            return kernel
    raise Unsupported("there is none for its class")
