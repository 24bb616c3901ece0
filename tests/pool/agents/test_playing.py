from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from deeprl_tasks import (
    MultiTask,
    NotReady,
    ParallelizedTask,
    PettingZooTask,
    TaskError,
    evaluate,
    load_results,
    make,
)
from tests.pool.agents.by_hand import ByHand, check_position, check_step, play_beside
from tests.pool.agents.envs import (
    KAZ,
    REAL,
    NestedRelay,
    Relay,
    UnevenRelay,
    connect_four,
    real,
    spread,
    two_games,
)
from tests.pool.conftest import on_transports
from tests.tasks.contract import same

ONES = np.ones((2, 3), int)


@pytest.mark.parametrize("name", REAL)
def test_real_envs_play_as_they_do_by_hand(name):
    build, steps = REAL[name]
    with ParallelizedTask(build, 2, processes=0, global_state=name != "connect_four") as tasks:
        episodes, left = play_beside(tasks, build, steps)
    assert episodes >= 2
    assert left or name != "knights_archers_zombies"


@on_transports("inline", "pipes", "python", "ray")
@pytest.mark.parametrize("env", [Relay, NestedRelay, UnevenRelay])
@pytest.mark.sweep(at_most=2)
def test_agents_leave_and_join(make_pool, env):
    with make_pool(env, 3, global_state=True) as tasks:
        assert play_beside(tasks, env, 9) == (6, 6)


def test_the_pool_describes_its_agents():
    with ParallelizedTask("mpe2.simple_spread_v4:parallel_env", 2, processes=0) as tasks:
        assert tasks.agents == ("agent_0", "agent_1", "agent_2")
        assert (tasks.reward_parts, tasks.turn_based, tasks.global_states) == (3, False, None)
        assert tasks.action_space == spaces.MultiDiscrete([5, 5, 5])
        assert tasks.action_spaces["agent_1"] == spaces.Discrete(5)
        assert not tasks.acting.any()
        assert tasks.reset().shape == (2, 3, 18)
        assert tasks.reset(1) in tasks.observation_space
        assert same(tasks.latest_states()[1], tasks.call("state")[1].reshape(3, 18))
    with ParallelizedTask("CartPole-v1", 2, processes=0) as tasks:
        assert tasks.agents is tasks.acting is tasks.present is tasks.observation_spaces is None


def test_a_turn_based_game_pays_each_agent_what_last_would_have_told_it():
    env, moves = connect_four(), [0, 1, 0, 1, 0, 1, 0]
    env.reset()
    paid, remaining = dict.fromkeys(env.agents, 0), iter(moves)
    for agent in env.agent_iter():
        _, reward, terminated, _, _ = env.last()
        paid[agent] += reward
        env.step(None if terminated else next(remaining))
    with ParallelizedTask(connect_four, 1, processes=0) as tasks:
        tasks.reset()
        assert tasks.turn_based
        # The other agent's action is ignored, whatever it is.
        rewards = [tasks.step(np.where(tasks.acting, move, -1))[1] for move in moves]
    assert np.sum(rewards, axis=(0, 1)).tolist() == list(paid.values()) == [1, -1]


@on_transports("pipes", "ray")
def test_subsets_and_send_keep_each_tasks_own_flags(make_pool):
    envs = [ByHand(Relay(), seed) for seed in range(3)]
    with make_pool(Relay, 3, global_state=True) as tasks:
        tasks.reset([1], seed=[1])
        assert tasks.acting.sum(1).tolist() == [0, 2, 0]
        tasks.reset([2, 0], seed=[2, 0])
        for ids in ([2], [2, 0], [0, 1, 2], [2]):
            tasks.send(np.ones((len(ids), 3), int), ids)
            received, (_, rewards, dones, infos) = tasks.recv()
            for place, task in enumerate(received):
                expected, ends = envs[task].step(dict.fromkeys("abc", 1))
                assert rewards[place].tolist() == [expected.get(agent, 0) for agent in "abc"]
                for agent, (state, _) in ends.items():
                    assert same(infos[place]["agents"][agent]["terminal_observation"], state)
                if dones[place]:
                    envs[task].reset()
            check_position(tasks, tasks.latest_states(), envs)


def test_infos_are_by_agent_and_a_tasks_end_has_the_last_states():
    with ParallelizedTask(Relay, 2, processes=0, global_state=True, autoreset=False) as tasks:
        tasks.reset()
        assert tasks.reset_infos[0] == {"agents": {"a": {"first": True}, "b": {}, "c": {}}}
        assert tasks.step(ONES)[3][0]["agents"] == {"a": {}, "b": {}, "c": {"at": 1}}
        states, _, _, infos = [tasks.step(ONES) for _ in range(3)][-1]
        assert states[:, :, 0].tolist() == [[0, 5, 5]] * 2
        assert same(infos[1]["terminal_observation"], states[1])
        assert infos[1]["agents"]["b"]["episode"] == {"r": pytest.approx(4), "l": 3}
        assert infos[1]["terminal_global_state"]["steps"] == 4
        assert infos.array("truncated").tolist() == [[False, True, True]] * 2
        assert not tasks.acting.any()
        with pytest.raises(NotReady, match="finished"):
            tasks.step(ONES)


def test_views_do_not_let_zeros_into_the_pools_own_states():
    with ParallelizedTask(Relay, 2, processes=0, copy=False) as tasks:
        assert play_beside(tasks, Relay, 5) == (2, 2)


def test_masks_in_the_agents_infos_are_joined():
    class Masked(Relay):
        def step(self, actions):
            *results, infos = super().step(actions)
            return *results, {**infos, "b": {"action_mask": np.array([0, 1, 1], np.int8)}, "weather": 7}

    with ParallelizedTask(Masked, 2, processes=0) as tasks:
        tasks.reset()
        infos = tasks.step(ONES)[3]
    assert infos.array("action_mask").tolist() == [[[0, 0, 0], [0, 1, 1], [0, 0, 0]]] * 2
    assert infos.array("weather").tolist() == [7, 7]


def test_a_multi_task_of_two_games_plays_as_it_does_alone(tmp_path):
    with two_games() as multi, ParallelizedTask(two_games, 1, tmp_path, processes=0) as tasks:
        expected, states = multi.reset(seed=4), tasks.reset(seed=[4])
        scores = {}
        while multi.agents:
            assert tasks.acting[0].tolist() == [agent in multi.agents for agent in tasks.agents]
            assert all(same(expected[agent], states[0, tasks.agents.index(agent)]) for agent in multi.agents)
            actions = tasks.sample_actions()
            expected, paid, _, own = multi.step({agent: batch[0] for agent, batch in actions.items()})
            states, rewards, dones, infos = tasks.step(actions)
            assert rewards[0].tolist() == [paid.get(agent, 0) for agent in tasks.agents]
            scores |= {f"r/{agent}": info["episode"]["r"] for agent, info in own.items() if "episode" in info}
    assert dones[0]
    assert scores.items() < infos[0]["episode"].items()
    assert {name: column.item() for name, column in load_results(tmp_path).columns.items()} == scores


def test_an_agents_return_is_the_one_that_its_own_monitor_reports():
    def clipped():
        env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1", max_episode_steps=3))
        return gymnasium.wrappers.TransformReward(env, lambda reward: reward / 4)

    with ParallelizedTask(
        lambda log_dir: MultiTask({7: clipped, 8: clipped}, log_dir), 1, processes=0
    ) as tasks:
        tasks.reset()
        _, rewards, _, infos = [tasks.step([[0, 1]]) for _ in range(3)][-1]
    assert rewards.tolist() == [[0.25, 0.25]]
    assert infos[0]["episode"] | {"t": 0} == {"r": 6, "l": 3, "t": 0, "r/7": 3, "r/8": 3}


def test_episode_files_have_a_column_for_each_agent_and_stable_baselines_reads_them(tmp_path):
    from stable_baselines3.common.monitor import load_results as load_with_sb3

    with ParallelizedTask(Relay, 2, tmp_path / "pool", processes=0) as tasks:
        tasks.reset()
        for _ in range(8):
            tasks.step(ONES)
    with make("tests.pool.agents.envs:Relay", tmp_path / "alone") as task:
        for _ in range(4):
            task.reset()
            while task.agents:
                task.step(dict.fromkeys(task.acting, 1))
        assert task.episode_results().returns.round(6).tolist() == [11.3] * 4
    for folder in ("pool", "alone"):
        frame = load_with_sb3(tmp_path / folder)
        assert (
            frame[["r", "l", "r/a", "r/b", "r/c"]].round(6).to_numpy().tolist() == [[11.3, 4, 2.3, 4, 5]] * 4
        )


def test_a_task_alone_has_dicts_by_agent():
    with PettingZooTask(connect_four()) as task:
        assert list(task.reset(seed=0)) == task.agents == ["player_0", "player_1"]
        assert list(task.sample_action()) == task.acting == ["player_0"]
        with pytest.raises(ValueError, match="Agent 'player_0': Expected an integer from 0 to 6"):
            task.step({"player_0": 7})
        for move in [0, 1, 0, 1, 0, 1, 0]:
            _, rewards, dones, _ = task.step({task.acting[0]: move})
    assert rewards == {"player_0": 1, "player_1": -1}
    assert dones == {"player_0": True, "player_1": True, "__all__": True}


def test_an_env_that_goes_on_listing_an_agent_that_has_ended_is_not_asked_to_play_it():
    class Careless(Relay):
        def step(self, actions):
            self.agents = list(actions)
            states, rewards, terminations, truncations, infos = super().step(actions)
            self.agents = self.possible_agents
            return {"a": self.observe("a")} | states, rewards, {"a": True} | terminations, truncations, infos

    with ParallelizedTask(Careless, 2, processes=0) as tasks:
        tasks.reset()
        results = [tasks.step(ONES) for _ in range(4)]
    assert [infos.array("terminated")[0, 0] for *_, infos in results] == [False, True, False, False]
    assert [dones[0] for _, _, dones, _ in results] == [False, False, False, True]


@pytest.mark.parametrize(
    "build", [spread, connect_four, REAL["pursuit"][0], real(KAZ, max_cycles=3), two_games]
)
def test_videos_need_no_render_mode(build, tmp_path):
    with ParallelizedTask(build, 1, processes=0) as tasks:
        tasks.reset()
        frame = tasks.render()[0]
        assert frame.ndim == 3
        assert frame.std() > 0
        tasks.record_video(tmp_path)
        tasks.step(tasks.sample_actions())
    assert len(tasks.video_paths()) == 1


def test_a_video_ends_with_the_last_agent(tmp_path):
    with ParallelizedTask(spread, 1, processes=0) as tasks:
        tasks.record_video(tmp_path)
        play_beside(tasks, spread, 7)
        assert len(tasks.video_paths()) == 1


@pytest.mark.parametrize(
    ("env", "actions", "message"),
    [
        (Relay, np.ones((2, 2), int), r"shape \(2, 3\).*found shape \(2, 2\).*\['a', 'b', 'c'\]"),
        (Relay, np.ones(2, int), r"shape \(2, 3\)"),
        (Relay, dict.fromkeys("abc", (1, 1)), "axis of agents"),
        (Relay, [[1, 1, 1], [1, 1, 4]], "Agent 'c': .* from 1 to 3.*action 1 is 4"),
        (Relay, [[1, 1, 1], [1.5, 1, 1]], "1.5"),
        (UnevenRelay, {"a": [1, 1], "b": [1, 1], "x": [1, 1]}, r"keys \['a', 'b', 'c'\], but found"),
        (UnevenRelay, {"a": [1, 2], "b": [1, 1], "c": [1, 1]}, r"actions\['a'\] from 0 to 1"),
        (UnevenRelay, {"a": [1], "b": [1, 1], "c": [1, 1]}, r"actions\['a'\].*shape \(2,\)"),
        (UnevenRelay, ONES, "give a dict"),
    ],
)
def test_wrong_actions_are_refused_before_anything_moves(env, actions, message):
    with ParallelizedTask(env, 2, processes=0) as tasks:
        envs = [ByHand(env(), seed) for seed in (0, 1)]
        tasks.reset(seed=[0, 1])
        with pytest.raises((TypeError, ValueError), match=message):
            tasks.step(actions)
        idle = np.array([[1, np.nan, 2]] * 2) if env is Relay else {"a": [0, 1], "b": [-5, 9], "c": [1, 1]}
        check_step(tasks, idle, tasks.step(idle), envs)


class _Stranger(Relay):
    def step(self, actions):
        states, *rest = super().step(actions)
        return {**states, "x": states["a"]}, *rest


class _Nameless(Relay):
    def __init__(self):
        pass


class _Empty(Relay):
    def reset(self, seed=None, options=None):
        self.agents = []
        return {}, {}


class _Misshapen(Relay):
    def observe(self, agent):
        return np.zeros(1 if agent == "b" else 2, np.float32)


class _OldStyle(Relay):
    def reset(self, seed=None, options=None):
        return super().reset(seed, options)[0]


class _Ambiguous(Relay):
    def __init__(self):
        self.possible_agents = [1, "1"]


def _batch_for_sb3():
    from stable_baselines3.common.vec_env import DummyVecEnv

    return DummyVecEnv([lambda: gymnasium.make("CartPole-v1")])


@pytest.mark.parametrize(
    ("task_fn", "options", "message"),
    [
        (_Stranger, {}, "only agents from possible_agents.*returned 'x'"),
        (_Nameless, {}, "`possible_agents`, but found none"),
        (_Ambiguous, {}, "Names must differ as text"),
        (_OldStyle, {}, "reset to return 2 dicts"),
        (_Empty, {}, "after a reset, but it has none"),
        (_Misshapen, {}, r"the state of 'b' to be numbers of shape \(2,\)"),
        (connect_four, {"global_state": True}, r"needs the env's state\(\)"),
        ("CartPole-v1", {"global_state": True}, "is for PettingZoo envs"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), {}, "already a batch.*return a single env"),
        (_batch_for_sb3, {}, "already a batch"),
        (lambda: ParallelizedTask("CartPole-v1", 1, processes=0), {}, "already a batch"),
    ],
)
def test_a_wrong_env_is_named_with_the_way_out(task_fn, options, message):
    with (
        pytest.raises(TaskError, match=message),
        ParallelizedTask(task_fn, 2, processes=0, **options) as tasks,
    ):
        tasks.reset()
        tasks.step(ONES)


@pytest.mark.parametrize("wrong", [["hey", "you"], [["a"] * 3, ["a"] * 2], [["a"] * 4] * 2])
def test_actions_of_no_fixed_size_are_counted_too(wrong):
    class Talking(Relay):
        def action_space(self, agent):
            return spaces.Text(5)

        def step(self, actions):
            return super().step({agent: len(word) for agent, word in actions.items()})

    with ParallelizedTask(Talking, 2, processes=0) as tasks:
        tasks.reset()
        with pytest.raises(ValueError, match="an action for each agent"):
            tasks.step(wrong)
        assert tasks.step([["hi", None, "there"]] * 2)[1].tolist() == [[2.1, 0.1, 5.1]] * 2


def test_an_agent_that_comes_back_has_a_record_for_each_life_and_one_return():
    class Returning(Relay):
        def step(self, actions):
            states, *rest = super().step(actions)
            if self.steps == 3:
                self.agents, states["a"] = self.possible_agents, self.observe("a")
            return states, *rest

    with ParallelizedTask(Returning, 1, processes=0) as tasks:
        tasks.reset()
        infos = [tasks.step([[1, 1, 1]])[3][0] for _ in range(4)]
    lives = [infos[step]["agents"]["a"]["episode"] for step in (1, 3)]
    assert lives == [{"r": pytest.approx(2.3), "l": 2}, {"r": pytest.approx(1.4), "l": 1}]
    assert infos[3]["episode"]["r/a"] == pytest.approx(3.7)


def test_a_wrapper_that_plays_one_agent_is_a_single_agent_env():
    from pettingzoo.utils import BaseWrapper

    class SelfPlay(BaseWrapper, gymnasium.Env):
        observation_space, action_space = spaces.Box(0, 1, (6, 7, 2), np.int8), spaces.Discrete(7)

        def reset(self, seed=None, options=None):
            super().reset(seed, options)
            return self.observe(self.agent_selection)["observation"], {}

    with ParallelizedTask(lambda: SelfPlay(connect_four()), 2, processes=0) as tasks:
        assert (tasks.agents, tasks.reset().shape) == (None, (2, 6, 7, 2))


def test_evaluate_leaves_the_normalisers_inside_a_multi_task_as_they_were():
    def build():
        return MultiTask(
            {"a": lambda: gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))}
        )

    with ParallelizedTask(build, 1, processes=0) as tasks:
        tasks.reset()
        counts = partial(tasks.apply, lambda task: task.tasks["a"].env.obs_rms.count)
        before = counts()
        evaluate(tasks, lambda states: [[0]], 2)
        assert counts() == before


def test_tasks_with_other_agents_do_not_share_a_pool():
    with pytest.raises(
        ValueError, match=r"the agents \['a', 'b', 'c'\] and task 1 .* the agents \['agent_0'"
    ):
        ParallelizedTask([Relay, spread], 2, processes=0)
