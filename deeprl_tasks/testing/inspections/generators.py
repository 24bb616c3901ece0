"""The states of the random generators that a task may draw from."""

import pickle
import random
from typing import TypeAlias

import gymnasium

from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.state import generators

#: The name of the generator that ``gymnasium.Env.reset`` seeds.
MAIN = "self.np_random"

#: Pickled states by the generators' names.
States: TypeAlias = dict[str, bytes | None]


def global_states() -> States:
    states = generators.global_states()
    return {"np.random": pickle.dumps(states["numpy"]), "random": pickle.dumps(states["random"])}


def all_states(task: BaseTask) -> States:
    """The global generators, and those in attributes. ``MAIN`` is None if the env has not made it yet."""
    states, core = global_states(), None if task.env is None else envs.innermost(task.env)
    for part in (task, *envs.layers(task.env)):
        for name in generators.attributes_of(part):
            if not isinstance(generator := getattr(part, name), random.SystemRandom):  # that has no state
                states[f"{type(part).__name__}.{name}"] = pickle.dumps(generators.state_of(generator))
    # An env that replaces the property, as dm_control's wrapper does, keeps its generator elsewhere.
    if isinstance(core, gymnasium.Env) and type(core).np_random is gymnasium.Env.np_random:
        states[MAIN] = states.pop(f"{type(core).__name__}._np_random", None)
    return states
