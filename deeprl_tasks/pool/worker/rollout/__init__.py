"""The worker's side of rollouts: a policy and some tasks take turns."""
