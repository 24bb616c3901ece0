"""``deeprl-tasks run``: play tasks with a policy, and log their episodes."""

from deeprl_tasks.cli.run.main import command

__all__ = ["command"]
