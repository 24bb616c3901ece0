"""Reads labels such as the algorithm and the seed from the names of folders."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

Labels: TypeAlias = dict[str, str]

_SEED_IN_NAME = re.compile(r"[-_/]?(?<![a-z])seed[-_=]?(\d+)|(?:^|/)(\d+)$", re.IGNORECASE)


class Pattern:
    """A path such as ``{algo}/{game}/seed{seed}``. Fields and ``*`` match text within one name."""

    def __init__(self, text: str) -> None:
        self.text = text
        pieces = re.split(r"(\{[^{}]*\}|\*)", text.replace("\\", "/").removeprefix("./").strip("/"))
        fields = [piece[1:-1] for piece in pieces[1::2] if piece != "*"]
        is_sound = fields and all(map(str.isidentifier, fields)) and len(set(fields)) == len(fields)
        if not is_sound or re.search("[{}]", "".join(pieces[::2])):
            raise ValueError(
                f"Expected distinct fields, as in '{{algo}}/{{game}}/{{seed}}', but found {text!r}."
            )
        # Names hold dashes, as in ppo-clip-CartPole-v1-3, so a seed is a number wherever that fits.
        self._expressions = [
            re.compile("".join(_expression(piece, seed) for piece in pieces)) for seed in (r"\d+", "[^/]+?")
        ]

    def labels(self, root: Path, folders: Sequence[Path]) -> dict[Path, Labels]:
        """The labels of those ``folders`` that match, below ``root`` or else below a parent of it."""
        root = _absolute(root)
        for base in (root, *root.parents):
            matches = {folder: self._match(_absolute(folder).relative_to(base)) for folder in folders}
            if found := {folder: labels for folder, labels in matches.items() if labels}:
                return found
        return {}

    def _match(self, path: Path) -> Labels:
        matches = (expression.fullmatch(path.as_posix()) for expression in self._expressions)
        return next((match.groupdict() for match in matches if match and path.parts), {})


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # without "..", but links keep their names


def _expression(piece: str, seed: str) -> str:
    if piece.startswith("{"):
        field = piece[1:-1]
        text = {"seed": seed, "game": "[^/]+"}.get(field, "[^/]+?")
        return f"(?P<{field}>{text})"
    return "[^/]*" if piece == "*" else re.escape(piece)


def default_labels(folder: Path) -> Labels:
    """Without a pattern, folders are one group if they differ only in ``seed3`` or in a last name ``3``."""
    path = folder.as_posix()
    match = _SEED_IN_NAME.search(path)
    if match is None:
        return {"name": path, "seed": ""}
    return {"name": (path[: match.start()] + path[match.end() :]) or ".", "seed": match[1] or match[2]}


def without_game(labels: Labels) -> Labels:
    """The labels that a group shares with the same algorithm's groups for other games."""
    shared = {field: label for field, label in labels.items() if field != "game"}
    if "name" in shared:  # without a pattern it is the whole path, which may have a folder for the game
        shared["name"] = "/".join(part for part in shared["name"].split("/") if part != labels.get("game"))
    return shared
