"""The client of ``deeprl-tasks serve``."""

from deeprl_tasks.common.extras import missing_command
from deeprl_tasks.tasks.family import Family

FAMILY = Family(
    title="Remote",
    missing=lambda: missing_command("remote", "dm_env_rpc", "grpc", "msgpack"),
    constructor="RemoteTask(address, name)",
)
