import sys

from deeprl_tasks.testing.inspections.leaks import free_unused_memory


def live_blocks():
    """The number of allocations, without the names that numpy and Box2D leave in the interpreter's cache."""
    free_unused_memory()
    return sys.getallocatedblocks()
