"""The state of Meta-World's envs and wrappers. Each task has other attributes, so all numbers count."""

import pickle
from operator import attrgetter
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from deeprl_tasks.tasks.state import mujoco

_PLAIN = (int, float, np.generic, np.ndarray, type(None))
_INCIDENTAL = (
    *("width", "height", "camera_id", "camera_name", "render_mode", "spec", "_cached_spec"),
    *("_np_random", "_np_random_seed", "_action_space", "_observation_space", "_metadata"),
)
_GOAL = ("rand_vec", "partially_observable")
# Some attributes are views into these arrays, and so change with each step. They must come back as views.
_VIEWED = ("data.xpos", "data.xquat", "data.geom_xpos", "data.site_xpos", "model.body_pos", "model.site_pos")


class Layer:
    """Saves one of Meta-World's wrappers."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def get_state(self) -> dict[str, Any]:
        # The wrappers that choose goals hold them as pickles, which a snapshot must not.
        goals = [pickle.loads(task.data) for task in vars(self.layer).get("tasks", ())]
        numbers = {name: value for name, value in vars(self.layer).items() if self._is_state(name)}
        return {"numbers": numbers, "goals": {key: np.array([each[key] for each in goals]) for key in _GOAL}}

    def set_state(self, state: dict[str, Any]) -> None:
        attributes = vars(self.layer)
        attributes |= {name: value for name, value in state["numbers"].items() if self._is_state(name)}
        if tasks := attributes.get("tasks"):
            usual, rows = pickle.loads(tasks[0].data), zip(*map(state["goals"].get, _GOAL), strict=True)
            goals = [usual | dict(zip(_GOAL, row, strict=True)) for row in rows]
            self.layer.tasks = [tasks[0]._replace(data=pickle.dumps(goal)) for goal in goals]

    def _is_state(self, name: str) -> bool:
        value = getattr(self.layer, name, None)
        is_plain = all(isinstance(each, _PLAIN) for each in (value if type(value) is list else [value]))
        return is_plain and name not in _INCIDENTAL


class Env(Layer):
    """Saves one of Meta-World's envs."""

    def get_state(self) -> dict[str, Any]:
        env, state, wholes = self.layer, super().get_state(), self._viewed()
        state["views"] = [
            (name, path, (value.ctypes.data - whole.ctypes.data) // whole.itemsize, value.size)
            for name, value in state["numbers"].items()
            if type(value) is np.ndarray and value.base is not None
            for path, whole in wholes.items()
            if np.may_share_memory(value, whole)
        ]
        state["bounds"] = env.sawyer_observation_space.low, env.sawyer_observation_space.high
        # A reset moves the furniture and the goal within the model.
        return state | {"places": (env.model.body_pos, env.model.site_pos), "physics": mujoco.get_state(env)}

    def set_state(self, state: dict[str, Any]) -> None:
        env, wholes = self.layer, self._viewed()
        env.model.body_pos, env.model.site_pos = state["places"]
        mujoco.set_state(env, state["physics"])
        views = {name: wholes[path][start : start + size] for name, path, start, size in state["views"]}
        super().set_state({"numbers": state["numbers"] | views})
        # The env clips its states to this space, which depends on whether the goal is hidden.
        env.sawyer_observation_space = Box(*state["bounds"], dtype=np.float64)

    def settings(self) -> dict[str, Any]:
        constants = mujoco.constants(self.layer)
        del constants["model.body_pos"]
        return constants | {"reward_function_version": self.layer.reward_function_version}

    def _viewed(self) -> dict[str, Any]:
        return {path: attrgetter(path)(self.layer).ravel() for path in _VIEWED}
