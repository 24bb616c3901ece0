"""A task that a server runs."""

import math
import os
import weakref
from contextlib import closing
from typing import Any

from deeprl_tasks.common.arguments import seconds, whole_number
from deeprl_tasks.common.notices import notice
from deeprl_tasks.monitor.recorder import EpisodeRecorder
from deeprl_tasks.monitor.video import Episodes, Series
from deeprl_tasks.monitor.writer import LogDir, safe_name
from deeprl_tasks.tasks.base import BaseTask, Info, Options
from deeprl_tasks.tasks.gym.spaces import rebuilt
from deeprl_tasks.tasks.state.formats import saved_as

# A little more than a server's own limits, so that its fuller error comes first.
_TIMEOUT = 70.0
_START_TIMEOUT = 130.0


@saved_as("RemoteTask", arguments=["tls", "timeout", "start_timeout", "options"])
class RemoteTask(BaseTask):
    """The task ``name``, run by ``deeprl-tasks serve`` at ``address``. ``options`` go to ``make`` there.

    A server that has only one task needs no ``name``.
    ``tls`` is True to trust the usual authorities, or the path of a certificate to trust instead.
    ``timeout`` bounds each request, in seconds, and ``start_timeout`` the building of the task.
    """

    waits = True

    def __init__(
        self,
        address: str,
        name: str | None = None,
        log_dir: LogDir = None,
        *,
        seed: int | None = None,
        tls: bool | str | os.PathLike[str] = False,
        token: str | None = None,
        timeout: float | None = _TIMEOUT,
        start_timeout: float | None = _START_TIMEOUT,
        **options: Any,
    ) -> None:
        from deeprl_tasks.tasks.families.remote.client import Client

        super().__init__()
        if not isinstance(name, str | None):
            raise TypeError(f"Expected a task's name, such as 'CartPole-v1', but found {name!r}.")
        seed = None if seed is None else whole_number("seed", seed)
        start_timeout = seconds("start_timeout", start_timeout) or math.inf
        self.address = address
        self._client = Client(address, tls, token, seconds("timeout", timeout))
        self._release = weakref.finalize(self, self._client.close)
        #: While it is recording: the series, the task's index in a pool, and the number of its first video.
        self._filming: tuple[Series, int | None, int] | None = None
        self._logs = log_dir is not None
        self._lost_life = self._abandoned = False
        try:
            self._take_on(self._client.enter(name, options, start_timeout))
            self._recorder = EpisodeRecorder(self.name, log_dir)
        except BaseException:
            self._release()
            raise
        if seed is not None:
            self.seed(seed)

    @staticmethod
    def served(
        address: str, *, tls: bool | str | os.PathLike[str] = False, token: str | None = None
    ) -> dict[str, Any]:
        """The names that a server offers, each with the ``options`` and ``reset_options`` it allows."""
        from deeprl_tasks.tasks.families.remote.client import Client

        with closing(Client(address, tls, token, _TIMEOUT)) as client:
            return client.offers()

    @property
    def goal(self) -> Any:
        """The env's ``goal`` attribute or its state's ``desired_goal``, as it is now; else None."""
        return self._client.call("goal")

    @property
    def game_continues(self) -> bool:
        return self._lost_life and not self._abandoned

    def abandon_game(self) -> None:
        self._abandoned = True

    def render(self) -> Any:
        return self._client.call("render")

    def stop_recording(self) -> None:
        filming, self._filming = self._filming, None
        if filming:
            self._client.call("stop_recording")
            self._fetch_videos(*filming)

    def close(self) -> None:
        """Fetch the last video, and delete the env on the server."""
        try:
            self.stop_recording()
        except (ConnectionError, TimeoutError, RuntimeError) as error:
            notice(f"The video that was being recorded is lost. {error}")
        finally:
            self._release()

    def _take_on(self, description: dict[str, Any]) -> None:
        self.name = safe_name(description["name"])
        self.observation_space = rebuilt(description["observation_space"])
        self.action_space = rebuilt(description["action_space"])
        self.state_dim, self.action_dim = description["state_dim"], description["action_dim"]
        self.max_steps = description["max_steps"]

    def _restart(self, seed: int | None, options: Options) -> tuple[Any, Info]:
        goes_on = self.game_continues and seed is None
        state, info = self._client.call("reset", seed=seed, options=options, new_game=self._abandoned)
        self._lost_life = self._abandoned = False
        self._recorder.count_reset(goes_on, info)
        if self._filming:
            self._fetch_videos(*self._filming)
        return state, info

    def _advance(self, action: Any) -> tuple[Any, Any, Any, Info]:
        state, reward, done, info, self._lost_life = self._client.call("step", action=action)
        ended = done and not self._lost_life
        with_episode = self._recorder.count_step(reward, ended, info)
        if self._logs:
            info = with_episode
        if ended and self._filming:
            self._fetch_videos(*self._filming)
        return state, reward, done, info

    def start_filming(self, folder: str, tag: str, episodes: Episodes, index: int | None = None) -> None:
        """The server encodes, so that only finished videos cross the network and not every frame."""
        self.stop_recording()
        self._client.call("record", episodes=episodes)
        series = Series(folder, tag)
        self._filming = series, index, series.take_over(index)
        self.video_series.append(series)

    def _fetch_videos(self, series: Series, index: int | None, first: int) -> None:
        """Move the finished videos here, piece by piece, under the names that a local task would give."""
        for video in self._client.call("videos"):
            episode = int(video["episode"])
            path, draft = series.place(self.name, index, first + episode)
            try:
                with draft.open("wb") as file:
                    while piece := self._client.call("read_video", episode=episode, offset=file.tell()):
                        file.write(piece)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
            self._client.call("delete_video", episode=episode)
