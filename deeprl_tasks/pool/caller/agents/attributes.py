"""The attributes of a pool that describe its agents."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from deeprl_tasks.pool.caller.agents.scheduler import AgentsScheduler
from deeprl_tasks.pool.protocol.agents.layout import ACTING, PRESENT, has


class _OfAgents:
    """An attribute that is None unless the tasks have several agents. A subclass may assign its own value."""

    def __init__(self, read: Callable[[AgentsScheduler], Any], doc: str) -> None:
        self._read, self.__doc__ = read, doc

    def __get__(self, pool: Any, owner: type | None = None) -> Any:
        if pool is None:
            return self
        scheduler = pool._scheduler  # noqa: SLF001 (this is a part of the pool's class)
        return self._read(scheduler) if isinstance(scheduler, AgentsScheduler) else None

    if TYPE_CHECKING:

        def __set__(self, pool: Any, value: Any) -> None: ...


class AgentAttributes:
    """A part of ``ParallelizedTask``. In a pool of single-agent tasks, these attributes are all None."""

    agents = _OfAgents(
        lambda scheduler: scheduler.agents.names,
        "Every agent that may ever play, in the order of their axis.",
    )
    acting = _OfAgents(
        lambda scheduler: has(scheduler.latest().flags, ACTING),
        "For each task and agent, whether it must act in the next step.",
    )
    present = _OfAgents(
        lambda scheduler: has(scheduler.latest().flags, PRESENT),
        "For each task and agent, whether it is in the game. In a turn-based game, only one of these acts.",
    )
    global_states = _OfAgents(
        lambda scheduler: scheduler.latest().global_states,
        "With ``global_state=True``, a batch of each env's ``state()``, which goes with its latest states.",
    )
    global_state_space = _OfAgents(
        AgentsScheduler.global_state_space,
        "The space of one global state. If the env declares none, it is None until the first reset.",
    )
    info_masks = _OfAgents(
        lambda scheduler: scheduler.latest().carries.info_masks(scheduler.buffers),
        "For each task, the agents' action masks from the infos that came with its latest states, or None.",
    )
    turn_based = _OfAgents(
        lambda scheduler: scheduler.agents.turn_based, "Whether agents move one at a time."
    )
    observation_spaces = _OfAgents(
        lambda scheduler: dict(scheduler.shown_agents.observations.by_agent),
        "Each agent's own observation space.",
    )
    action_spaces = _OfAgents(
        lambda scheduler: dict(scheduler.shown_agents.actions.by_agent), "Each agent's own action space."
    )
