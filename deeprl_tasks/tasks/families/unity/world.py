"""One world on a dm_env_rpc server, from its creation to its destruction, and as a Gymnasium env."""

import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import gymnasium

from deeprl_tasks.common.guardian import Guardian
from deeprl_tasks.common.notices import notice
from deeprl_tasks.tasks.families.unity.players import Player
from deeprl_tasks.tasks.families.unity.tensors import Actions, Observations, packed_settings
from deeprl_tasks.tasks.rpc.connection import CLOSE_TIMEOUT, FAILURES, Connection
from deeprl_tasks.tasks.rpc.protocol import pb
from deeprl_tasks.tasks.state.formats import saved_as


class World(Connection):
    """The requests of one task. ``player`` is None if the server is somebody else's."""

    def __init__(self, address: str, player: Player | None, timeout: float | None) -> None:
        super().__init__(address, timeout)
        self._player = player

    def enter(
        self, create: Mapping[str, Any], join: Mapping[str, Any], timeout: float, guardian: Guardian
    ) -> None:
        """Wait for the server, create the world and join it. Joining may load a scene, and so take long."""
        with self.explaining():
            name = self.send_first("create_world", timeout, settings=create).world_name
            if self._player is None:
                guardian.add_cleanup("world", partial(_destroy, self.address, name))
            self.specs = self.join(name, join, timeout)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """If the stream breaks in this block, the error says what became of the player."""
        player = self._player if self.usable else None
        try:
            yield
        except (ConnectionError, TimeoutError) as error:
            if player is None:
                raise
            raise type(error)(f"{error} {player.report(isinstance(error, ConnectionError))}") from None

    def close(self) -> None:
        """If the stream has broken, a new one destroys the world, as soon as the server has noticed."""
        super().close()
        timeout = min(self._timeout, CLOSE_TIMEOUT)
        deadline = time.monotonic() + timeout
        while self.world is not None and self._player is None:
            try:
                return _destroy(self.address, self.world, timeout)
            except ValueError:  # the server no longer knows it
                return
            except FAILURES as error:
                if isinstance(error, OSError) or time.monotonic() > deadline:
                    return notice(f"Could not destroy the world {self.world!r}: {error}")
            time.sleep(0.1)

    def _is_hopeless(self, waited: float) -> bool:
        return self._player.ending() is not None if self._player else super()._is_hopeless(waited)


def _destroy(address: str, name: str, timeout: float = CLOSE_TIMEOUT) -> None:
    with closing(Connection(address, timeout)) as connection:
        connection.send("destroy_world", world_name=name)


@saved_as("WorldEnv")
class WorldEnv(gymnasium.Env[Any, Any]):
    """Steps a world. An episode ends where the protocol's state or a ``done`` observation says so."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(
        self, world: World, actions: Actions, states: Observations, repeats: int, seed_setting: str | None
    ) -> None:
        self.action_space = actions.space
        self.observation_space = states.space
        self._world = world
        self._actions = actions
        self._states = states
        self._repeats = repeats
        self._seed_setting = seed_setting
        self._last: Any = None
        self._in_episode = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        settings = packed_settings("options", options)
        super().reset(seed=seed)
        if seed is not None and self._seed_setting is not None:
            settings |= packed_settings("seed", {self._seed_setting: seed % 2**63})
        self._in_episode = False
        # Where the server has ended the episode itself, a step is enough to start the next.
        running = self._last is not None and self._last.state == pb.RUNNING
        if settings or running:
            self._send_reset(settings)
        self._step({})
        if self._last.state != pb.RUNNING:
            raise RuntimeError("The server ended an episode in the step that starts it. Reset again.")
        self._in_episode = True
        return self._states.state(self._last), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._in_episode:
            # The server would drop the action and silently start an episode.
            raise RuntimeError("No episode is under way. Call reset() before step().")
        actions = self._actions.packed(action)
        total, discount = 0.0, 1.0
        for _ in range(self._repeats):
            self._step(actions)
            reward, step_discount, done = self._states.signals(self._last)
            truncated = self._last.state == pb.INTERRUPTED
            terminated = self._last.state == pb.TERMINATED or (done and not truncated)
            if self._last.state != pb.RUNNING and step_discount is not None:
                # As for the protocol's own client, the discount says whether the future has a value.
                terminated, truncated = step_discount == 0, step_discount != 0
            total += reward
            discount *= float(not terminated) if step_discount is None else step_discount
            if terminated or truncated:
                self._in_episode = False
                break
        return self._states.state(self._last), total, terminated, truncated, {"discount": discount}

    def render(self) -> Any:
        if self._last is None:
            raise RuntimeError("There is no frame yet. Call reset() before render().")
        return self._states.frame(self._last)

    def _send_reset(self, settings: dict[str, Any]) -> None:
        with self._world.explaining():
            answer = self._world.send("reset", settings=settings)
        if answer.HasField("specs") and answer.specs != self._world.specs:
            raise RuntimeError("The server changed its specs in a reset. Build a new task for the new ones.")

    def _step(self, actions: dict[int, Any]) -> None:
        with self._world.explaining():
            self._last = self._world.send("step", actions=actions, requested_observations=self._states.uids)
