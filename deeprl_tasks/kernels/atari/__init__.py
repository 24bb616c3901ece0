"""Kernels for ale-py's env, and for the wrappers that skip, shrink and stack its frames."""
