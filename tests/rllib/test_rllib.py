from functools import partial

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.utils.pre_checks.env import check_multiagent_environments
from ray.tune import register_env

from deeprl_tasks import ClassicalControl, MultiTask, Pendulum, PixelAtari, RamAtari, load_results
from deeprl_tasks.adapters import RLlibGameReturns, rllib_game_per_worker, to_rllib
from tests.tasks.test_multi import Counter, counters

GAMES = ["CartPole-v1", "Acrobot-v1", "MountainCar-v0"]


def ppo(name, creator):
    register_env(name, creator)
    return PPOConfig().environment(name).callbacks(RLlibGameReturns).debugging(seed=0)


def test_passes_rllibs_checker():
    tasks = {"pixels": partial(PixelAtari, "Pong"), "swing": Pendulum, "ends at once": partial(Counter, 1)}
    env = to_rllib(MultiTask(tasks))
    assert hasattr(env, "_agent_ids")  # without it, the checker only logs a warning
    check_multiagent_environments(env)
    env.close()


@pytest.mark.parametrize("cut_short", [False, True])
def test_the_end_of_all_is_of_the_kind_of_the_last_agents(cut_short):
    env = to_rllib(MultiTask({"a": partial(Counter, 1, not cut_short), "b": partial(Counter, 2, cut_short)}))
    env.reset()
    _, _, terminated, truncated, _ = env.step({"a": 0, "b": 0})
    assert not terminated["__all__"] and not truncated["__all__"] and env.agents == ["a", "b"]
    _, _, terminated, truncated, _ = env.step({"b": 0})
    assert terminated == {"b": not cut_short, "__all__": not cut_short}
    assert truncated == {"b": cut_short, "__all__": cut_short}
    assert env.agents == ["b"]


def test_closing_the_env_closes_the_tasks():
    multi = counters()
    to_rllib(multi).close()
    assert multi.tasks["short"].closed


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize(("worker", "size"), [(None, 4), (0, 4), (1, 4), (2, 6), (3, 2), (4, 4)])
def test_workers_get_the_games_in_turn(worker, size):
    env = rllib_game_per_worker(GAMES)(EnvContext({}, worker_index=worker, num_workers=4))
    assert env.observation_space.shape == (size,)
    check_env(env, skip_render_check=True)


def test_too_few_workers_get_a_notice_and_a_bad_list_an_error(caplog):
    rllib_game_per_worker(GAMES)(EnvContext({}, worker_index=1, num_workers=2))
    assert "only 2 of the 3" in caplog.text
    with pytest.raises(TypeError, match="list"):
        rllib_game_per_worker("Pong")
    with pytest.raises(ValueError, match="empty"):
        rllib_game_per_worker([])


def test_sampling_all_games_at_once_logs_each_games_return(ray_cluster, tmp_path):
    tasks = {
        "pole": partial(ClassicalControl, max_steps=15),
        "swing": partial(Pendulum, max_episode_steps=40),
    }
    config = ppo("agents", lambda _: to_rllib(MultiTask(tasks, tmp_path)))
    config.multi_agent(policies=set(tasks), policy_mapping_fn=lambda agent, *_, **__: agent)
    runner = MultiAgentEnvRunner(config)
    # In rounds this short, the pole's agent finishes two rounds before its episode does.
    chunks = [chunk for _ in range(8) for chunk in runner.sample(num_timesteps=15)]
    metrics = runner.metrics.peek()
    runner.stop()

    swings = [chunk.agent_episodes["swing"] for chunk in chunks if chunk.is_done]
    assert [(swing.is_terminated, swing.is_truncated) for swing in swings] == [(False, True)] * 3
    logged = load_results(tmp_path).by_game()
    assert metrics["game_return_mean"] == pytest.approx({game: logged[game].mean_return for game in logged})
    assert metrics["game_len_mean"] == pytest.approx({game: np.mean(logged[game].lengths) for game in logged})
    assert {game: len(logged[game]) for game in logged} == {"CartPole-v0": 3, "Pendulum-v1": 3}


def test_training_with_one_game_per_worker_reports_every_game(ray_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", str(tmp_path / "ray_results"))
    options = {"full_action_space": True, "scale_states": True, "clip_rewards": True, "max_frames": 600}
    games = [partial(RamAtari, game, **options) for game in ("Assault", "SpaceInvaders")]
    config = ppo("workers", rllib_game_per_worker(games, tmp_path)).env_runners(num_env_runners=2)
    algorithm = config.training(train_batch_size_per_learner=400, num_epochs=1).build_algo()
    try:
        metrics = algorithm.train()["env_runners"]
    finally:
        algorithm.stop()
    logged = load_results(tmp_path).by_game()
    assert list(logged) == ["Assault", "SpaceInvaders"]
    assert metrics["game_return_mean"] == pytest.approx({game: logged[game].mean_return for game in logged})
    assert all(results.mean_return > 0 for results in logged.values())
