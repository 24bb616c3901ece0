"""A pool, seen through normalisers that run in the caller's process on whole batches."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from deeprl_tasks.common.notices import logger
from deeprl_tasks.errors import SnapshotError, TaskError
from deeprl_tasks.normalizers.normalization import Normalization
from deeprl_tasks.normalizers.rewards import ALL, rewarded_agents
from deeprl_tasks.normalizers.rollouts import normalized_policy, normalized_rollout
from deeprl_tasks.pool.caller.rollout.collector import Collector
from deeprl_tasks.pool.caller.rollout.result import Rollout
from deeprl_tasks.pool.caller.scheduler import StepResult
from deeprl_tasks.pool.caller.snapshots import files
from deeprl_tasks.pool.parallelized import Ids, ParallelizedTask, Seed
from deeprl_tasks.pool.protocol.agents.layout import AGENTS
from deeprl_tasks.pool.protocol.infos import Infos, View
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.pool.protocol.rollout.policies import Policy
from deeprl_tasks.tasks.base import Options

_LAST, _LAST_GLOBAL = "terminal_observation", "terminal_global_state"


class NormalizedPool(ParallelizedTask):
    """A second view of ``pool``, which has the raw states and rewards. Closing either closes both.

    It overrides each method that hands out states or rewards. The others work on ``pool``'s own attributes.
    """

    def __init__(self, pool: ParallelizedTask, normalization: Normalization) -> None:
        self.pool, self._normalization = pool, normalization
        self.video_series = pool.video_series
        self._fitted()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("pool"), name)

    @property
    def observation_space(self) -> Any:
        """Of one task's normalised states."""
        return self._fitted().space

    @property
    def observation_spaces(self) -> Any:
        """Of each agent's normalised states."""
        return {agent: bound.space for agent, bound in self._normalization.agents.items()} or None

    @property
    def global_states(self) -> Any:
        """Normalised as the agents' states are."""
        bound, raw = self._fitted().globals, self.pool.global_states
        with self._normalization.frozen():
            return bound(raw) if bound and raw is not None else raw

    @property
    def global_state_space(self) -> Any:
        """Of one normalised global state."""
        return (bound := self._fitted().globals) and bound.space

    @property
    def state_dim(self) -> Any:
        """Of one task's normalised states."""
        return self._fitted().dims(self.pool.state_dim)

    @contextmanager
    def evaluating(self, seed: Seed = None) -> Iterator[list[int]]:
        """Meanwhile the normalisers learn nothing, and the tasks' discounted returns wait."""
        returns = self._normalization.rewards.get_state()
        try:
            with self._normalization.frozen(), self.pool.evaluating(seed) as seeds:
                yield seeds
        finally:
            self._normalization.rewards.set_state(returns)

    def latest_states(self) -> Any:
        return self._without_learning(self.pool.latest_states())

    def start_reset(
        self,
        i: Ids = None,
        *,
        seed: Seed = None,
        options: Options | Sequence[Options] = None,
        new_game: bool = True,
    ) -> Callable[[], Any]:
        wait = self.pool.start_reset(i, seed=seed, options=options, new_game=new_game)

        def finish() -> Any:
            states = wait()
            self._normalization.rewards.begin(self._rows(i))
            self._fitted().learn_globals(self.pool.global_states, self._rows(i))
            # An int gives one task's state, without the axis of tasks.
            rows = i if isinstance(i, int | np.integer) else self._rows(i)
            return self._fitted().states(states, self._present(rows))

        return finish

    def step(self, actions: Any, ids: Ids = None) -> StepResult:
        return self._normalized(self.pool.step(actions, ids), ids)

    def recv(self, min_ready: int | None = None, **limits: Any) -> tuple[NDArray[np.intp], StepResult]:
        ids, result = self.pool.recv(min_ready, **limits)
        return ids, self._normalized(result, ids)

    def collect(
        self, policy: Policy, steps: int, *, ahead: int = 1, info_keys: Collection[str] = ()
    ) -> Collector:
        """A rollout's states are normalised as its policy saw them, and are learnt from at its delivery."""

        def prepare(policy: Policy) -> tuple[Policy, Any]:
            # With rollouts ahead, the statistics will have moved on when this one is delivered.
            return normalized_policy(policy, self._fitted()), self._fitted().statistics() if ahead else None

        def deliver(raw: Rollout, statistics: Any) -> Rollout:
            return normalized_rollout(raw, statistics, self._fitted(), Layout(self.pool.observation_space))

        return self.pool.collect(policy, steps, ahead=ahead, info_keys=info_keys).through(deliver, prepare)

    def get_attr(self, name: str, ids: Ids = None) -> list[Any]:
        """``goal`` is normalised; all else is as the tasks have it."""
        values = self.pool.get_attr(name, ids)
        if name != "goal":
            return values
        return [self._fitted().goal(goal, self._goal_space) for goal in values]

    def restore(self, saved: bytes | Sequence[bytes], ids: Ids = None, *, seed: Seed = None) -> Any:
        """The normalisers do not learn from the states, which they may have seen already."""
        states = self.pool.restore(saved, ids, seed=seed)
        self._normalization.rewards.begin(self._rows(ids))
        return self._without_learning(states, ids)

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the tasks and of what the normalisers have learnt."""
        snapshot = files.unseal(self.pool.state_dict(), "The snapshot")
        levels = [*snapshot.get("normalizers", ()), self._normalization.get_state()]
        return files.seal({**snapshot, "normalizers": levels})

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> Any:
        return self._load(files.unseal(state, "The state_dict"), strict)

    def load(self, path: str | os.PathLike[str], strict: bool = True) -> Any:
        return self._load(files.unseal(files.read(path), os.fspath(path)), strict)

    def __repr__(self) -> str:
        return f"<normalized {self.pool!r}>"

    def _load(self, snapshot: dict[str, Any], strict: bool) -> Any:
        *inner_levels, statistics = snapshot.get("normalizers") or [[]]
        normalization = self._normalization
        before = normalization.get_state()
        try:
            try:
                normalization.set_state(statistics)
            except ValueError as error:
                if strict:
                    raise SnapshotError(
                        f"The snapshot has other normalisers. {error} strict=False loads only the tasks."
                    ) from error
                logger.warning("The normalisers stay as they are. %s", error)
                normalization.set_state(before)
            states = self.pool.load_state_dict(files.seal({**snapshot, "normalizers": inner_levels}), strict)
        except BaseException:
            normalization.set_state(before)
            raise
        return self._without_learning(states)

    def _without_learning(self, states: Any, ids: Ids = None) -> Any:
        with self._normalization.frozen():
            return None if states is None else self._fitted().states(states, self._present(self._rows(ids)))

    def _fitted(self) -> Normalization:
        """A task that declares no space gives the pool one at its first reset."""
        if self._normalization.space is None:
            self._normalization.fit(self.pool.observation_space)
        if self._normalization.agents and not self._normalization.globals:
            self._normalization.fit_globals(self.pool.global_state_space)
        return self._normalization

    @cached_property
    def _view(self) -> View:
        return View(Layout(self.observation_space), {})

    def _rows(self, ids: Ids) -> Any:
        return ALL if ids is None else self._tasks(ids)

    def _present(self, rows: Any) -> Any:
        return self.pool.present[rows] if self._normalization.agents else None

    def _normalized(self, result: StepResult, ids: Ids) -> StepResult:
        raw, rewards, dones, infos = result
        normalization = self._fitted()
        # Checking the ids again takes time, so only those who need the rows do it.
        rows = self._rows(ids) if normalization.agents or normalization.changes_rewards else None
        # Who has ended, who has a state, and who has a reward: each task, or each of its agents.
        ends, shown, rewarded = dones, None, None
        if normalization.agents:
            normalization.learn_globals(self.pool.global_states, rows)
            ends, present = infos.array("terminated") | infos.array("truncated"), self._present(rows)
            shown = present if self.autoreset else present | ends & dones[:, None]
            rewarded = (rewarded_agents(present, ends, dones) & ~infos.began[:, None])[None]
        elif normalization.changes_rewards and self.autoreset_mode is AutoresetMode.NEXT_STEP:
            rewarded = ~infos.began[None]
        states = successors = normalization.states(raw, shown)
        if np.count_nonzero(ends):
            with normalization.frozen():
                if shown is not None and (left := ends & ~dones[:, None]).any():
                    successors = normalization.states(infos.states, present | left)  # `raw` has zeros there
                self._normalize_last_states(infos, ends)
        infos.states, infos.view = successors, self._view
        if normalization.changes_rewards:
            rewards = normalization.rewards(rewards[None], ends[None], rows, rewarded)[0]
        return states, rewards, dones, infos

    def _normalize_last_states(self, infos: Infos, ends: NDArray[np.bool_]) -> None:
        normalization = self._normalization
        for row, index in np.argwhere(ends) if normalization.agents else ():
            own = infos[row][AGENTS][self.agents[index]]
            own[_LAST] = normalization.agents[self.agents[index]](own[_LAST])
        for ending in infos.endings():
            info, ended = infos[ending.position], ends[ending.position] if normalization.agents else None
            ending.last_state = info[_LAST] = normalization.states(ending.last_state, ended)
            if normalization.globals:
                info[_LAST_GLOBAL] = normalization.globals(info[_LAST_GLOBAL])

    def _goal_space(self) -> Any:
        try:
            return self.pool.get_attr("goal_space", 0)[0]
        except TaskError as error:
            if not isinstance(error.__cause__, AttributeError):
                raise
            return None
