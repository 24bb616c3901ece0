"""Atari 2600 games on ale-py.

tasks -> env -> emulator -> ALE
          |
          +---> frames
"""

from typing import Any

from deeprl_tasks.common.arguments import one_of
from deeprl_tasks.common.extras import missing_command
from deeprl_tasks.monitor.writer import LogDir
from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.families.atari import names
from deeprl_tasks.tasks.families.atari.tasks import PixelAtari, RamAtari
from deeprl_tasks.tasks.family import Family

__all__ = ["FAMILY", "PixelAtari", "RamAtari"]


def _build(name: str, log_dir: LogDir, **options: Any) -> BaseTask:
    # Gymnasium's users ask for this before they render. Here it is always on.
    one_of("render_mode", options.pop("render_mode", None), (None, "rgb_array"))
    kind = RamAtari if names.parse(name).ram else PixelAtari
    return kind(name, log_dir=log_dir, **options)


FAMILY = Family(
    title="Atari",
    names=names.listed_names,
    claims=names.claims,
    build=_build,
    missing=lambda: missing_command("atari", "ale_py"),
)
