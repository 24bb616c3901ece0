"""Rollouts as a Minari dataset, for offline learning."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from deeprl_tasks.adapters.gymnasium import to_gymnasium
from deeprl_tasks.common.extras import require
from deeprl_tasks.common.tensors import to_numpy
from deeprl_tasks.monitor.writer import safe_name
from deeprl_tasks.pool.caller.rollout.result import Rollout
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.tasks.registry import make
from deeprl_tasks.tasks.state.options import same


def to_minari(
    rollouts: Rollout | Iterable[Rollout],
    dataset_id: str,
    env: str | gymnasium.Env[Any, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    **metadata: Any,
) -> Any:
    """Write consecutive ``rollouts`` of one pool as a new local dataset, and return its ``MinariDataset``.

    ``env`` is what the dataset recovers: a name for ``make``, with its ``options``, or a Gymnasium env. By
    default it is the name that the pool was given. ``metadata`` goes to Minari's
    ``create_dataset_from_buffers``. An episode that the rollouts leave unfinished is stored as truncated.
    """
    minari = require("minari", "minari")
    remaining = iter([rollouts] if isinstance(rollouts, Rollout) else rollouts)
    if not isinstance(first := next(remaining, None), Rollout) or first.acting is not None:
        raise TypeError(f"Expected one or more rollouts of tasks with one agent, but found {first!r:.80}.")
    with ExitStack() as afterwards:
        if not isinstance(env, gymnasium.Env):
            if not isinstance(name := env or first.made_from, str):
                raise TypeError(
                    "Expected a name or a Gymnasium env as `env`. It can be left out only if the pool was "
                    f"given one name and is not normalised, but is {env!r}."
                )
            env = afterwards.enter_context(make_env(name, dict(options or {})))
        episodes = _Episodes(env, first)
        # Minari's default, JPEG, would change the pixels.
        dataset = minari.create_dataset_from_buffers(
            dataset_id, [], env, **{"jpeg_encoding": False} | metadata
        )
    for rollout in chain([first], remaining):
        dataset.update_dataset_from_buffer([*episodes.add(rollout)])
    dataset.update_dataset_from_buffer([each for task in [*episodes.steps] for each in episodes.end(task)])
    return dataset


def make_env(name: str, options: dict[str, Any], render_mode: str | None = None) -> gymnasium.Env[Any, Any]:
    """The task as a Gymnasium env with a spec. Datasets name this function, so it must stay where it is."""
    env: gymnasium.Env[Any, Any] = to_gymnasium(make(name, **options), render_mode=render_mode)
    # Gymnasium's own spec lets people recover the env without this library.
    if env.spec is None or any(wrapper.kwargs is None for wrapper in env.spec.additional_wrappers):
        env.spec = EnvSpec(safe_name(name), f"{__name__}:make_env", kwargs={"name": name, "options": options})
    return env


class _Episodes:
    """Cuts rollouts into Minari's episodes. States and actions are kept as lists of their leaves."""

    def __init__(self, env: gymnasium.Env[Any, Any], first: Rollout) -> None:
        self._states, self._actions = Layout(env.observation_space), Layout(env.action_space)
        #: For each task, the states of its episode so far, and each step's action and reward.
        self.steps: dict[int, tuple[list[Any], list[Any], list[Any]]] = {}
        for layout, batch, what in (
            (self._states, first.states, "states"),
            (self._actions, first.actions, "actions"),
        ):
            for leaf, part in zip(layout.leaves, layout.split(to_numpy(batch), what), strict=True):
                if not leaf.loose and part.shape[2:] != leaf.shape:
                    raise ValueError(
                        f"The env's {what}{leaf.path} have the shape {leaf.shape}, but those of the rollouts "
                        f"have {part.shape[2:]}. Give the env that the pool played."
                    )

    def add(self, rollout: Rollout) -> Iterator[Any]:
        """Yield the episodes that end in ``rollout``."""
        before, after = (
            self._states.split(to_numpy(each), "states") for each in (rollout.states, rollout.successors)
        )
        actions = self._actions.split(to_numpy(rollout.actions), "actions")
        paid, dones, truncated, restarted = map(
            to_numpy, (rollout.rewards, rollout.dones, rollout.truncated, rollout.restarted)
        )
        for step, task in np.ndindex(dones.shape):
            if task not in self.steps or not step:
                state = _row(before, step, task)
                if task in self.steps and not same(state, self.steps[task][0][-1]):  # it was reset or loaded
                    yield from self.end(task)
                self.steps.setdefault(task, ([state], [], []))
            if not restarted[step, task]:  # there the action was lost with the task
                values = _row(after, step, task), _row(actions, step, task), paid[step, task].copy()
                for column, value in zip(self.steps[task], values, strict=True):
                    column.append(value)
            if dones[step, task]:
                yield from self.end(task, terminated=not truncated[step, task])

    def end(self, task: int, terminated: bool = False) -> Iterator[Any]:
        states, actions, rewards = self.steps.pop(task)
        if rewards:
            last = np.arange(len(rewards)) == len(rewards) - 1
            yield require("minari.data_collector", "minari").EpisodeBuffer(
                observations=_joined(self._states, states),
                actions=_joined(self._actions, actions),
                rewards=np.array(rewards),
                terminations=last & terminated,
                truncations=last & (not terminated),
                infos={},
            )


def _row(leaves: list[Any], step: int, task: int) -> list[Any]:
    """Copies, since a collector may use its arrays again."""
    return [part[step][task] if isinstance(part, tuple) else part[step, task].copy() for part in leaves]


def _joined(layout: Layout, rows: list[list[Any]]) -> Any:
    columns = zip(layout.leaves, zip(*rows, strict=True), strict=True)
    return layout.join(
        [list(column) if leaf.loose else np.array(column, leaf.dtype) for leaf, column in columns]
    )
