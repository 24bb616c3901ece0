"""The walk through a nested state or info."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

# These bound the work for a long list, and for a dict that holds itself.
_MOST_ITEMS, _MOST_LEVELS = 32, 5


def parts_of(value: Any, path: str, levels: int = _MOST_LEVELS) -> Iterator[tuple[str, Any]]:
    """``value`` and all that it holds, each with a path such as ``info['arm'][0]``."""
    yield path, value
    if not levels:
        return
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from parts_of(part, f"{path}[{key!r}]", levels - 1)
    elif isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
        items = value.flat if isinstance(value, np.ndarray) else value
        for position, part in enumerate(items[:_MOST_ITEMS]):
            yield from parts_of(part, f"{path}[{position}]", levels - 1)
