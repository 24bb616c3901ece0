"""How many cores this process may use."""

import os
from contextlib import suppress

PROCESSES_VARIABLE = "DEEPRL_TASKS_PROCESSES"


def usable_cores() -> int:
    """The user's own figure if there is one; else the least of affinity, cgroup quota and Slurm's grant."""
    if chosen := os.environ.get(PROCESSES_VARIABLE, "").strip():
        if not chosen.isdecimal() or int(chosen) < 1:
            raise ValueError(f"{PROCESSES_VARIABLE} must be a whole number of at least 1, but is {chosen!r}.")
        return int(chosen)
    import loky

    cores: int = loky.cpu_count()
    with suppress(KeyError, ValueError):
        cores = min(cores, int(os.environ["SLURM_CPUS_PER_TASK"]))
    return max(cores, 1)
