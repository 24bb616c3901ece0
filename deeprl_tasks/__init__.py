"""Environments for reinforcement-learning agents, alone or in a fast pool."""

import lazy_loader

__version__ = "1.0.0"

# `__init__.pyi` lists the public names. Each loads on first use,
# so that a worker imports only what its tasks need.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
