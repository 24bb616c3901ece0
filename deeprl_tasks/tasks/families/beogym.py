"""Street-view navigation, on the user's own installation of BeoGym."""

import math
import os
from contextlib import redirect_stdout, suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded

from deeprl_tasks.common.arguments import one_of, whole_number
from deeprl_tasks.common.own_generators import OwnGenerators
from deeprl_tasks.errors import MissingDependency
from deeprl_tasks.monitor.writer import LogDir
from deeprl_tasks.tasks.base import TRUNCATED, BaseTask, Info, Options
from deeprl_tasks.tasks.family import Family
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.state.formats import saved_as
from deeprl_tasks.tasks.state.generators import seed_globals

_CITIES = ("Wall_Street", "Union_Square", "Hudson_River", "CMU", "Allegheny", "South_Shore")
_HOW_TO_INSTALL = "install beogym from its makers' source, and get its panoramas"


@saved_as("BeoGym", arguments={"city": "city", "data_path": "data_path", "step limit": "max_steps"})
class BeoGym(BaseTask):
    """Street-view navigation in one city, whose panoramas are in ``data_path``.

    A state is ``{"obs": the view in BGR, "aux": the displacement from the start}``. ``max_steps=None`` keeps
    BeoGym's own time limit.
    """

    def __init__(
        self,
        city: str,
        data_path: str | os.PathLike[str],
        log_dir: LogDir = None,
        *,
        max_steps: int | None = None,
    ) -> None:
        super().__init__()
        one_of("city", city, _CITIES)
        self.name = f"BeoGym-{city}"
        # BeoGym draws only from `random` and `np.random`. It has its own outside a pool too.
        self._generators = OwnGenerators(0).in_use
        with self._generators:
            seed_globals(0)
            self._city = _build(city, os.path.abspath(os.path.expanduser(data_path)))
        self._city.np_random = np.random.default_rng()
        if max_steps is not None:
            self.max_steps = max_steps
        self.env = self.set_monitor(self._city, log_dir)
        self._view: Any = None

    @property
    def max_steps(self) -> int | None:
        """The time limit of an episode. It can be set."""
        return int(self._city.max_steps)

    @max_steps.setter
    def max_steps(self, steps: int | None) -> None:
        self._city.max_steps = whole_number("max_steps", steps, minimum=1)

    def render(self) -> Any:
        """The agent's view, in RGB. BeoGym's own ``render`` opens a window and waits for keys."""
        if self._view is None:
            raise ResetNeeded("Call reset before the first render.")
        return self._view[..., ::-1].copy()

    def _restart(self, seed: int | None, options: Options) -> tuple[Any, Info]:
        if seed is not None:
            self._city.np_random = np.random.default_rng(seed)
        with self._generators:
            seed_globals(int(self._city.np_random.integers(2**32)))
            state, info = envs.reset_env(self.env, None, None)
        return self._in_space(state), info

    def _advance(self, action: Any) -> tuple[Any, ...]:
        with self._generators:
            state, *rest = super()._advance(action)
        return self._in_space(state), *rest

    def _in_space(self, state: dict[str, Any]) -> dict[str, Any]:
        # BeoGym declares "aux" as float32 and returns float64.
        state = {key: np.array(state[key], space.dtype) for key, space in self.observation_space.items()}
        self._view = state["obs"]
        return state


def _corrected(original: Any) -> Any:
    """A subclass of BeoGym's env. A wrapper would add a layer, and released snapshots would not load."""

    @saved_as("BeoGym")
    class City(original):  # type: ignore[misc]
        """Gives each episode the frames of a new env, and tells a reached goal from the time limit."""

        def reset(self) -> Any:
            # BeoGym interpolates a heading's view one way the first time, and another way once it has
            # cached that heading. With an empty cache, frames depend on this episode alone.
            with suppress(AttributeError):  # a version without the cache
                self.dh.equ.rec.clear()
            self._steps_taken = 0
            return super().reset()

        def step(self, action: Any) -> Any:
            # At its limit, BeoGym sets `done` and so hides whether the goal was reached. Lift the limit.
            limit: float = self.max_steps
            self.max_steps: float = math.inf
            try:
                state, reward, arrived, info = super().step(action)
            finally:
                self.max_steps = limit
            self._steps_taken += 1
            if self._steps_taken < limit:
                return state, reward, arrived, info
            return state, reward, True, {**info, "time_limit_reached": True, TRUNCATED: not arrived}

    return City


def _build(city: str, folder: str) -> Any:
    try:
        module = import_module("beogym.beogym")
    except ImportError as error:
        raise MissingDependency(
            f"BeoGym cannot be imported ({error}). Install it from its makers' source, with graph-tool, "
            "RocksDB and numpy 1, and get its panoramas."
        ) from error
    try:
        with redirect_stdout(None):  # it prints its graph
            return _corrected(module.BeoGym)({"city": city, "data_path": os.path.join(folder, "")})
    except Exception as error:
        if not os.path.isdir(folder):
            error.add_note(f"There is no folder {folder}. Give data_path the one that holds BeoGym's data.")
        elif isinstance(error, OSError):
            error.add_note(
                "Beside data_path, BeoGym reads task.json, pano_gps.csv, and a .gt graph and a .pkl table, "
                "at paths that are fixed in its source. Put them there, or edit those paths."
            )
        raise


FAMILY = Family(
    title="BeoGym",
    missing=lambda: None if find_spec("beogym") else _HOW_TO_INSTALL,
    constructor="BeoGym(city, data_path)",
)
