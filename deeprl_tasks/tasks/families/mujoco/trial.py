"""Trying the engine against the installed Gymnasium, which may have other rules, before it is used."""

import copy
import pickle
from typing import Any

import mujoco
import numpy as np
from gymnasium.wrappers import TimeLimit

from deeprl_tasks.tasks.base import TRUNCATED
from deeprl_tasks.tasks.engine import End, PlainOutputs
from deeprl_tasks.tasks.families.mujoco.engine import MujocoEngine
from deeprl_tasks.tasks.families.mujoco.known import simulation_of
from deeprl_tasks.tasks.families.mujoco.simulation import Simulation
from deeprl_tasks.tasks.gym.task import GymTask
from deeprl_tasks.tasks.trial import DIFFERENT_RESULTS, passes_trial

# Under random actions, most robots that can fall do so within this many steps.
_STEPS = 40
_PRECISIONS = (np.float32, np.float64, np.float32, np.float16)


def tried_simulation(task: Any) -> Simulation | None:
    if (simulation := simulation_of(task)) is None:
        return None
    env = simulation.env
    return simulation if passes_trial(task.name, type(env), lambda: _fault(env)) else None


def _fault(env: Any) -> str | None:
    alike = _plays_alike(env, {}) and _plays_alike(env, _other_options(env))
    return None if alike else DIFFERENT_RESULTS


def _other_options(env: Any) -> dict[str, Any]:
    """Every switch flipped and every weight changed, also any that a later Gymnasium has added."""
    options: dict[str, Any] = {}
    for name, value in vars(env).items():
        if type(value) is bool and name.startswith("_"):
            options[name] = not value
        elif type(value) in (int, float) and name.endswith(("_weight", "_reward")):
            options[name] = value + 0.37 * (len(options) + 1)
    return options


def _plays_alike(env: Any, options: dict[str, Any]) -> bool:
    real, twin = _copy(env, options), _copy(env, options)
    outputs = PlainOutputs(np.zeros_like([real.reset(seed=0)]))
    twin.reset(seed=0)
    engine = MujocoEngine(simulation_of, [twin], outputs)
    if not engine.restore([0], [None]):
        return False
    space = real.action_space
    draws = np.random.default_rng(0).uniform(-1, 1, (_STEPS, *space.shape))
    for step, draw in enumerate(draws):
        action = draw.astype(_PRECISIONS[step % len(_PRECISIONS)])
        engine.step(None, action[None])
        state, reward, done, info = real._advance(action)
        end = End.TRUNCATED if info.pop(TRUNCATED, False) else End.TERMINATED if done else End.NONE
        ours = _bits(outputs.states[0], outputs.rewards[0], outputs.ends[0], outputs.infos[0])
        if ours != _bits(state, reward, end, info):
            return False
        if done:
            real.reset()
            twin.reset()
    return True


def _bits(state: Any, reward: Any, end: int, info: Any) -> Any:
    values = [(key, pickle.dumps(value)) for key, value in info.items()]
    return state.tobytes(), float(reward).hex(), int(end), values


def _copy(env: Any, options: dict[str, Any]) -> GymTask:
    """A task with the env's model, but with data of its own. That is quicker than compiling the model."""
    core: Any = object.__new__(type(env))
    vars(core).update(vars(env), data=mujoco.MjData(env.model), **options)
    core.init_qpos, core.action_space = env.init_qpos.copy(), copy.deepcopy(env.action_space)
    return GymTask(TimeLimit(core, _STEPS - 2))
