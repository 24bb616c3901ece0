"""Which worlds there are, and who keeps each alive."""

import threading
from collections.abc import Mapping
from typing import Any

from deeprl_tasks.common.guardian import Guardian
from deeprl_tasks.server.refusals import Refusal
from deeprl_tasks.server.world import Limits, World
from deeprl_tasks.tasks.rpc.protocol import codes


class Worlds:
    """All worlds, and the sessions that hold them. A world lives while its creator or its agent does."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._guardian = Guardian(grace=0)
        self._lock = threading.Lock()
        self._worlds: dict[str, World] = {}
        self._creators: dict[World, object] = {}
        self._agents: dict[World, object] = {}
        # Includes those that are closing, since they still take up a process.
        self._living: set[World] = set()
        self._closed = False

    def create(self, task_name: str, creator: object, brief: Mapping[str, Any]) -> World:
        with self._lock:
            if self._closed:
                raise Refusal(codes.UNAVAILABLE, "The server is shutting down.")
            if len(self._living) >= self._limits.envs:
                raise Refusal(
                    codes.RESOURCE_EXHAUSTED,
                    f"The server has reached its limit of {self._limits.envs} envs. "
                    "Close one, or ask its operator for a higher --max-envs.",
                )
            try:
                world = World(task_name, self._limits, self._guardian)
            except OSError as error:
                raise Refusal(codes.RESOURCE_EXHAUSTED, f"Cannot start an env: {error.strerror}.") from error
            self._worlds[world.name], self._creators[world] = world, creator
            self._living.add(world)
        try:
            world.build(**brief)
        except Refusal:
            self._creators.pop(world, None)
            self._free_unheld()
            raise
        return world

    def find(self, name: str) -> World:
        world = self._worlds.get(name)
        if world is None:
            raise Refusal(codes.NOT_FOUND, f"There is no world named {name!r:.80}.")
        return world

    def join(self, name: str, agent: object) -> World:
        with self._lock:
            world = self._without_agent(name)
            self._agents[world] = agent
        return world

    def leave(self, world: World) -> None:
        self._agents.pop(world, None)
        self._free_unheld()

    def destroy(self, name: str) -> None:
        with self._lock:
            world = self._without_agent(name)
            del self._worlds[name]
            self._creators.pop(world, None)
        self._free([world])

    def forget(self, session: object) -> None:
        """Free what only ``session`` held."""
        with self._lock:
            for holders in (self._creators, self._agents):
                for world, holder in list(holders.items()):
                    if holder is session:
                        holders.pop(world, None)
        self._free_unheld()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            living = list(self._living)
        self._free(living)
        self._guardian.close()

    def _without_agent(self, name: str) -> World:
        world = self.find(name)
        if world in self._agents:
            raise Refusal(codes.FAILED_PRECONDITION, "An agent is in this world. It has to leave first.")
        return world

    def _free_unheld(self) -> None:
        with self._lock:
            unheld = [w for w in self._worlds.values() if w not in self._creators and w not in self._agents]
            for world in unheld:
                del self._worlds[world.name]
        self._free(unheld)

    def _free(self, worlds: list[World]) -> None:
        closers = [threading.Thread(target=world.close) for world in worlds]
        for closer in closers:
            closer.start()
        for closer in closers:
            closer.join()
        with self._lock:
            self._living.difference_update(worlds)
