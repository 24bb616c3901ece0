"""The messages of dm_env_rpc, and the envelope of the calls that this library adds to it."""

from typing import Any

from deeprl_tasks._extras import require

pb: Any = require("dm_env_rpc.v1.dm_env_rpc_pb2", "remote")
tensors: Any = require("dm_env_rpc.v1.tensor_utils", "remote")
tensor_specs: Any = require("dm_env_rpc.v1.tensor_spec_utils", "remote")
codes: Any = require("google.rpc.code_pb2", "remote")
DecodeError: Any = require("google.protobuf.message", "remote").DecodeError
_BytesValue: Any = require("google.protobuf.wrappers_pb2", "remote").BytesValue

SERVICE, METHOD = "dm_env_rpc.v1.Environment", "Process"

CALLERS_FAULTS = (codes.INVALID_ARGUMENT, codes.NOT_FOUND, codes.OUT_OF_RANGE, codes.PERMISSION_DENIED)

# A well-known type, so that clients need no .proto file beyond the protocol's own.
_ENVELOPE = "google.protobuf.BytesValue"
_ENVELOPE_URL = f"type.googleapis.com/{_ENVELOPE}"


def wrapped(message_type: Any, payload: bytes) -> bytes:
    """A serialised request or response with ``payload`` as its extension."""
    message = message_type()
    extension = message.extension
    extension.type_url = _ENVELOPE_URL
    extension.value = _BytesValue(value=payload).SerializeToString()
    serialised: bytes = message.SerializeToString()
    return serialised


def unwrapped(extension: Any) -> bytes:
    """The payload of an extension."""
    if not extension.type_url.endswith(_ENVELOPE):
        raise ValueError(f"Expected a {_ENVELOPE} as the extension, but found {extension.type_url!r:.200}.")
    try:
        payload: bytes = _BytesValue.FromString(extension.value).value
    except DecodeError:
        raise ValueError(f"The extension is not the {_ENVELOPE} that it claims to be.") from None
    return payload
