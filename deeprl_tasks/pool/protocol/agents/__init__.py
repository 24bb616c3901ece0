"""What both sides know of multi-agent tasks.

``worker.agents`` makes such a task look like any other: its state is a dict of the agents' states, their
flags and the global state, and its reward has a part for each agent. So buffers, transports, recovery and
snapshots need to know nothing of agents. ``caller.agents`` takes that state apart again.
"""
