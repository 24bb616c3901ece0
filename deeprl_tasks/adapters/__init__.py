"""Tasks and pools behind other libraries' interfaces. Each library is imported when its adapter is."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

_HOMES = {
    "RLlibGameReturns": "rllib",
    "rllib_game_per_worker": "rllib",
    "to_dm_env": "dm_env",
    "to_gymnasium": "gymnasium",
    "to_pettingzoo": "pettingzoo",
    "to_rllib": "rllib",
    "to_sb3": "sb3",
}

__all__ = sorted(_HOMES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
