from functools import partial

import numpy as np
import pytest

from deeprl_tasks import ParallelizedTask, PixelAtari, RamAtari, load_results
from tests.pool.scripts import run_script
from tests.tasks.atari.playing import play_to_done


def test_a_pool_plays_and_logs_what_lone_tasks_do(tmp_path):
    def task_fn():  # takes no log_dir, so the pool attaches the monitor
        return PixelAtari("ALE/Breakout-v5", clip_rewards=True)

    seeds, games, lives = [11, 12], [], 0
    lone = [task_fn() for _ in seeds]
    with ParallelizedTask(task_fn, 2, tmp_path, seed=seeds, processes=2) as tasks:
        assert np.array_equal(tasks.reset(), [lone[i].reset(seed=seeds[i]) for i in range(2)])
        for _ in range(400):
            actions = tasks.sample_actions()
            states, rewards, dones, infos = tasks.step(actions)
            for i, task in enumerate(lone):
                state, reward, done, info = task.step(actions[i])
                assert (rewards[i], dones[i], infos[i]["lives"]) == (reward, done, info["lives"])
                assert ("episode" in infos[i]) == ("episode" in info)
                if "episode" in info:
                    games.append((info["episode"]["r"], info["episode"]["l"]))
                    assert (infos[i]["episode"]["r"], infos[i]["episode"]["l"]) == games[-1]
                if done:
                    lives += 1
                    assert np.array_equal(infos[i]["terminal_observation"], state)
                    state = task.reset()
                assert np.array_equal(states[i], state)
    results = load_results(tmp_path)
    assert lives > len(games) >= 2
    assert sorted(zip(results.returns, results.lengths, strict=True)) == sorted(games)


@pytest.mark.parametrize(("autoreset", "resets"), [(True, 300), (False, 20)])
def test_every_explicit_reset_gives_five_lives(autoreset, resets):
    task_fn = partial(RamAtari, "Breakout", no_op=1)
    with ParallelizedTask(task_fn, 1, seed=0, processes=0, autoreset=autoreset) as tasks:
        for count in range(resets):
            tasks.reset()
            assert tasks.reset_infos[0]["lives"] == 5
            if count % 50 == 0:
                while not tasks.step([0])[2][0]:
                    pass
                assert tasks.call("game_continues") == [not autoreset]


def test_a_game_that_ends_on_the_no_op_after_a_lost_life_gives_one_row_and_a_new_game(tmp_path):
    scout = RamAtari("Breakout", no_op=0)
    first = scout.reset()
    play_to_done(scout)
    task_fn = partial(RamAtari, "Breakout", no_op=0, max_frames=scout.env.ale.getEpisodeFrameNumber() + 2)
    with ParallelizedTask(task_fn, 1, tmp_path, processes=0) as tasks:
        tasks.reset()
        while not (step := tasks.step([0]))[2][0]:
            pass
    states, _, _, (info,) = step
    assert np.array_equal(states[0], first)
    assert (info["lives"], info["reset_info"]["lives"]) == (4, 5)
    assert load_results(tmp_path).lengths.tolist() == [info["episode"]["l"]]


def test_nine_games_have_scaled_rewards_and_raw_rows(tmp_path):
    references = PixelAtari.REFERENCE_RETURNS
    assert list(references.values()) == [8000, 883, 1400, 4384, 415, 6000, 4900, 8400, 500]
    assert list(references) == sorted(references)
    options = {"full_action_space": True, "scale_rewards": True, "episode_life": False, "max_frames": 1400}
    games = [partial(PixelAtari, game, **options) for game in references]
    scales = 100 / np.array(list(references.values()))
    scores, finished = np.zeros(9), []
    with ParallelizedTask(games, 9, tmp_path, seed=0, processes=2) as tasks:
        assert (tasks.reset().shape, tasks.action_dim) == ((9, 4, 84, 84), 18)
        for _ in range(350):
            _, rewards, dones, infos = tasks.step(tasks.sample_actions())
            assert np.allclose(rewards, infos.array("reward") * scales)
            scores += infos.array("reward")
            for i in np.flatnonzero(dones):
                assert infos[i]["episode"]["r"] == scores[i]
                finished.append((tasks.names[i], scores[i]))
                scores[i] = 0
    assert {game for game, score in finished if score > 0} == set(references)
    results = load_results(tmp_path)
    assert sorted(zip(results.games, results.returns, strict=True)) == sorted(finished)


def test_differing_action_sets_are_an_error_with_the_remedy():
    with pytest.raises(
        ValueError, match=r"(?s)Pong.*Assault.*full_action_space=True|Assault.*Pong.*full_action"
    ):
        ParallelizedTask(["Pong-ram", "Assault-ram"], 2, processes=0)


def test_a_pool_hands_over_and_clears_its_datasets():
    with ParallelizedTask(partial(PixelAtari, "Pong", dataset=True), 2, processes=0) as tasks:
        tasks.reset()
        tasks.step([3, 4])
        saved = tasks.call("get_saved")
        assert [(len(frames), actions) for frames, actions in saved] == [(4, [1, 2, 3]), (4, [1, 2, 4])]
        tasks.call("clear_saved", ids=[0])
        cleared, kept = tasks.get_attr("dataset_env")
    assert cleared.get_saved() == ([], [])
    assert np.array_equal(kept.saved_obs, saved[1][0])
    with pytest.raises(ValueError, match="dataset=True"):
        RamAtari("Pong").env.get_saved()


def test_a_worker_that_has_imported_torch_ends_without_a_report_of_leaked_emulators(tmp_path):
    source = """
        from deeprl_tasks import ParallelizedTask

        with ParallelizedTask("Pong", 1, initializer=lambda: __import__("torch")) as tasks:
            tasks.reset()
    """
    assert "leaked" not in run_script(tmp_path, source).stderr
