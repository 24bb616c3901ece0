"""Films chosen episodes to H.264 MP4 files that browsers play, and finds those files again.

Each call of ``record_video`` draws a tag that is part of its files' names. So the folder itself is the list
of a task's or a pool's videos, whatever has become of the process that wrote them.
"""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.common.extras import require
from deeprl_tasks.common.files import replace_file
from deeprl_tasks.common.notices import notice
from deeprl_tasks.monitor.writer import safe_name

Episodes: TypeAlias = Literal["all", "cubic"] | int

# From here on, cube numbers would be too far apart.
_LAST_CUBE = 1000
# FFmpeg's number for the colour matrix that it uses. Unless the file names it, players guess by frame size.
_BT601 = 6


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


class Encoder:
    """Encodes one video. It writes to ``draft``, and moves that to ``path`` once the video is whole."""

    def __init__(self, path: Path, draft: Path, fps: float) -> None:
        self._av = require("av", "video")
        self._path, self._draft, self._fps = path, draft, fps
        self._frames = 0
        self._container: Any = None

    def add(self, frame: NDArray[np.uint8]) -> None:
        """Append a frame from ``even_rgb``. One of another size than the first is scaled."""
        if self._container is None:
            self._start(*frame.shape[:2])
        picture = self._av.VideoFrame.from_ndarray(frame, format="rgb24")
        picture.pts = self._frames
        self._container.mux(self._stream.encode(picture))
        self._frames += 1

    def finish(self) -> None:
        if self._frames:  # a Ctrl-C may have come before the first
            self._container.mux(self._stream.encode())
            self._container.close()
            replace_file(self._draft, self._path)

    def discard(self) -> None:
        """Delete the draft, whatever state a failure has left it in."""
        with suppress(Exception):
            self._container.close()
        with suppress(OSError):
            self._draft.unlink()

    def _start(self, height: int, width: int) -> None:
        # With its index at the front, a browser starts the video before it has all of it.
        options = {"movflags": "+faststart"}
        self._container = self._av.open(str(self._draft), "w", format="mp4", options=options)
        self._stream = self._container.add_stream(
            "libx264",
            rate=Fraction(self._fps).limit_denominator(1001),
            options={"preset": "veryfast", "crf": "20"},
        )
        codec = self._stream.codec_context
        codec.width, codec.height, codec.pix_fmt = width, height, "yuv420p"
        codec.colorspace = _BT601
        codec.thread_count = 1  # the other cores are stepping tasks
        self._container.start_encoding()


def even_rgb(frame: Any) -> NDArray[np.uint8]:
    """``frame`` as RGB with even sides, which the colour format that browsers play requires."""
    pixels = np.asarray(frame)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        found = f"{pixels.dtype} of shape {pixels.shape}" if pixels.ndim else f"{frame!r:.60}"
        raise ValueError(
            f"To record a video, render() must return uint8 of shape (height, width, 3), but gave {found}. "
            'Make the env with render_mode="rgb_array", or define `render` on the task.'
        )
    pixels = pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels[..., :3]
    height, width, _ = pixels.shape
    if height % 2 or width % 2:
        pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
    return np.ascontiguousarray(pixels)
