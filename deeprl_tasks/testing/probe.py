"""Runs a lone task and checks what it returns. Inside a pool's worker, it can be stopped when it hangs."""

import pickle
import random
import time
import tracemalloc
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from deeprl_tasks.errors import MissingDependency, UnknownTask
from deeprl_tasks.monitor.recorder import as_reward, reported_episode
from deeprl_tasks.pool.protocol.agents.layout import ACTING, FLAGS, PRESENT, has
from deeprl_tasks.pool.worker.agents import AgentPacker
from deeprl_tasks.pool.worker.rollout.driver import mask_from_method
from deeprl_tasks.tasks.agents import ByAgent, MultiAgentTask
from deeprl_tasks.tasks.base import TRUNCATED, BaseTask, Info, Options, reset_task
from deeprl_tasks.tasks.gym import envs, masks
from deeprl_tasks.tasks.gym.spaces import copy_of, gymnasium_space
from deeprl_tasks.tasks.registry import call_task_fn, make
from deeprl_tasks.tasks.rewards import as_parts, reward_parts
from deeprl_tasks.tasks.state import generators
from deeprl_tasks.testing.actions import RandomChooser, Specs
from deeprl_tasks.testing.inspections import MAIN_GENERATOR, Finding, Generators, leaks, rendering
from deeprl_tasks.testing.inspections.parts import summary_of
from deeprl_tasks.testing.inspections.watcher import Watcher
from deeprl_tasks.testing.reports import traced
from deeprl_tasks.testing.spaces import SpaceChecker, wrong_dims
from deeprl_tasks.testing.time_steps import CheckError, Inconclusive, Roles, TimeStep

_SECONDS_PER_CALL = 0.05
#: What a user knows as the part of the task that a command runs, where that is not the command's name.
ACTIVITIES = {"build": "constructor", "skim": "step", "render_other_modes": "render", "close_twice": "close"}


def build_first(task_fn: str | Callable[..., Any]) -> BaseTask:
    """What a pool without a ``log_dir`` builds as its task 0."""
    return make(task_fn) if isinstance(task_fn, str) else call_task_fn(task_fn, None, 0)


class Probe(BaseTask):
    """Builds the task under test, and runs commands on it in ``do``. It is a task so that a pool takes it."""

    _subject: "Subject | None" = None

    def __init__(self, task_fn: str | Callable[..., Any]) -> None:
        super().__init__()
        self._task_fn = task_fn

    def do(self, command: str, *args: Any) -> Any:
        """The result of "build" or of a subject's method, or the ``CheckError`` or ``Inconclusive`` in it."""
        try:
            if self._subject:
                self._subject.activity = None
            return self._build() if command == "build" else getattr(self._subject, command)(*args)
        except UnknownTask:
            raise
        except Inconclusive as reason:
            return reason
        except (CheckError, MissingDependency) as error:
            return CheckError(str(error))
        except (Exception, SystemExit) as error:
            activity = (self._subject and self._subject.activity) or ACTIVITIES.get(command, command)
            return CheckError(f"Its {activity} raised {traced(error)}")

    def close(self) -> None:
        if self._subject:
            self.do("close")

    def _build(self) -> Specs:
        self.close()
        self._subject, before = None, _global_generators()
        task = build_first(self._task_fn)
        try:
            self._subject = (AgentsSubject if isinstance(task, MultiAgentTask) else Subject)(task, before)
        except Exception:
            with suppress(Exception):  # the first error is the one to report
                task.close()
            raise
        return self._subject.specs


class Subject:
    """The task under test, with its results checked and put in the form that a pool's caller gets."""

    #: The part of the task that is running, where the command does not say it.
    activity: str | None = None
    _space_checker: SpaceChecker | None = None

    def __init__(self, task: Any, global_generators: Generators) -> None:
        """``global_generators`` are from just before the task was built."""
        self._task, self._globals_before, self._is_open = task, global_generators, True
        self._watcher = Watcher(task)
        self.specs = Specs(
            str(task.name),
            gymnasium_space(task.observation_space),
            gymnasium_space(task.action_space),
            task.max_steps,
            task.waits,
            getattr(task.sample_action, "__func__", None) is not BaseTask.sample_action,
            reward_parts(task),
        )

    def reset(self, seed: int | None, options: Options = None) -> TimeStep:
        self._space_checker = None
        return self._with_mask(self._reset(seed, options))._replace(first=True)

    def step(self, action: Any) -> TimeStep:
        """As in a pool, the reset follows at once on an end."""
        self.activity = "step"
        result = self._step(action)
        if not (result.violation or np.isfinite(result.reward).all()):
            result = result._replace(violation=f"Expected a finite reward, but found {result.reward}.")
        if not result.done:
            return self._with_mask(result)
        ended, self.activity = not self._task.game_continues, "reset"
        first = self._reset(None, None)
        return self._with_mask(first)._replace(
            reward=result.reward,
            done=True,
            truncated=bool(result.info.get(TRUNCATED)),
            terminal_state=result.state,
            ended=ended or reported_episode(first.info) is not None,
            violation=result.violation or first.violation,
            info=summary_of(result.info),
        )

    def skim(self, chooser: RandomChooser, time_step: TimeStep, most: int) -> tuple[Any, TimeStep, int]:
        """Take up to ``most`` steps towards an end here, which is faster than a round trip for each.

        Returns the ``chooser``'s spaces, the last time step with the first violation, and the steps taken.
        """
        until, steps, violation = time.monotonic() + _SECONDS_PER_CALL, 0, None
        while not steps or (steps < most and not time_step.ended and time.monotonic() < until):
            time_step = self.step(chooser.choose(time_step, self.sample_action))
            steps, violation = steps + 1, violation or time_step.violation
        return chooser.spaces, time_step._replace(violation=violation), steps

    def sample_action(self) -> Any:
        self.activity = "sample_action"
        return self._task.sample_action()

    def close(self) -> None:
        was_open, self._is_open = self._is_open, False
        if was_open:
            self._task.close()

    def close_twice(self) -> None:
        self.close()
        self._task.close()

    def findings(self) -> list[Finding]:
        return self._watcher.take_findings()

    def usage(self) -> leaks.Usage:
        return leaks.usage()

    def render(self) -> list[Finding]:
        tracemalloc.stop()  # the search for leaks is over, and its tracing would slow the drawing
        return [Finding("render", fault) for fault in rendering.render_faults(self._task)]

    def render_other_modes(self, seed: int) -> list[Finding]:
        self.close()
        return [Finding("render", fault) for fault in rendering.other_mode_faults(self._task, seed)]

    def globals_drawn_from(self) -> list[str]:
        return [name for name, state in _global_generators().items() if state != self._globals_before[name]]

    def generators(self) -> Generators:
        """The global ones, and those in attributes. The main one is None if the env has not made it yet."""
        states, parts = _global_generators(), [self._task, *envs.layers(self._task.env)]
        for part in parts:
            for name in generators.attributes_of(part):
                if not isinstance(generator := getattr(part, name), random.SystemRandom):  # that has no state
                    states[f"{type(part).__name__}.{name}"] = pickle.dumps(generators.state_of(generator))
        # An env that replaces the property, as dm_control's wrapper does, keeps its generator elsewhere.
        if isinstance(core := parts[-1], gymnasium.Env) and type(core).np_random is gymnasium.Env.np_random:
            states[MAIN_GENERATOR] = states.pop(f"{type(core).__name__}._np_random", None)
        return states

    def _reset(self, seed: int | None, options: Options) -> TimeStep:
        task = self._task
        state = copy_of(self._watcher.call("reset", reset_task, task, seed, options))
        if checker := self._space_checker:
            violation = checker.violation(state, "the state after a reset")
        else:
            checker = self._space_checker = SpaceChecker(gymnasium_space(task.observation_space), state)
            violation = wrong_dims(task, checker.space) or checker.violation(state, "the state")
        return TimeStep(state, violation=violation, info=task.reset_info)

    def _step(self, action: Any) -> TimeStep:
        # A subclass's own `step` may return anything.
        result = self._watcher.call("step", self._task.step, action)
        if not isinstance(result, tuple | list) or len(result) != 4:
            found = f"{len(result)} values" if isinstance(result, tuple | list) else f"{result!r:.80}"
            raise CheckError(
                f"Expected a task's step to return (state, reward, done, info), but found {found}."
            )
        state, reward, done, info = result
        if not isinstance(info, Mapping | None):
            raise CheckError(f"Expected a dict as the info, but found {info!r:.80}.")
        parts, checker = self.specs.reward_parts, self._space_checker
        reward = as_parts(reward, parts) if parts and np.size(reward) != 1 else as_reward(reward)
        violation = (
            checker.violation(state, "the terminal state" if done else "the state") if checker else None
        )
        return TimeStep(copy_of(state), reward, bool(done), violation=violation, info=dict(info or {}))

    def _with_mask(self, result: TimeStep) -> TimeStep:
        """``result`` with its mask, and with a summary in place of its info."""
        self.activity = masks.METHOD
        # Each of several agents has its own mask, in its state or its info.
        mask = None if self.specs.agents else mask_from_method(self._task)
        if mask is None:
            mask = masks.mask_in(result.state, result.info)
        return result._replace(mask=mask, info=summary_of(result.info))


class AgentsSubject(Subject):
    """A task with several agents. The pool's own ``AgentPacker`` joins their states, rewards and masks."""

    #: The agents' own latest states. These are checked, since packing converts their dtypes.
    _states: ByAgent

    def __init__(self, task: Any, global_generators: Generators) -> None:
        super().__init__(task, global_generators)
        packer = AgentPacker(task, global_state=False)
        step, reset = (
            partial(self._watched, "step", task.step),
            partial(self._watched, "reset", reset_task, task),
        )
        self._hooks = packer.around(replace(task.pool_hooks(), step=step, reset=reset))
        self._agents = agents = packer.agents
        self._checkers = {
            agent: SpaceChecker(space, None) for agent, space in task.observation_spaces.items()
        }
        self.specs = self.specs._replace(
            observation_space=agents.observations.space,
            action_space=agents.actions.space,
            reward_parts=len(agents.names),
            agents=agents,
        )

    def _reset(self, seed: int | None, options: Options) -> TimeStep:
        return self._unpacked(self._hooks.reset(seed, options), self._task.reset_info)

    def _step(self, action: Any) -> TimeStep:
        packed, rewards, done, info = self._hooks.step(action)
        return self._unpacked(packed, info)._replace(reward=rewards, done=done)

    def _watched(self, method: str, *call: Any) -> Any:
        result = self._watcher.call(method, *call)
        self._states = result if method == "reset" else result[0]
        return result

    def _unpacked(self, packed: Any, info: Info) -> TimeStep:
        violations = (
            self._checkers[agent].violation(state, f"the state of {agent!r}")
            for agent, state in self._states.items()
        )
        roles = Roles(has(packed[FLAGS], ACTING), has(packed[FLAGS], PRESENT))
        state = copy_of(self._agents.states_in(packed))
        return TimeStep(state, roles=roles, violation=next(filter(None, violations), None), info=info)


def _global_generators() -> Generators:
    states = generators.global_states()
    return {"np.random": pickle.dumps(states["numpy"]), "random": pickle.dumps(states["random"])}
