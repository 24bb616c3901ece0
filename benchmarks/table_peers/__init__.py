"""The peers that only the manual's tables need. In a clone, ``deeprl-tasks bench`` finds them here."""

from . import agents, engines, native, puffer

STARTS = {
    "bare": engines.bare,
    "pufferlib": puffer.best_layout,
    "supersuit": agents.supersuit,
    "numpy": native.numpy_cartpole,
    "envpool": native.env_pool,
    "ale": native.atari_vector_env,
}
