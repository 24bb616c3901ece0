"""Streams frames into an H.264 MP4 file that browsers play."""

from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.common.extras import require

# FFmpeg's number for the colour matrix that it uses. Unless the file names it, players guess by frame size.
_BT601 = 6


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
            self._draft.replace(self._path)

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
