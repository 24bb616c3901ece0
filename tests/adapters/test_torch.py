import dataclasses

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from deeprl_tasks import Actor, ParallelizedTask, PolicyOutput, evaluate, make
from deeprl_tasks.adapters import to_torch
from deeprl_tasks.adapters import torch as torch_adapter
from deeprl_tasks.normalizers import RescaleNormalizer, normalize
from tests.adapters.envs import Chatty, Counter
from tests.pool.agents.envs import Relay


def start(task_fn="CartPole-v1", **settings):
    return ParallelizedTask(task_fn, 3, seed=0, processes=0, **settings)


def assert_tensors_of(found, expected):
    """Wherever ``expected`` has numbers from numpy, ``found`` has a tensor of them, in the same dtype."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        assert_tensors_of(tuple(found.values()), tuple(expected.values()))
    elif isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            assert_tensors_of(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        assert_array_equal(found.numpy(), expected, strict=True)
    else:
        assert found == expected


def assert_rollout_of(found, expected):
    assert len(found.episodes) == len(expected.episodes) > 0
    for field in dataclasses.fields(expected):
        if field.name != "episodes":  # they have times
            assert_tensors_of(getattr(found, field.name), getattr(expected, field.name))


class Leaning(torch.nn.Module):
    def forward(self, states):
        return PolicyOutput(states[:, 2].gt(0).long(), {"angles": states[:, 2]})


def test_every_method_of_the_pool_is_defined_or_hands_out_no_arrays():
    with to_torch(start()) as tasks:
        passed_on = {name for name in dir(ParallelizedTask) if name[0] != "_"} - set(vars(type(tasks)))
    assert passed_on - {*torch_adapter._ARRAYS, *torch_adapter._METHODS} == {
        *("apply", "call", "call_lasting", "get_attr", "set_attr", "set_options", "capture", "save"),
        *("close", "finished", "evaluating", "new_episodes", "observation_space", "paths", "pids", "render"),
        *("reset_infos", "restores", "state_dict", "average_return", "episode_results", "record_video"),
        *("stop_recording", "video_paths", "video_series", "open_videos", "delete_videos"),
        *("agents", "action_spaces", "observation_spaces", "turn_based"),
        *("autoreset", "autoreset_mode", "start_call", "finishes_within", "terminate"),
        *("profile", "inside_evaluate", "global_state_space"),
    }


@pytest.mark.parametrize("task_fn", ["CartPole-v1", "FrozenLake-v1", Chatty])
def test_steps_are_the_pool_s(task_fn):
    with start(task_fn) as plain, to_torch(start(task_fn)) as tasks:
        assert_tensors_of(tasks.reset(), plain.reset())
        ends = 0
        for _ in range(30):
            *found, infos = tasks.step(tasks.sample_actions())
            *expected, plain_infos = plain.step(plain.sample_actions())
            assert_tensors_of(tuple(found), tuple(expected))
            for info, plain_info in zip(infos[found[2]], plain_infos[expected[2]], strict=True):
                assert_tensors_of(info["terminal_observation"], plain_info["terminal_observation"])
                ends += 1
        assert ends


def test_subsets_snapshots_and_clones(tmp_path):
    def calls(tasks, ids):
        yield tasks.reset()
        yield tasks.reset(ids(1), seed=4)
        yield tasks.reset(ids([True, False, True]))
        yield tasks.step([0, 1], ids([2, 0]))[:3]
        tasks.send([1], ids([1]))
        ready, result = tasks.recv()
        yield ready.tolist(), *result[:3]
        yield tasks.latest_states()
        yield tasks.clone(ids(0), ids([1]))
        yield tasks.restore(tasks.capture(ids([2])), ids([0]))
        yield tasks.load_state_dict(tasks.state_dict())
        tasks.save(tmp_path / "pool")
        yield tasks.load(tmp_path / "pool")

    with start() as plain, to_torch(start()) as tasks:
        assert_tensors_of(tuple(calls(tasks, torch.tensor)), tuple(calls(plain, lambda ids: ids)))


def test_rollouts_of_a_normalised_pool():
    plain, tasks = (normalize(start(), RescaleNormalizer(2), rewards=RescaleNormalizer(3)) for _ in range(2))
    with plain, to_torch(tasks) as tasks:
        plain.reset(), tasks.reset()
        assert_rollout_of(tasks.rollout(Leaning(), 60), plain.rollout(Leaning(), 60))


def test_a_collector_and_an_actor_s_memory():
    class Summing(torch.nn.Module, Actor):
        def start(self, observation_space, action_space):
            return {"sums": (torch.zeros(4),)}

        def act(self, seen, memory):
            return seen.states[:, 2].gt(0).long(), {"sums": (memory["sums"][0] + seen.states,)}

    with start() as plain, to_torch(start()) as tasks:
        plain.reset(), tasks.reset()
        with tasks.collect(Summing(), 60, ahead=1) as rollouts:
            for _ in range(3):
                assert_rollout_of(next(rollouts), plain.rollout(Summing(), 60))


def test_several_agents():
    with start(Relay, global_state=True) as plain, to_torch(start(Relay, global_state=True)) as tasks:
        assert_tensors_of(tasks.reset(), plain.reset())
        for step in range(1, 5):
            # Agents that do not act get 0, which is no action of theirs.
            *found, infos = tasks.step(tasks.acting.bfloat16().requires_grad_())
            *expected, plain_infos = plain.step(plain.acting.astype(int))
            assert_tensors_of(tuple(found), tuple(expected))
            for name in ("acting", "present", "global_states"):
                assert_tensors_of(getattr(tasks, name), getattr(plain, name))
            if step == 2:
                assert_tensors_of(infos[0]["agents"]["a"], plain_infos[0]["agents"]["a"])
        for key in ("terminal_observation", "terminal_global_state"):
            assert_tensors_of(infos[0][key], plain_infos[0][key])
        assert_rollout_of(*(each.rollout(lambda states: np.ones((3, 3), int), 5) for each in (tasks, plain)))


def test_the_cpu_makes_no_copy():
    with to_torch(start(copy=False)) as tasks:
        tasks.reset()
        tensors, arrays = tasks.step([0, 0, 0])[:3], tasks.pool.step([0, 0, 0])[:3]
        assert [each.data_ptr() for each in tensors] == [each.ctypes.data for each in arrays]


def test_arrays_that_torch_cannot_share_are_copied():
    with start() as plain, to_torch(normalize(start(), lambda states: states[:, ::-1])) as tasks:
        assert_tensors_of(tasks.reset(), plain.reset()[:, ::-1])


def test_another_device():
    with to_torch(start(lambda: Counter(1)), "meta") as tasks:
        tasks.reset()
        *results, infos = tasks.step([0, 0, 0])
        rollout = tasks.rollout(lambda states: [0] * len(states), 2)
    found = [*results, infos[0]["terminal_observation"], rollout.states, rollout.actions]
    assert {each.device.type for each in found} == {"meta"}


def test_arrays_for_a_gpu_are_pinned_first(monkeypatch):
    # Torch pins nothing without a GPU, so the meta device and a copy stand in.
    pinned = []
    monkeypatch.setattr("deeprl_tasks.adapters.torch._PINNING", ("meta",))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pinned.append(tensor) or tensor.clone())
    with start() as plain, to_torch(start(), "meta") as tasks:
        assert tasks.reset().is_meta
        assert_tensors_of(tuple(pinned), (plain.reset(),))


def test_the_rest_acts_on_the_pool():
    with start() as plain, to_torch(start()) as tasks:
        assert_array_equal(evaluate(tasks, Leaning(), 4).returns, evaluate(plain, Leaning(), 4).returns)
        tasks.autoreset = False
        assert (tasks.pool.autoreset, len(tasks), tasks.state_dim) == (False, 3, 4)
    with pytest.raises(RuntimeError, match="closed"):
        tasks.pool.reset()


def test_bad_input():
    with pytest.raises(TypeError, match="For one task"):
        to_torch(make("CartPole-v1"))
    with start() as tasks:
        for device in ("gpu", "cuda:99", 1.5):
            with pytest.raises(ValueError, match="device that torch can use"):
                to_torch(tasks, device)
        with pytest.raises(TypeError, match="to_torch"):
            normalize(to_torch(tasks))
