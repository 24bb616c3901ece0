"""The tasks that a server offers, the worlds that clients have made of them, and who keeps each alive."""

import difflib
import os
import threading
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from deeprl_tasks.common.guardian import Guardian
from deeprl_tasks.server.offers import OptionRules, Rules, check_options, seed_and_options
from deeprl_tasks.server.responses import Refusal
from deeprl_tasks.server.world import Limits, World
from deeprl_tasks.tasks.rpc.protocol import codes


class Worlds:
    """A world lives while it has ``holders``: the session that created it, or its agent's."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        #: What the "list" call answers.
        self.offers: dict[str, dict[str, Rules]] = {}
        self._guardian = Guardian(grace=0)
        self._lock = threading.Lock()
        # Includes those that are closing, since they still take up a process.
        self._worlds: dict[str, World] = {}
        self._closed = False

    def offer(self, names: Sequence[str], rules: OptionRules, log_dir: str | None) -> None:
        """Builds each task once, so that a bad name or option stops the server's start."""
        self._fixed, self._log_dir = rules.fixed, log_dir

        def entry(name: str) -> dict[str, Rules]:
            world = self._start(name, self, options=rules.fixed)
            self.destroy(world.name)
            return rules.offer(world.description["class"])

        threads = ThreadPoolExecutor(min(self._limits.envs, os.cpu_count() or 1))
        try:
            self.offers = dict(zip(names, threads.map(entry, names), strict=True))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def create(self, settings: Mapping[str, Any], creator: object) -> World:
        """A new world, if a client's settings ask only for what is on offer."""
        seed, options = seed_and_options(settings)
        name = options.pop("name", None)
        if name is None and len(self.offers) == 1:
            [name] = self.offers
        if not isinstance(name, str) or name not in self.offers:
            close = difflib.get_close_matches(str(name)[:80], self.offers)
            hint = f"Did you mean {close[0]}? " if close else ""
            raise Refusal(
                codes.NOT_FOUND,
                f"Expected a served task as the setting 'name', but found {name!r:.80}. "
                f"{hint}This server has {', '.join(self.offers)}.",
            )
        check_options(options, self.offers[name]["options"])
        return self._start(
            name, creator, options={**options, **self._fixed}, seed=seed, log_dir=self._log_dir
        )

    def find(self, name: str) -> World:
        world = self._worlds.get(name)
        if world is None or not world.holders:
            raise Refusal(codes.NOT_FOUND, f"There is no world named {name!r:.80}.")
        return world

    def join(self, name: str, agent: object) -> World:
        with self._lock:
            world = self._without_agent(name)
            world.holders["agent"] = agent
        return world

    def destroy(self, name: str) -> None:
        with self._lock:
            world = self._without_agent(name)
            world.holders.clear()
        self._close_all([world])

    def release(self, session: object, *roles: str) -> None:
        """Close the worlds that only ``session`` kept alive, in these roles."""
        with self._lock:
            worlds = self._worlds.values()
            held = [(world, role) for world in worlds for role in roles if world.holders.get(role) is session]
            for world, role in held:
                del world.holders[role]
            unused = {world for world, _ in held if not world.holders}
        self._close_all(unused)

    def close(self) -> None:
        with self._lock:
            self._closed, worlds = True, list(self._worlds.values())
            for world in worlds:
                world.holders.clear()
        self._close_all(worlds)
        self._guardian.close()

    def _start(self, task_name: str, creator: object, **arguments: Any) -> World:
        with self._lock:
            if self._closed:
                raise Refusal(codes.UNAVAILABLE, "The server is shutting down.")
            if len(self._worlds) >= self._limits.envs:
                raise Refusal(
                    codes.RESOURCE_EXHAUSTED,
                    f"The server has reached its limit of {self._limits.envs} envs. "
                    "Close one, or ask its operator for a higher --max-envs.",
                )
            try:
                world = World(task_name, creator, self._limits, self._guardian)
            except OSError as error:
                raise Refusal(codes.RESOURCE_EXHAUSTED, f"Cannot start an env: {error.strerror}.") from error
            self._worlds[world.name] = world
        try:
            world.build(offers=self.offers, **arguments)
        except Refusal:
            self._close_all([world])
            raise
        return world

    def _without_agent(self, name: str) -> World:
        world = self.find(name)
        if "agent" in world.holders:
            raise Refusal(codes.FAILED_PRECONDITION, "An agent is in this world. It has to leave first.")
        return world

    def _close_all(self, worlds: Collection[World]) -> None:
        with ThreadPoolExecutor(len(worlds) or 1) as threads:
            list(threads.map(World.close, worlds))
        with self._lock:
            for world in worlds:
                self._worlds.pop(world.name, None)
