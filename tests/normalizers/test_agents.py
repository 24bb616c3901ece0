"""Normalisers on pools of multi-agent tasks, and on rewards with several parts."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

from deeprl_tasks import GymTask, PolicyOutput
from deeprl_tasks.normalizers import (
    ExpandDims,
    MinMaxNormalizer,
    ReturnNormalizer,
    RunningStatsNormalizer,
    normalize,
)
from deeprl_tasks.tasks.registry import build_task
from tests.pool.agents.envs import REAL, NestedRelay, Relay, TwoGoals, UnevenRelay, connect_four, spread

LAST = "terminal_observation"
ONES = np.ones((3, 3), int)
#: In each of an episode's four steps of a `Relay`, which agents get a reward.
REWARDED = np.array([[1, 1, 1], [1, 1, 1], [0, 1, 1], [0, 1, 1]], bool)


def plus_one(values):
    return values + 1


def standardised(values, seen):
    return (values - np.mean(seen, 0, float)) / np.sqrt(np.var(seen, 0, float) + 1e-6)


def test_statistics_are_of_the_agents_that_are_present_and_the_others_stay_zeros(pool):
    raw, tasks = (
        pool(Relay),
        normalize(pool(Relay), RunningStatsNormalizer(), rewards=RunningStatsNormalizer()),
    )
    seen, earned, ends = list(raw.reset()[raw.present]), [], 0
    assert not tasks.reset()[:, 1].any()
    for step in range(8):
        raw_states, raw_rewards, dones, raw_infos = raw.step(ONES)
        states, rewards, _, infos = tasks.step(ONES)
        seen += list(raw_states[raw.present])
        earned += list(raw_rewards[:, REWARDED[step % 4]].flat)
        assert_allclose(states, standardised(raw_states, seen) * raw.present[..., None], atol=1e-5)
        assert_allclose(rewards, standardised(raw_rewards, earned) * REWARDED[step % 4], atol=1e-9)
        for agent, own in raw_infos[0]["agents"].items():
            if LAST in own:
                assert_allclose(infos[0]["agents"][agent][LAST], standardised(own[LAST], seen), atol=1e-5)
                ends += 1
        if dones[0]:
            assert_allclose(
                infos[0][LAST], standardised(raw_infos[0][LAST], seen) * [[0], [1], [1]], atol=1e-5
            )
    assert ends == 6


class Pensions(Relay):
    def step(self, actions):
        states, rewards, *rest = super().step(actions)
        return states, {"a": 7.0} | rewards, *rest


def test_what_the_env_pays_an_absent_agent_is_normalised_and_not_lost(pool):
    tasks = normalize(pool(Pensions), rewards=plus_one)
    tasks.reset()
    assert [tasks.step(ONES)[1][0, 0] for _ in range(4)][2:] == [8, 8]


def test_each_agent_has_its_own_discounted_return(pool):
    normalizer = ReturnNormalizer(gamma=1)
    tasks = normalize(pool(Relay), rewards=normalizer)
    tasks.reset()
    rewards = np.array([tasks.step(ONES)[1][0] for _ in range(8)])
    assert_array_equal(rewards > 0, np.tile(REWARDED, (2, 1)))
    returns = [1.1, 2.3, 0.1, 1.3, 2.6, 4.0, 1.1, 2.3, 3.6, 5.0]
    found = normalizer.state_dict()
    assert_allclose(
        [found["count"], found["mean"], found["variance"]], [60, np.mean(returns), np.var(returns)], 1e-4
    )


@pytest.mark.parametrize("autoreset", [True, False])
def test_subsets_clones_and_snapshots(pool, autoreset):
    raw, tasks = pool(Relay, autoreset=autoreset), normalize(pool(Relay, autoreset=autoreset), plus_one)

    def calls(each):
        yield each.reset()
        yield each.step(ONES[:2], [2, 0])[0]
        yield each.reset(1)
        each.send(ONES[:1], [2])
        yield each.recv()[1][0]
        yield each.clone(2, [1])
        yield each.reset([0])
        for _ in range(2):
            yield each.step(ONES)[0]
        yield each.latest_states()
        yield each.load_state_dict(each.state_dict())

    for found, plain in zip(calls(tasks), calls(raw), strict=True):
        assert_array_equal(found, plain + (plain != 0))


def test_spaces_are_those_of_one_agent(pool):
    tasks = normalize(pool(spread), [RunningStatsNormalizer(clip=5), ExpandDims(0)])
    assert tasks.observation_spaces["agent_1"] == spaces.Box(-5, 5, (1, 18))
    assert tasks.reset().shape == (3, *tasks.observation_space.shape) == (3, 3, 1, 18)
    assert tasks.agents == tasks.pool.agents and tasks.acting.all()


def test_agents_with_other_spaces_have_statistics_of_their_own(pool):
    normalizer = RunningStatsNormalizer()
    tasks = normalize(pool(REAL["simple_adversary"][0]), normalizer)
    for states in tasks.reset().values():
        assert_allclose(states.mean(0), 0, atol=1e-5)
    assert [len(part["mean"]) for part in normalizer.state_dict().values()] == [8, 10, 10]


def test_nested_states_and_choices_by_agent(pool):
    tasks = normalize(pool(NestedRelay), plus_one)
    states = tasks.reset()
    assert states["numbers"][0, :, 0].tolist() == [2, 0, 2] and states["word"][0] == ("a", None, "c")
    tasks = normalize(pool(UnevenRelay), {"a": {"numbers": plus_one}, "b": MinMaxNormalizer()})
    assert tasks.reset(0)["b"] == 0
    tasks.reset()
    states = tasks.step(tasks.sample_actions())[0]
    assert (states["a"]["numbers"][0, 0], states["b"][0], states["c"][0]) == (3, 2 / 8, 2)
    states, _, _, infos = tasks.step(tasks.sample_actions())
    assert not states["a"]["numbers"].any() and infos[0]["agents"]["a"][LAST]["numbers"][0] == 4


def test_a_mask_is_left_alone_and_an_empty_board_counts_as_a_state(pool):
    raw, tasks = pool(connect_four), normalize(pool(connect_four), plus_one)
    states = tasks.reset()
    assert_array_equal(states["action_mask"], raw.reset()["action_mask"], strict=True)
    assert (states["observation"] == 1).all()


@pytest.mark.parametrize("processes", [0, 1])
def test_a_rollout_equals_the_loop_over_step(pool, processes):
    def policy(states):
        return PolicyOutput(np.ones(states.shape[:2], int), {"seen": states})

    statistics = [RunningStatsNormalizer() for _ in range(2)]
    looped, rolled = (
        normalize(normalize(pool(Relay, processes=count), plus_one, rewards=ReturnNormalizer()), learning)
        for count, learning in zip((0, processes), statistics, strict=True)
    )
    looped.reset(), rolled.reset()
    rollout = rolled.rollout(policy, 7)
    assert_array_equal(rollout.rewards, [looped.step(ONES)[1] for _ in range(7)])
    assert_array_equal(rollout.extras["seen"], rollout.states)
    assert_array_equal(rollout.states.any(-1), rollout.present)
    assert_array_equal(rollout.next_states.any(-1), rollout.next_present)
    assert rollout.terminal_observations.any(-1).tolist() == [[False, True, True]] * 3
    assert_array_equal(
        rollout.agent_terminal_observations[3:9], rollout.terminal_observations[:, 1:].reshape(6, 2)
    )
    for key, value in statistics[0].state_dict()[""].items():
        assert_allclose(statistics[1].state_dict()[""][key], value)


def test_a_rollout_s_policy_sees_a_waiting_agent_s_empty_board_normalised(pool):
    def policy(states):
        return PolicyOutput(states["action_mask"].argmax(-1), {"seen": states["observation"]})

    tasks = normalize(pool(connect_four), plus_one)
    tasks.reset()
    rollout = tasks.rollout(policy, 3)
    assert_array_equal(rollout.extras["seen"], rollout.states["observation"])
    assert rollout.extras["seen"].min() == 1


def test_a_rollout_of_agents_with_other_spaces(pool):
    tasks = normalize(pool(UnevenRelay), {"a": plus_one, "b": MinMaxNormalizer()})
    tasks.reset()
    rollout = tasks.rollout(lambda states: dict.fromkeys("abc", np.ones(len(states["b"]), int)), 4)
    assert rollout.states["a"]["numbers"][:, 0, 0].tolist() == [2, 3, 0, 0]
    assert rollout.states["b"][:, 0].tolist() == [0, 2 / 8, 3 / 8, 4 / 8]
    assert rollout.agent_terminal_observations["b"].tolist() == [5 / 8] * 3


def test_a_lone_multi_agent_task_is_refused_with_the_way_out():
    with build_task(Relay, None) as task, pytest.raises(TypeError, match="Normalise a pool of it"):
        normalize(task, plus_one)


@pytest.mark.parametrize("inside", [False, True])
def test_each_part_of_a_reward_is_scaled_as_if_it_were_the_only_one(pool, inside):
    if inside:
        tasks = pool(lambda: normalize(GymTask(TwoGoals()), rewards=ReturnNormalizer()), 1)
    else:
        tasks = normalize(pool(TwoGoals, 1), rewards=ReturnNormalizer())
    tasks.reset()
    found = [tasks.step([2])[1] for _ in range(4)]
    snapshot = tasks.state_dict()
    tasks.step([1])
    tasks.load_state_dict(snapshot)
    rollout = tasks.rollout(lambda states: [2], 5)
    found = np.concatenate([*found, *rollout.rewards])
    for part, episode in enumerate(([2, 2, 2], [-1, -2, -3])):
        alone = ReturnNormalizer()
        assert_allclose(found[:, part], [alone(episode[step % 3], step % 3 == 2) for step in range(9)])
    assert [(episode["r"], episode["r/0"], episode["r/1"]) for episode in rollout.episodes] == [
        (0, 6, -6)
    ] * 2


def test_rewards_that_a_wrapper_has_scalarised_stay_numbers(pool):
    summed = pool(lambda: gymnasium.wrappers.TransformReward(TwoGoals(), np.sum))
    tasks = normalize(summed, rewards=ReturnNormalizer())
    tasks.reset()
    assert_array_equal(tasks.step([0, 1, 2])[1], ReturnNormalizer()([-1, 0, 1]))
    with pytest.raises(ValueError, match="must stay 2 numbers"):
        normalize(pool(TwoGoals), rewards=lambda rewards: rewards.sum(1))


def test_global_states_have_statistics_of_their_own(pool):
    raw, statistics = pool(spread, global_state=True), RunningStatsNormalizer()
    tasks, seen = normalize(raw, statistics), []
    for step in range(7):
        infos = tasks.step(ONES)[3] if step else tasks.reset()
        seen += list(raw.global_states)
        assert_allclose(tasks.global_states, standardised_rows(raw.global_states, seen), atol=1e-3)
    assert tasks.global_states[0] in tasks.global_state_space
    assert np.abs(infos[0]["terminal_global_state"] - standardised_rows(last_global(pool), seen)).max() < 1e-3
    before = standardised_rows(raw.global_states, seen)
    rollout = tasks.rollout(lambda states: ONES, 6)
    assert_allclose(rollout.global_states[0], before, atol=1e-3)
    assert statistics.state_dict()["global"]["count"] == 3 * 13


def standardised_rows(values, seen):
    seen = np.array(seen, float)
    return (values - seen.mean(0)) / np.sqrt(seen.var(0) + 1e-6)


def last_global(pool):
    twin = pool(spread, global_state=True)
    twin.reset()
    return twin.rollout(lambda states: ONES, 6).terminal_global_states[0]


def test_global_states_of_no_declared_space_are_saved_with_their_statistics(pool):
    tasks, other = (normalize(pool(Relay, global_state=True), RunningStatsNormalizer()) for _ in range(2))
    tasks.reset()
    tasks.step(ONES[:2], [0, 2])
    other.load_state_dict(tasks.state_dict())
    np.testing.assert_equal(other.global_states, tasks.global_states)
    assert tasks.global_states["steps"][1] < 0 < tasks.global_states["steps"][0]


def test_global_states_take_a_choice_of_their_own(pool, caplog):
    raw = pool(spread, global_state=True)
    raw.reset()
    assert_allclose(normalize(raw, plus_one).global_states, raw.global_states + 1)
    assert_allclose(normalize(raw, plus_one, global_states=np.negative).global_states, -raw.global_states)
    assert_allclose(normalize(raw, plus_one, global_states=[]).global_states, raw.global_states)
    assert not caplog.text
    for_one_agent = MinMaxNormalizer(-np.ones(18), np.ones(18))
    assert_allclose(normalize(raw, for_one_agent).global_states, raw.global_states)
    assert "global_states=" in caplog.text
