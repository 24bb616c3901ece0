"""The extension's envelope, against protobuf's own packing."""

import msgpack
import pytest
from dm_env_rpc.v1 import dm_env_rpc_pb2 as pb
from google.protobuf import wrappers_pb2

from deeprl_tasks.tasks.rpc.protocol import unwrapped, wrapped


@pytest.mark.parametrize("message_type", [pb.EnvironmentRequest, pb.EnvironmentResponse])
@pytest.mark.parametrize("size", [0, 1, 300, 2**21])
def test_it_writes_and_reads_what_protobuf_does(message_type, size):
    payload, message = b"\x07" * size, message_type()
    message.extension.Pack(wrappers_pb2.BytesValue(value=msgpack.packb(payload)))
    assert message_type(extension=wrapped(payload)) == message
    assert unwrapped(message.extension) == payload


def test_other_extensions_are_refused():
    message = pb.EnvironmentRequest()
    message.extension.Pack(wrappers_pb2.StringValue(value="list"))
    with pytest.raises(ValueError, match="StringValue"):
        unwrapped(message.extension)
    with pytest.raises(ValueError, match="claims to be"):
        unwrapped(pb.EnvironmentRequest(extension=wrapped(b"") | {"value": b"\xff"}).extension)
