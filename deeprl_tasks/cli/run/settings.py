"""The settings of one ``deeprl-tasks run``, and which of them decide its results."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import click

from deeprl_tasks.common.json_values import plain
from deeprl_tasks.monitor.video import Episodes

CHECKPOINT_SECONDS = 60
#: In the log folder of a run with ``--resume``.
LOCK = Path("checkpoints", "lock")

# The other settings change how or where a run is played, but not what it logs.
_DECISIVE = {
    "names": "the names",
    "options": "the option",
    "tasks": "--tasks",
    "seed": "--seed",
    "policy": "--policy",
    "policy_args": "--policy-arg",
    "policy_files": "the SHA-256 of the files in --policy-arg",
}
# An argument of this name, such as a RemoteTask's, is neither recorded nor compared.
_SECRET = "token"


@dataclass(frozen=True)
class Settings:
    """The options from the command line, as the run's record stores them."""

    names: list[str]
    options: dict[str, Any]
    tasks: int
    steps: int | None
    episodes: int | None
    seed: int
    policy: str | None
    policy_args: dict[str, Any]
    log_dir: Path | None
    video: Episodes | None
    processes: int | None
    backend: str
    on_failure: str
    timeout: float | None
    start_timeout: float | None
    resume: bool
    checkpoint_every: float | None

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.episodes is None):
            raise click.UsageError("Say how long to play with one of --steps N and --episodes N.")
        if self.video and not self.log_dir:
            raise click.UsageError("Videos go beside the logs, so --video needs --log-dir.")
        if self.resume and not self.log_dir:
            raise click.UsageError("Checkpoints go beside the logs, so --resume needs --log-dir.")
        if self.checkpoint_every and not self.resume:
            raise click.UsageError("Only --resume writes checkpoints, so --checkpoint-every needs it.")
        if self.processes == 0 and (self.timeout or self.start_timeout or self.backend == "ray"):
            raise click.UsageError(
                "--processes 0 starts no worker, so it goes with neither a timeout nor --backend ray."
            )

    @property
    def unit(self) -> str:
        """What the budget counts."""
        return "episodes" if self.episodes else "steps"

    @property
    def budget(self) -> int:
        return self.episodes or self.steps or 0

    @cached_property
    def stored(self) -> dict[str, Any]:
        """As JSON values. ``policy_files`` is added, so that new weights under an old path are noticed."""
        stored: dict[str, Any] = json.loads(json.dumps(plain(asdict(self)), default=str))
        for arguments in (stored["options"], stored["policy_args"]):
            arguments.pop(_SECRET, None)
        paths = {key: text for key, text in self.policy_args.items() if self.resume and type(text) is str}
        digests = {key: _digest(os.path.expanduser(path)) for key, path in paths.items()}
        return stored | {"policy_files": {key: digest for key, digest in digests.items() if digest}}

    def differences(self, recorded: Mapping[str, Any]) -> list[str]:
        """What keeps these settings from continuing a run that has the ``recorded`` ones."""
        pairs = []
        for key, label in _DECISIVE.items():
            before, now = recorded.get(key, {}), self.stored[key]  # version 0.1.0 had no `policy_args`
            if not isinstance(now, dict):
                pairs.append((label, _shown(recorded, key), _shown(self.stored, key)))
                continue
            # A file that did not exist at the first start is the policy's output, and may change.
            names = [name for name in (before if key == "policy_files" else before | now) if name != _SECRET]
            pairs += [(f"{label} {name}", _shown(before, name), _shown(now, name)) for name in names]
        unit = "episodes" if recorded["episodes"] else "steps"
        if unit != self.unit or self.budget < recorded[unit]:
            pairs.append(("the budget", f"--{unit} {recorded[unit]}", f"--{self.unit} {self.budget}"))
        return [f"{label}: {before} then, {now} now" for label, before, now in pairs if before != now]


def _shown(values: Mapping[str, Any], key: str) -> str:
    return json.dumps(values[key], sort_keys=True, ensure_ascii=False) if key in values else "not given"


def _digest(path: str) -> str | None:
    """Of a file, or of the files below a folder. None if there are none."""
    if os.path.isfile(path):
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    # Logs change as a run goes on, and "." or "/" holds far more than a policy reads.
    folder = Path(path)
    if not os.path.isdir(path) or (folder / LOCK).exists() or Path.cwd().is_relative_to(folder.resolve()):
        return None
    digests = [
        (each.name, digest)
        for each in sorted(folder.iterdir())
        if not (each.name.startswith((".", "__pycache__")) or (each.is_symlink() and each.is_dir()))
        and (digest := _digest(str(each)))
    ]
    return hashlib.sha256(ascii(digests).encode()).hexdigest() if digests else None
