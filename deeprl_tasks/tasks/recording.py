"""Videos and episode results of one task."""

import functools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from deeprl_tasks.common.notices import notice
from deeprl_tasks.monitor import sb3
from deeprl_tasks.monitor.recorder import EpisodeCounter, EpisodeRecorder, reported_episode
from deeprl_tasks.monitor.records import Records
from deeprl_tasks.monitor.results import Results
from deeprl_tasks.monitor.video import Camera, Episodes, Series, checked_episodes
from deeprl_tasks.tasks.gym import envs

_DEFAULT_FPS = 30.0
_FPS_KEYS = ("render_fps", "video.frames_per_second")


class Recording(Records):
    """The part of ``BaseTask`` that counts episodes and records videos."""

    # `BaseTask` has these.
    name: str
    env: Any
    reset_info: dict[str, Any]
    _next_seed: int | None

    _film_camera: Camera
    _film_hooks: "MethodHooks | None" = None
    _counted_steps = 0
    #: Inside `evaluate`, what undoes its changes to the layers. None outside.
    _end_evaluation: Callable[[], None] | None = None
    # A subclass's own `reset` may never call ours. Each end must then count as an episode.
    _counts_resets = False

    @property
    def game_continues(self) -> bool:
        raise NotImplementedError

    def render(self) -> Any:
        raise NotImplementedError

    @property
    def inside_evaluate(self) -> bool:
        """Set by ``evaluate``. While it is true, normalisers stand still and episodes are logged as such."""
        return self._end_evaluation is not None

    @inside_evaluate.setter
    def inside_evaluate(self, inside: bool) -> None:
        if self._end_evaluation:
            self._end_evaluation()
        undo = ExitStack()
        self._end_evaluation = undo.close if inside else None
        # Our normalisers and Gymnasium's keep running statistics.
        normalizers = [layer for layer in all_layers(self) if hasattr(type(layer), "update_running_mean")]
        changes = [
            *((layer, "update_running_mean", False) for layer in normalizers),
            *((monitor, "results_writer", None) for monitor in sb3.monitors_among(all_layers(self))),
            *((recorder, "evaluating", True) for recorder in self._all_recorders()),
        ]
        for holder, name, value in changes if inside else ():
            if (before := getattr(holder, name)) != value:
                undo.callback(setattr, holder, name, before)
                setattr(holder, name, value)

    def record_video(self, folder: str | os.PathLike[str], episodes: Episodes = "all") -> None:
        """From the next step on, write an MP4 of each chosen episode to ``folder``.

        ``episodes`` is "all", n for every n-th, or "cubic" for 0, 1, 8, 27 ... 1000 and every 1000th after.
        """
        episodes = checked_episodes(episodes)
        self.start_filming(*Series.create(folder), episodes)

    def stop_recording(self) -> None:
        """Finish the video that is under way, and record no more. ``close`` does this too."""
        hooks, self._film_hooks = self._film_hooks, None
        if hooks is not None:
            hooks.remove()
            self._finish_video()

    def start_filming(self, folder: str, tag: str, episodes: Episodes, index: int | None = None) -> None:
        """Record into a series that exists, as task ``index`` of a pool. For ``record_video``."""
        self.stop_recording()
        series = Series(folder, tag)
        self._film_camera = Camera(series, episodes, self.name, index, _frame_rate(self))
        # A script that never closes its task still gets its last video.
        self._finish_video = weakref.finalize(self, self._film_camera.end_episode)
        self._film_hooks = MethodHooks(
            self, step=self._filmed_step, reset=self._filmed_reset, close=self._filmed_close
        )
        self.video_series.append(series)

    def episode_results(self) -> Results:
        """The latest 10,000 finished episodes. A game with several lives is one episode."""
        # A recorder also sees steps that go straight to the env, and games that end inside a reset.
        recorders = (recorder.recent for recorder in recorders_of(self) if recorder.recent)
        recent = next(recorders, self._episode_counter.recent)
        if not recent and not self._counted_steps and _has_own_step(self):
            notice(
                f"{type(self).__name__}.step does not call BaseTask.step, so its episodes are counted only "
                "under set_monitor with a log_dir, while recording, or in a pool."
            )
        returns, lengths, times = ([episode[field] for episode in recent] for field in range(3))
        return Results(returns, lengths, times, [self.name] * len(recent))

    @functools.cached_property
    def _episode_counter(self) -> EpisodeCounter:
        return EpisodeCounter()

    def _inner_tasks(self) -> Iterable["Recording"]:
        return ()

    def _all_recorders(self) -> Iterable[EpisodeRecorder]:
        return recorders_of(self)

    def _count_reset(self, seed: int | None) -> None:
        counter, self._counts_resets = self._episode_counter, True
        counter.count_reset(bool(counter.length) and seed is None and self.game_continues)

    def _count_step(self, reward: Any, done: bool, info: Mapping[str, Any]) -> None:
        self._counted_steps += 1
        self._episode_counter.count_step(reward, done and not self.game_continues, info)
        if not self._counts_resets:
            self._episode_counter.finished = False

    def _filmed_step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        camera = self._film_camera
        camera.before_step(self.render)
        counted = self._counted_steps
        result = _, reward, done, info = step(*args, **kwargs)
        if isinstance(done, Mapping):  # several agents
            done = done["__all__"]
        elif self._counted_steps == counted:
            self._count_step(reward, bool(done), info or {})
        camera.after_step(self.render)
        if done and not self.game_continues:
            camera.end_episode()
        return result

    def _filmed_reset(self, reset: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not (self.game_continues and kwargs.get("seed") is None and self._next_seed is None):
            self._film_camera.end_episode()
            self._counts_resets = True
            self._episode_counter.count_reset()
        state = reset(*args, **kwargs)
        if reported_episode(self.reset_info):  # the game ended in the steps that follow a lost life
            self._film_camera.end_episode()
        return state

    def _filmed_close(self, close: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            self.stop_recording()
        finally:
            close(*args, **kwargs)


class MethodHooks:
    """Sends the calls of some of an object's methods through ``hook(method, ...)``, until ``remove``.

    Wrapping the object catches the calls whatever a subclass overrides, and does not slow other tasks.
    """

    def __init__(self, target: object, **hooks: Callable[..., Any]) -> None:
        self._attributes = vars(target)
        self._removed = self._inside_call = False
        self._replaced = {name: self._attributes.get(name) for name in hooks}
        self._wrappers = {name: self._wrap(getattr(target, name), hook) for name, hook in hooks.items()}
        self._attributes.update(self._wrappers)

    def remove(self) -> None:
        self._removed = True
        for name, wrapper in self._wrappers.items():
            # If other code has wrapped our wrapper since, it must stay. It then only passes calls on.
            if self._attributes.get(name) is wrapper:
                del self._attributes[name]
                if self._replaced[name] is not None:
                    self._attributes[name] = self._replaced[name]

    def _wrap(self, method: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)  # callers read from the signature whether `reset` takes a seed
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # A `reset` that takes steps, or a `step` that resets, is filmed as one call.
            if self._inside_call or self._removed:
                return method(*args, **kwargs)
            self._inside_call = True
            try:
                return hook(method, *args, **kwargs)
            finally:
                self._inside_call = False

        return wrapper


def all_layers(task: Recording) -> list[Any]:
    """The layers of the task's env, and of the envs of the tasks that it holds."""
    return [*envs.layers(task.env), *(layer for each in task._inner_tasks() for layer in all_layers(each))]


def recorders_of(task: Recording) -> Iterator[EpisodeRecorder]:
    for owner in (task, *envs.layers(task.env)):
        for value in getattr(owner, "__dict__", {}).values():
            listed = value if type(value) is list and value else [value]
            if isinstance(listed[0], EpisodeRecorder):
                yield from listed


def _has_own_step(task: Recording) -> bool:
    return sum("step" in vars(ancestor) for ancestor in type(task).__mro__) > 1


def _frame_rate(task: Recording) -> float:
    for owner in (task, *envs.layers(task.env)):
        metadata = getattr(owner, "metadata", None)
        for key in _FPS_KEYS:
            if isinstance(metadata, Mapping) and metadata.get(key):
                return float(metadata[key])
    return _DEFAULT_FPS
