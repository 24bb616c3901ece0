"""How values cross between a pool and its workers."""

import io
import pickle
from typing import Any

import cloudpickle
import numpy as np

# Numpy pickles a scalar with its whole dtype, which is several times slower. Infos are full of them.
_SCALARS: dict[type, Any] = {
    **dict.fromkeys((np.float64, np.float32), lambda number: (type(number), (float(number),))),
    **dict.fromkeys((np.int64, np.int32), lambda number: (type(number), (int(number),))),
}


class _Pickler(pickle.Pickler):
    dispatch_table = _SCALARS


def dump_data(value: Any) -> bytes:
    """Pickle a task's output, fast."""
    stream = io.BytesIO()
    try:
        _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return dump_code(value)
    return stream.getvalue()


def dump_code(value: Any) -> bytes:
    """Pickle something that may hold lambdas, or classes from a script that the other side never ran."""
    data: bytes = cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return data


def dump_argument(what: str, value: Any) -> bytes:
    """``dump_code`` for what a caller passed."""
    try:
        return dump_code(value)
    except Exception as error:
        raise TypeError(
            f"Cannot send {what} to the workers ({error}). Pass something that can be pickled."
        ) from error


load = pickle.loads
