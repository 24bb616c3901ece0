"""The task class: it checks the arguments and puts the parts together."""

import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from deeprl_tasks.common.arguments import seconds, whole_number
from deeprl_tasks.common.extras import require
from deeprl_tasks.common.guardian import Guardian
from deeprl_tasks.monitor.writer import LogDir, safe_name
from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.families.unity.players import Container, Player, Process, executable
from deeprl_tasks.tasks.rpc.addresses import host_of
from deeprl_tasks.tasks.state.formats import saved_as


@saved_as(
    "Unity",
    arguments=[
        "path",
        "image",
        "num_action_repeats",
        "timescale",
        "observations",
        "flip_images",
        "seed_setting",
        "timeout",
        "start_timeout",
    ],
)
class Unity(BaseTask):
    """A simulator that speaks dm_env_rpc. Games that were built for ML-Agents do not.

    Give the ``path`` of a player, a Docker ``image`` that holds one, or the ``address`` of a running server.

    ``observations`` chooses what makes up the state. ``bounds`` maps the name of an action or an
    observation to ``(low, high)``. ``seed_setting`` names the reset setting that takes a seed, if the
    server has one. ``timeout`` bounds each request, in seconds, and ``start_timeout`` the start.
    """

    waits = True

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        image: str | None = None,
        address: str | None = None,
        create_world_settings: Mapping[str, Any] | None = None,
        join_world_settings: Mapping[str, Any] | None = None,
        num_action_repeats: int = 1,
        timescale: float = 2,
        log_dir: LogDir = None,
        observations: str | Sequence[str] | None = None,
        bounds: Mapping[str, tuple[Any, Any]] | None = None,
        flip_images: bool | None = None,
        seed_setting: str | None = None,
        timeout: float | None = 60.0,
        start_timeout: float | None = 120.0,
    ) -> None:
        super().__init__()
        self.name = _name(path, image, address)
        repeats = whole_number("num_action_repeats", num_action_repeats, minimum=1)
        if isinstance(timescale, bool) or not isinstance(timescale, int | float | np.number):
            raise TypeError(f"timescale must be a number, but is {timescale!r}.")
        if not 0 < timescale < np.inf:
            raise ValueError(f"timescale must be more than 0, but is {timescale}.")
        timeout, start_timeout = seconds("timeout", timeout), seconds("start_timeout", start_timeout)
        if seed_setting is None:
            self.seed_notice = (
                "The pool's seed does not reach the Unity simulator, so its tasks may all play the same "
                "world. Pass seed_setting=, the name of the reset setting that takes a seed."
            )
        program = None if path is None else executable(path)

        require("dm_env_rpc", "unity")
        from deeprl_tasks.tasks.families.unity.tensors import Actions, Observations, packed_settings
        from deeprl_tasks.tasks.families.unity.world import World, WorldEnv

        create = packed_settings("create_world_settings", create_world_settings)
        join = packed_settings("join_world_settings", join_world_settings)

        with ExitStack() as stack:
            guardian = Guardian(grace=0)
            stack.callback(guardian.close)
            player: Player | None = None
            if program is not None:
                player = Process(program, f"{timescale:g}", guardian, stack)
            elif image is not None:
                player = Container(image, f"{timescale:g}", guardian, stack)
            #: Where the simulator listens, as "host:port".
            self.address = str(address) if player is None else player.address
            world = World(self.address, player, timeout)
            stack.callback(world.close)
            world.enter(create, join, start_timeout or np.inf, guardian)
            specs, bounds = world.specs, _checked_bounds(bounds, world.specs)
            actions = Actions(specs.actions, bounds)
            states = Observations(specs.observations, observations, bounds, flip_images)
            #: The server's names for the parts of an action, in order.
            self.action_names = actions.names
            self.env = self.set_monitor(WorldEnv(world, actions, states, repeats, seed_setting), log_dir)
            self._release = weakref.finalize(self, _close_in, os.getpid(), stack.pop_all())

    def close(self) -> None:
        """Destroy the world, and end the player or container if this task started it."""
        try:
            super().close()
        finally:
            self._release()


def _close_in(owner: int, stack: ExitStack) -> None:
    if os.getpid() == owner:  # a forked child must leave its parent's player alone
        stack.close()


def _name(path: Any, image: Any, address: Any) -> str:
    sources = {"path": path, "image": image, "address": address}
    given = [key for key, value in sources.items() if value is not None]
    if len(given) != 1:
        found = " and ".join(given) or "none"
        raise ValueError(f"Expected exactly one of path, image and address, but found {found}.")
    if path is not None:
        return safe_name(Path(path).stem)
    if image is not None:
        if not isinstance(image, str) or not image:
            raise TypeError(f"Expected an image's name, such as 'game:latest', but found {image!r}.")
        return safe_name(image.partition("@")[0].rpartition("/")[2].partition(":")[0])
    host_of(address)
    return "Unity"


def _checked_bounds(bounds: Mapping[str, Any] | None, specs: Any) -> Mapping[str, Any]:
    known = sorted(spec.name for spec in (*specs.actions.values(), *specs.observations.values()))
    unknown = [name for name in bounds or () if name not in known]
    if unknown:
        raise ValueError(f"bounds names {unknown}, but the server's actions and observations are {known}.")
    return bounds or {}
