"""The client of ``deeprl-tasks serve``."""

from deeprl_tasks.tasks.remote.task import RemoteTask

__all__ = ["RemoteTask"]
