import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from deeprl_tasks import PixelAtari, RamAtari, make
from tests.tasks.atari.playing import play, play_to_done, random_actions

RESUME = """
import pickle, sys
from deeprl_tasks import make
from tests.tasks.atari.playing import play
futures = []
for name, state, actions in pickle.load(sys.stdin.buffer):
    task = make(name)
    task.set_state(state)
    futures.append(play(task, actions))
pickle.dump(futures, sys.stdout.buffer)
"""


@pytest.mark.slow
def test_a_fresh_task_in_another_process_goes_on_exactly():
    jobs, expected = [], []
    for name in ("ALE/Breakout-v5", "ALE/Breakout-ram-v5", "ALE/Qbert-v5"):
        task = make(name, seed=4)
        task.reset()
        play(task, random_actions(task, 130))
        actions = random_actions(task, 500, seed=1)
        jobs.append((name, task.get_state(), actions))
        expected.append(play(task, actions))
        assert any(step[4] is not None for step in expected[-1] if type(step) is tuple), "no game ended"
    command, root = [sys.executable, "-c", RESUME], Path(__file__).parents[3]
    result = subprocess.run(command, input=pickle.dumps(jobs), stdout=subprocess.PIPE, cwd=root, check=True)
    assert pickle.loads(result.stdout) == expected


# ALE's own states fail at the start of the first four, and Pitfall2 needs its whole game replayed.
@pytest.mark.parametrize("game", ["Qbert", "Tetris", "Amidar", "Koolaid", "Pitfall2", "AirRaid"])
def test_a_used_task_goes_back_to_any_step(game):
    task = PixelAtari(game, seed=1, sticky_actions=0.8)
    task.reset()
    saved = []
    for part in range(5):
        actions = random_actions(task, 45, seed=part)
        saved.append((task.get_state(), task.render().tobytes(), actions, play(task, actions)))
    for state, screen, actions, future in reversed(saved):
        task.set_state(state)
        assert pickle.dumps(task.get_state()["game"]["emulator"]) == pickle.dumps(state["game"]["emulator"])
        assert task.render().tobytes() == screen
        assert play(task, actions) == future


def test_a_lost_life_and_a_finished_game_are_kept():
    task, other = RamAtari("Breakout", seed=0), RamAtari("Breakout")
    task.reset()
    for lives in (4, 3, 2, 1, 5):
        play_to_done(task)
        other.set_state(task.get_state())
        assert other.reset().tobytes() == task.reset().tobytes()
        assert other.reset_info == task.reset_info == {"lives": lives}


@pytest.mark.parametrize("seed", [3, None])
def test_a_state_from_before_the_first_reset(seed):
    task, other = RamAtari("ALE/Pong-v5", seed=seed), RamAtari("ALE/Pong-v5", seed=9)
    other.reset()
    other.set_state(task.get_state())
    actions = random_actions(task, 30)
    assert (other.reset().tobytes(), play(other, actions)) == (task.reset().tobytes(), play(task, actions))


def test_a_foreign_state_is_refused_and_the_game_goes_on():
    task, twin = PixelAtari("Pong"), PixelAtari("pong")
    task.reset()
    twin.set_state(task.get_state())
    for other, words in [
        (PixelAtari("Breakout"), "game"),
        (RamAtari("Pong"), "shape"),
        (PixelAtari("ALE/Pong-v5"), "sticky_actions"),
        (PixelAtari("Pong", frame_skip=2), "frame_skip"),
    ]:
        with pytest.raises(ValueError, match=words):
            task.set_state(other.get_state())
    with pytest.raises(TypeError, match="get_state"):
        task.set_state(b"pong")
    assert play(task, [2] * 20) == play(twin, [2] * 20)


def test_a_game_that_cannot_be_replayed_is_an_error_and_the_task_can_be_reset():
    task = RamAtari("Breakout", seed=0)
    task.reset()
    task.env.ale.setRAM(57, 9)  # nine lives
    task.step(0)
    with pytest.raises(ValueError, match="exactly"):
        task.set_state(task.get_state())
    task.reset()
    assert task.reset_info["lives"] == 5
