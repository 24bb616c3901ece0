import numpy as np
import pytest

from tests.pool.reliability import chaos
from tests.pool.reliability.model import Model


@pytest.mark.parametrize("mode", chaos.MODES)
@pytest.mark.parametrize(("kind", "faults"), [("fork", 26), ("python", 26), ("spawn", 3)])
@pytest.mark.slow
def test_every_transition_and_row_is_right_amid_faults(mode, kind, faults):
    counts = chaos.run(mode, kind, faults, seed=0)
    assert counts["faults"] == faults
    assert counts["rows"] > faults
    if mode != "resume" and faults > 3:
        assert counts["errors" if mode == "raise" else "restarts"] > 0


@pytest.mark.parametrize("workers", ["inline"])
def test_the_model_notices_a_stale_result_and_a_missing_row(walks, tmp_path):
    pool, model, tasks = walks(length=2), Model(4), range(4)
    for task, state in enumerate(pool.reset(seed=[5, 6, 7, 8])):
        model.envs[task].length = 2
        model.check_reset(task, state, seed=5 + task)
    actions = np.ones(4, int)
    for _ in range(3):
        model.check_result(tasks, actions, result := pool.step(actions))
    with pytest.raises(AssertionError):
        model.check_rows(tmp_path)
    with pytest.raises(AssertionError):
        model.check_result(tasks, actions, result)
