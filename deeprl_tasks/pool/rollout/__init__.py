"""Rollouts: a policy plays many steps inside the workers."""

# Users' pickles name the class by this path.
from deeprl_tasks.pool.rollout.result import Rollout

__all__ = ["Rollout"]
