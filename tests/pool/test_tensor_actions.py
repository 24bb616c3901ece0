"""Actions as torch's and JAX's arrays."""

import subprocess
import sys
from collections import OrderedDict

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from deeprl_tasks import BaseTask, ParallelizedTask

BOX = spaces.Box(-1, 1, (2,), np.float32)
# Exact in every precision that is tried.
FLOATS = [[0.5, -0.25], [1.0, 0.125]]


class Echo(gymnasium.Env):
    observation_space = spaces.Discrete(1)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 0.0, False, False, {"action": repr(action)}


def received(space, *batches):
    """For each batch, the actions that reach two envs."""
    with ParallelizedTask(lambda: Echo(space), 2, processes=0) as tasks:
        tasks.reset()
        return [tasks.step(batch)[3].array("action").tolist() for batch in batches]


def learnt(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, requires_grad=True) * 1


class OnDevice(torch.Tensor):
    """Refuses to be read by numpy until it has been moved, as a tensor on a GPU does."""

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        return self.cpu().numpy()

    def cpu(self):
        return self.as_subclass(torch.Tensor)


@pytest.mark.parametrize(
    ("actions", "dtype"),
    [
        (learnt(FLOATS), np.float32),
        (learnt(FLOATS, torch.float64), np.float64),
        (learnt(FLOATS, torch.float16), np.float16),
        (learnt(FLOATS, torch.bfloat16), np.float32),
        (torch.tensor(FLOATS).to(torch.float8_e4m3fn), np.float32),
        (learnt(FLOATS).T.contiguous().T, np.float32),
        (list(learnt(FLOATS, torch.bfloat16)), np.float32),
        ([list(row) for row in learnt(FLOATS)], np.float32),
        (torch.tensor(FLOATS).as_subclass(OnDevice), np.float32),
    ],
)
def test_torch_floats_arrive_as_numpy_s_would(actions, dtype):
    found, expected = received(BOX, actions, np.array(FLOATS, dtype))
    assert found == expected


def test_discrete_and_nested_actions():
    assert (
        received(spaces.Discrete(3), torch.tensor([2, 0]), learnt([2, 0], torch.bfloat16)) == [["2", "0"]] * 2
    )
    push, gear = learnt(FLOATS, torch.bfloat16), torch.tensor([1, 2])
    expected, *found = received(
        spaces.Dict(push=BOX, parts=spaces.Tuple([spaces.Discrete(3)])),
        {"push": np.float32(FLOATS), "parts": ([1, 2],)},
        OrderedDict(push=push, parts=(gear,)),
        [{"push": push[task], "parts": gear[task, None]} for task in range(2)],
    )
    assert found == [expected] * 2


def test_send_copies_the_actions_and_leaves_the_graph():
    weights = torch.tensor(FLOATS, requires_grad=True)
    actions = weights * 1
    with ParallelizedTask(lambda: Echo(BOX), 2, processes=1) as tasks:
        tasks.reset()
        tasks.send(actions)
        actions.sum().backward()
        actions.detach().zero_()
        assert [tasks.recv()[1][3].array("action").tolist()] == received(BOX, np.float32(FLOATS))
    assert weights.grad.tolist() == [[1, 1], [1, 1]]


def test_tensors_are_checked_like_arrays():
    with pytest.raises(ValueError, match=r"shape \(2, 2\).*found shape \(2,\)"):
        received(BOX, learnt([0, 0]))
    with pytest.raises(ValueError, match="action 1 is 3"):
        received(spaces.Discrete(3), torch.tensor([0, 3]))
    with pytest.raises(ValueError, match=r"0\.5"):
        received(spaces.Discrete(3), learnt([0, 0.5], torch.bfloat16))


def test_a_task_without_an_action_space_gets_tensors_without_gradients():
    class Model(BaseTask):
        def reset(self):
            return np.zeros(2, np.float32)

        def step(self, action):
            return action.numpy(), 0.0, False, {}

    with ParallelizedTask(Model, 2, processes=0) as tasks:
        tasks.reset()
        assert tasks.step(learnt(FLOATS, torch.bfloat16))[0].tolist() == FLOATS


@pytest.mark.slow
def test_jax_arrays():
    # In a process of its own, because JAX starts threads, and later tests fork.
    script = f"""
import sys
import jax.numpy as jnp
import numpy as np
from deeprl_tasks import ParallelizedTask

def state_after(name, actions):
    with ParallelizedTask(name, 2, seed=0, processes=0, kernels=False) as tasks:
        tasks.reset()
        return tasks.step(actions)[0].tolist()

pushes = np.float32({FLOATS})[:, :1]
half = jnp.array(pushes, jnp.bfloat16)
for actions in (jnp.array(pushes), half, list(half), np.asarray(half)):
    assert state_after("Pendulum-v1", actions) == state_after("Pendulum-v1", pushes)
assert state_after("CartPole-v1", jnp.array([0, 1])) == state_after("CartPole-v1", [0, 1])
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
