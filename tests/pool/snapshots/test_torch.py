"""Tasks that draw from torch's global generator."""

import pytest

from deeprl_tasks import ParallelizedTask
from tests.pool.snapshots.envs import SavesItself, Walk
from tests.pool.snapshots.runs import play

torch = pytest.importorskip("torch")


class Draws:
    def __init__(self):
        super().__init__(0.2)
        self.drift = torch.rand(()).item()

    def step(self, action):
        self.position += torch.randn(2).numpy()
        return super().step(action)


class Replayed(Draws, Walk):
    pass


class Saved(Draws, SavesItself):
    pass


@pytest.mark.parametrize("kind", [Replayed, Saved])
@pytest.mark.sweep(at_most=1)
def test_they_go_on_exactly_after_a_load_and_a_restore(kind):
    with (
        ParallelizedTask(kind, 1, seed=0, start_method="fork") as pool,
        ParallelizedTask(kind, 1, seed=1, start_method="fork") as other,
    ):
        pool.reset()
        play(pool, 12)
        saved, captured = pool.state_dict(), pool.capture()
        other.load_state_dict(saved)
        assert play(other, 30) == play(pool, 30)
        for each in (pool, other):
            each.reset(seed=5)
        assert play(other, 10) == play(pool, 10)

        def next_draw(seed):
            other.restore(captured, seed=seed)
            return other.apply(lambda task: torch.rand(()).item())[0]

        assert next_draw(None) == next_draw(None) != next_draw(3) == next_draw(3)
