"""Kernels for the common wrappers of Gymnasium and Stable-Baselines3, and for our own ``Monitor``."""
