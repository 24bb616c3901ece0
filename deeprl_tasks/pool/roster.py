"""What the parent knows of each task, and so can give back to one that is rebuilt."""

from typing import Any

from deeprl_tasks.pool.data.seeds import Seeds
from deeprl_tasks.pool.protocol import Access, TaskSpecs

NEVER_RESET = "has not been reset yet"
FINISHED = "has finished its episode, and autoreset is off"
UNSETTLED = "is in an unknown state after a failure or an interrupt"


class Roster:
    def __init__(self, count: int, seed: Any, autoreset: bool) -> None:
        self.tasks = range(count)
        self.seeds = Seeds(seed, count)
        self.autoreset = autoreset
        self.specs: dict[int, TaskSpecs] = {}
        #: Pickled; empty for None.
        self.options = [b""] * count
        self.reset_infos: dict[int, bytes] = {}
        #: Attribute values and lasting calls, in order.
        self.changes: list[list[Access]] = [[] for _ in self.tasks]
        #: Tasks that need a reset before they can step, with the reason.
        self.unready = dict.fromkeys(self.tasks, NEVER_RESET)
        #: Tasks that were restarted, of which the caller has not heard yet.
        self.restarted: set[int] = set()
        #: Restarts charged to a task since it last finished an episode.
        self.strikes: dict[int, int] = {}
        #: Calls of `rollout` so far, which seed the policy.
        self.rollouts = 0
        self.restores = 0

    def name_of(self, task: int) -> str | None:
        return self.specs[task].name if task in self.specs else None
