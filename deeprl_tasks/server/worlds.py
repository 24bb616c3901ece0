"""Which worlds there are, and who keeps each alive."""

import threading
from collections.abc import Mapping
from typing import Any

from deeprl_tasks.common.guardian import Guardian
from deeprl_tasks.server.responses import Refusal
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
        self._running: set[World] = set()
        self._closed = False

    def create(self, task_name: str, creator: object, arguments: Mapping[str, Any]) -> World:
        with self._lock:
            if self._closed:
                raise Refusal(codes.UNAVAILABLE, "The server is shutting down.")
            if len(self._running) >= self._limits.envs:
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
            self._running.add(world)
        try:
            world.build(**arguments)
        except Refusal:
            self._creators.pop(world, None)
            self._close_unused()
            raise
        return world

    def find(self, name: str) -> World:
        world = self._worlds.get(name)
        if world is None:
            raise Refusal(codes.NOT_FOUND, f"There is no world named {name!r:.80}.")
        return world

    def has_agent(self, world: World) -> bool:
        return world in self._agents and not self._closed

    def join(self, name: str, agent: object) -> World:
        with self._lock:
            world = self._without_agent(name)
            self._agents[world] = agent
        return world

    def leave(self, world: World) -> None:
        self._agents.pop(world, None)
        self._close_unused()

    def destroy(self, name: str) -> None:
        with self._lock:
            world = self._without_agent(name)
            del self._worlds[name]
            self._creators.pop(world, None)
        self._close_all([world])

    def forget(self, session: object) -> None:
        """Close the worlds that only ``session`` kept alive."""
        with self._lock:
            for holders in (self._creators, self._agents):
                for world, holder in list(holders.items()):
                    if holder is session:
                        holders.pop(world, None)
        self._close_unused()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            running = list(self._running)
        self._close_all(running)
        self._guardian.close()

    def _without_agent(self, name: str) -> World:
        world = self.find(name)
        if world in self._agents:
            raise Refusal(codes.FAILED_PRECONDITION, "An agent is in this world. It has to leave first.")
        return world

    def _close_unused(self) -> None:
        with self._lock:
            unused = [w for w in self._worlds.values() if w not in self._creators and w not in self._agents]
            for world in unused:
                del self._worlds[world.name]
        self._close_all(unused)

    def _close_all(self, worlds: list[World]) -> None:
        closers = [threading.Thread(target=world.close) for world in worlds]
        for closer in closers:
            closer.start()
        for closer in closers:
            closer.join()
        with self._lock:
            self._running.difference_update(worlds)
