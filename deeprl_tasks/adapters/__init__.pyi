from .dm_env import to_dm_env as to_dm_env
from .gymnasium import to_gymnasium as to_gymnasium
from .pettingzoo import to_pettingzoo as to_pettingzoo
from .rllib import RLlibGameReturns as RLlibGameReturns
from .rllib import rllib_game_per_worker as rllib_game_per_worker
from .rllib import to_rllib as to_rllib
from .sb3 import to_sb3 as to_sb3
