"""The step of Meta-World's robot.

What differs between the tasks is their own code, which runs on a double of the env. The double shares the
env's ``__dict__``, but its methods see the globals in ``stand_ins``, and its ``data`` remembers what it has
looked up. So neither the env's class nor any module is changed.
"""

import copy
import inspect
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import mujoco
import numpy as np
from metaworld.utils import reward_utils

from deeprl_tasks.kernels.kernel import Kernel
from deeprl_tasks.kernels.metaworld.stand_ins import GLOBALS
from deeprl_tasks.kernels.mujoco._compiled import joined, surely_within, take_action, untimed
from deeprl_tasks.kernels.mujoco.simulation import CLOCK, Simulation, length, twin_of

# The methods that get other globals.
_REBOUND = (
    *("compute_reward", "_gripper_caging_reward", "_reward_pos", "_reward_quat"),
    *("_get_pos_objects", "_get_quat_objects"),
)
# All methods that a step calls. A replacement would be skipped, or would be given the double.
_METHODS = (
    *_REBOUND,
    *("evaluate_state", "tcp_center", "get_body_com", "_get_site_pos", "_get_id_main_object"),
    *("touching_main_object", "_reward_grab_effort", "_stick_is_inserted"),
    *("set_xyz_action", "do_simulation", "_step_mujoco_simulation", "_set_pos_site", "touching_object"),
    *("_get_obs", "_get_curr_obs_combined_no_goal", "_get_pos_goal", "get_endeff_pos"),
)
_NO_SECOND_OBJECT, _HAND_TURN = np.zeros(7), np.array([1.0, 0.0, 1.0, 0.0])
_UTILITIES = reward_utils.tolerance, reward_utils.hamacher_product


class _Data:
    def __init__(self, data: Any) -> None:
        self._data = data
        self.body, self.geom, self.site = cache(data.body), cache(data.geom), cache(data.site)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._data, name)


def _touching_object(env: Any, geom: int) -> Any:
    """Whether both pads of the gripper press on the geom."""
    data, contacts = env.data._data, env.data._data.contact
    pairs = [(place, pair) for place, pair in enumerate(contacts.geom.tolist()) if geom in pair]

    def force(pad: int) -> Any:
        return sum([data.efc_force[contacts.efc_address[place]] for place, pair in pairs if pad in pair])

    return force(env.data.geom("leftpad_geom").id) > 0 and force(env.data.geom("rightpad_geom").id) > 0


@cache
def _class_of_doubles(kind: type) -> Any:
    # A slot comes before the `__dict__`, so only the double sees this `data`.
    members: dict[str, Any] = {"__slots__": ("data",), "touching_object": _touching_object}
    for name in _REBOUND:
        if own := getattr(kind, name, None):
            names = own.__globals__ | GLOBALS
            method = FunctionType(own.__code__, names, name, own.__defaults__, own.__closure__)
            members[name] = method if inspect.getattr_static(kind, name) is own else staticmethod(method)
    return type(kind.__name__, (kind,), members)


class _Sawyer(Simulation):
    def make_views(self, data: Any) -> None:
        kind: Any = type(self.env)
        self.double = object.__new__(_class_of_doubles(kind))
        self.double.data = _Data(data)
        self.right, self.left = data.body("rightclaw").xpos, data.body("leftclaw").xpos
        self.hand, self.place, self.turn = data.body("hand").xpos, data.mocap_pos[0], data.mocap_quat[0]
        self.action, self.gap = np.zeros(4), np.zeros(1)

    def step(self, action: Any) -> Any:
        env = self.env
        is_playing = env._set_task_called and env.curr_path_length < env.max_path_length
        is_whole = type(env._target_pos) is np.ndarray and not env._did_see_sim_exception
        is_unpatched = (reward_utils.tolerance, reward_utils.hamacher_product) == _UTILITIES
        if is_playing and is_whole and is_unpatched and self._is_usual() and take_action(action, self.action):
            return self.play(action)
        return NotImplemented

    def play(self, action: Any) -> Any:
        env, ctrl, self.double.__dict__ = self.env, self.ctrl, vars(self.env)
        move = action[:3] if surely_within(self.action, -1.0, 1.0) else action[:3].clip(-1, 1)
        (self.place + move * env.action_scale).clip(env.mocap_low, env.mocap_high, self.place)
        self.turn[:] = _HAND_TURN
        ctrl[0], ctrl[1] = (grip := action.item(3)), -grip
        self.advance()
        env.curr_path_length += 1
        # The env moves the goal's site first, which this undoes.
        untimed(CLOCK, mujoco.mj_forward, self.model, self.data)
        space = env.sawyer_observation_space
        env._last_stable_obs = self.observe().clip(space.low, space.high)
        reward, info = self.double.evaluate_state(env._last_stable_obs, action)
        truncated = bool(env.curr_path_length == env.max_path_length)
        return env._last_stable_obs.copy(), reward, False, truncated, info

    def observe(self) -> Any:
        env, places, turns = self.env, self.double._get_pos_objects(), self.double._get_quat_objects()
        self.gap[0] = min(length(self.right - self.left) / 0.1, 1.0)
        if len(places) == 3:
            now = joined(self.hand, self.gap, places, turns, _NO_SECOND_OBJECT)
        else:
            now = joined(self.hand, self.gap, places[:3], turns[:4], places[3:], turns[4:])
        goal = np.zeros(3) if env._partially_observable else env._target_pos
        state, env._prev_obs = np.concatenate((now, env._prev_obs, goal)), now
        return state


def _examples(env: Any) -> list[Callable[[], Any]]:
    """A reset changes the model, and would draw from the env's generator or from numpy's."""
    ready = {"_set_task_called": True, "_freeze_rand_vec": False, "seeded_rand_vec": True}

    def example() -> Any:
        own = {"model": copy.copy(env.model), "_np_random": np.random.default_rng(0), "max_path_length": 9}
        return twin_of(env, ready | own)

    return [example]


SAWYER = Kernel(lambda env: _Sawyer(env).step, _examples, replaces=_METHODS, trial_steps=16)
