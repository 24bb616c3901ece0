"""Vector rewards, and steps of six values."""

import gymnasium
import numpy as np
import pytest

from deeprl_tasks import GymTask, ParallelizedTask, TaskError, load_results
from tests.pool.agents.envs import Costly, TwoGoals
from tests.pool.conftest import on_transports


def without_time(episode):
    return {key: value for key, value in episode.items() if key != "t"}


@on_transports("pipes", "python", "ray")
def test_vectors_come_as_rows_and_episodes_have_each_part(make_pool, tmp_path):
    with make_pool(TwoGoals, 2, tmp_path) as tasks:
        tasks.reset()
        assert tasks.step([1, 2])[1].tolist() == [[1, -1], [2, -1]]
        assert tasks.step([0], [1])[1].tolist() == [[0, -2]]
        assert without_time(tasks.step([0, 2])[3][1]["episode"]) == {"r": -2, "l": 3, "r/0": 4, "r/1": -6}
    assert load_results(tmp_path).to_frame()[["r", "r/0", "r/1"]].to_numpy().tolist() == [[-2, 4, -6]]


def test_a_real_env_gives_what_it_does_by_hand():
    import mo_gymnasium

    env = mo_gymnasium.make("deep-sea-treasure-v0")
    with ParallelizedTask("mo_gymnasium:deep-sea-treasure-v0", 1, processes=0, seed=[0]) as tasks:
        tasks.reset()
        env.reset(seed=0)
        for _ in range(60):
            actions = tasks.sample_actions()
            _, rewards, dones, _ = tasks.step(actions)
            assert rewards.tolist() == [env.step(actions[0])[1].tolist()]
            if dones[0]:
                env.reset()
        assert len(tasks.episode_results())


def linear(env):
    from mo_gymnasium.wrappers import LinearReward

    return LinearReward(env, np.array([1.0, 0.0]))


@pytest.mark.parametrize(
    "wrap", [linear, lambda env: gymnasium.wrappers.TransformReward(env, lambda parts: parts[0])]
)
def test_a_scalarised_env_stays_as_any_other(wrap, tmp_path):
    with ParallelizedTask(lambda: wrap(TwoGoals()), 2, tmp_path, processes=0) as tasks:
        tasks.reset()
        _, rewards, _, infos = [tasks.step([1, 2]) for _ in range(3)][-1]
    assert rewards.tolist() == [1, 2]
    assert without_time(infos[1]["episode"]) == {"r": 6, "l": 3}
    assert not load_results(tmp_path).columns


def test_scalarised_envs_share_a_pool_whatever_they_declare_but_not_with_vectors():
    def own():
        return gymnasium.wrappers.TransformReward(TwoGoals(), lambda parts: parts[0])

    with ParallelizedTask([own, lambda: linear(TwoGoals())], 2, processes=0) as tasks:
        tasks.reset()
        assert tasks.step([1, 2])[1].tolist() == [1, 2]
    for other in (own, lambda: linear(TwoGoals())):
        with ParallelizedTask([TwoGoals, other], 2, processes=0) as tasks:
            tasks.reset()
            with pytest.raises((TaskError, ValueError), match="Scalarise all of them"):
                tasks.step([1, 2])


def test_a_vector_of_another_length_is_an_error():
    def longer():
        return gymnasium.wrappers.TransformReward(TwoGoals(), lambda parts: [*parts, 0])

    with ParallelizedTask(longer, 1, processes=0) as tasks:
        tasks.reset()
        with pytest.raises(TaskError, match="Expected 2 numbers as the reward"):
            tasks.step([0])


@pytest.mark.parametrize("monitored", [False, True])
@pytest.mark.parametrize(
    ("env", "expected"), [(TwoGoals, {"r": -3, "r/0": 3, "r/1": -6}), (Costly, {"r": 3, "cost": 6})]
)
def test_the_sums_follow_a_clone_and_start_anew_at_a_reset(env, expected, monitored, tmp_path):
    with ParallelizedTask(lambda: GymTask(env(), tmp_path if monitored else None), 3, processes=0) as tasks:
        tasks.reset()
        tasks.step([1, 2, 2])
        tasks.step([1], [0])
        tasks.clone(0, [1])
        tasks.reset(2)
        for _ in range(2):
            tasks.step([1], [2])
        infos = tasks.step([1, 1, 1])[3]
    assert [without_time(info["episode"]) for info in infos] == [{"l": 3, **expected}] * 3


def test_a_cost_goes_into_the_info():
    with ParallelizedTask(Costly, 2, processes=0) as tasks:
        tasks.reset()
        results = [tasks.step([0, 0]) for _ in range(4)]
    assert [infos.array("cost").tolist() for *_, infos in results] == [[1, 1], [2, 2], [3, 3], [1, 1]]
    assert [dones[0] for _, _, dones, _ in results] == [False, False, True, False]
    assert results[2][3][0].keys() == {
        "cost",
        "episode",
        "TimeLimit.truncated",
        "terminal_observation",
        "reset_info",
    }
    assert results[2][3][0]["TimeLimit.truncated"]


def test_tasks_alone_have_both_too(tmp_path):
    with GymTask(TwoGoals(), tmp_path) as task:
        task.reset()
        assert [task.step(2)[1].tolist() for _ in range(3)] == [[2, -1], [2, -2], [2, -3]]
    assert load_results(tmp_path).to_frame()[["r", "r/0", "r/1"]].to_numpy().tolist() == [[0, 6, -6]]
    with GymTask(Costly()) as task:
        task.reset()
        info = [task.step(0) for _ in range(3)][-1][3]
    assert (info["cost"], without_time(info["episode"])) == (3, {"r": 3, "l": 3, "cost": 6})
