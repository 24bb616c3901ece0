"""A pool that hands out torch tensors."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, Self

import numpy as np

from deeprl_tasks.common.extras import require
from deeprl_tasks.pool.caller.rollout.collector import Collector
from deeprl_tasks.pool.caller.rollout.result import Rollout
from deeprl_tasks.pool.caller.scheduler import StepResult
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.pool.protocol.agents.layout import AGENTS
from deeprl_tasks.pool.protocol.infos import Infos, View
from deeprl_tasks.pool.protocol.rollout.memory import map_memory
from deeprl_tasks.pool.protocol.rollout.policies import Policy

torch: Any = require("torch", "torch")

#: The kinds of device that copy from pinned memory while the caller goes on.
_PINNING = ("cuda", "xpu")
_LAST_STATES = ("terminal_observation", "terminal_global_state")
#: The pool's attributes that are arrays, and its methods that return nothing else.
_ARRAYS = ("acting", "present", "global_states", "info_masks")
_METHODS = ("reset", "latest_states", "sample_actions", "restore", "clone", "load", "load_state_dict")


def to_torch(tasks: ParallelizedTask, device: Any = "cpu") -> "TorchPool":
    """A view of the pool whose states, rewards, dones and rollouts are tensors on ``device``.

    On the CPU they share the memory of the pool's arrays. For a GPU they go through pinned memory.
    """
    if not isinstance(tasks, ParallelizedTask):
        raise TypeError(
            f"Expected a ParallelizedTask, but found {tasks!r}. "
            "For one task, use ParallelizedTask(task_fn, 1, processes=0)."
        )
    try:
        found = torch.empty(0, device=torch.device(device)).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(
            f"Expected a device that torch can use, such as 'cpu', but found {device!r}: {reason}"
        ) from error
    return TorchPool(tasks, found)


class TorchPool:
    """What ``to_torch`` returns. It has the interface of ``pool``, and closing either closes both.

    It converts the arrays that the pool hands out, and passes all else on.
    """

    def __init__(self, pool: ParallelizedTask, device: Any) -> None:
        self.pool, self.device = pool, device
        self._on_cpu, self._pins = device.type == "cpu", device.type in _PINNING
        self._has_agents = pool.agents is not None

    def __getattr__(self, name: str) -> Any:
        found = getattr(vars(self).get("pool"), name)
        if name in _METHODS:
            return lambda *args, **kwargs: self._tensors(_called(found, args, kwargs))
        return self._tensors(found) if name in _ARRAYS else found

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(getattr(ParallelizedTask, name, None), property):
            setattr(self.pool, name, value)
        else:
            super().__setattr__(name, value)

    def start_reset(self, i: Any = None, **settings: Any) -> Callable[[], Any]:
        wait = self.pool.start_reset(_ids(i), **settings)
        return lambda: self._tensors(wait())

    def step(self, actions: Any, ids: Any = None) -> tuple[Any, Any, Any, Infos]:
        return self._step_result(self.pool.step(actions, _ids(ids)))

    def send(self, actions: Any, ids: Any = None) -> None:
        self.pool.send(actions, _ids(ids))

    def recv(self, min_ready: int | None = None, **limits: Any) -> tuple[Any, tuple[Any, Any, Any, Infos]]:
        """The ids stay a numpy array, which indexes tensors on any device and goes back to ``send``."""
        ids, result = self.pool.recv(min_ready, **limits)
        return ids, self._step_result(result)

    def rollout(self, policy: Policy, steps: int, info_keys: Collection[str] = ()) -> Rollout:
        return self._rollout(self.pool.rollout(policy, steps, info_keys))

    def collect(self, policy: Policy, steps: int, **settings: Any) -> Collector:
        return self.pool.collect(policy, steps, **settings).through(lambda rollout, _: self._rollout(rollout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.pool.__exit__(kind, error, traceback)

    def __len__(self) -> int:
        return len(self.pool)

    def __repr__(self) -> str:
        return f"<to_torch of {self.pool!r}, on {self.device}>"

    def _step_result(self, result: StepResult) -> tuple[Any, Any, Any, Infos]:
        states, rewards, dones, infos = result
        infos.view = View(infos.view.layout, infos.view.forms, self._tensors)
        with_last_states = infos[dones] if np.count_nonzero(dones) else []
        if self._has_agents:
            ended = infos.array("terminated") | infos.array("truncated")
            for row, index in zip(*ended.nonzero(), strict=True):
                with_last_states.append(infos[row][AGENTS][self.pool.agents[index]])
        for info in with_last_states:
            info |= {key: self._tensors(info[key]) for key in _LAST_STATES if key in info}
        return self._tensors(states), self._tensor(rewards), self._tensor(dones), infos

    def _rollout(self, rollout: Rollout) -> Rollout:
        names = [field.name for field in dataclasses.fields(rollout)]
        fields = {name: self._tensors(getattr(rollout, name)) for name in names if name != "episodes"}
        return dataclasses.replace(rollout, **fields)

    def _tensors(self, value: Any) -> Any:
        """``value`` with a tensor for each array of numbers, however it is nested."""
        return map_memory(self._if_numbers, value)

    def _if_numbers(self, value: Any) -> Any:
        is_numeric = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"
        return self._tensor(np.asarray(value)) if is_numeric else value

    def _tensor(self, array: Any) -> Any:
        # Torch takes neither of these, which a user's normaliser may give.
        usable = array.flags.writeable and min(array.strides, default=0) >= 0
        tensor = torch.from_numpy(array if usable else array.copy())
        if self._on_cpu:
            return tensor
        if self._pins:
            # Torch reuses its pinned blocks, each only once the copy from it has finished.
            return tensor.pin_memory().to(self.device, non_blocking=True)
        if self.device.type == "mps" and tensor.dtype == torch.float64:  # Apple's GPUs have no float64
            tensor = tensor.float()
        return tensor.to(self.device)


def _called(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return method(*map(_ids, args), **{name: _ids(value) for name, value in kwargs.items()})


def _ids(ids: Any) -> Any:
    """A tensor of indices or a mask, on any device, as the pool takes it."""
    return ids.tolist() if ids is not None and isinstance(ids, torch.Tensor) else ids
