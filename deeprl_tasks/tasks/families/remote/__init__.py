"""The client of ``deeprl-tasks serve``."""

from deeprl_tasks.tasks.families.remote.task import RemoteTask

__all__ = ["RemoteTask"]
