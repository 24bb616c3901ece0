"""The normalisers of one task or pool, for its states, its goals and its rewards."""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from deeprl_tasks.common.notices import notice
from deeprl_tasks.normalizers import transform
from deeprl_tasks.normalizers.base import GLOBAL_PATH, Normalizer
from deeprl_tasks.normalizers.returns import ReturnNormalizer
from deeprl_tasks.normalizers.rewards import Rewards
from deeprl_tasks.normalizers.running import RunningStatsNormalizer
from deeprl_tasks.normalizers.transform import Bound, Choice, Present, bind, checked_choice, normalizers_in
from deeprl_tasks.pool.protocol.agents.spaces import JoinedSpace
from deeprl_tasks.pool.protocol.layout import space_like
from deeprl_tasks.pool.protocol.rollout.memory import map_memory
from deeprl_tasks.tasks.gym.spaces import Space, dims_of, gymnasium_space


class Normalization:
    """Applies the chosen normalisers to ``count`` tasks. ``states`` works once ``fit`` has the space.

    If a task has several ``agents``, these are their observation spaces. If not, a reward may have ``parts``.
    Agents along an axis share their statistics, and agents in a dict each have their own.
    """

    def __init__(
        self,
        states: Choice,
        goals: Choice,
        rewards: Choice,
        count: int,
        parts: int,
        agents: Mapping[Any, Space] | None = None,
        global_states: Choice = None,
    ) -> None:
        self._states, self._goals = checked_choice("states", states), checked_choice("goals", goals)
        self._globals = None if global_states is None else checked_choice("global_states", global_states)
        rewards = checked_choice("rewards", rewards)
        _check_uses(groups := [normalizers_in(choice) for choice in (self._states, self._goals, rewards)])
        self.changes_states, self.changes_goals, self.changes_rewards = map(bool, groups)
        of_states = groups[0] + groups[1]
        others = [each for each in normalizers_in(self._globals or []) if each not in of_states]
        self._for_states, self._normalizers = of_states + others, of_states + groups[2] + others
        self._held: list[Normalizer] = []
        #: The space of the normalised states.
        self.space: Space | None = None
        #: For global states, once `fit_globals` has their space.
        self.globals: Bound | None = None
        #: For each agent's own states, if there are several agents.
        self.agents: dict[Any, Bound] = {}
        # For all states, unless each agent has its own; and for a `goal` attribute.
        self._shared: Bound | None = None
        self._goal: Bound | None = None
        self._goal_space: Space | None = None
        with self.frozen():
            if agents:
                self._fit_agents(JoinedSpace(agents))
            self.rewards = (
                Rewards(rewards, (count, len(agents)), 0) if agents else Rewards(rewards, (count,), parts)
            )

    def fit(self, space: Space | None) -> None:
        """Bind the normalisers to ``space``, unless they are bound or it is not known yet."""
        if self.space is None and space is not None:
            with self.frozen():
                self._shared = transform.bind_states(space, self._states, goals=self._goals)
            self.space = self._shared.space
            self._goal_space = space.get(transform.DESIRED_GOAL) if isinstance(space, spaces.Dict) else None

    def _fit_agents(self, raw: JoinedSpace) -> None:
        bind_own = partial(transform.bind_states, goals=self._goals)
        if raw.has_axis:
            self._shared = bind_own(raw.layouts[0].space, self._states)
            self.agents = dict.fromkeys(raw.agents, self._shared)
        else:
            self.agents = transform.bind_parts(
                raw.space, transform.by_key(raw.space, self._states), "", bind_own
            )
        own = {agent: bound.space for agent, bound in self.agents.items()}
        self.space = JoinedSpace(own).space if raw.has_axis else spaces.Dict([*own.items()])

    def fit_globals(self, space: Space | None) -> None:
        """Without a choice of their own, global states get that of the agents' states."""
        if space is None:
            return
        choice = self._states if self._globals is None else self._globals
        try:
            with self.frozen():
                self.globals = bind(space, choice, GLOBAL_PATH)
        except (ValueError, TypeError, IndexError) as error:
            if self._globals is not None:
                raise
            notice(
                f"Global states stay raw. {error} Give them normalisers with global_states=, or [] for none."
            )
            self.globals = bind(space, [])

    def learn_globals(self, states: Any, rows: Any) -> None:
        if self.globals:
            self.globals(map_memory(lambda part: part[rows] if np.ndim(part) else part, states))

    def states(self, states: Any, present: Present = None) -> Any:
        """Map states with any axes in front. With several agents, ``present`` says which have one."""
        if not self._for_states:
            return states
        if self._shared:
            return self._shared(states, present)
        return {
            agent: bound(states[agent], None if present is None else present[..., index])
            for index, (agent, bound) in enumerate(self.agents.items())
        }

    @property
    def learns_from_states(self) -> bool:
        return any(not each.read_only and each.state_dict() for each in self._for_states)

    def dims(self, raw_dims: Any) -> Any:
        """The ``state_dim`` to report."""
        changed = self.changes_states or (self.changes_goals and self._goal_space is not None)
        return dims_of(self.space) if changed else raw_dims

    def goal(self, goal: Any, declared_space: Callable[[], Any]) -> Any:
        """A task's ``goal`` attribute, normalised. ``declared_space`` gives its ``goal_space``, or None."""
        if goal is None or not self.changes_goals:
            return goal
        if self._goal is None:
            # Later goals may have fractions, even if the first has none.
            is_whole = not isinstance(goal, Mapping) and np.asarray(goal).dtype.kind in "biu"
            widest = space_like(np.asarray(goal, np.float64) if is_whole else goal)
            known = (self._goal_space, gymnasium_space(declared_space()), widest)
            with self.frozen():
                self._goal = bind(next(space for space in known if space is not None), self._goals)
        # If goals are part of the states, they were learnt from with those and must not count twice.
        with nullcontext() if self._goal_space is None else self.frozen():
            return self._goal(goal)

    def frozen(self) -> AbstractContextManager[None]:
        """Within this block nothing is learnt."""
        return transform.frozen(self._normalizers)

    def statistics(self) -> list[dict[str, Any]]:
        """A copy of what the normalisers of states and goals have learnt, for ``as_of``."""
        learnt = [each.state_dict() for each in self._for_states]
        return pickle.loads(pickle.dumps(learnt))  # type: ignore[no-any-return]  # faster than deepcopy

    @contextmanager
    def as_of(self, statistics: Sequence[dict[str, Any]] | None) -> Iterator[None]:
        """Like ``frozen``, and states are mapped with earlier ``statistics``, if there are any."""
        present = self.statistics() if statistics else ()
        try:
            for each, its in zip(self._for_states, statistics or (), strict=False):
                each.load_state_dict(its)
            with self.frozen():
                yield
        finally:
            for each, its in zip(self._for_states, present, strict=False):
                each.load_state_dict(its)

    def hold(self, held: bool) -> None:
        """Like ``frozen``, from a call with True to one with False."""
        for each in self._held:
            each.unset_read_only()
        self._held = [each for each in self._normalizers if held and not each.read_only]
        for each in self._held:
            each.set_read_only()

    def get_state(self) -> list[dict[str, Any]]:
        """Each normaliser's state, and then the discounted returns that some of them need."""
        return [each.state_dict() for each in self._normalizers] + self.rewards.get_state()

    def set_state(self, state: Sequence[dict[str, Any]]) -> None:
        count = len(self._normalizers)
        if len(state) != (expected := count + len(self.rewards.get_state())):
            if any(state) or any(self.get_state()):
                raise ValueError(f"Expected {expected} states of normalisers, but found {len(state)}.")
            return
        for each, its in zip(self._normalizers, state[:count], strict=True):
            each.load_state_dict(its)
        self.rewards.set_state(state[count:])


def _check_uses(groups: list[list[Any]]) -> None:
    """``groups`` are the normalisers for states, for goals and for rewards."""
    if any(isinstance(each, ReturnNormalizer) for group in groups[:2] for each in group):
        raise ValueError("A ReturnNormalizer is for rewards. Pass it as rewards=.")
    uses = [id(each) for group in groups for each in set(group) if isinstance(each, RunningStatsNormalizer)]
    if len(set(uses)) < len(uses):
        raise ValueError("States, goals and rewards each need a RunningStatsNormalizer of their own.")
