"""Policies that pickle cannot take as they are, or would change, arrive whole."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from deeprl_tasks import Actor, PolicyOutput
from tests.pool.conftest import on_transports


def layers():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))


def traced(network):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return torch.jit.trace(network, torch.zeros(1, 3))


def scripted(network):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return torch.jit.script(network)


def parametrized(network):
    parametrizations.spectral_norm(network[0])
    parametrizations.weight_norm(network[2])
    network.insert(1, parametrizations.orthogonal(nn.Linear(8, 8)))
    return network.eval()


def with_a_cached_output(network):
    network.cached = network(torch.zeros(1, 3))
    return network


def with_a_transposed_and_a_tied_weight(network):
    network[0].weight = nn.Parameter(torch.rand(3, 8).T)
    network.tied = network[0].weight
    return network


def compiled_in_place(network):
    network.compile(backend="eager")
    return network


FORMS = [
    traced,
    scripted,
    parametrized,
    with_a_cached_output,
    with_a_transposed_and_a_tied_weight,
    compiled_in_place,
    lambda network: torch.compile(network, backend="eager"),
    lambda network: nn.Sequential(traced(network[:2]), torch.compile(network[2], backend="eager")),
]


@on_transports("one-pipe", "ray")
@pytest.mark.slow
def test_modules_of_every_form_are_sent_with_their_latest_weights(make_pool):
    pool = make_pool("Pendulum-v1", 2)
    pool.reset()
    for form in FORMS:
        network = form(layers())
        for _ in range(2):
            rollout = pool.rollout(network, 1)
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                expected = network(torch.from_numpy(rollout.states[0]))
                np.testing.assert_allclose(rollout.actions[0], expected, atol=1e-6, err_msg=form.__name__)
                for parameter in network.parameters():
                    parameter += torch.rand_like(parameter)


@on_transports("inline", "one-pipe")
@pytest.mark.sweep(at_most=1)
def test_traced_and_compiled_functions_and_compiled_actors(make_pool):
    class Doubling(nn.Module, Actor):
        def act(self, seen, memory):
            return seen.states[:, :1].mul(2), None

    pool = make_pool("Pendulum-v1", 2)
    pool.reset()
    for policy in (
        traced(lambda states: states[:, :1] * 2),
        torch.compile(lambda states: states[:, :1] * 2, backend="eager"),
        torch.compile(Doubling(), backend="eager"),
    ):
        rollout = pool.rollout(policy, 2)
        np.testing.assert_equal(rollout.actions, rollout.states[:, :, :1] * 2)


@on_transports("inline", "fork")
@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.bfloat16, torch.complex64], ids=str)
def test_tensors_keep_their_values_whatever_their_layout(make_pool, dtype):
    whole = torch.arange(24).reshape(4, 6).to(dtype)
    tensors = [
        whole[1:, ::2].T,
        whole[2, 3],
        whole[:0],
        whole[0].expand(3, 6),
        whole.conj(),
        whole.to_sparse(),
    ]

    def described():
        return repr([(each.dtype, each.shape, each.to_dense().tolist()) for each in tensors])

    pool = make_pool("CartPole-v1", 1)
    pool.reset()
    rollout = pool.rollout(lambda states: PolicyOutput([0], {"found": [described()]}), 1)
    assert rollout.extras["found"].item() == described()


def test_a_rollout_in_this_process_leaves_the_scripts_classes_as_they_were(open_pool):
    script = {"Actor": Actor, "__name__": "__main__", "action": 0}
    exec("class Constant(Actor):\n def act(self, seen, memory): return [action], None", script)
    pool = open_pool("CartPole-v1", 1, processes=0)
    pool.reset()
    for script["action"] in (0, 1, 0):
        assert pool.rollout(script["Constant"](), 1).actions.item() == script["action"]


def test_a_policy_may_resize_a_tensor_that_it_holds(open_pool):
    scratch = torch.zeros(2**15)
    pool = open_pool("CartPole-v1", 3, processes=0)
    pool.reset()
    assert pool.rollout(lambda states: scratch.resize_(2**16).fill_(1)[:3].long(), 2).actions.sum() == 6
