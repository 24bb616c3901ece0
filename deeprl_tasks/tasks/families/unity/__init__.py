"""Unity players, and other simulators that speak dm_env_rpc."""

from deeprl_tasks.tasks.families.unity.task import Unity

__all__ = ["Unity"]
