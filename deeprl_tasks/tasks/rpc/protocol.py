"""The messages of dm_env_rpc and its helpers, imported with an error that says how to install them."""

from typing import Any

from deeprl_tasks.common.extras import require
from deeprl_tasks.tasks.rpc import values

pb: Any = require("dm_env_rpc.v1.dm_env_rpc_pb2", "remote")
tensors: Any = require("dm_env_rpc.v1.tensor_utils", "remote")
tensor_specs: Any = require("dm_env_rpc.v1.tensor_spec_utils", "remote")
codes: Any = require("google.rpc.code_pb2", "remote")
DecodeError: Any = require("google.protobuf.message", "remote").DecodeError
_BytesValue: Any = require("google.protobuf.wrappers_pb2", "remote").BytesValue

SERVICE, METHOD = "dm_env_rpc.v1.Environment", "Process"

CALLERS_FAULTS = (codes.INVALID_ARGUMENT, codes.NOT_FOUND, codes.OUT_OF_RANGE, codes.PERMISSION_DENIED)

# The extension's calls and answers travel in this well-known type, so clients need no .proto file of ours.
_TYPE = "google.protobuf.BytesValue"


def wrapped(value: Any) -> dict[str, Any]:
    """The fields of a request's or a response's ``extension`` that holds ``value``."""
    return {
        "type_url": f"type.googleapis.com/{_TYPE}",
        "value": _BytesValue(value=values.encode(value)).SerializeToString(),
    }


def unwrapped(extension: Any) -> Any:
    """The value in a parsed ``extension``."""
    if not extension.type_url.endswith(_TYPE):
        raise ValueError(f"Expected a {_TYPE} as the extension, but found {extension.type_url!r:.200}.")
    try:
        return values.decode(_BytesValue.FromString(extension.value).value)
    except DecodeError:
        raise ValueError(f"The extension is not the {_TYPE} that it claims to be.") from None
