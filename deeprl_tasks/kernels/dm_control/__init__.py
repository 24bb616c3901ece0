"""Kernels for the envs of dm_control's suite, and for shimmy's env around them."""
