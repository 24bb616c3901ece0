"""Street-view navigation, on the user's own installation of BeoGym."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded

from deeprl_tasks.common.arguments import one_of
from deeprl_tasks.errors import MissingDependency
from deeprl_tasks.monitor.writer import LogDir
from deeprl_tasks.tasks.base import TRUNCATED, BaseTask, Info, Options
from deeprl_tasks.tasks.family import Family
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.state.formats import saved_as

_CITIES = ("Wall_Street", "Union_Square", "Hudson_River", "CMU", "Allegheny", "South_Shore")
_HOW_TO_INSTALL = "install beogym from its makers' source, and get its panoramas"


@saved_as("BeoGym", arguments=["city", "data_path"])
class BeoGym(BaseTask):
    """One city, with its panoramas in ``data_path``. A state is ``{"obs": the view, "aux": the goal}``."""

    def __init__(self, city: str, data_path: str | os.PathLike[str], log_dir: LogDir = None) -> None:
        super().__init__()
        one_of("city", city, _CITIES)
        self.name = f"BeoGym-{city}"
        self._city = _build(city, os.path.abspath(os.path.expanduser(data_path)))
        self._city.np_random = np.random.default_rng()
        self.max_steps = getattr(self._city, "max_steps", None)
        self.env = self.set_monitor(self._city, log_dir)
        self._generators = _GlobalGenerators(0)
        self._view: Any = None

    def render(self) -> Any:
        """The agent's view. BeoGym's own ``render`` opens a window and waits for keys."""
        if self._view is None:
            raise ResetNeeded("Call reset before the first render.")
        return self._view.copy()

    def _restart(self, seed: int | None, options: Options) -> tuple[Any, Info]:
        if seed is not None:
            self._city.np_random = np.random.default_rng(seed)
        self._generators = _GlobalGenerators(int(self._city.np_random.integers(2**32)))
        with self._generators.in_use():
            state, info = envs.reset_env(self.env, None, None)
        return self._in_space(state), info

    def _advance(self, action: Any) -> tuple[Any, Any, Any, Info]:
        with self._generators.in_use():
            state, reward, done, info = super()._advance(action)
        if done and info.get("time_limit_reached"):
            info[TRUNCATED] = True
        return self._in_space(state), reward, done, info

    def _in_space(self, state: dict[str, Any]) -> dict[str, Any]:
        # BeoGym declares "aux" as float32 and returns float64.
        state = {key: np.array(state[key], space.dtype) for key, space in self.observation_space.items()}
        self._view = state["obs"]
        return state


class _GlobalGenerators:
    """One episode's own states for ``random`` and ``numpy.random``, which is all that BeoGym draws from."""

    def __init__(self, seed: int) -> None:
        self._states: tuple[Any, Any] = (
            random.Random(seed).getstate(),
            np.random.RandomState(seed).get_state(),
        )

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        python, numpy = self._states
        self._states = (random.getstate(), np.random.get_state())
        random.setstate(python)
        np.random.set_state(numpy)


def _build(city: str, folder: str) -> Any:
    try:
        module = import_module("beogym.beogym")
    except ImportError as error:
        raise MissingDependency(
            f"BeoGym cannot be imported ({error}). Install it from its makers' source, with graph-tool, "
            "RocksDB and numpy 1, and get its panoramas."
        ) from error
    try:
        return module.BeoGym({"city": city, "data_path": os.path.join(folder, "")})
    except Exception as error:
        if not os.path.isdir(folder):
            error.add_note(f"There is no folder {folder}. Give data_path the one that holds BeoGym's data.")
        raise


FAMILY = Family(
    title="BeoGym",
    missing=lambda: None if find_spec("beogym") else _HOW_TO_INSTALL,
    constructor="BeoGym(city, data_path)",
)
