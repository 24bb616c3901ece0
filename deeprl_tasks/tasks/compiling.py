"""How every kernel is compiled. Importing this loads numba, so do it on first use."""

from typing import Any

import numba


def compiled(function: Any) -> Any:
    """``function`` in machine code, which is cached on disk if any folder for it can be written."""
    try:
        return numba.njit(cache=True)(function)
    except RuntimeError:  # neither the package's folder nor the user's cache is writable
        return numba.njit(function)
