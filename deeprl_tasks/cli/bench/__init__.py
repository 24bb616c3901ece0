"""``deeprl-tasks bench``: the pool in a race against other ways to step the same tasks."""

from deeprl_tasks.cli.bench.main import command

__all__ = ["command"]
