import itertools
import json
import os
import signal

import gymnasium
import numpy as np
import pytest
import torch

from deeprl_tasks import (
    Actor,
    GymTask,
    ParallelizedTask,
    PixelAtari,
    PolicyOutput,
    WorkerDied,
    evaluate,
    load_results,
    load_runs,
    make,
    summary_table,
)
from deeprl_tasks.normalizers import RunningStatsNormalizer, normalize
from tests.adapters.envs import Bare, Chatty, Counter, Lives
from tests.pool.agents.envs import Costly, Relay, TwoGoals, UnevenRelay, connect_four, spread


def still(states):
    return np.zeros(len(states), int)


def leaning(states):
    return (states[:, 2] > 0).astype(int)


@pytest.mark.parametrize("processes", [0, 2])
def test_short_episodes_are_not_favoured(processes, tmp_path):
    task_fns = [lambda length=length: Counter(length) for length in (1, 10, 3)]
    sizes = set()

    def policy(states):
        sizes.add(len(states))
        return still(states)

    with ParallelizedTask(task_fns, 3, tmp_path, processes=processes) as tasks:
        results = evaluate(tasks, policy, 8)
    assert results.lengths.tolist() == [1, 1, 1, 3, 3, 10, 10, 10]
    assert results.returns.tolist() == (3 * results.lengths).tolist()
    assert results.columns["task"].tolist() == [0, 0, 0, 2, 2, 1, 1, 1]
    assert sizes == {3}
    assert load_results(tmp_path).lengths.tolist() == results.lengths.tolist()


def test_fewer_episodes_than_tasks():
    with ParallelizedTask([lambda: Counter(5), lambda: Counter(1)], 4, processes=0) as tasks:
        assert evaluate(tasks, still, 1).lengths.tolist() == [5]


def test_each_task_of_a_pool_plays_as_it_would_alone():
    def policy(states):
        return {
            "push": np.sin(states["position"]),
            "gear": np.array([len(word) % 3 for word in states["parts"][1]]),
        }

    with ParallelizedTask(Chatty, 3, processes=0) as tasks:
        results = evaluate(tasks, policy, 12, seed=[4, 5, 6])
    for task in range(3):
        alone = evaluate(GymTask(Chatty()), policy, 4, seed=4 + task)
        assert results.returns[results.columns["task"] == task].tolist() == alone.returns.tolist()


def test_a_seed_repeats_the_results_and_games_are_named():
    with ParallelizedTask(["CartPole-v0", "CartPole-v1"], 2, processes=0) as tasks:
        first, second, other = (evaluate(tasks, leaning, 6, seed=seed) for seed in (1, 1, 2))
    assert first.returns.tolist() == second.returns.tolist() != other.returns.tolist()
    assert {game: len(its) for game, its in first.by_game().items()} == {"CartPole-v0": 3, "CartPole-v1": 3}


@pytest.mark.parametrize("autoreset", [True, False])
def test_a_pool_counts_games_from_their_start(autoreset):
    with ParallelizedTask(Lives, 2, processes=0, autoreset=autoreset) as tasks:
        tasks.reset()
        for _ in range(2):
            tasks.step([0, 0])
        assert evaluate(tasks, still, 3).returns.tolist() == [18] * 3
        assert tasks.autoreset == autoreset


def test_a_task_counts_games_from_their_start():
    task = GymTask(Lives())
    task.reset()
    for _ in range(2):
        task.step(0)
    assert evaluate(task, still, 2).lengths.tolist() == [6, 6]


def test_atari_gives_the_score_of_whole_games():
    def play(tasks, seed):
        generator = np.random.default_rng(0)
        return evaluate(tasks, lambda states: generator.integers(6, size=1), 1, seed=seed)

    with PixelAtari("SpaceInvaders", episode_life=False) as task:
        plain = play(task, 3)
    with PixelAtari("SpaceInvaders", clip_rewards=True) as task:
        alone = play(task, 3)
    with ParallelizedTask(lambda: PixelAtari("SpaceInvaders", clip_rewards=True), 1, processes=0) as tasks:
        pooled = play(tasks, [3])
    assert alone.returns[0] == pooled.returns[0] and alone.lengths[0] == pooled.lengths[0]
    # Aliens are worth multiples of 5, and one life is a third of a game.
    assert alone.returns[0] > 0 and alone.returns[0] % 5 == 0 and alone.lengths[0] > plain.lengths[0] / 2


def test_an_episode_that_a_restart_cut_off_is_played_again():
    class Fragile(Counter):
        def step(self, action):
            if action:
                raise OSError("broken")
            return super().step(action)

    actions = iter([0, 1, 0, 0, 0, 0])
    with ParallelizedTask(Fragile, 1, processes=0, on_failure="restart") as tasks:
        assert evaluate(tasks, lambda states: [next(actions)], 1).lengths.tolist() == [4]


def test_tasks_without_spaces_or_with_an_episode_key_of_their_own():
    class Numbered(Bare):
        def step(self, action):
            return *super().step(action)[:3], {"episode": 7}

    for task_fn in (Bare, Numbered):
        with ParallelizedTask(task_fn, 2, processes=0) as tasks:
            assert evaluate(tasks, still, 3).returns.tolist() == [6] * 3
        assert evaluate(task_fn(), still, 2, seed=0).returns.tolist() == [6] * 2


def test_a_torch_module_with_extras_is_a_policy():
    class Leaning(torch.nn.Module):
        def forward(self, states):
            return PolicyOutput(states[:, 2].gt(0).long(), {"angles": states[:, 2]})

    found, expected = (evaluate(make("CartPole-v1"), policy, 2, seed=0) for policy in (Leaning(), leaning))
    assert found.returns.tolist() == expected.returns.tolist()


class Counting(Actor):
    """Remembers its steps since an episode's start, and notes all that it is shown."""

    def __init__(self):
        self.shown = []

    def start(self, observation_space, action_space):
        return {"steps": np.int64(10 * action_space.n)}

    def act(self, seen, memory):
        self.shown.append((seen, memory["steps"].tolist()))
        actions = np.zeros(len(seen.ids), int) if seen.action_mask is None else seen.action_mask.argmax(-1)
        return actions, {"steps": memory["steps"] + 1}


@pytest.mark.parametrize("lone", [False, True])
def test_an_actor_starts_anew_with_each_episode_and_each_life(lone):
    actor = Counting()
    with GymTask(Lives(4)) if lone else ParallelizedTask(lambda: Lives(4), 1, processes=0) as tasks:
        assert evaluate(tasks, actor, 2).lengths.tolist() == [4, 4]
    found = [(seen.starts.item(), seen.rewards.item(), *memory) for seen, memory in actor.shown]
    assert found == [(True, 0, 20), (False, 3, 21)] * 4


def test_an_actor_keeps_its_rows_when_some_tasks_stand_still():
    actor = Counting()
    with ParallelizedTask([lambda: Counter(1), lambda: Counter(3)], 2, processes=0) as tasks:
        evaluate(tasks, actor, 4)
    assert [memory[1] for _, memory in actor.shown] == [20, 21, 22] * 2
    assert {tuple(seen.ids) for seen, _ in actor.shown} == {(0, 1)}


@pytest.mark.parametrize("lone", [False, True])
@pytest.mark.parametrize("place", ["info", "method"])
def test_an_actor_gets_the_masks(lone, place):
    class Alternating(Counter):
        def mask(self):
            return np.arange(2) != self.steps % 2

        def info(self):
            return {"action_mask": self.mask()} if place == "info" else {}

        def reset(self, **settings):
            return super().reset(**settings)[0], self.info()

        def step(self, action):
            assert self.mask()[action]
            return *super().step(action)[:4], self.info()

    if place == "method":
        Alternating.action_masks = Alternating.mask
    with (
        GymTask(Alternating(3)) if lone else ParallelizedTask(lambda: Alternating(3), 2, processes=0) as tasks
    ):
        assert evaluate(tasks, Counting(), 3).lengths.tolist() == [3] * 3


def test_an_actor_has_its_own_memory_and_training_keeps_its():
    actor = Counting()
    with ParallelizedTask(lambda: Counter(5), 2, processes=0) as tasks:
        tasks.reset()
        tasks.rollout(actor, 2)
        assert tasks.rollout(actor, 1).memory["steps"].tolist() == [22, 22]
        evaluate(tasks, actor, 3)
        assert actor.shown[0][1] == [20, 20]
        rollout = tasks.rollout(actor, 1)
    assert rollout.memory["steps"].tolist() == [23, 23]


class Reaching(Counter):
    """Succeeds in every second episode. Every third has a note."""

    played = 0

    def step(self, action):
        *result, _ = super().step(action)
        self.played += result[2]
        return *result, {"is_success": self.played % 2 == 0, "task": 7} | (
            {} if self.played % 3 else {"note": "x"}
        )


def test_info_keywords_give_a_success_rate():
    with ParallelizedTask(Reaching, 2, processes=0, info_keywords=["is_success"]) as tasks:
        assert evaluate(tasks, still, 5).columns["is_success"].tolist() == [0, 0, 1, 1, 0]
    columns = evaluate(GymTask(Reaching()), still, 4, info_keywords=["is_success", "note", "task"]).columns
    assert columns["is_success"].mean() == 0.5
    assert str(columns["note"].tolist()) == "[nan, nan, 'x', nan]"
    assert (columns["task"].tolist(), columns["info.task"].tolist()) == ([0] * 4, [7] * 4)


@pytest.mark.parametrize("lone", [False, True])
@pytest.mark.parametrize(("env", "sums"), [(TwoGoals, {"r/0": 0, "r/1": -6}), (Costly, {"cost": 6})])
def test_parts_of_rewards_and_costs_have_columns(lone, env, sums):
    with GymTask(env()) if lone else ParallelizedTask(env, 1, processes=0) as tasks:
        columns = evaluate(tasks, Counting(), 2).columns
    assert {name: values.tolist() for name, values in columns.items()} == {
        name: [value] * 2 for name, value in ({"task": 0} | sums).items()
    }


@pytest.mark.parametrize("env", [Relay, UnevenRelay])
def test_each_agent_has_its_return_and_idle_agents_any_action(env):
    def policy(states):
        actions = np.where(tasks.acting, 1, -5)
        return actions if env is Relay else dict(zip("abc", actions.T, strict=True))

    with ParallelizedTask(env, 2, processes=0) as tasks:
        results = evaluate(tasks, policy, 3)
    found = [results.returns, *(results.columns[f"r/{agent}"] for agent in "abc")]
    np.testing.assert_allclose(np.transpose(found), [[11.3, 2.3, 4.0, 5.0]] * 3)


def test_returns_per_agent_are_those_of_the_env_stepped_by_hand():
    env, expected = spread(), 0
    env.reset(seed=3)
    while env.agents:
        expected += np.array([*env.step(dict(zip(env.agents, [1, 2, 3], strict=True)))[1].values()])
    with ParallelizedTask(spread, 1, processes=0) as tasks:
        columns = evaluate(tasks, lambda states: [[1, 2, 3]], 1, seed=[3]).columns
    np.testing.assert_allclose([columns[f"r/{agent}"][0] for agent in env.possible_agents], expected)


def test_an_actor_takes_turns_in_a_board_game():
    class Leftmost(Actor):
        def act(self, seen, memory):
            assert (seen.acting.sum(1) == 1).all() and seen.present.all()
            return seen.action_mask.argmax(-1), None

    with ParallelizedTask(connect_four, 2, processes=0) as tasks:
        results = evaluate(tasks, Leftmost(), 3)
    # The first player fills the bottom row with the first move in the fourth column.
    assert results.lengths.tolist() == [19] * 3
    assert (results.columns["r/player_0"].tolist(), results.columns["r/player_1"].tolist()) == (
        [1] * 3,
        [-1] * 3,
    )


def test_bad_arguments():
    task = GymTask(Counter())
    with pytest.raises(ValueError, match="at least 1"):
        evaluate(task, still, 0)
    with pytest.raises(TypeError, match="function from states"):
        evaluate(task, None, 1)
    with pytest.raises(ValueError, match=r"shape \(1,\)"):
        evaluate(task, lambda states: 0, 1)
    with pytest.raises(TypeError, match="pool or a task"):
        evaluate("CartPole-v1", still, 1)


def train(tasks, steps=8):
    tasks.reset()
    for _ in range(steps):
        tasks.step([0] * len(tasks))


def test_evaluation_is_marked_and_stays_out_of_tables_beside_training(tmp_path):
    with ParallelizedTask(Counter, 2, tmp_path, processes=0) as tasks:
        for _ in range(2):
            train(tasks)
            evaluate(tasks, still, 3)
    headers = [json.loads(path.read_text().splitlines()[0][1:]) for path in tmp_path.iterdir()]
    assert sorted(header.get("evaluation", False) for header in headers) == [False, True]
    assert load_results(tmp_path).columns["evaluation"].tolist() == ([False] * 4 + [True] * 3) * 2
    assert summary_table(load_runs(tmp_path)).episodes.tolist() == [8]


@pytest.mark.parametrize("lone", [False, True])
def test_tables_show_evaluation_where_there_is_nothing_else(tmp_path, lone):
    with (
        GymTask(Counter(), tmp_path) if lone else ParallelizedTask(Counter, 2, tmp_path, processes=0) as tasks
    ):
        evaluate(tasks, still, 3)
    assert load_results(tmp_path).columns["evaluation"].tolist() == [True] * 3
    assert summary_table(load_runs(tmp_path)).episodes.tolist() == [3]


@pytest.mark.parametrize("evaluated_before", [0, 1])
def test_a_load_takes_back_the_evaluations_after_its_snapshot(tmp_path, evaluated_before):
    with ParallelizedTask(Counter, 1, tmp_path, processes=0) as tasks:
        train(tasks)
        if evaluated_before:
            evaluate(tasks, still, 1)
        snapshot = tasks.state_dict()
        for attempt in range(3):
            if attempt:
                tasks.load_state_dict(snapshot)
            evaluate(tasks, still, 2)
            train(tasks)
    expected = [False] * 2 + [True] * (evaluated_before + 2) + [False] * 2
    assert load_results(tmp_path).columns["evaluation"].tolist() == expected


def test_training_is_unmarked_again_after_a_failure(tmp_path):
    statistics = RunningStatsNormalizer()
    with normalize(ParallelizedTask(Counter, 1, tmp_path, processes=0), statistics) as tasks:
        with pytest.raises(ZeroDivisionError):
            evaluate(tasks, lambda states: 1 / 0, 1)
        train(tasks)
    assert (load_results(tmp_path).columns, statistics.read_only) == ({}, False)


@pytest.mark.parametrize("lone", [False, True])
def test_normalisers_stand_still_and_then_learn_as_before(lone):
    states, rewards = RunningStatsNormalizer(), RunningStatsNormalizer(read_only=True)
    raw = make("CartPole-v1") if lone else ParallelizedTask("CartPole-v1", 2, processes=0, kernels=False)
    with normalize(raw, states, rewards=rewards) as tasks:
        tasks.reset()
        learnt = states.state_dict()
        evaluate(tasks, leaning, 2)
        assert states.state_dict() == learnt
        tasks.reset()
    assert (states.state_dict() != learnt, rewards.read_only) == (True, True)


def normalized_inside():
    env = gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))
    return normalize(GymTask(env), RunningStatsNormalizer())


def not_normalized():
    space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
    return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), np.copy, space)


def samples_seen(task):
    return task.env.get_state()[0][""]["count"], int(task.task.env.obs_rms.count)


def test_normalisers_in_workers_stand_still_through_a_crash_and_learn_after_a_load():
    options = {"seed": 0, "processes": 1, "start_method": "fork", "on_failure": "resume"}
    with ParallelizedTask([normalized_inside, not_normalized], 2, **options) as tasks:
        train(tasks, 3)
        calls = itertools.count()

        def policy(states):
            if next(calls) == 5:
                os.kill(tasks.pids[0], signal.SIGKILL)
            return leaning(states)

        evaluate(tasks, policy, 4)
        assert tasks.apply(samples_seen, [0]) == [(4, 4)]
        tasks.step([0, 0])
        tasks.load_state_dict(tasks.state_dict())
        tasks.step([0, 0])
        assert tasks.apply(samples_seen, [0]) == [(6, 6)]


def test_normalisers_in_workers_learn_again_after_a_crash_that_ended_the_evaluation():
    with ParallelizedTask(normalized_inside, 1, processes=1, start_method="fork") as tasks:
        with pytest.raises(WorkerDied):
            evaluate(tasks, lambda states: os.kill(tasks.pids[0], signal.SIGKILL) or [0], 1)
        tasks.reset()
        assert tasks.apply(samples_seen) == [(1, 1)]


def test_a_pool_that_has_lost_its_worker_can_be_evaluated():
    with ParallelizedTask(Counter, 1, processes=1, start_method="fork") as tasks:
        tasks.reset()
        os.kill(tasks.pids[0], signal.SIGKILL)
        with pytest.raises(WorkerDied):
            tasks.step([0])
        assert len(evaluate(tasks, still, 1)) == 1
