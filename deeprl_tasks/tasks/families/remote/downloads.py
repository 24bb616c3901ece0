"""Brings the videos that a server records down to a folder."""

from typing import TYPE_CHECKING

from deeprl_tasks.monitor.video import Series

if TYPE_CHECKING:
    from deeprl_tasks.tasks.families.remote.client import Client


class Downloads:
    """Fetches videos under the names that a local task would give them. ``task`` is its index in a pool."""

    def __init__(self, client: "Client", series: Series, name: str, task: int | None) -> None:
        self._client, self._series, self._name, self._task = client, series, name, task
        self._first = series.take_over(task)

    def fetch(self) -> None:
        """Move the finished videos here, piece by piece."""
        for video in self._client.call("videos"):
            episode = int(video["episode"])
            path, draft = self._series.place(self._name, self._task, self._first + episode)
            try:
                with draft.open("wb") as file:
                    while piece := self._client.call("read_video", episode=episode, offset=file.tell()):
                        file.write(piece)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
            self._client.call("delete_video", episode=episode)
