"""Plays a policy one step at a time. For an actor, it keeps the memory and puts together what is seen."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, Self, TypeAlias

import numpy as np

from deeprl_tasks.pool.protocol.rollout.actors import Actor, Seen
from deeprl_tasks.pool.protocol.rollout.memory import FirstMemory, Leaves
from deeprl_tasks.pool.protocol.rollout.policies import Policy, PolicyOutput, asker, check_policy, on_arrays
from deeprl_tasks.pool.protocol.rollout.torch_pickling import uncompiled
from deeprl_tasks.pool.protocol.rollout.trajectory import ActorStart, Carry
from deeprl_tasks.tasks.attributes import attributes_of
from deeprl_tasks.tasks.base import BaseTask, Info
from deeprl_tasks.tasks.gym import masks

#: Gives `mask_from_method` of each task.
MethodMasks: TypeAlias = Callable[[], Sequence[Any]]


class Driver:
    """Gets the actions of ``tasks`` from a policy's ``asker``. ``actor`` is None for a plain policy."""

    def __init__(
        self,
        ask: Callable[..., Any],
        tasks: Sequence[int],
        actor: ActorStart | None,
        method_masks: MethodMasks | None,
    ) -> None:
        self.ask, self._ids, self._method_masks = ask, np.array(tasks, np.int64), method_masks
        self.is_actor = actor is not None
        if actor is not None:
            self._first, self._carry = actor.first_memory, deepcopy(actor.carry)

    @classmethod
    def after_reset(
        cls,
        policy: Policy,
        observation_space: Any,
        action_space: Any,
        reset_infos: Sequence[Info],
        method_masks: MethodMasks | None = None,
        reward_shape: tuple[int, ...] = (),
    ) -> Self:
        """A driver with a memory of its own, for tasks that have just begun with these ``reset_infos``."""
        if isinstance(original := uncompiled(policy), Actor):
            policy = original
        check_policy(policy)
        count, actor = len(reset_infos), None
        if first := first_memory(policy, observation_space, action_space):
            infos = reset_infos if masks.mask_in(*reset_infos) is not None else None
            rewards = np.zeros((count, *reward_shape))
            actor = ActorStart(first, Carry.after(rewards, np.ones(count), infos, first.for_tasks(count)))
        return cls(asker(policy), range(count), actor, method_masks)

    @classmethod
    def for_pool(cls, policy: Policy, pool: Any, shown_spaces: tuple[Any, Any] | None = None) -> Self:
        """``after_reset`` for all tasks of a pool. A wrapper may show other spaces of states and actions."""
        method_masks = partial(pool.apply, mask_from_method)
        spaces = shown_spaces or (pool.observation_space, pool.action_space)
        shape = (pool.reward_parts,) if pool.reward_parts else ()
        return cls.after_reset(policy, *spaces, pool.reset_infos, method_masks, shape)

    def act(self, states: Any, acting: Any = None, present: Any = None) -> Any:
        """The policy's output for the states of all tasks: their actions, or a ``PolicyOutput``."""
        if not self.is_actor:
            output = self.ask(states)
            # Stable-Baselines3's `predict` also returns a memory, which most models leave None.
            return output[0] if type(output) is tuple and len(output) == 2 and output[1] is None else output
        starts, rewards, info_masks, memory = self._carry
        seen = Seen(
            states, starts.copy(), rewards.copy(), self._ids.copy(), self._mask(states), acting, present
        )
        result = self.ask(seen, self._first.nest(memory))
        if type(result) is not tuple or len(result) != 2:
            raise TypeError(
                f"Expected the actor's act() to return (actions, memory), but found {result!r:.80}. "
                "An actor without memory returns (actions, None)."
            )
        self._carry = Carry(starts, rewards, info_masks, self._first.split(result[1], len(starts)))
        return result[0]

    def actions(self, states: Any, acting: Any = None, present: Any = None) -> Any:
        """``act`` without the extras."""
        output = self.act(states, acting, present)
        return output.actions if isinstance(output, PolicyOutput) else output

    def observe(self, rewards: Any, dones: Any, infos: Sequence[Info] | None, ids: Any = None) -> None:
        """Take in the results of a step of the tasks ``ids``, or of all if None."""
        if not self.is_actor:
            return
        old = self._carry
        new = Carry.after(rewards, dones, None if old.masks is None else infos, old.memory)
        if ids is None:
            self._carry, begun = new, new.starts.nonzero()[0]
        else:
            if old.rewards.ndim != new.rewards.ndim:  # the first step has shown that the env is scalarised
                old = self._carry = old._replace(rewards=np.zeros(len(old.starts)))
            old.starts[ids], old.rewards[ids], begun = new.starts, new.rewards, np.asarray(ids)[new.starts]
            if old.masks and new.masks:
                for task, mask in zip(ids, new.masks, strict=True):
                    old.masks[task] = mask
        if len(begun):
            for leaf, first in zip(old.memory, self._first.leaves, strict=True):
                leaf[begun] = first

    @property
    def memory(self) -> Leaves:
        """A copy of the memory that the next ``act`` will get."""
        return [leaf.copy() for leaf in self._carry.memory] if self.is_actor else []

    def state_dict(self) -> dict[str, Any]:
        """All that the driver keeps, as plain data."""
        return deepcopy(self._carry._asdict()) if self.is_actor else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not state and not self.is_actor:
            return
        if not (state and self.is_actor and self._first.fits(state["memory"], self._ids.shape)):
            raise ValueError("The saved memory is not of this policy's form. Use the policy that saved it.")
        self._carry = Carry(*(deepcopy(state[field]) for field in Carry._fields))

    def _mask(self, states: Any) -> Any:
        if self._method_masks is not None:
            if (mask := _stacked(self._method_masks())) is not None:
                return mask
            self._method_masks = None  # the tasks have no such method
        if (mask := masks.mask_in(states)) is not None:
            return _as_bools(mask)
        if isinstance(states, Mapping):  # those of agents with different spaces
            found = {agent: masks.mask_in(part) for agent, part in states.items()}
            if any(mask is not None for mask in found.values()):
                return {agent: None if mask is None else _as_bools(mask) for agent, mask in found.items()}
        return self._carry.masks and _stacked(self._carry.masks)


def first_memory(policy: Policy, observation_space: Any, action_space: Any) -> FirstMemory | None:
    """None for a plain policy."""
    if not isinstance(policy, Actor):
        return None
    return FirstMemory(on_arrays(policy).start(observation_space, action_space))


def mask_from_method(task: BaseTask) -> Any:
    """What the task's ``action_masks()`` returns, or None if it has no such method."""
    try:
        method = attributes_of(task).get(masks.METHOD)
    except AttributeError:
        return None
    return method() if callable(method) else method


def _as_bools(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {key: _as_bools(part) for key, part in batch.items()}
    return tuple(map(_as_bools, batch)) if isinstance(batch, tuple) else np.array(batch, bool)


def _stacked(rows: Sequence[Any]) -> Any:
    """One mask per task as a batch, in which a task without one allows everything. None if all lack one."""
    first = next((row for row in rows if row is not None), None)
    if isinstance(first, Mapping):
        return {key: _stacked([row and row[key] for row in rows]) for key in first}
    if isinstance(first, tuple | list) and not all(map(np.isscalar, first)):
        return tuple(_stacked([row and row[part] for row in rows]) for part in range(len(first)))
    if first is None:
        return None
    return np.array([np.ones_like(first) if row is None else row for row in rows], bool)
