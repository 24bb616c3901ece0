import torch

from deeprl_tasks import ParallelizedTask
from deeprl_tasks.adapters import to_gymnasium
from tests.pool.agents.envs import Relay


def test_the_rows_of_agents_take_actions_with_gradients():
    with ParallelizedTask(Relay, 1, processes=0) as tasks:
        envs = to_gymnasium(tasks)
        envs.reset()
        assert envs.step(torch.full([3], 2.0, requires_grad=True))[1].tolist() == [2.1, 0.1, 2.1]
