"""A joined world as a Gymnasium env."""

from typing import Any

import gymnasium

from deeprl_tasks.tasks.families.unity.tensors import Actions, Observations, packed_settings
from deeprl_tasks.tasks.families.unity.world import World
from deeprl_tasks.tasks.rpc.protocol import pb
from deeprl_tasks.tasks.state.formats import saved_as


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
        answer = self._world.send("reset", settings=settings)
        if answer.HasField("specs") and answer.specs != self._world.specs:
            raise RuntimeError("The server changed its specs in a reset. Build a new task for the new ones.")

    def _step(self, actions: dict[int, Any]) -> None:
        self._last = self._world.send("step", actions=actions, requested_observations=self._states.uids)
