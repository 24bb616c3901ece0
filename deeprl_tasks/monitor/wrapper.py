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

    def reset(self, **kwargs: Any) -> Any:
        self.recorder.count_reset(self._game_continues())
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        return self.record(self.env.step(action))

    def record(self, result: Any) -> Any:
        """Count a step's result, and return it. The info of an episode's last step gains ``episode``."""
        # The flags come last but for the info: one of four values, and two of five or six.
        done = result[-2] or (len(result) > 4 and result[-3])
        info = self.recorder.count_step(result[1], done and not self._game_continues(), result[-1])
        return result if info is result[-1] else (*result[:-1], info)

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
