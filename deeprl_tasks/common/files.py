"""Giving a finished draft its file's name."""

import time
from contextlib import suppress
from pathlib import Path

_PAUSES = (0.01, 0.05, 0.25, 1.0, 2.0)


def replace_file(draft: Path, path: Path) -> None:
    """Atomically. Windows refuses while a reader or a virus scanner has either file open, so this waits."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            draft.replace(path)
            return
        time.sleep(pause)
    draft.replace(path)
