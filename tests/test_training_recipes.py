"""The manual's recipe for resuming Stable-Baselines3, taken from its page."""

from pathlib import Path

import numpy as np
import pytest
from docutils import nodes
from stable_baselines3 import DQN, PPO, SAC

from tests.documents import parse

PAGE = Path(__file__).parents[1] / "docs" / "snapshots.rst"
OFF_POLICY = {"buffer_size": 200, "batch_size": 8, "learning_starts": 72}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env_id", "settings"),
    [
        (PPO, "CartPole-v1", {"n_steps": 16, "batch_size": 32, "learning_rate": lambda left: 1e-3 * left}),
        (DQN, "CartPole-v1", {**OFF_POLICY, "exploration_fraction": 1, "target_update_interval": 10}),
        (SAC, "Pendulum-v1", {**OFF_POLICY, "policy_kwargs": {"net_arch": [8]}}),
    ],
    ids=["PPO", "DQN", "SAC"],
)
def test_a_resumed_model_ends_with_the_weights_of_an_unbroken_one(algorithm, env_id, settings, tmp_path):
    blocks = [block.astext() for block in parse(PAGE).findall(nodes.literal_block)]
    recipe = {"np": np}
    exec(next(block for block in blocks if "class Checkpoint" in block), recipe)
    unbroken, resumed = (
        recipe["train"](algorithm, env_id, tmp_path / "saved", 128, 64, **settings) for _ in range(2)
    )
    assert (unbroken._num_timesteps_at_start, resumed._num_timesteps_at_start) == (0, 64)
    np.testing.assert_array_equal(*(model.policy.parameters_to_vector() for model in (resumed, unbroken)))
