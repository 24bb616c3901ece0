"""One task inside a worker: how it is built, what the worker knows of it, and its monitors' episodes."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from deeprl_tasks.common.own_generators import GeneratorsWithTorch, OwnGenerators
from deeprl_tasks.kernels import missing_kernels
from deeprl_tasks.monitor import sb3
from deeprl_tasks.monitor.pool_files import Place
from deeprl_tasks.monitor.recorder import pooled_recorders, reported_episode
from deeprl_tasks.monitor.writer import log_folder, safe_name
from deeprl_tasks.pool.protocol import captured, pickling
from deeprl_tasks.pool.protocol.messages import INSIDE_EVALUATE, Operation
from deeprl_tasks.pool.protocol.shipping import TaskRecipe
from deeprl_tasks.pool.protocol.specs import TaskSpecs
from deeprl_tasks.pool.worker.agents import AgentPacker
from deeprl_tasks.pool.worker.changes import GLOBALS, ChangeTracker
from deeprl_tasks.pool.worker.reward_parts import RewardParts
from deeprl_tasks.tasks.agents import MultiAgentTask
from deeprl_tasks.tasks.attributes import attributes_of
from deeprl_tasks.tasks.base import BaseTask, Options, envs_of
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.gym.spaces import gymnasium_space
from deeprl_tasks.tasks.registry import call_task_fn, logs_to, make, takes_log_dir
from deeprl_tasks.tasks.rewards import reward_parts
from deeprl_tasks.tasks.state.identity import identity_of
from deeprl_tasks.tasks.state.multi import state_keeper


class PooledTask:
    """Builds task number ``index`` of a pool, and keeps what the worker must remember about it."""

    #: Set by a command that has changed only the task's state, which spares the slow `inspect` after it.
    skips_inspection = False
    _observer: Callable[..., Any] | None = None

    def __init__(self, index: int, task_fn: Any, recipe: TaskRecipe, seed: int) -> None:
        self.index, self._has_kernels = index, recipe.kernels
        log_dir, global_state = recipe.log_dir, recipe.global_state
        self.options: Options = None
        #: Whether it has ever been reset, and whether its episode is still going on.
        self.started = self.in_episode = False
        #: The reset at which a replay starts. None if the episode cannot or need not be replayed.
        self.origin: dict[str, Any] | None = None

        # In the caller's process, torch's generator is the script's.
        self.generators = OwnGenerators(seed) if recipe.program is None else GeneratorsWithTorch(seed)
        with pooled_recorders() as self.recorders, self.generators.in_use:
            self.task = make(task_fn) if isinstance(task_fn, str) else call_task_fn(task_fn, log_dir, index)
        #: The seed of the global generators in the constructor, and whether it drew from them.
        self.seed, self.drew = seed, len(self.generators.get()) > 1
        self._classes = captured.script_env_classes()
        try:
            #: None if the reward is one number.
            self.parts = _parts_of(self.task, global_state)
            self.inspect()
        except TypeError:
            self.task.close()
            raise
        self._attributes, self.tracker = attributes_of(self.task), ChangeTracker(self.task, self.generators)
        # Worked out before any `set_attr`, as it is for a new task that a snapshot is loaded into.
        self.identity = identity_of(self.task) | ({"global_state": True} if global_state else {})
        #: Its generators now. With them, the same requests bring a new task to the same place, even unseeded.
        self.born = self.state.generators()
        #: The paths of the files that Stable-Baselines3's monitors write. The worker fills this in.
        self.monitor_files: tuple[str, ...] = ()
        # A function that gets `log_dir` may log to a folder inside it.
        used = callable(task_fn) and takes_log_dir(task_fn) and logs_to(self.task, log_dir, self.recorders)
        self._folders = [*(each.folder for each in self.recorders), None if used else log_folder(log_dir)]
        self._used_log_dir = used and log_dir is not None
        self.agents = self.parts.agents if isinstance(self.parts, AgentPacker) else None
        if self.agents:
            # These monitors count single agents' games. The pool logs the episodes of all agents together.
            for recorder in self.recorders:
                recorder.keep_to_itself()
            self.recorders = []
        for part in (self.task, *envs.layers(self.task.env)):
            envs.speed_up_attributes(part)

    def specs(self, conflict: str) -> TaskSpecs:
        task, packer = self.task, self.parts if isinstance(self.parts, AgentPacker) else None
        return TaskSpecs(
            safe_name(task.name),
            task.state_dim,
            task.action_dim,
            packer.space if packer else gymnasium_space(task.observation_space),
            packer.agents.actions.space if packer else gymnasium_space(task.action_space),
            self._places(),
            self.identity,
            task.waits,
            self.hooks.engine is not None and self.hooks.engine_is_cheap,
            conflict,
            task.seed_notice,
            self.parts.keys if self.parts else (),
            self.agents,
            self.monitor_files,
            self.hooks.as_given,
            tuple(self._missing_kernels),
            task.logged_keys,
        )

    def _places(self) -> tuple[Place, ...]:
        """One in each folder that the task logs to. Beside a monitor's file, it takes that file's game."""
        game = safe_name(self.task.name)
        places = {os.path.realpath(folder): Place(folder, game) for folder in self._folders if folder}
        for path in self.monitor_files:
            if (folder := os.path.dirname(path)) in places or self._used_log_dir:
                places[folder] = Place(folder, str(sb3.header_value(path, "env_id")), has_monitor=True)
        return tuple(places.values())

    def inspect(self) -> None:
        """Look up how to step and save the task. Needed again after anything that may have changed it."""
        accelerated = envs_of(self.task) if self._has_kernels else []
        self._missing_kernels = [each for env in accelerated for each in missing_kernels(env)]
        hooks = self.task.pool_hooks()
        hooks, own = self.parts.around(hooks) if self.parts else hooks, self.generators.around
        automatic = hooks.automatic_reset and own(hooks.automatic_reset)
        self._hooks = replace(hooks, step=own(hooks.step), reset=own(hooks.reset), automatic_reset=automatic)
        self.observe(self._observer)
        self.state = state_keeper(self.task)
        self._get_origin = own(self.state.get_origin)

    def observe(self, observer: Callable[..., Any] | None) -> None:
        hooks = self.hooks = self._hooks
        self._observer = observer
        if observer:
            step = partial(observer, self.index, True, hooks.step)
            self.hooks = replace(hooks, step=step, reset=partial(observer, self.index, False, hooks.reset))

    def seed_globals(self, seed: Any) -> None:
        """For a reset with ``seed``. A generator that the task has seeded goes on, as under Gymnasium."""
        if isinstance(seed, int | np.integer) and seed >= 0:
            self.generators.seed(int(seed), unless_seeded=True)

    def origin_now(
        self, seed: int | None, mode: AutoresetMode, automatic: bool, tasks: int
    ) -> dict[str, Any]:
        """The ``origin`` at the coming reset with ``seed``, in a process with so many ``tasks``."""
        origin = {
            "seed": seed,
            "options": self.options,
            "autoreset": mode.value,
            "automatic": automatic,
            "globals": self.generators.get(),
            "carried": self._get_origin(),
        }
        if not self.started:
            self.tracker.first_origin = origin
        return origin | self.tracker.for_origin(tasks) if self.tracker.baseline else origin

    def operate(self, operation: Operation) -> Any:
        """Call, get or set on the task, or else on the outermost layer of its env that has the name."""
        captured.use_classes(self._classes)
        payload = pickling.load(operation.payload)
        if operation.kind == "write":
            is_globals = operation.name == GLOBALS
            return self.generators.set(payload) if is_globals else bool(self.tracker.write([payload]))
        if operation.kind == "apply":
            return payload(self.task)
        if operation[:2] == ("set", INSIDE_EVALUATE):  # even where attributes are otherwise the env's
            return setattr(self.task, INSIDE_EVALUATE, payload)
        if operation.kind == "set":
            return self._attributes.set(operation.name, payload)
        name = operation.name
        found = getattr(self.task, name) if operation.is_filming else self._attributes.get(name)
        if operation.kind == "get":
            return found
        args, kwargs = payload
        return found(*args, **kwargs) if callable(found) or args or kwargs else found

    def claim_episodes(self) -> list[tuple[float, int]]:
        """The episodes that the task's monitor finished outside a step's result, such as inside a reset."""
        episodes = self.recorders[-1].unclaimed[:]
        for recorder in self.recorders:
            recorder.unclaimed.clear()
        return [(episode["r"], episode["l"]) for episode in episodes]

    def claim_latest_episode(self) -> tuple[float, int] | None:
        # With monitors around monitors, the outermost one counts.
        unclaimed = self.recorders[-1].unclaimed
        return reported_episode({"episode": unclaimed.pop()}) if unclaimed else None


def _parts_of(task: BaseTask, global_state: bool) -> RewardParts | None:
    if global_state and not (isinstance(task, MultiAgentTask) and hasattr(task.env, "state")):
        raise TypeError(
            f"global_state=True is for PettingZoo envs that have a state(), but {task.name} is none. Drop it."
        )
    if isinstance(task, MultiAgentTask):
        return AgentPacker(task, global_state)
    return RewardParts(task, range(count)) if (count := reward_parts(task)) else None
