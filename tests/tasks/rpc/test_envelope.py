"""The envelope against protobuf's own serialiser."""

import pytest
from dm_env_rpc.v1 import dm_env_rpc_pb2 as pb
from google.protobuf import wrappers_pb2

from deeprl_tasks.tasks.rpc.envelope import peeled, unwrapped, wrapped

# Around each size at which one of the three nested lengths takes another byte.
SIZES = [*range(1, 300), *range(2**14 - 70, 2**14 + 5), 2**21 - 60, 2**21 - 1, 2**21]


@pytest.mark.parametrize("message_type", [pb.EnvironmentRequest, pb.EnvironmentResponse])
def test_it_writes_and_reads_what_protobuf_does(message_type):
    for size in SIZES:
        payload, message = b"\x07" * size, message_type()
        message.extension.Pack(wrappers_pb2.BytesValue(value=payload))
        assert wrapped(payload) == message.SerializeToString()
        assert peeled(wrapped(payload)) == unwrapped(message.extension) == payload
        assert peeled(wrapped(payload)[:-1]) is None


def test_other_messages_are_left_to_the_parser():
    for size in range(200):
        assert peeled(pb.EnvironmentResponse(error={"message": "x" * size}).SerializeToString()) is None
