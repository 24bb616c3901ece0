"""Multi-agent tasks in a pool, and the delivery of rewards with several parts, which they have too.

In the worker, ``packing`` makes such a task look like any other: its state is a dict of the agents' states,
their flags and the global state, and its reward has a part for each agent. So buffers, transports, recovery
and snapshots need to know nothing of agents. In the caller, ``scheduler`` takes that state apart again.
"""
