"""A world's recordings. Clients know them by episode number, never by path."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.monitor.video import checked_episodes
from deeprl_tasks.server.responses import Refusal
from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.rpc.protocol import codes

_CHUNK_BYTES = 2**20


class Videos:
    """Records a world's episodes into ``folder``, within ``limit`` bytes, for its client to download."""

    def __init__(self, task: BaseTask, folder: str, limit: int) -> None:
        self._task, self._folder, self._limit = task, folder, limit
        self._recording = False

    def record(self, episodes: Any = "all") -> None:
        """Start a new recording, in place of the last one and its videos."""
        if not self._limit:
            raise Refusal(codes.PERMISSION_DENIED, "The operator of this server has turned recording off.")
        episodes = checked_episodes(episodes)
        self.stop()
        self._task.delete_videos()
        self._task.record_video(self._folder, episodes)
        self._recording = True

    def stop(self) -> None:
        self._recording = False
        self._task.stop_recording()

    def finished(self) -> list[dict[str, int]]:
        return [{"episode": number, "bytes": path.stat().st_size} for number, path in self._paths().items()]

    def read(self, episode: Any, offset: Any = 0) -> bytes:
        """The next piece of a video; nothing at its end."""
        with self._path(episode).open("rb") as file:
            file.seek(min(whole_number("offset", offset), os.fstat(file.fileno()).st_size))
            return file.read(_CHUNK_BYTES)

    def delete(self, episode: Any) -> None:
        self._path(episode).unlink()

    def check_limit(self) -> None:
        if self._recording and self._bytes_used() > self._limit:
            self.stop()
            raise Refusal(
                codes.RESOURCE_EXHAUSTED,
                f"This env's videos have reached the server's limit of {self._limit / 2**20:g} MiB, so the "
                "recording has stopped and the step was not taken. Send it again.",
            )

    def _bytes_used(self) -> int:
        total = 0
        for path in Path(self._folder).iterdir():
            with suppress(FileNotFoundError):
                total += path.stat().st_size
        return total

    def _paths(self) -> dict[int, Path]:
        files = self._task.video_series[-1].files() if self._task.video_series else []
        return {file.episode: file.path for file in files if not file.writer}

    def _path(self, episode: Any) -> Path:
        paths = self._paths()
        if type(episode) is not int or episode not in paths:
            raise Refusal(codes.NOT_FOUND, f"Episode {episode!r:.80} has no video. These do: {list(paths)}.")
        return paths[episode]
