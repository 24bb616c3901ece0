"""Gymnasium's classic control problems."""

from deeprl_tasks.tasks.families.classic.tasks import FAMILY, ClassicalControl, Pendulum

__all__ = ["FAMILY", "ClassicalControl", "Pendulum"]
