"""Gymnasium's small discrete envs, such as FrozenLake and Taxi."""

from deeprl_tasks.tasks.family import Family
from deeprl_tasks.tasks.gym.ids import ids_in, package_of

FAMILY = Family("Toy text", lambda: ids_in("toy_text"), lambda name: package_of(name) == "toy_text")
