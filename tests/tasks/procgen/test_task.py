import hashlib
import json
import multiprocessing
import pickle
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from gymnasium.error import ClosedEnvironmentError, ResetNeeded

from deeprl_tasks import Procgen, make
from deeprl_tasks.tasks.families.procgen.engine import Engine, with_time_limit
from deeprl_tasks.tasks.families.procgen.games import GAMES, Settings
from tests.tasks.contract import TRUNCATED, learned, monitor_files, play, same

IDLE = 4
LEVEL_11 = {"num_levels": 1, "start_level": 11}
GAMES_AND_MODES = [(game, mode) for game in GAMES for mode in GAMES[game].modes]


def summary(game, options):
    """Steps, whether they ended the episode, the return, and a hash of all frames but a dropped one."""
    with Procgen(game, **options) as task:
        digest, rewards, done = hashlib.sha256(task.reset()), [], False
        while len(rewards) < 100 and not done:
            state, reward, done, _ = task.step((len(rewards) // 3 * 7 + 11) % 15)
            rewards.append(reward)
            if not done:
                digest.update(state)
    return len(rewards), done, round(sum(rewards), 4), digest.hexdigest()


def run(task, count, seed=0):
    return [(*learned(step), step.info["level_seed"]) for step in islice(play(task, seed), count)]


def idle_to_the_end(task):
    steps = [task.step(IDLE)]
    while not steps[-1][2]:
        steps.append(task.step(IDLE))
    return steps


# From the makers' package, procgen 0.10.7.
@pytest.mark.parametrize(
    ("game", "options", "expected"),
    [
        ("chaser", LEVEL_11, (64, True, 0.6, "329ca04026099b83")),
        ("fruitbot", {**LEVEL_11, "distribution_mode": "easy"}, (100, False, 3.0, "c7aeac5f6daf7b15")),
        ("starpilot", {**LEVEL_11, "distribution_mode": "extreme"}, (66, True, 0.0, "b2aa6e8c13b42893")),
        ("maze", {**LEVEL_11, "distribution_mode": "memory"}, (100, False, 0.0, "ca787a1be45d62e2")),
        ("heist", {"distribution_mode": "exploration"}, (100, False, 0.0, "c6ae6434fbda5730")),
        ("coinrun", {**LEVEL_11, "use_generated_assets": True}, (100, False, 0.0, "09f31bfe07336e62")),
    ],
)
def test_frames_and_rewards_are_the_makers(game, options, expected):
    *found, digest = summary(game, options)
    assert (*found, digest[:16]) == expected


def test_frames_and_rewards_equal_the_whole_reference():
    cases = json.loads(Path(__file__).with_name("reference.json").read_text())["cases"]
    found = [summary(case["game"], case["options"]) for case in cases]
    assert found == [(case["steps"], case["done"], case["reward"], case["sha256"]) for case in cases]


@pytest.mark.parametrize("name", ["procgen:maze", "procgen:Maze", "procgen-maze", "procgen:procgen-maze-v0"])
def test_make_takes_every_spelling(name):
    task = make(name, distribution_mode="easy")
    assert (type(task), task.name, task.max_steps) == (Procgen, "procgen-maze", 500)


@pytest.mark.parametrize(("game", "mode"), GAMES_AND_MODES)
def test_a_saved_game_goes_on_exactly_in_another_task(game, mode):
    task, other = Procgen(game, distribution_mode=mode, seed=1), Procgen(game, distribution_mode=mode, seed=2)
    task.reset()
    run(task, 20)
    state = pickle.loads(pickle.dumps(task.get_state()))
    other.set_state(state)
    assert same(other.render(), task.render())
    assert same(run(other, 60), run(task, 60))
    assert same(other.reset(), task.reset())
    assert with_time_limit(state["game"], task.max_steps) == state["game"]


def test_a_state_covers_the_time_limit_the_return_and_a_pending_seed(tmp_path):
    task = Procgen("maze", tmp_path, seed=0)
    task.reset()
    task.step(IDLE)
    task.seed(5)
    state = task.get_state()
    idle_to_the_end(task)
    expected = task.reset()
    idle_to_the_end(task)
    task.set_state(state)
    assert idle_to_the_end(task)[-1][3][TRUNCATED]
    assert same(task.reset(), expected)
    assert monitor_files(tmp_path) == {"procgen-maze": [(0.0, 500)] * 3}


def test_seeds_play_what_the_bare_engine_does_with_them():
    engine, task = Engine(Settings("starpilot"), 3), Procgen("starpilot", seed=3)
    assert same(task.reset(), engine.frame)
    ends = 0
    for step in range(400):
        engine.step(step % 15)
        state, reward, done, info = task.step(step % 15)
        assert (reward, done, info["level_seed"]) == (engine.reward[0], engine.first[0], engine.level_seed[0])
        assert same(task.reset() if done else state, engine.frame)
        ends += done
    assert ends > 1


def test_every_reset_starts_another_level_unless_the_seed_repeats():
    task = Procgen("coinrun")

    def level(seed=None):
        task.reset(seed=seed)
        return task.reset_info["level_seed"]

    levels = [level(0), level(), level(2**31), level(2**64)]
    task.step(IDLE)
    assert len({*levels, level()}) == 5
    assert [level(0), level(), level(2**31), level(2**64)] == levels
    assert not same(Procgen("coinrun").reset(), Procgen("coinrun").reset())


def test_levels_stay_in_their_range():
    task = Procgen("bigfish", num_levels=3, start_level=2**31 - 4, seed=0)
    levels = {(task.reset(), task.reset_info["level_seed"])[1] for _ in range(30)}
    assert levels == {2**31 - 4, 2**31 - 3, 2**31 - 2}


def test_a_termination_repeats_the_frame_before_it():
    task = Procgen("starpilot", seed=0)
    task.reset()
    *_, (before, *_), (last, _, _, info) = idle_to_the_end(task)
    assert not info[TRUNCATED]
    assert same(last, before) and not np.shares_memory(last, before)
    assert same(task.render()[::8, ::8], last)


@pytest.mark.parametrize("generated", [False, True])
def test_the_time_limit_is_a_truncation(generated):
    task = Procgen("leaper", use_generated_assets=generated, seed=0)
    task.reset()
    steps = idle_to_the_end(task)
    assert len(steps) == 500 and steps[-1][3][TRUNCATED]
    assert same(steps[-1][0], steps[-2][0]) == generated


def test_a_truncation_has_the_true_last_frame_and_a_death_at_the_limit_is_none(monkeypatch):
    def last_step(limit):
        monkeypatch.setattr(Settings, "time_limit", limit)
        task = Procgen("starpilot", seed=0)
        task.reset()
        task.env.engine.set_state(with_time_limit(task.env.engine.get_state(), limit))
        return idle_to_the_end(task)

    whole = last_step(1000)
    assert not last_step(len(whole))[-1][3][TRUNCATED]
    state, _, _, info = last_step(len(whole) - 1)[-1]
    assert info[TRUNCATED] and same(state, whole[-2][0])


def test_sequential_levels_make_one_episode_with_a_time_limit_per_level():
    task = Procgen("maze", distribution_mode="easy", use_sequential_levels=True, seed=0)
    assert task.max_steps is None
    task.reset()
    won = next(step for step in islice(play(task, 0), 5000) if step.info["prev_level_complete"])
    assert not won.done and won.info["level_seed"] == won.info["prev_level_seed"] + 997
    steps = idle_to_the_end(task)
    assert len(steps) == 500 and steps[-1][3][TRUNCATED] and steps[-1][3]["episode"]["r"] == 10


def test_render_human_puts_the_large_picture_in_the_info():
    task = Procgen("coinrun", render_human=True, seed=0)
    task.reset()
    picture = task.step(7)[3]["rgb"]
    assert picture.shape == (512, 512, 3) and same(picture, task.render())
    assert not same(picture, picture[::8, ::8].repeat(8, 0).repeat(8, 1))


def test_keys_give_the_longest_combination():
    assert [Procgen.keys_to_action(combo) for combo in Procgen.combos] == list(range(15))
    assert [Procgen.combos[action] for action in (0, 4, 5, 7, 9, 14)] == [
        ("LEFT", "DOWN"), (), ("UP",), ("RIGHT",), ("D",), ("E",),
    ]  # fmt: skip
    assert [Procgen.keys_to_action(keys) for keys in ({"D", "up", "RIGHT"}, ["SHIFT"], "LEFT")] == [8, 4, 1]


def test_normalised_scores():
    assert Procgen.normalized_score("coinrun", 7.5) == 0.5
    assert Procgen.normalized_score("procgen-starpilot", [2.5, 64], "easy").tolist() == [0, 1]
    with pytest.raises(ValueError, match="easy"):
        Procgen.normalized_score("maze", 5, "memory")


@pytest.mark.parametrize(
    ("game", "options", "message"),
    [
        ("coinrn", {}, "coinrun"),
        ("coinrun", {"use_background": False}, "use_backgrounds"),
        ("coinrun", {"distribution_mode": "extreme"}, "'easy', 'hard', 'exploration'"),
        ("coinrun", {"distribution_mode": "memory"}, "for coinrun"),
        ("bigfish", {"distribution_mode": "exploration"}, "for bigfish"),
        ("maze", {"distribution_mode": "exploration", "num_levels": 5}, "one fixed level"),
        ("maze", {"num_levels": -1}, "num_levels"),
        ("maze", {"num_levels": 1.5}, "num_levels"),
        ("maze", {"start_level": -1}, "start_level"),
        ("maze", {"start_level": 2**31 - 1, "num_levels": 1}, "2147483647"),
        ("maze", {"center_agent": "false"}, "True or False"),
        ("maze", {"render_mode": "human"}, "rgb_array"),
    ],
)
def test_bad_settings_are_value_errors(game, options, message):
    with pytest.raises(ValueError, match=message):
        Procgen(game, **options)


def test_states_that_would_end_the_process_are_value_errors():
    with pytest.raises(ValueError, match="use_generated_assets"):
        Procgen("maze", use_generated_assets=True).get_state()
    task = Procgen("maze", seed=0)
    task.reset()
    state = task.get_state()
    for bad, message in [
        (b"bytes", "Expected"),
        ({**state, "game": state["game"][:-9]}, "damaged"),
        (Procgen("heist").get_state(), "'maze'.*'heist'"),
        (Procgen("maze", num_levels=2).get_state(), "num_levels"),
    ]:
        with pytest.raises(ValueError, match=message):
            task.set_state(bad)
    assert task.get_state()["game"] == state["game"]


def test_steps_outside_an_episode_are_errors():
    task = Procgen("starpilot", seed=0)
    with pytest.raises(ResetNeeded):
        task.step(IDLE)
    task.reset()
    idle_to_the_end(task)
    with pytest.raises(ResetNeeded):
        task.step(IDLE)
    task.close()
    for use in (task.reset, task.render, task.get_state, lambda: task.step(IDLE)):
        with pytest.raises(ClosedEnvironmentError):
            use()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_task_survives_a_fork():
    task = Procgen("coinrun", seed=0)
    task.reset()
    task.render()
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sender.send((run(task, 5), task.reset(seed=1), task.render())), daemon=True
    )
    child.start()
    assert receiver.poll(60)
    assert same(receiver.recv(), (run(task, 5), task.reset(seed=1), task.render()))
    child.join()
