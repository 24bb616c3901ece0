"""What a built task says of itself."""

from typing import Any, NamedTuple

from deeprl_tasks.monitor.pool_files import Place
from deeprl_tasks.pool.protocol.agents.layout import Agents
from deeprl_tasks.tasks.gym.spaces import Space


class TaskSpecs(NamedTuple):
    """A worker's answer to ``Build``, for one task."""

    name: str
    state_dim: Any
    action_dim: Any
    observation_space: Space | None
    action_space: Space | None
    #: Where its episodes are logged.
    places: tuple[Place, ...]
    #: What a capture must agree with; see `identity_of`.
    identity: dict[str, Any]
    waits: bool
    #: Whether it offers an engine so cheap that it needs few processes.
    has_kernel: bool
    #: Why it cannot share its process, as in "because ...". Empty if it can.
    conflict: str = ""
    seed_notice: str = ""
    #: What episodes call the parts of its return. Empty if its reward is one number.
    part_keys: tuple[str, ...] = ()
    #: For a multi-agent task, whose `observation_space` is then that of its packed state.
    agents: Agents | None = None
    #: The paths of the files that Stable-Baselines3's `Monitor` writes for it.
    monitor_files: tuple[str, ...] = ()
    #: See `PoolHooks.as_given`.
    as_given: bool = False
    #: The class of each layer that has no kernel, and the reason.
    missing_kernels: tuple[tuple[str, str], ...] = ()
    logged_keys: tuple[str, ...] = ()
