"""How many of a pool's actors the cluster has room for. Ray itself would wait for room for ever."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import ray

from deeprl_tasks.pool.transports.ray.actor import PoolActor

_DEFAULTS = {"num_cpus": 1, "scheduling_strategy": "SPREAD", "enable_task_events": False}
_RESOURCES = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}
_POOLS_OWN = {
    **dict.fromkeys(("max_restarts", "max_task_retries"), "the pool replaces actors as on_failure says"),
    **dict.fromkeys(
        ("max_concurrency", "concurrency_groups", "allow_out_of_order_execution", "max_pending_calls"),
        "an actor takes one request at a time",
    ),
    **dict.fromkeys(("name", "namespace", "get_if_exists", "lifetime"), "the actors belong to the pool"),
}


def actor_options(ray_options: Mapping[str, Any]) -> dict[str, Any]:
    """The user's options over the defaults. They are checked without a connection."""
    for key, reason in _POOLS_OWN.items():
        if key in ray_options:
            raise ValueError(f"Leave {key!r} out of ray_options: {reason}.")
    options = _DEFAULTS | {key: value for key, value in ray_options.items() if value is not None}
    try:
        PoolActor.options(**options)
    except (TypeError, ValueError) as error:
        raise type(error)(f"Ray refuses ray_options={dict(ray_options)!r}: {error}") from None
    return options


class Capacity:
    """Counts in actors that each ask for what ``options`` say."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        asked = {name: options.get(key) for key, name in _RESOURCES.items()} | options.get("resources", {})
        if kind := options.get("accelerator_type"):
            asked[f"accelerator_type:{kind}"] = 0.001  # how Ray spells the constraint
        self._demand: dict[str, float] = {name: amount for name, amount in asked.items() if amount}
        self._group = getattr(options["scheduling_strategy"], "placement_group", None)

    def total(self) -> float:
        """How many would fit if nothing else ran. Infinite if they ask for nothing."""
        return sum(map(self._fitting, self._holders()))

    def free(self, hoped_for: float = 0, seconds: float = 0, lent_cpus: float = 0) -> float:
        """How many fit now, counting ``lent_cpus`` as free.

        Ray's figures lag, so that what an actor has just given up still looks taken. This waits up to
        ``seconds`` seconds for the answer to be ``hoped_for``, if it ever can.
        """
        total, deadline = self.total(), time.monotonic() + seconds
        if self._group is not None:
            return total  # its resources are set aside, and do not show as available
        while True:
            free = min(total, self._fitting(_sum([ray.available_resources(), {"CPU": lent_cpus}])))
            if free >= hoped_for or total < hoped_for or time.monotonic() > deadline:
                return free
            time.sleep(0.05)

    def shortage(self, wanted: int) -> str:
        """A sentence that says what is asked for and what there is."""
        holders = self._holders()
        where = "cluster" if self._group is None else "placement group"
        found = f"{self._amounts(_sum(holders))} in all"
        if self._group is None:
            nodes = f"{len(holders)} node{'s' * (len(holders) != 1)}"
            found += f", on {nodes}, with {self._amounts(ray.available_resources())} free"
        actors = "1 actor" if wanted == 1 else f"{wanted} actors"
        return f"The Ray {where} is too small for {actors} of {self._amounts(self._demand)}: it has {found}."

    def _holders(self) -> list[Mapping[str, float]]:
        if self._group is not None:
            return list(self._group.bundle_specs)
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def _fitting(self, resources: Mapping[str, float]) -> float:
        # The addend keeps 0.3 / 0.1 from being 2.
        counts = (int(resources.get(name, 0) / amount + 1e-6) for name, amount in self._demand.items())
        return min(counts) if self._demand else math.inf

    def _amounts(self, resources: Mapping[str, float]) -> str:
        return " and ".join(f"{resources.get(name, 0):g} {name}" for name in self._demand) or "no resources"


def cluster_cpus() -> int:
    return int(ray.cluster_resources().get("CPU", 0))


def _sum(resources: Iterable[Mapping[str, float]]) -> Mapping[str, float]:
    total: Counter[str] = Counter()
    for each in resources:
        total.update(each)
    return total
