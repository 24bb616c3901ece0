"""Building a task for a pool: its monitors write no files, and the pool learns where they would have.

Stable-Baselines3's ``Monitor`` empties its file whenever it is built, and a pool builds a task again for
each restart and each load. Giving the new task another ``log_dir`` would not protect a path that is fixed in
the user's function. So a ``Monitor`` that is built for a pool gets a recorder in place of its file, and the
pool writes that file, as it writes all others.
"""

import functools
import inspect
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any, NamedTuple

from deeprl_tasks.monitor.recorder import POOLED, EpisodeRecorder
from deeprl_tasks.monitor.writer import LogDir, log_folder

_SB3_MODULE = "stable_baselines3.common.monitor"


class Place(NamedTuple):
    """Where a pool logs a task's episodes. Tasks with equal places share a file."""

    folder: str
    game: str
    #: The file's name and further columns, if Stable-Baselines3's ``Monitor`` asked for it.
    name: str = ""
    keywords: tuple[str, ...] = ()
    #: Whether the file replaces an earlier one of that name. Otherwise it takes a random name then.
    replaces: bool = False


@contextmanager
def pooled_recorders() -> Iterator[list[EpisodeRecorder]]:
    """Collect the recorders made in this block, and keep them from writing files."""
    recorders: list[EpisodeRecorder] = []
    if _SB3_MODULE in sys.modules:
        _redirect(sys.modules[_SB3_MODULE].Monitor)
    finder, token = _RedirectOnImport(), POOLED.set(recorders)
    sys.meta_path.insert(0, finder)
    try:
        yield recorders
    finally:
        sys.meta_path.remove(finder)
        POOLED.reset(token)


def log_places(
    game: str, recorders: Sequence[EpisodeRecorder], layers: Iterable[Any], log_dir: LogDir, was_passed: bool
) -> tuple[Place, ...]:
    """One place in each folder that a task logs to. ``was_passed`` says if its function got ``log_dir``."""
    places = {each.folder: Place(each.folder, game) for each in recorders if each.folder}
    # Baselines' monitor also has a `results_writer`, and is left to write its own file.
    has_monitor = places or any(getattr(layer, "__dict__", {}).get("results_writer") for layer in layers)
    if (folder := log_folder(log_dir)) and not (was_passed and has_monitor):
        places[folder] = Place(folder, game)
    named = [each.place for each in recorders if isinstance(each, _Sb3Recorder)]
    return tuple({os.path.realpath(place.folder): place for place in (*places.values(), *named)}.values())


class _Sb3Recorder(EpisodeRecorder):
    """Stands in for the ``ResultsWriter`` of Stable-Baselines3's ``Monitor``, and hands rows to the pool."""

    # The monitor keeps its own sums. These stay 0, also when a snapshot sets them, so the pool uses its own.
    total = length = property(lambda _self: 0, lambda _self, _value: None)

    def __init__(self, monitor: Any, filename: str, replaces: bool) -> None:
        if not filename.endswith(monitor.EXT):
            filename += f"{os.sep if os.path.isdir(filename) else '.'}{monitor.EXT}"
        folder, name = os.path.split(os.path.realpath(filename))
        super().__init__(str(getattr(monitor.env.spec, "id", None)), folder)
        keywords = (*monitor.reset_keywords, *monitor.info_keywords)
        self.place = Place(folder, self.name, name, keywords, replaces)

    def write_row(self, episode: dict[str, Any]) -> None:
        self.unclaimed.append(episode)

    def close(self) -> None:
        """There is no file to close."""


def _redirect(monitor_class: Any) -> None:
    """Wrap the class's constructor, once and for good. Outside ``pooled_recorders`` it works as before."""
    build = monitor_class.__init__
    if getattr(build, "redirects_for_pools", False):
        return

    @functools.wraps(build)
    def redirected(monitor: Any, env: Any, filename: Any = None, *args: Any, **kwargs: Any) -> None:
        if filename is None or POOLED.get() is None:
            build(monitor, env, filename, *args, **kwargs)
            return
        build(monitor, env, None, *args, **kwargs)
        given = inspect.signature(build).bind(monitor, env, filename, *args, **kwargs).arguments
        replaces = bool(given.get("override_existing", True))
        monitor.results_writer = _Sb3Recorder(monitor, os.fspath(filename), replaces)

    vars(redirected)["redirects_for_pools"] = True
    monitor_class.__init__ = redirected


class _RedirectOnImport:
    """An import hook, for a task's function that is itself the first to import Stable-Baselines3."""

    def find_spec(self, name: str, path: Sequence[str] | None, _target: Any = None, /) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _SB3_MODULE else None
        if spec is None:
            return None
        run = spec.loader.exec_module

        def run_and_redirect(module: Any) -> None:
            run(module)
            _redirect(module.Monitor)

        spec.loader.exec_module = run_and_redirect
        return spec  # type: ignore[no-any-return]
