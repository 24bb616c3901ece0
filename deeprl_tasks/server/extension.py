"""The extension: what dm_env_rpc lacks, as MessagePack maps such as ``{"call": "render"}``."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from deeprl_tasks.server.responses import Refusal, serialised_response
from deeprl_tasks.server.served import ServedTask
from deeprl_tasks.tasks.rpc import values
from deeprl_tasks.tasks.rpc.protocol import codes, wrapped
from deeprl_tasks.tasks.rpc.spaces import described


class ExtensionHandler:
    """Answers the extension's calls to one world."""

    def __init__(self, served: ServedTask) -> None:
        self._served, self._task = served, served.task
        self._encode = values.encoder()
        self._calls: dict[str, Callable[..., Any]] = {
            "list": lambda: served.offers,
            "describe": self._describe,
            "reset": self._reset,
            "step": self._step,
            "goal": served.goal,
            "sample_action": served.task.sample_action,
            "render": lambda: served.task.render(),
            "results": self._results,
            "record": served.videos.record,
            "stop_recording": served.videos.stop,
            "videos": served.videos.finished,
            "read_video": served.videos.read,
            "delete_video": served.videos.delete,
        }

    def answer(self, payload: bytes) -> bytes:
        arguments = values.decode(payload)
        name = arguments.pop("call", None) if type(arguments) is dict else None
        if type(name) is not str or name not in self._calls:
            expected = f"a map whose 'call' is one of {', '.join(self._calls)}"
            raise Refusal(codes.UNIMPLEMENTED, f"Expected {expected}, but found the call {name!r:.80}.")
        return serialised_response(extension=wrapped(self._encode(self._calls[name](**arguments))))

    def _describe(self) -> dict[str, Any]:
        served, task = self._served, self._task
        return {
            "name": task.name,
            "class": served.family_class,
            "observation_space": described(served.observation_space),
            "action_space": described(served.action_space),
            "state_dim": task.state_dim,
            "action_dim": task.action_dim,
            "max_steps": task.max_steps,
            "max_message_bytes": served.message_bytes,
        }

    def _reset(self, seed: Any = None, options: Any = None, new_game: Any = False) -> list[Any]:
        self._served.check_reset(seed, options)
        if new_game:
            self._task.abandon_game()
        self._served.reset(seed, options)
        return [self._served.state, self._task.reset_info]

    def _step(self, action: Any) -> list[Any]:
        """Unlike the protocol's step, this takes unclipped floats of any precision, as a local task does."""
        if self._served.state is None:
            raise Refusal(codes.FAILED_PRECONDITION, "No episode is under way. Call reset() before step().")
        space = self._served.action_space
        if not _has_form(space, action):
            raise ValueError(f"Expected an action in {space}, but found {action!r:.200}.")
        state, reward, done, info = self._served.step(action)
        return [state, float(reward), bool(done), info, bool(done) and self._task.game_continues]

    def _results(self) -> dict[str, Any]:
        results = self._task.episode_results()
        columns = {name: getattr(results, name).tolist() for name in ("returns", "lengths", "times")}
        return {**columns, "average_return": results.mean_return}


def _has_form(space: Any, action: Any) -> bool:
    """Whether an env can expect such an action. Only floats may be out of bounds."""
    if type(action) is int and type(space) is spaces.Discrete:
        return 0 <= action - int(space.start) < int(space.n)
    if isinstance(space, spaces.Dict):
        return (
            isinstance(action, Mapping)
            and action.keys() == space.spaces.keys()
            and all(_has_form(space[key], part) for key, part in action.items())
        )
    if isinstance(space, spaces.Tuple):
        same_length = isinstance(action, tuple | list | np.ndarray) and len(action) == len(space)
        return same_length and all(map(_has_form, space, action))
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        array = np.asarray(action)
        fits = array.shape == space.shape or (array.size == 1 and space.shape in ((), (1,)))
        if not fits or array.dtype.kind not in "biuf":
            return False
        if isinstance(space, spaces.Box):
            return True
        return bool((array % 1 == 0).all()) and array.astype(space.dtype).reshape(space.shape) in space
    return space is None or action in space
