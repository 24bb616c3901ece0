"""The protocol's own requests to a joined world."""

from collections.abc import Mapping
from typing import Any

from deeprl_tasks.server.layout import TensorLayout
from deeprl_tasks.server.offers import check_options, checked_seed, plain_settings
from deeprl_tasks.server.responses import serialised_response
from deeprl_tasks.server.served import ServedTask
from deeprl_tasks.tasks.base import TRUNCATED
from deeprl_tasks.tasks.rpc.protocol import pb

_JOIN_SETTINGS = {"observe_info": [False, True], "observe_goal": [False, True]}


class RequestHandler:
    """Answers join, reset and step requests.

    A reset only stores its settings. The next step starts the episode, as it does after a join or an end.
    """

    _layout: TensorLayout

    def __init__(self, served: ServedTask) -> None:
        self._served = served
        self._seed: int | None = None
        self._options: dict[str, Any] = {}
        self._interrupted = False

    def join(self, settings: Mapping[str, Any]) -> bytes:
        served, given = self._served, plain_settings(settings)
        seed = checked_seed(given.pop("seed", None))
        check_options(given, _JOIN_SETTINGS, "join setting")
        extras = [key.removeprefix("observe_") for key in _JOIN_SETTINGS if given.get(key)]
        self._layout = TensorLayout(served.observation_space, served.action_space, extras)
        served.running = self._interrupted = False
        if seed is not None:
            self._seed = seed
        return serialised_response(join_world={"specs": self._layout.specs})

    def reset(self, settings: Mapping[str, Any]) -> bytes:
        self._remember(settings)
        self._served.running = self._interrupted = False
        return serialised_response(reset={"specs": self._layout.specs})

    def reset_world(self, settings: Mapping[str, Any]) -> bytes:
        """A reset by another connection than the agent's, whose next step then reports an interruption."""
        self._remember(settings)
        self._interrupted = self._served.running
        return serialised_response(reset_world={})

    def step(self, request: Any) -> bytes:
        served, layout = self._served, self._layout
        wanted = layout.checked_uids(request.requested_observations)
        reward, status = 0.0, pb.RUNNING
        if not served.running:
            seed, options, self._seed, self._options = self._seed, self._options, None, {}
            self._interrupted = False
            served.reset(seed, options or None)
            info = served.task.reset_info
        elif self._interrupted:
            served.running, status, info = False, pb.INTERRUPTED, {TRUNCATED: True}
        else:
            _, reward, done, info = served.step(layout.action(request.actions))
            if done:
                status = pb.INTERRUPTED if info.get(TRUNCATED) else pb.TERMINATED
        discount = 0.0 if status == pb.TERMINATED else 1.0
        found = {"observation": served.state, "reward": reward, "discount": discount, "info": info}
        if "goal" in layout.extras:
            found["goal"] = served.goal()
        return layout.step_response(status, wanted, found)

    def _remember(self, settings: Mapping[str, Any]) -> None:
        options = plain_settings(settings)
        seed = options.pop("seed", None)
        self._served.check_reset(seed, options)
        # A client's library may send a bare reset of its own after the one that has the settings.
        self._seed = self._seed if seed is None else seed
        self._options = options or self._options
