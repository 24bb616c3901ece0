"""``to_sb3`` and ``to_gymnasium`` on multi-agent pools, and what all adapters do with several rewards."""

import re
import runpy
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from stable_baselines3.common.evaluation import evaluate_policy

from deeprl_tasks import GymTask, MultiTask, ParallelizedTask, load_results, make
from deeprl_tasks.adapters import (
    AsyncVectorEnv,
    SubprocVecEnv,
    to_dm_env,
    to_gymnasium,
    to_pettingzoo,
    to_sb3,
)
from tests.adapters.test_snapshots import plain
from tests.pool.agents.by_hand import ByHand
from tests.pool.agents.envs import REAL, Costly, NestedRelay, Relay, TwoGoals, connect_four, spread

SPREAD = "mpe2.simple_spread_v4:parallel_env"
MODES = ["NextStep", "SameStep", "Disabled"]
TWOS = np.full(6, 2)


@pytest.fixture
def pool():
    with ExitStack() as stack:
        yield lambda task_fn, count=2, **settings: stack.enter_context(
            ParallelizedTask(task_fn, count, **{"processes": 0, **settings})
        )


def rows_by_hand(envs):
    zeros = np.zeros(envs[0].env.observation_space(envs[0].env.possible_agents[0]).shape)
    return [env.states.get(agent, zeros) for env in envs for agent in env.env.possible_agents]


@pytest.mark.parametrize(
    ("build", "settings"), [(spread, {"processes": 2}), (Relay, {"copy": False}), (REAL["pursuit"][0], {})]
)
def test_sb3_rows_are_the_agents_played_by_hand(pool, build, settings):
    envs = to_sb3(pool(build, **settings))
    by_hand, agents = [ByHand(build(), 5 + task) for task in range(2)], envs.tasks.agents
    assert (envs.num_envs, envs.action_space) == (2 * len(agents), by_hand[0].env.action_space(agents[0]))
    envs.seed(5)
    envs.action_space.seed(0)
    states, lengths, episodes = envs.reset(), np.zeros(envs.num_envs, int), 0
    np.testing.assert_array_equal(states, rows_by_hand(by_hand))
    for _ in range(13):
        actions = np.array([envs.action_space.sample() for _ in range(envs.num_envs)])
        states, rewards, dones, infos = envs.step(actions)
        for task, env in enumerate(by_hand):
            rows, acting = range(task * len(agents), (task + 1) * len(agents)), env.acting
            expected, ends = env.step(dict(zip(agents, actions[rows], strict=True)))
            for row, agent in zip(rows, agents, strict=True):
                info = infos[row]
                lengths[row] += agent in acting
                assert rewards[row] == np.float32(expected.get(agent, 0))
                assert info["absent"] == (agent not in acting)
                assert dones[row] == (agent in ends or info["absent"]) == ("terminal_observation" in info)
                assert info["TimeLimit.truncated"] == (agent in ends and not ends[agent][1])
                assert ("episode" in info) == (agent in ends)
                if agent in ends:
                    np.testing.assert_array_equal(info["terminal_observation"], ends[agent][0])
                    assert info["episode"]["r"] == pytest.approx(env.returns[agent])
                    assert info["episode"]["l"] == lengths[row]
                    lengths[row], episodes = 0, episodes + 1
            if not env.acting:
                env.reset()
        np.testing.assert_array_equal(states, rows_by_hand(by_hand))
    assert episodes >= 2 * envs.num_envs


def test_sb3_scores_each_agent_once_and_no_absent_one(pool):
    class Twos:
        def predict(self, states, **_):
            return TWOS, None

    returns, lengths = evaluate_policy(Twos(), to_sb3(pool(Relay)), 12, return_episode_rewards=True)
    assert sorted(zip(np.round(returns, 3), lengths, strict=True)) == sorted([(4.3, 2), (7, 3), (9, 4)] * 4)


def test_a_restart_cuts_short_the_agents_that_were_playing(pool, tmp_path):
    (fault := tmp_path / "fault").touch()
    envs = to_sb3(pool(partial(Relay, fault), 1, processes=1, on_failure="restart"))
    envs.reset()
    _, (before, *_), (states, rewards, dones, infos) = (envs.step(TWOS[:3]) for _ in range(3))
    assert dones.all() and not rewards.any() and states[:, 0].tolist() == [1, 0, 1]
    assert [info["TimeLimit.truncated"] for info in infos] == [False, True, True]
    assert all(info["restarted"] and "episode" not in info for info in infos)
    np.testing.assert_array_equal([info["terminal_observation"] for info in infos], before)


def test_sb3_asks_each_task_once_for_all_its_rows(pool):
    class Counting(Relay):
        calls = 0

        def count(self):
            self.calls += 1
            return self.calls

    envs = to_sb3(pool(Counting))
    envs.reset()
    assert envs.reset_infos == [{"first": True}, {}, {}] * 2
    envs.set_attr("calls", 10, indices=[-1])
    assert envs.env_method("count") == [1, 1, 1, 11, 11, 11]
    assert envs.get_attr("calls", [4, 0, 3]) == [11, 1, 11]
    assert envs.env_is_wrapped(gymnasium.Wrapper) == [False] * 6
    envs = to_sb3(pool(spread), render_mode="rgb_array")
    envs.reset()
    assert len(envs.get_images()) == 6


def summary(result):
    """Of the first task: each agent's step number or 0, its end, and whether it was absent."""
    states, _, terminated, truncated, infos = result
    assert not (terminated & truncated).any() and infos["_absent"].all()
    ends = np.select([terminated, truncated], ["x", "/"], " ")
    cells = zip(states[:3, 0], ends, infos["absent"], strict=False)
    return " ".join(f"{step:.0f}{end}{'-' if absent else ' '}" for step, end, absent in cells)


EPISODE = ["2   2 - 2  ", "3x  3   3  ", "0x- 4   4  ", "0x- 5/  5/ "]


def test_next_step_mode_gives_the_last_states_and_then_resets(pool):
    envs = RecordEpisodeStatistics(to_gymnasium(pool(Relay)))
    states, infos = envs.reset(seed=0)
    assert states in envs.observation_space and envs.single_action_space == Relay().action_space("a")
    assert infos["absent"].tolist() == [False, True, False] * 2 and infos["first"].tolist() == [1, 0, 0] * 2
    results = [envs.step(TWOS) for _ in range(9)]
    assert list(map(summary, results)) == [*EPISODE, "1   0x- 1  ", *EPISODE]
    assert not results[4][1].any() and results[4][4]["first"][0]
    for infos in (results[3][4], results[8][4]):
        assert infos["agent_episode"]["r"][:3].tolist() == pytest.approx([0, 7, 9])
        assert infos["episode"]["r"][2] == pytest.approx(9)


def test_same_step_mode_has_the_last_states_in_the_infos(pool):
    envs = to_gymnasium(pool(Relay), "SameStep")
    envs.reset(seed=0)
    results = [envs.step(TWOS) for _ in range(4)]
    assert list(map(summary, results)) == ["2   2x- 2  ", "0x  3   3  ", "0x- 4   4  ", "1x- 0/  1/ "]
    assert results[1][4]["final_obs"][0][0] == 3 and results[1][4]["_final_obs"].tolist() == [1, 0, 0] * 2
    infos = results[3][4]
    assert [state[0] for state in infos["final_obs"]] == [0, 5, 5] * 2
    assert infos["final_info"]["at"].tolist() == [0, 0, 4] * 2 and "at" not in infos and infos["first"][0]


def play(envs, steps, ended):
    """The results of so many steps, each followed by the reset that a learner would make."""
    results = []
    for _ in range(steps):
        if envs.autoreset_mode.value == "Disabled" and ended.any():
            envs.reset(options={"reset_mask": ended})
        results.append(envs.step(TWOS))
        ended = results[-1][2] | results[-1][3]
    return results, ended


def test_a_mask_resets_only_the_tasks_that_it_covers(pool):
    envs = to_gymnasium(pool(Relay), "Disabled")
    envs.reset(seed=0)
    assert list(map(summary, play(envs, 9, np.zeros(6, bool))[0])) == [*EPISODE, *EPISODE, EPISODE[0]]
    with pytest.raises(ValueError, match="rows 3 to 5"):
        envs.reset(options={"reset_mask": np.arange(6) != 3})
    states, infos = envs.reset(options={"reset_mask": np.arange(6) >= 3})
    assert states[:, 0].tolist() == [2, 2, 2, 1, 0, 1] and infos["_absent"].tolist() == [0, 0, 0, 1, 1, 1]


def test_gymnasium_seeds_and_attributes_are_those_of_the_tasks(pool):
    envs = to_gymnasium(pool(spread))
    expected = rows_by_hand([ByHand(spread(), seed) for seed in (7, 8)])
    for seed in (7, [7, 0, 0, 8, 0, 0]):
        np.testing.assert_array_equal(envs.reset(seed=seed)[0], expected)
    envs.set_attr("max_cycles", [2, 0, 0, 3, 0, 0])
    assert envs.get_attr("max_cycles") == (2, 2, 2, 3, 3, 3)
    assert [envs.step(TWOS)[3].tolist() for _ in range(3)][1:] == [[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_nested_states_come_in_rows(pool, mode):
    envs = to_gymnasium(pool(NestedRelay), mode)
    assert envs.reset()[0]["word"] == ("a", None, "c") * 2
    states, _, _, _, infos = [envs.step(TWOS) for _ in range(2)][-1]
    assert states["numbers"].shape == (6, 2) and states["word"][1:3] == ("bbb", "ccc")
    assert (states["word"][3] if mode == "NextStep" else infos["final_obs"][3]["word"]) == "aaa"


@pytest.mark.parametrize("mode", MODES)
def test_gymnasium_goes_on_from_a_snapshot_of_every_step(pool, mode):
    envs, ended = to_gymnasium(pool(Relay), mode), np.zeros(6, bool)
    envs.reset(seed=0)
    for _ in range(6):
        snapshot = envs.tasks.state_dict()
        expected, _ = play(envs, 6, ended)
        other = to_gymnasium(pool(Relay), mode)
        other.tasks.load_state_dict(snapshot)
        assert plain(play(other, 6, ended)[0]) == plain(expected)
        envs.tasks.load_state_dict(snapshot)
        _, ended = play(envs, 1, ended)


def test_sb3_goes_on_from_a_snapshot_of_every_step(pool):
    envs = to_sb3(pool(Relay))
    envs.reset()
    for _ in range(5):
        other = to_sb3(pool(Relay))
        other.tasks.load_state_dict(envs.tasks.state_dict())
        assert other.reset_infos == envs.reset_infos
        assert plain(other.step(TWOS)) == plain(envs.step(TWOS))


def test_a_multi_task_has_a_row_for_each_game(pool):
    limits = {"short": 2, "long": 3}
    games = {name: partial(make, "CartPole-v1", max_steps=steps) for name, steps in limits.items()}
    envs = to_sb3(pool(partial(MultiTask, games), 1))
    envs.reset()
    infos = [info for _ in range(3) for info in envs.step(np.zeros(2, int))[3]]
    assert [info["episode"]["r"] for info in infos if "episode" in info] == [2, 3]


@pytest.mark.parametrize("adapt", [to_sb3, to_gymnasium])
def test_what_has_no_rows_is_refused(pool, adapt):
    with pytest.raises(TypeError, match="turn-based"):
        adapt(pool(connect_four))
    with pytest.raises(TypeError, match=r"same observation space.*adversary_0"):
        adapt(pool(REAL["simple_adversary"][0]))
    envs = adapt(pool(Relay))
    envs.reset()
    for actions in (TWOS[:2], TWOS.reshape(2, 3)):
        with pytest.raises(ValueError, match="each of the 3 agents of each of the 2 tasks"):
            envs.step(actions)
    assert envs.step(np.array([2, -7, 2] * 2))[0][0, 0] == 2  # an absent agent's action may be anything


def test_interfaces_of_one_agent_name_the_way_out():
    with make(SPREAD) as task:
        for adapt, remedy in ((to_gymnasium, "a pool"), (to_dm_env, "a pool"), (to_pettingzoo, "its `env`")):
            with pytest.raises(TypeError, match=remedy):
                adapt(task)
    for kind, remedy in ((AsyncVectorEnv, "to_gymnasium"), (SubprocVecEnv, "to_sb3")):
        with pytest.raises(TypeError, match=remedy):
            kind([Relay], processes=0)


def test_vector_rewards_are_refused_where_one_number_is_needed(pool):
    for envs, action in ((to_sb3(pool(TwoGoals)), np.ones(2, int)), (to_dm_env(GymTask(TwoGoals())), 1)):
        envs.reset()
        with pytest.raises(TypeError, match="LinearReward"):
            envs.step(action)
    envs = to_sb3(pool(lambda: gymnasium.wrappers.TransformReward(TwoGoals(), sum)))
    envs.reset()
    assert envs.step(np.array([0, 2]))[1].tolist() == [-1, 1]


def test_gymnasium_passes_vector_rewards_on(pool):
    for envs in (to_gymnasium(pool(TwoGoals)), AsyncVectorEnv([TwoGoals] * 2, processes=0)):
        envs.reset()
        envs.step([1, 2])
        envs.reset(options={"reset_mask": np.array([False, True])})
        results = [envs.step([1, 2]) for _ in range(3)]
        assert results[2][1].tolist() == [[0, 0], [2, -3]] and "episode" not in results[2][4]
    env = to_gymnasium(GymTask(TwoGoals()))
    env.reset()
    assert env.step(2)[1].tolist() == [2, -1]


def test_an_episode_with_a_cost_does_not_stop_gymnasiums_statistics(pool):
    envs = RecordEpisodeStatistics(to_gymnasium(pool(Costly)))
    envs.reset()
    infos = [envs.step([0, 0])[4] for _ in range(3)][-1]
    assert infos["cost"].tolist() == [3, 3] and infos["episode"]["r"].tolist() == [3, 3]


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_the_example_beats_random_play(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--steps", "57600", "--episodes", "80", "--log-dir", str(tmp_path)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "multi_agent.py"), run_name="__main__")
    chance, trained = map(float, re.findall(r": (-\S+)", capsys.readouterr().out))
    assert trained > chance + 5
    assert "r/agent_2" in load_results(tmp_path).columns
