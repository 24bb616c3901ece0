"""The sixteen Procgen games, on their makers' engine."""

from deeprl_tasks.tasks.families.procgen.task import FAMILY, Procgen

__all__ = ["FAMILY", "Procgen"]
