import math
import os
import subprocess
import sys
import time

import av
import gymnasium
import numpy as np
import psutil
import pytest

from deeprl_tasks import BaseTask, ClassicalControl, PixelAtari, load_results, make
from deeprl_tasks.monitor.video import is_chosen
from tests.monitor.films import Fade, frames, numbers, shades


def play(task, episodes=1, **reset_arguments):
    """Play to ``done`` so many times, and return the rewards of each."""
    played = []
    for _ in range(episodes):
        task.reset(**reset_arguments)
        rewards, done = [], False
        while not done:
            _, reward, done, _ = task.step(task.sample_action())
            rewards.append(reward)
        played.append(rewards)
    return played


@pytest.fixture
def fade(tmp_path):
    with Fade() as task:
        task.record_video(tmp_path)
        yield task


def test_a_video_has_the_first_frame_and_one_per_step(fade):
    play(fade, 2)
    assert [shades(path) for path in fade.video_paths()] == [[0, 1, 2, 3]] * 2


@pytest.mark.parametrize(("episodes", "chosen"), [(4, [0, 4, 8]), ("cubic", [0, 1, 8])])
def test_only_chosen_episodes_are_rendered(fade, tmp_path, episodes, chosen):
    fade.record_video(tmp_path, episodes)
    play(fade, 10)
    assert numbers(fade.video_paths()) == [(episode,) for episode in chosen]
    assert fade.renders == 4 * len(chosen)


def test_cubes_give_way_to_thousands():
    assert [n for n in range(3001) if is_chosen(n, "cubic")] == [n**3 for n in range(11)] + [2000, 3000]


def test_browsers_can_play_it_and_it_shows_the_env(tmp_path):
    with ClassicalControl(max_steps=4) as task:
        task.record_video(tmp_path / "new: folder %d")
        play(task)
        last = task.render()
    [path] = task.video_paths()
    with av.open(str(path)) as video:
        stream = video.streams.video[0]
        assert (stream.codec_context.name, stream.pix_fmt, stream.average_rate) == ("h264", "yuv420p", 50)
    data = path.read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")
    shown = frames(path)[-1]
    assert shown.shape == last.shape
    assert np.abs(shown.astype(int) - last)[(last != 255).any(axis=2)].mean() < 12


@pytest.mark.parametrize("shape", [(15, 21, 3), (16, 22), (15, 22, 1), (16, 21, 4)])
def test_odd_sizes_grey_and_alpha(fade, shape):
    fade.shape = shape
    play(fade)
    [path] = fade.video_paths()
    assert (frames(path)[0].shape, shades(path)) == ((16, 22, 3), [0, 1, 2, 3])


def test_a_frame_of_another_size_is_scaled(fade):
    fade.reset()
    fade.step(0)
    fade.shape = (40, 40, 3)
    fade.step(0)
    fade.stop_recording()
    assert [frame.shape for frame in frames(*fade.video_paths())] == [(16, 24, 3)] * 3


@pytest.mark.parametrize("end", ["reset", "stop_recording", "close"])
def test_an_episode_cut_short_keeps_its_video(fade, end):
    fade.reset()
    fade.step(0)
    assert fade.video_paths() == []
    getattr(fade, end)()
    fade.close()
    assert [shades(path) for path in fade.video_paths()] == [[0, 1]]


def test_a_script_that_never_closes_gets_its_video(tmp_path):
    script = f"""
from tests.monitor.films import Fade
task = Fade()
task.record_video({str(tmp_path)!r})
task.reset()
task.step(0)
"""
    subprocess.run([sys.executable, "-c", script], check=True, env={"PYTHONPATH": os.pathsep.join(sys.path)})
    assert [shades(path) for path in tmp_path.iterdir()] == [[0, 1]]


def test_recording_may_begin_in_mid_episode(tmp_path):
    with Fade() as task:
        task.reset()
        task.step(0)
        task.record_video(tmp_path)
        task.step(0)
    assert shades(*task.video_paths()) == [1, 2]


def test_a_task_that_has_stopped_recording_is_as_it_was(fade):
    fade.stop_recording()
    play(fade)
    assert (fade.renders, fade.video_paths()) == (0, [])
    assert not {"step", "reset", "close"} & vars(fade).keys()


def test_a_wrapper_put_on_since_stays(fade):
    step = fade.step
    fade.step = wrapper = lambda action: step(action)
    fade.stop_recording()
    play(fade)
    assert (fade.step, fade.renders) == (wrapper, 0)


@pytest.mark.parametrize("name", ["CartPole-v1", "LunarLander-v3"])
def test_recording_changes_no_transition(tmp_path, name):
    with make(name) as filmed, make(name) as plain:
        filmed.record_video(tmp_path)
        assert play(filmed, seed=3) == play(plain, seed=3)


def test_a_game_with_lives_is_one_video_and_one_result(tmp_path):
    with PixelAtari("Breakout") as task:
        task.record_video(tmp_path)
        lives = play(task)
        while task.game_continues:
            lives += play(task)
    [path] = task.video_paths()
    assert len(lives) == 5
    assert len(frames(path)) == 1 + sum(map(len, lives))
    assert task.episode_results().returns.tolist() == [sum(map(sum, lives))]
    with av.open(str(path)) as video:
        assert video.streams.video[0].average_rate == 15


def test_a_seed_after_a_lost_life_starts_another_video(tmp_path):
    with PixelAtari("Breakout") as task:
        task.record_video(tmp_path)
        play(task, 2, seed=0)
    assert len(task.video_paths()) == 2


def test_memory_stays_flat(tmp_path):
    with Fade(length=10, shape=(240, 320, 3)) as task:
        task.record_video(tmp_path)
        play(task, 10)
        before = psutil.Process().memory_info().rss
        play(task, 50)
        # Keeping the frames would take 120 MB, and keeping the encoders more.
        assert psutil.Process().memory_info().rss - before < 40e6


def test_a_task_that_cannot_render_fails_before_it_moves(fade, tmp_path):
    fade.render = lambda: None
    fade.reset()
    with pytest.raises(ValueError, match="render_mode"):
        fade.step(0)
    assert (fade.time, os.listdir(tmp_path)) == (0, [])


@pytest.mark.parametrize("episodes", [0, "some", 1.5, True, None])
def test_bad_choices_of_episodes(tmp_path, episodes):
    with pytest.raises((ValueError, TypeError), match="episodes"):
        Fade().record_video(tmp_path, episodes)


def test_a_task_deletes_only_its_own_finished_videos(fade, tmp_path):
    with Fade() as other:
        other.record_video(tmp_path)
        play(other)
    play(fade)
    fade.reset()
    fade.step(0)
    fade.delete_videos()
    fade.close()
    assert numbers(fade.video_paths()) == [(1,)]
    assert sorted(tmp_path.iterdir()) == sorted(fade.video_paths() + other.video_paths())
    assert len(other.video_paths()) == 1


def test_videos_open_in_the_systems_player(fade, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(FileNotFoundError, match="record_video"):
        fade.open_videos()
    play(fade)
    with pytest.raises(OSError, match="no program"):
        fade.open_videos()
    player, opened = tmp_path / ("open" if sys.platform == "darwin" else "xdg-open"), tmp_path / "opened"
    opened.touch()
    player.write_text(f'#!/bin/sh\nprintf %s "$1" > "{opened}"\n')
    player.chmod(0o755)
    fade.open_videos()
    while not opened.read_text():
        time.sleep(0.01)
    assert opened.read_text() == str(*fade.video_paths())


@pytest.mark.parametrize(("logged", "filmed"), [(False, False), (True, False), (False, True), (True, True)])
def test_episode_results(tmp_path, logged, filmed):
    with make("Pendulum-v1", tmp_path if logged else None, max_episode_steps=4) as task:
        assert math.isnan(task.average_return())
        if filmed:
            task.record_video(tmp_path)
        task.reset()
        task.step(task.sample_action())
        returns = [sum(rewards) for rewards in play(task, 3)]
        task.step(task.sample_action())
    results = task.episode_results()
    assert results.returns.tolist() == pytest.approx(returns)
    assert (results.lengths.tolist(), set(results.games)) == ([4] * 3, {"Pendulum-v1"})
    assert task.average_return() == pytest.approx(np.mean(returns))


def test_results_of_a_task_without_env(fade, caplog):
    play(fade, 2)
    assert fade.episode_results().returns.tolist() == [3, 3]
    assert len(Fade().episode_results()) == 0
    assert "while recording" in caplog.text


class OwnReset(BaseTask):
    def __init__(self, log_dir=None):
        BaseTask.__init__(self)
        self.env = self.set_monitor(gymnasium.make("CartPole-v1", max_episode_steps=2), log_dir)

    def reset(self):
        return self.env.reset()[0]


class OwnStep(OwnReset):
    def step(self, action):
        state, reward, terminated, truncated, info = self.env.step(action)
        return state, reward, terminated or truncated, info


def test_results_of_subclasses_that_go_straight_to_their_env(tmp_path):
    for task in (OwnReset(), OwnStep(tmp_path)):
        play(task, 3)
        assert task.episode_results().lengths.tolist() == [2, 2, 2]
    assert len(load_results(tmp_path)) == 3


def test_only_the_latest_results_are_kept():
    with ClassicalControl(max_steps=1) as task:
        play(task, 10_005)
    assert len(task.episode_results()) == 10_000
