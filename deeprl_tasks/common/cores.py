"""How many cores this process may use, and the cgroups that limit it."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PROCESSES_VARIABLE = "DEEPRL_TASKS_PROCESSES"
_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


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
    for folder in cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # of version 2, and of 1
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return max(cores, 1)


def cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all above it. In a container, only the top may exist."""
    with suppress(OSError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root, path = _CGROUPS / (controllers and controller), Path(group.lstrip("/"))
                yield from (root / each for each in (path, *path.parents))
