"""Brings the videos that a server records down to a folder."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from deeprl_tasks.monitor.video import Series

if TYPE_CHECKING:
    from deeprl_tasks.tasks.remote.client import Client


class Downloads:
    """Files get the names that a local task would give them. ``task`` is the index in a pool."""

    def __init__(self, client: "Client", series: Series, name: str, task: int | None) -> None:
        self._client = client
        self._folder = Path(series.folder)
        self._stem = f"{name}-{series.tag}{'' if task is None else f'-task{task}'}-episode"
        # A task that a pool has rebuilt must not overwrite its predecessor's videos.
        self._first = max((file.episode + 1 for file in series.files() if file.task == task), default=0)

    def fetch(self) -> None:
        """Move the finished videos here, piece by piece."""
        for video in self._client.call("videos"):
            episode = int(video["episode"])
            stem = f"{self._stem}{self._first + episode:06}"
            draft = self._folder / f".{stem}.{os.getpid()}.part"
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                with draft.open("wb") as file:
                    while piece := self._client.call("read_video", episode=episode, offset=file.tell()):
                        file.write(piece)
                draft.replace(self._folder / f"{stem}.mp4")
            finally:
                draft.unlink(missing_ok=True)
            self._client.call("delete_video", episode=episode)
