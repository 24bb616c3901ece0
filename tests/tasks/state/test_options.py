"""Options count in a task's identity by their value, whatever their numeric type."""

from fractions import Fraction

import gymnasium
import numpy as np
import pytest

from deeprl_tasks import GymTask, RamAtari, SnapshotError, make
from deeprl_tasks.pool.caller.snapshots import codec, files
from deeprl_tasks.tasks.state.identity import identity_of
from deeprl_tasks.tasks.state.layers import TaskState
from deeprl_tasks.tasks.state.options import difference
from tests.released.cases import FILES
from tests.tasks.state.copying import inline, stored


def with_constant(name, value):
    task = make("Pendulum-v1")
    setattr(task.env.unwrapped, name, value)
    return task


def between(saved, loading):
    """Why a snapshot of one task does not fit the other, or None."""
    return difference(stored(identity_of(saved)), identity_of(loading)) or difference(
        stored(TaskState(saved).settings()), TaskState(loading).settings()
    )


TASKS = {
    "g": lambda number: make("Pendulum-v1", g=number),
    "max_speed": lambda number: with_constant("max_speed", number),
    "ClipReward max_reward": lambda number: GymTask(
        gymnasium.wrappers.ClipReward(gymnasium.make("CartPole-v1"), 0, number)
    ),
    "healthy_z_range": lambda number: make("Hopper-v5", healthy_z_range=(0, number)),
}


@pytest.mark.parametrize("kind", [int, np.float64, np.float32, np.int64])
@pytest.mark.parametrize("option", TASKS)
def test_only_the_value_counts(option, kind):
    task_with = TASKS[option]
    assert f"its {option} is" in between(task_with(kind(2)), task_with(kind(20)))
    assert between(task_with(kind(2)), task_with(2.0)) is None
    assert between(task_with(2.0), task_with(kind(2))) is None


@pytest.mark.parametrize(
    ("one", "other"),
    [(Fraction(1, 2), Fraction(1, 3)), (np.array(2), np.array(3)), (np.zeros(99), np.eye(1, 99, 98)[0])],
)
def test_so_do_fractions_and_arrays(one, other):
    assert "its g is" in between(TASKS["g"](one), TASKS["g"](other))
    assert between(TASKS["g"](one), TASKS["g"](one)) is None


def test_an_option_that_only_one_side_has_is_a_difference():
    plain, changed = make("CartPole-v1"), make("CartPole-v1", sutton_barto_reward=np.True_)
    assert "sutton_barto_reward" in between(plain, changed)
    assert "sutton_barto_reward" in between(changed, plain)


def test_a_familys_own_arguments_count_too():
    assert "no_op is 7" in between(RamAtari("Pong", np.int64(5)), RamAtari("Pong", np.int64(7)))


def test_a_pool_refuses_another_numpy_option():
    with (
        inline(lambda: TASKS["g"](np.float64(2))) as pool,
        inline(lambda: TASKS["g"](np.float64(20))) as other,
    ):
        pool.reset()
        with pytest.raises(SnapshotError, match=r"g\b.*20"):
            other.load_state_dict(pool.state_dict())


def test_what_a_released_snapshot_did_not_record_is_not_compared():
    released = codec.decode(files.unseal(files.read(FILES / "pendulum.snapshot"), "")["tasks"][0])["settings"]
    for speed in (np.float32(8), 5):
        task = with_constant("max_speed", speed)
        task.env.unwrapped.g = np.float64(9)
        assert difference(released, TaskState(task).settings()) is None
    assert "its g is 3.0" in difference(released, TaskState(TASKS["g"](np.float64(3))).settings())
