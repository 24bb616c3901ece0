"""How values cross between a pool and its workers."""

import io
import pickle
from collections.abc import Mapping
from types import CodeType, FunctionType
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


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file names that cloudpickle may blank, so that tracebacks show the user's lines."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not CodeType:
            try:
                return super().reducer_override(value)
            except NameError:
                # Since Python 3.14 an annotation may name what is not defined, and cloudpickle evaluates it.
                if type(value) is not FunctionType:
                    raise
                return super().reducer_override(_without_annotations(value))
        build, parts = self.dispatch_table[CodeType](value)
        blanked = [type(part) is str and part == "<dynamic-code>" for part in parts]
        return build, tuple(
            value.co_filename if blank else part for part, blank in zip(parts, blanked, strict=True)
        )


def _without_annotations(function: Any) -> Any:
    bare = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    for name in ("__name__", "__qualname__", "__doc__", "__kwdefaults__", "__dict__"):
        setattr(bare, name, getattr(function, name))
    return bare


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
    stream = io.BytesIO()
    CodePickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()


def dump_argument(what: str, value: Any) -> bytes:
    """``dump_code`` for what a caller passed."""
    try:
        return dump_code(value)
    except Exception as error:
        raise TypeError(
            f"Cannot send {what} to the workers ({error}). Pass something that can be pickled."
        ) from error


def dump_info(info: Mapping[Any, Any]) -> bytes:
    """``dump_data`` with an error that names the key at fault."""
    try:
        return dump_data(dict(info))
    except Exception:
        for key, value in info.items():
            try:
                dump_data(value)
            except Exception as error:
                raise TypeError(
                    f"info[{key!r}] cannot be pickled ({error}). Leave it out, or convert it to plain data."
                ) from error
        raise


def load_options(pickled: bytes) -> Any:
    """Reset options travel pickled, and as no bytes at all if they are None."""
    return load(pickled) if pickled else None


def dump_options(options: Any) -> bytes:
    return b"" if options is None else dump_argument("the options", options)


load = pickle.loads
