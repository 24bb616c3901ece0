import numpy as np

from deeprl_tasks import ClassicalControl, ParallelizedTask


def with_another_action_dim():
    task = ClassicalControl()
    task.action_dim = 5
    return task


def test_a_task_whose_actions_pass_unchecked_takes_the_plain_path():
    with (
        ParallelizedTask(with_another_action_dim, 2, seed=0, processes=0) as changed,
        ParallelizedTask(ClassicalControl, 2, seed=0, processes=0) as usual,
    ):
        changed.reset()
        usual.reset()
        assert (changed.paths, usual.paths) == (["plain"] * 2, ["kernel"] * 2)
        np.testing.assert_array_equal(changed.step([1, 0])[0], usual.step([1, 0])[0])
