"""The wrappers that ``BaseTask.set_monitor`` puts around an env. Each keeps the env's own interface."""

from collections.abc import Sequence
from typing import Any

import gymnasium

from deeprl_tasks.monitor.recorder import EpisodeRecorder


class _Recording:
    """Passes an env's rewards and the ends of its episodes to ``recorder``."""

    def __init__(self, env: Any, recorder: EpisodeRecorder, lives: Sequence[Any] = ()) -> None:
        self.env = env
        self.recorder = recorder
        # Episodic-life wrappers inside this one, whose `done` may be only a lost life.
        self._lives = lives
        #: True from an episode's end to the next reset, so that steps past the end log no second row.
        self.finished = False

    def reset(self, **kwargs: Any) -> Any:
        if not (self._lives and self._game_continues()):
            self.recorder.begin()
        self.finished = False
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        return self.record(self.env.step(action))

    def record(self, result: Any) -> Any:
        """Count a step's result, and return it. The info of an episode's last step gains ``episode``."""
        self.recorder.add(result[1])
        # The flags come last but for the info: one of four values, and two of five or six.
        if (result[-2] or (len(result) > 4 and result[-3])) and not (
            self.finished or (self._lives and self._game_continues())
        ):
            self.finished = True
            return (*result[:-1], self.recorder.finish(result[-1] or {}))
        return result

    def _game_continues(self) -> bool:
        return any(not layer.was_real_done for layer in self._lives)


class Monitor(_Recording, gymnasium.Wrapper[Any, Any, Any, Any]):
    """Records the episodes of a Gymnasium env."""

    def __init__(
        self, env: gymnasium.Env[Any, Any], recorder: EpisodeRecorder, lives: Sequence[Any] = ()
    ) -> None:
        gymnasium.Wrapper.__init__(self, env)
        _Recording.__init__(self, env, recorder, lives)


class OldGymMonitor(_Recording):
    """Records the episodes of any other env, and forwards attributes as old Gym's wrappers do."""

    def __getattr__(self, name: str) -> Any:
        if name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)


def monitored(env: Any, recorder: EpisodeRecorder, lives: Sequence[Any]) -> Any:
    return (Monitor if isinstance(env, gymnasium.Env) else OldGymMonitor)(env, recorder, lives)
