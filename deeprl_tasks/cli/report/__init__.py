"""``deeprl-tasks report``: tables and pictures from episode files."""

from deeprl_tasks.cli.report.main import command

__all__ = ["command"]
