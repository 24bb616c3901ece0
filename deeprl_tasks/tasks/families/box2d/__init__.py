"""Gymnasium's Box2D envs."""

from deeprl_tasks.tasks.families.box2d.tasks import FAMILY, Box2D, Box2DContinuous

__all__ = ["FAMILY", "Box2D", "Box2DContinuous"]
