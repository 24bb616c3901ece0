"""One world on a dm_env_rpc server, from its creation to its destruction."""

import time
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Any

from deeprl_tasks.common.guardian import Guardian
from deeprl_tasks.common.notices import notice
from deeprl_tasks.tasks.families.unity.players import Player, report
from deeprl_tasks.tasks.rpc.connection import CLOSE_TIMEOUT, CONNECT_WAIT, Connection

_FAILURES = (OSError, RuntimeError, ValueError)
# A crash breaks the stream a moment before its exit status can be read.
_SECONDS_FOR_STATUS = 1.0


class World:
    """The requests of one task. ``player`` is None if the server is somebody else's."""

    def __init__(
        self, address: str, player: Player | None, guardian: Guardian, timeout: float | None
    ) -> None:
        self._connection = Connection(address, timeout)
        self._player = player
        self._guardian = guardian
        self._close_timeout = min(timeout or CLOSE_TIMEOUT, CLOSE_TIMEOUT)
        self._name: str | None = None
        self.specs: Any = None

    def enter(self, create: Mapping[str, Any], join: Mapping[str, Any], timeout: float) -> Any:
        """Wait for the server, create the world and join it. Returns its specs."""
        try:
            created = self._connection.send_first("create_world", timeout, self._hopeless, settings=create)
        except (ConnectionError, TimeoutError) as error:
            raise self._explained(error) from None
        self._name = created.world_name
        if self._player is None:
            self._guardian.add_cleanup(
                "world", partial(_destroy, self._connection.address, created.world_name)
            )
        # Joining may load a scene, so it counts as part of the start.
        self.specs = self.send("join_world", timeout, world_name=self._name, settings=join).specs
        return self.specs

    def send(self, kind: str, timeout: float | None = None, /, **fields: Any) -> Any:
        was_usable = self._connection.usable
        try:
            return self._connection.send(kind, timeout, **fields)
        except (ConnectionError, TimeoutError) as error:
            raise (self._explained(error) if was_usable else error) from None

    def close(self) -> None:
        connection = self._connection
        try:
            if self._name is not None and connection.usable:
                with suppress(*_FAILURES):
                    connection.send("leave_world", self._close_timeout)
                with suppress(*_FAILURES):
                    connection.send("destroy_world", self._close_timeout, world_name=self._name)
                    self._name = None
        finally:
            connection.close()
        if self._name is not None and self._player is None:
            self._destroy_from_outside(self._name)

    def _destroy_from_outside(self, name: str) -> None:
        """Destroy the world over a new stream. Retries until the server sees that the old one broke."""
        deadline = time.monotonic() + self._close_timeout
        while True:
            try:
                return _destroy(self._connection.address, name, self._close_timeout)
            except ValueError:  # the server no longer knows it
                return
            except _FAILURES as error:
                if isinstance(error, OSError) or time.monotonic() > deadline:
                    return notice(f"Could not destroy the world {name!r}: {error}")
            time.sleep(0.1)

    def _hopeless(self, waited: float) -> bool:
        return waited > CONNECT_WAIT if self._player is None else self._player.ending() is not None

    def _explained(self, error: Exception) -> Exception:
        if self._player is None:
            return error
        deadline = time.monotonic() + _SECONDS_FOR_STATUS
        while isinstance(error, ConnectionError) and time.monotonic() < deadline:
            if self._player.ending() is not None:
                break
            time.sleep(0.02)
        return type(error)(f"{error} {report(self._player)}")


def _destroy(address: str, name: str, timeout: float = CLOSE_TIMEOUT) -> None:
    with closing(Connection(address, timeout)) as connection:
        connection.send("destroy_world", world_name=name)
