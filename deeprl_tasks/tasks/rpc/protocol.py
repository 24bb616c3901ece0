"""The messages of dm_env_rpc and its helpers, imported with an error that says how to install them."""

from typing import Any

from deeprl_tasks.common.extras import require

pb: Any = require("dm_env_rpc.v1.dm_env_rpc_pb2", "remote")
tensors: Any = require("dm_env_rpc.v1.tensor_utils", "remote")
tensor_specs: Any = require("dm_env_rpc.v1.tensor_spec_utils", "remote")
codes: Any = require("google.rpc.code_pb2", "remote")
DecodeError: Any = require("google.protobuf.message", "remote").DecodeError

SERVICE, METHOD = "dm_env_rpc.v1.Environment", "Process"

CALLERS_FAULTS = (codes.INVALID_ARGUMENT, codes.NOT_FOUND, codes.OUT_OF_RANGE, codes.PERMISSION_DENIED)
