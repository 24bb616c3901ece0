"""Unity players, and other simulators that speak dm_env_rpc."""

from deeprl_tasks.common.extras import missing_command
from deeprl_tasks.tasks.family import Family

FAMILY = Family(
    title="Unity",
    missing=lambda: missing_command("unity", "dm_env_rpc", "grpc", "msgpack", "docker"),
    constructor="Unity(path)",
)
