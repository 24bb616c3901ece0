"""A pool as a ``gymnasium.vector.VectorEnv``."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from deeprl_tasks.adapters.gymnasium.arguments import masked_rows, seeds_from
from deeprl_tasks.adapters.gymnasium.infos import GAME, batched, drop_episode
from deeprl_tasks.adapters.inspection import (
    action_space_of,
    attribute_errors,
    observation_space_of,
    traits_of,
)
from deeprl_tasks.errors import NotReady
from deeprl_tasks.monitor.recorder import reported_episode
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.pool.protocol.actions import ActionChecker, take
from deeprl_tasks.pool.protocol.batches import with_rows
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.tasks.base import TRUNCATED, Info
from deeprl_tasks.tasks.gym.spaces import Space, copy_of

_Flags: TypeAlias = NDArray[np.bool_]
_RowInfos: TypeAlias = list[tuple[int, Info]]
VectorStep: TypeAlias = tuple[Any, NDArray[np.float64], _Flags, _Flags, Info]


class PoolVectorEnv(VectorEnv[Any, Any, Any]):
    """The pool ``tasks`` as a ``VectorEnv``. It sets the pool's ``autoreset``, and closes it in ``close``.

    It keeps nothing about the episodes under way, so it goes on exactly from a snapshot of the pool.
    """

    def __init__(
        self, tasks: ParallelizedTask, autoreset_mode: AutoresetMode, render_mode: str | None
    ) -> None:
        self.tasks, self.autoreset_mode = tasks, autoreset_mode
        self._read_traits()
        first = self._traits[0].rendering(render_mode)
        self.metadata = {**first.metadata, "autoreset_mode": autoreset_mode}
        self.render_mode = first.render_mode
        action_space = action_space_of(tasks)
        self._set_spaces(observation_space_of(tasks), action_space, len(tasks))
        self._reward_shape: tuple[int, ...] = (tasks.reward_parts,) if tasks.reward_parts else ()
        self._layout = Layout(self.single_observation_space)
        self._checked = ActionChecker(self.single_action_space)
        self._several_games = len(set(tasks.names)) > 1
        tasks.autoreset = autoreset_mode is AutoresetMode.SAME_STEP

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[Any, ...]:  # type: ignore[override]
        """A copy of each env's generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[Any, ...]:  # type: ignore[override]
        """Each env's seed."""
        return self.get_attr("np_random_seed")

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Info]:
        """An int ``seed`` gives task ``i`` the seed ``seed + i``. ``options`` are for this reset alone."""
        seeds = seeds_from(seed, self.num_envs)
        options = dict(options or {})  # a copy, since wrappers read reset_mask from the original later
        partial = "reset_mask" in options
        rows = (
            masked_rows(options.pop("reset_mask"), self.num_envs) if partial else list(range(self.num_envs))
        )
        states = self._reset_tasks(rows, seeds, options, new_game=not partial)
        return states, batched(self._reset_infos(rows), self.num_envs)

    def step(self, actions: Any) -> VectorStep:
        states, rewards, dones, infos = self._step_tasks(actions)
        terminated, truncated = dones.copy(), np.zeros(self.num_envs, bool)
        for row, info in infos:
            if dones[row]:
                terminated[row], truncated[row] = self._end(row, info)
        return states, rewards, terminated, truncated, batched(infos, self.num_envs) if infos else {}

    def render(self) -> tuple[Any, ...]:
        return tuple(self.tasks.render())

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each task or its env; an attribute that is no method is read."""
        with attribute_errors():
            return tuple(self.tasks.call(name, *args, **kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """The same as ``call``, as it is in Gymnasium."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or a tuple has one value for each task; anything else is for all."""
        if not isinstance(values, list | tuple):
            self.tasks.set_attr(name, values)
        elif len(values) != len(self.tasks):
            raise ValueError(f"Expected {len(self.tasks)} values, one per task, but found {len(values)}.")
        else:
            for row, value in enumerate(values):
                self.tasks.set_attr(name, value, row)
        self._read_traits()

    def close_extras(self, **kwargs: Any) -> None:
        self.tasks.close()

    def __del__(self) -> None:
        """Do nothing. Gymnasium 1.2 would close the pool here, though the caller may still use it."""

    def _set_spaces(self, observation_space: Space, action_space: Space, count: int) -> None:
        self.num_envs = count
        self.single_observation_space, self.single_action_space = observation_space, action_space
        self.observation_space = batch_space(observation_space, count)
        self.action_space = batch_space(action_space, count)

    def _read_traits(self) -> None:
        self._traits, self._restores = self.tasks.apply(traits_of), self.tasks.restores

    def _reset_tasks(
        self, tasks: list[int], seeds: Sequence[int | None], options: dict[str, Any], new_game: bool
    ) -> Any:
        """Reset these tasks, and return the states of all."""
        everyone = len(tasks) == len(self.tasks)
        before = None if everyone else self.tasks.latest_states()
        if before is None and not everyone:
            raise NotReady(
                "A reset with a reset_mask keeps the other tasks' states. Reset all of them first."
            )
        if not tasks:
            return before
        states = self.tasks.reset(
            tasks, seed=[seeds[task] for task in tasks], options=options or None, new_game=new_game
        )
        if options:
            self.tasks.set_options(None, tasks)
        return copy_of(states) if everyone else with_rows(self._layout, before, tasks, states)

    def _step_tasks(self, actions: Any) -> tuple[Any, Any, _Flags, _RowInfos]:
        """The pool's results, with only the infos that are not empty."""
        if self._restores != self.tasks.restores:
            self._read_traits()
        if self.autoreset_mode is AutoresetMode.NEXT_STEP and (finished := self.tasks.finished):
            return self._step_and_reset(actions, finished)
        states, rewards, dones, infos = self.tasks.step(actions)
        self._reward_shape = rewards.shape[1:]  # only a step shows whether a wrapper scalarises them
        return copy_of(states), rewards.copy(), dones, [each for each in enumerate(infos) if each[1]]

    def _step_and_reset(self, actions: Any, finished: list[int]) -> tuple[Any, Any, _Flags, _RowInfos]:
        """Reset the finished tasks, which drop their actions, while the others step."""
        states, count = self.tasks.latest_states(), len(self.tasks)
        playing = sorted(set(range(count)).difference(finished))
        if not (isinstance(actions, np.ndarray) and actions.shape[:1] == (count,)):
            actions = self._checked(actions, count)
        rewards, dones = np.zeros((count, *self._reward_shape)), np.zeros(count, bool)
        if playing:
            self.tasks.send(take(actions, playing), playing)
        states = with_rows(self._layout, states, finished, self.tasks.reset(finished, new_game=False))
        infos = self._reset_infos(finished)
        if playing:
            _, (moved, given, dones[playing], listed) = self.tasks.recv()
            rewards = np.zeros((count, *given.shape[1:]))
            rewards[playing] = given
            states = with_rows(self._layout, states, playing, moved)
            infos += [pair for pair in zip(playing, listed, strict=True) if pair[1]]
        return states, rewards, dones, infos

    def _end(self, row: int, info: Info) -> tuple[bool, bool]:
        """Make a finished task's info Gymnasium's, and say if it terminated and if it was truncated."""
        traits = self._traits[row]
        cut_short, last_state = info.pop(TRUNCATED), info.pop("terminal_observation")
        episode = reported_episode(info)
        truncated = cut_short or (episode is not None and episode[1] == traits.time_limit)
        drop_episode(info, traits)
        if self._several_games and info.get("game") == self.tasks.names[row]:
            del info["game"]
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            reset_info, last_info = drop_episode(info.pop("reset_info"), traits), dict(info)
            if GAME in reset_info:  # the game ended in the reset after a lost life, and must count once
                last_info.pop(GAME, None)
            info.clear()
            info.update(reset_info, final_obs=last_state, final_info=last_info)
        return not cut_short, truncated

    def _reset_infos(self, rows: list[int]) -> _RowInfos:
        infos = self.tasks.reset_infos
        return [(row, drop_episode(infos[row], self._traits[row])) for row in rows]
