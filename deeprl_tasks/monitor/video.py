"""Which episodes become videos, what their files are called, and finding those again.

Each call of ``record_video`` draws a tag that is part of its files' names. So the folder itself is the list
of a task's or a pool's videos, whatever has become of the process that wrote them.
"""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.common.extras import require
from deeprl_tasks.common.notices import notice
from deeprl_tasks.monitor.encoder import Encoder, even_rgb
from deeprl_tasks.monitor.writer import safe_name

Episodes: TypeAlias = Literal["all", "cubic"] | int

# From here on, cube numbers would be too far apart.
_LAST_CUBE = 1000


def checked_episodes(episodes: Any) -> Episodes:
    if not isinstance(episodes, str):
        return whole_number("episodes", episodes, 1)
    if episodes not in ("all", "cubic"):
        raise ValueError(f"episodes must be 'all', 'cubic' or n for every n-th, but is {episodes!r}.")
    return "cubic" if episodes == "cubic" else "all"


def is_chosen(episode: int, episodes: Episodes) -> bool:
    if isinstance(episodes, int):
        return episode % episodes == 0
    return episodes == "all" or (
        round(episode ** (1 / 3)) ** 3 == episode if episode < _LAST_CUBE else episode % _LAST_CUBE == 0
    )


class VideoFile(NamedTuple):
    """A finished video or a draft, as its name describes it."""

    task: int | None
    episode: int
    path: Path
    #: The process that is writing it, or was when it died. None for a finished video.
    writer: int | None


class Series(NamedTuple):
    """The videos from one call of ``record_video``."""

    folder: str
    tag: str

    @classmethod
    def create(cls, folder: str | os.PathLike[str]) -> "Series":
        require("av", "video")
        directory = Path(folder).expanduser().absolute()
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            problem = f"Cannot write videos to {directory} ({error.strerror})"
            raise OSError(error.errno, f"{problem}. Give a folder that you can write to.") from error
        return cls(str(directory), f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}")

    def place(self, name: str, task: int | None, episode: int) -> tuple[Path, Path]:
        """A video's path, and that of the draft which this process writes first."""
        stem = f"{safe_name(name)}-{self.tag}{'' if task is None else f'-task{task}'}-episode{episode:06}"
        folder = Path(self.folder)
        folder.mkdir(parents=True, exist_ok=True)
        return folder / f"{stem}.mp4", folder / f".{stem}.{os.getpid()}.part"

    def files(self) -> list[VideoFile]:
        """Videos and drafts, by task and episode."""
        pattern = re.compile(rf".*-{self.tag}(?:-task(\d+))?-episode(\d+)\.(?:mp4|(\d+)\.part)")
        files = [
            VideoFile(int(match[1]) if match[1] else None, int(match[2]), path, int(match[3] or 0) or None)
            for path in Path(self.folder).glob("*")
            if (match := pattern.fullmatch(path.name))
        ]
        return sorted(files, key=lambda file: (file.task or 0, file.episode))

    def take_over(self, task: int | None) -> int:
        """Delete the draft that a task left before a pool rebuilt it, and return its next episode."""
        episode = 0
        for file in self.files():
            if file.task == task:
                episode = file.episode if file.writer else file.episode + 1
                if file.writer:
                    file.path.unlink(missing_ok=True)
        return episode


class Camera:
    """Films the chosen episodes of one task. ``task`` is its index in a pool, or None for a lone task.

    A failure costs the video under way and gives a warning. The task goes on, and so does the filming.
    """

    def __init__(self, series: Series, episodes: Episodes, name: str, task: int | None, fps: float) -> None:
        self._series, self._episodes, self._name, self._task, self._fps = series, episodes, name, task, fps
        self._encoder: Encoder | None = None
        self._under_way = False
        self._episode = 0
        # A lone task that cannot render at all is told so before its first step, when nothing is lost yet.
        self._raises = task is None
        with suppress(OSError):  # the first video then fails too, with a warning
            self._episode = series.take_over(task)

    def before_step(self, render: Callable[[], Any]) -> None:
        """An episode counts from its first step, so a reset that no step follows leaves no file."""
        if self._under_way:
            return
        if is_chosen(self._episode, self._episodes):
            with self._dropping_on_failure():
                path, draft = self._series.place(self._name, self._task, self._episode)
                self._encoder = Encoder(path, draft, self._fps)
                frame = even_rgb(render())
                self._raises = False
                self._encoder.add(frame)
        self._under_way, self._raises = True, False
        self._episode += 1

    def after_step(self, render: Callable[[], Any]) -> None:
        if self._encoder is not None:
            with self._dropping_on_failure():
                self._encoder.add(even_rgb(render()))

    def end_episode(self) -> None:
        self._under_way = False
        if self._encoder is not None:
            with self._dropping_on_failure():
                self._encoder.finish()
        self._encoder = None

    @contextmanager
    def _dropping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            encoder, self._encoder = self._encoder, None
            if encoder is not None:
                encoder.discard()
            if self._raises and not isinstance(error, OSError):
                raise
            # Without the file's name, so that a cause that repeats is reported once.
            cause = f"{type(error).__name__}: {getattr(error, 'strerror', None) or error}"
            notice(f"A video of {self._name} was dropped, and the task goes on. {cause}")
