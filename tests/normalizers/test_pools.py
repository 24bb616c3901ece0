"""``normalize`` on a pool."""

import io

import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from numpy.testing import assert_allclose, assert_array_equal

from deeprl_tasks import ParallelizedTask, PolicyOutput, SnapshotError, evaluate
from deeprl_tasks.adapters import to_gymnasium
from deeprl_tasks.normalizers import (
    EqualWidthBinner,
    ExpandDims,
    MinMaxNormalizer,
    RescaleNormalizer,
    RunningStatsNormalizer,
    SignNormalizer,
    normalize,
)
from tests.adapters.envs import Bare, Chatty, Counter


def learning(tasks):
    return normalize(tasks, states=RunningStatsNormalizer(), rewards=RunningStatsNormalizer())


def test_every_method_of_the_pool_is_overridden_or_hands_out_no_states(pool):
    inherited = {name for name in dir(ParallelizedTask) if name[0] != "_"} - set(
        vars(type(normalize(pool())))
    )
    assert inherited == {
        *("autoreset", "call", "call_lasting", "close", "paths", "pids", "render", "reset_infos"),
        *("sample_actions", "save", "send", "set_attr", "set_options", "average_return", "episode_results"),
        *("record_video", "stop_recording", "video_paths", "open_videos", "delete_videos"),
        *("apply", "capture", "clone", "finished", "restores", "video_series"),
        *("rollout", "agents", "acting", "present", "action_spaces", "turn_based", "info_masks"),
        *("reset", "new_episodes", "finishes_within", "autoreset_mode", "terminate", "start_call"),
        *("profile", "inside_evaluate"),
    }


def test_states_rewards_and_terminal_observations(pool):
    tasks = normalize(pool(lambda: Counter(2)), states=[MinMaxNormalizer(), ExpandDims()], rewards=np.sign)
    assert tasks.state_dim == tasks.observation_space.shape == (1, 2) and tasks.pool.state_dim == 2
    assert_allclose(tasks.reset(options={"start": 10}), [[[0.5, 0]]] * 3)
    assert_allclose(tasks.reset(1), [[0.5, 0]])
    assert_allclose(tasks.step([0, 0], ids=[2, 0])[0], [[[0.55, 0]]] * 2)
    tasks.send([0, 0, 0])
    _, (states, rewards, dones, infos) = tasks.recv()
    assert_allclose(states[:, 0, 0], [0.5, 0.55, 0.5])
    assert rewards.tolist() == [1, 1, 1] and rewards.dtype == np.float64
    for info in infos[dones]:
        assert_allclose(info["terminal_observation"], [[0.6, 0]])
        assert info["episode"]["r"] == 6
    assert tasks.episode_results().returns.tolist() == [6, 6]


def test_the_rest_of_the_interface_acts_on_the_pool(pool, tmp_path):
    raw = pool()
    with normalize(raw, states=SignNormalizer()) as tasks:
        tasks.autoreset = False
        tasks.set_attr("gravity", 5.0)
        assert not raw.autoreset and tasks.get_attr("gravity") == raw.get_attr("gravity") == [5.0] * 3
        assert (len(tasks), tasks.name, tasks.action_dim, tasks.pids) == (3, "CartPole-v1", 2, raw.pids)
        tasks.record_video(tmp_path, ids=[0])
        tasks.reset()
        tasks.step(tasks.sample_actions())
    assert len(raw.video_paths()) == 1 and tasks.video_paths() == raw.video_paths()
    with pytest.raises(RuntimeError, match="closed"):
        raw.reset()


def test_statistics_learn_from_each_state_once_and_not_from_terminal_ones(pool):
    normalizer = RunningStatsNormalizer()
    raw, tasks = pool(), normalize(pool(), states=normalizer)
    seen, ends = [raw.reset()], 0
    tasks.reset()
    for _ in range(40):
        actions = raw.sample_actions()
        raw_states, _, dones, raw_infos = raw.step(actions)
        states, _, _, infos = tasks.step(actions)
        seen.append(raw_states)
        mean, scale = np.mean(seen, (0, 1), float), np.sqrt(np.var(seen, (0, 1), float) + 1e-6)
        assert_allclose(states, (raw_states - mean) / scale, atol=1e-5)
        for info, raw_info in zip(infos[dones], raw_infos[dones], strict=True):
            assert_allclose(
                info["terminal_observation"], (raw_info["terminal_observation"] - mean) / scale, 1e-5
            )
            ends += 1
    assert ends and not normalizer.read_only


def test_nested_states_and_tasks_without_a_space(pool):
    tasks = normalize(pool(Chatty), states=RescaleNormalizer(2))
    states = tasks.reset(options={"start": 4})
    assert states["position"].tolist() == [[8, 8]] * 3 and states["parts"][1] == ("x",) * 3
    tasks = normalize(pool(Bare), states=ExpandDims())
    assert tasks.observation_space is None
    assert tasks.reset().shape == (3, 1, 2) and tasks.state_dim == (1, 2)


@pytest.mark.parametrize("processes", [0, 2])
def test_a_rollout_equals_the_loop_over_step(pool, processes):
    def policy(states):
        return states[:, 2] % 2

    looped, rolled = (
        normalize(pool(processes=count), states=EqualWidthBinner(50, -1, 1), rewards=RescaleNormalizer(0.5))
        for count in (0, processes)
    )
    states, last_states = looped.reset(), []
    rolled.reset()
    assert rolled.rollout(policy, 1).terminal_observations.shape == (0, 4)
    states = looped.step(policy(states))[0]
    rollout = rolled.rollout(policy, 60)
    for step in range(60):
        assert_array_equal(rollout.states[step], states)
        states, rewards, dones, infos = looped.step(policy(states))
        assert_array_equal(rollout.rewards[step], rewards)
        last_states += [info["terminal_observation"] for info in infos[dones]]
    assert_array_equal(rollout.next_states, states)
    assert last_states and rollout.terminal_observations.tolist() == np.array(last_states).tolist()


def test_a_rollout_returns_the_states_that_a_torch_policy_saw_and_then_learns(pool):
    class Echo(torch.nn.Module):
        def forward(self, states):
            return PolicyOutput(states[:, 2].gt(0).long(), {"seen": states})

    normalizer = RunningStatsNormalizer()
    tasks = normalize(pool(), states=normalizer)
    tasks.reset()
    for _ in range(2):
        rollout = tasks.rollout(Echo(), 10)
        assert_array_equal(rollout.extras["seen"], rollout.states)
    assert normalizer.state_dict()[""]["count"] == 3 * 21


@pytest.mark.parametrize("wrap", [learning, lambda tasks: learning(learning(tasks))], ids=["once", "twice"])
@pytest.mark.parametrize("through", ["file", "checkpoint"])
def test_a_snapshot_holds_the_statistics(pool, wrap, through, tmp_path):
    first, second = wrap(pool("Pendulum-v1")), wrap(pool("Pendulum-v1", seed=1))
    first.reset()
    for _ in range(10):
        states = first.step(first.sample_actions())[0]
    if through == "file":
        first.save(tmp_path / "pool")
        assert_array_equal(second.load(tmp_path / "pool"), states)
    else:
        torch.save(first.state_dict(), file := io.BytesIO())
        assert_array_equal(second.load_state_dict(torch.load(io.BytesIO(file.getvalue()))), states)
    for _ in range(10):
        actions = first.sample_actions()
        for found, expected in zip(second.step(actions)[:2], first.step(actions)[:2], strict=True):
            assert_array_equal(found, expected)


def test_a_refused_snapshot_leaves_the_statistics(pool):
    normalizer = RunningStatsNormalizer()
    tasks, plain = normalize(pool(), states=normalizer), pool()
    larger = normalize(pool(count=4), states=RunningStatsNormalizer())
    for each in (tasks, plain, larger):
        each.reset()
    before = normalizer.state_dict()
    for other, words in [(plain, "other normalisers"), (larger, "4 tasks")]:
        with pytest.raises(SnapshotError, match=words):
            tasks.load_state_dict(other.state_dict())
        assert normalizer.state_dict() == before
    tasks.load_state_dict(plain.state_dict(), strict=False)
    assert normalizer.state_dict() == before
    normalize(pool(), states=SignNormalizer()).load_state_dict(plain.state_dict())


def test_evaluate_gives_the_policy_normalised_states_and_reports_raw_returns(pool):
    tasks = normalize(pool(), states=RescaleNormalizer(-1), rewards=RescaleNormalizer(0.1))
    found = evaluate(tasks, lambda states: (states[:, 2] < 0).astype(int), 7)
    expected = evaluate(pool(), lambda states: (states[:, 2] > 0).astype(int), 7)
    assert found.returns.tolist() == expected.returns.tolist()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_under_to_gymnasium(pool, mode):
    plain = to_gymnasium(pool(), mode)
    scaled = to_gymnasium(normalize(pool(), states=RescaleNormalizer(2), rewards=RescaleNormalizer(3)), mode)
    assert_array_equal(scaled.single_observation_space.high, 2 * plain.single_observation_space.high)
    assert_array_equal(scaled.reset(seed=1)[0], 2 * plain.reset(seed=1)[0])
    for _ in range(30):
        (states, rewards, done, _, infos), found = plain.step([0, 1, 0]), scaled.step([0, 1, 0])
        assert_array_equal(found[0], 2 * states)
        assert_array_equal(found[1], 3 * rewards)
        for row in done.nonzero()[0] if mode is AutoresetMode.SAME_STEP else ():
            assert_array_equal(found[4]["final_obs"][row], 2 * infos["final_obs"][row])
        if mode is AutoresetMode.DISABLED and done.any():
            options = {"reset_mask": done}
            assert_array_equal(scaled.reset(options=options)[0], 2 * plain.reset(options=options)[0])
