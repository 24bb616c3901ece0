import gc
import sys


def live_blocks():
    """The number of small allocations, without those that only the interpreter's caches keep.

    The cache of methods keeps a varying number of the names that numpy and Box2D make for each call.
    """
    (sys._clear_internal_caches if sys.version_info >= (3, 13) else sys._clear_type_cache)()
    gc.collect()
    return sys.getallocatedblocks()
