"""The running statistics of one game."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from deeprl_tasks.evaluation.scoring import PlayedStep

RECENT = 100


@dataclass
class Totals:
    """What a game has played so far. All of it is plain data, which a checkpoint stores."""

    steps: int = 0
    episodes: int = 0
    restarts: int = 0
    seconds: float = 0.0
    returns: float = 0.0
    lengths: int = 0
    best: float = -math.inf
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT))

    @property
    def recent_return(self) -> float:
        return sum(self.recent) / len(self.recent) if self.recent else math.nan

    def add(self, step: PlayedStep) -> None:
        for _, total, length in step.episodes:
            self.episodes += 1
            self.returns += total
            self.lengths += length
            self.best = max(self.best, total)
            self.recent.append(total)
        for row in step.dones.nonzero()[0].tolist():
            self.restarts += bool(step.infos[row].get("restarted"))
        self.steps += step.tasks.size

    def summary(self) -> dict[str, Any]:
        episodes = self.episodes or math.nan
        return {
            "steps": self.steps,
            "episodes": self.episodes,
            "mean_return": self.returns / episodes,
            "recent_return": self.recent_return,
            "best_return": self.best if self.episodes else math.nan,
            "mean_length": self.lengths / episodes,
            "seconds": self.seconds,
            "steps_per_second": self.steps / (self.seconds or math.nan),
            "restarts": self.restarts,
        }
