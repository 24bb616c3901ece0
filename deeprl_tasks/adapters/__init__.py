"""Tasks and pools behind other libraries' interfaces. Each library is imported when its adapter is."""

import lazy_loader

# `__init__.pyi` lists the public names. Each loads on first use,
# so that one adapter needs no other's library.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
