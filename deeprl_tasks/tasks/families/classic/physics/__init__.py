"""Gymnasium's classic control equations, one module for each env, in a form that numba compiles.

They give Gymnasium's results bit for bit, so the order of every operation matters. None imports numba.
"""
