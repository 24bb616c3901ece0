"""The tasks that a server offers, and the making of worlds from clients' settings."""

import difflib
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from deeprl_tasks.server.offers import OptionRules, check_options, checked_seed, plain_settings
from deeprl_tasks.server.responses import Refusal
from deeprl_tasks.server.world import World
from deeprl_tasks.server.worlds import Worlds
from deeprl_tasks.tasks.rpc import values
from deeprl_tasks.tasks.rpc.protocol import codes, pb, unwrapped, wrapped


class Catalogue:
    """Checks a client's settings against what is offered, and creates its world.

    It first builds each task once, ``at_once`` at a time, so that a bad name or option stops the start.
    """

    def __init__(
        self, names: Sequence[str], rules: OptionRules, log_dir: str | None, worlds: Worlds, at_once: int
    ) -> None:
        self._rules, self._log_dir, self._worlds = rules, log_dir, worlds
        threads = ThreadPoolExecutor(min(at_once, os.cpu_count() or 1))
        try:
            classes = list(threads.map(self._family_class, names))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        #: What the "list" call answers.
        self.offers = {name: rules.offer(kind) for name, kind in zip(names, classes, strict=True)}

    def create(self, settings: Mapping[str, Any], creator: object) -> World:
        options = plain_settings(settings)
        name, seed = options.pop("name", None), checked_seed(options.pop("seed", None))
        if name is None and len(self.offers) == 1:
            [name] = self.offers
        if not isinstance(name, str) or name not in self.offers:
            close = difflib.get_close_matches(name[:80], self.offers) if isinstance(name, str) else []
            hint = f"Did you mean {close[0]}? " if close else ""
            raise Refusal(
                codes.NOT_FOUND,
                f"Expected a served task as the setting 'name', but found {name!r:.80}. "
                f"{hint}This server has {', '.join(self.offers)}.",
            )
        check_options(options, self.offers[name]["options"])
        options.update(self._rules.fixed)
        arguments = {"options": options, "seed": seed, "log_dir": self._log_dir, "offers": self.offers}
        return self._worlds.create(name, creator, arguments)

    def _family_class(self, name: str) -> str | None:
        arguments = {"options": dict(self._rules.fixed), "seed": None, "log_dir": None, "offers": {}}
        world = self._worlds.create(name, self, arguments)
        request = pb.EnvironmentRequest(extension=wrapped(values.encoder()({"call": "describe"})))
        response = world.ask_or_raise(request.SerializeToString())
        self._worlds.destroy(world.name)
        family_class: str | None = values.decode(unwrapped(response.extension))["class"]
        return family_class
