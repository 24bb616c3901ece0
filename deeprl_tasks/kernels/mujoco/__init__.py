"""Kernels for Gymnasium's MuJoCo envs. ``simulation`` has what the rules in the other modules share."""
