"""Every name that needs no server loads into a new pool, well past its first episode."""

import os

import pytest

from deeprl_tasks.tasks.registry import families
from tests.pool.snapshots.runs import play
from tests.pool.snapshots.test_exact import inline

# The games of these families share all their code. EVERY_NAME=1 tries each all the same.
STRIDES = (
    {} if os.environ.get("EVERY_NAME") else {"Atari": 26, "Procgen": 8, "dm_control": 5, "Meta-World": 10}
)
NAMES = [
    name
    for family in families()
    if family.missing() is None
    for name in list(family.names())[:: STRIDES.get(family.title, 1)]
]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_it_goes_on_exactly_from_its_third_episode(name):
    with inline(name, 1, seed=0) as pool, inline(name, 1) as other:
        for _ in range(3):
            pool.reset()
            play(pool, 8)
        other.load_state_dict(pool.state_dict())
        assert play(other, 8) == play(pool, 8)
        assert play(other, 4, other.reset()) == play(pool, 4, pool.reset())
