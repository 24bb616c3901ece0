import subprocess
import sys

import cv2
import numpy as np
import pytest

from deeprl_tasks import PixelAtari, RamAtari
from deeprl_tasks.kernels.atari import shrinking
from tests.tasks.atari.playing import plain_env, play_to_done, random_actions


def small_grey(frame, size=(84, 84)):
    return cv2.resize(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), size[::-1], interpolation=cv2.INTER_AREA)


@pytest.mark.parametrize("size", [(84, 84), (110, 84), (105, 80), (210, 160), (42, 42), (13, 159), (1, 1)])
def test_any_size_is_opencvs_area_resize(size):
    task = PixelAtari("Riverraid", frame_size=size, dataset=True)
    assert task.state_dim == task.reset().shape == (4, *size)
    for action in random_actions(task, 60):
        state = task.step(action)[0]
        expected = small_grey(task.dataset_env.saved_obs[-1], size)
        assert np.abs(state[-1].astype(int) - expected).max() <= 1


@pytest.mark.parametrize("length", [1, 3])
def test_history_is_oldest_first_in_every_layout(length):
    plain = PixelAtari("Pong", history_length=length)
    last = PixelAtari("Pong", history_length=length, channels_last=True)
    scaled = PixelAtari("Pong", history_length=length, scale_states=True)
    assert (plain.state_dim, last.state_dim) == ((length, 84, 84), (84, 84, length))
    states = [plain.reset(), last.reset(), scaled.reset()]
    frames = [states[0][0]] * length
    for action in random_actions(plain, 30):
        assert np.array_equal(states[0], frames[-length:])
        assert np.array_equal(states[1], np.stack(frames[-length:], axis=-1))
        assert np.array_equal(states[2], states[0].astype(np.float32) / 255)
        assert all(map(lambda task, state: state in task.observation_space, (plain, last, scaled), states))
        states = [task.step(action)[0] for task in (plain, last, scaled)]
        frames.append(states[0][-1])
    assert len({frame.tobytes() for frame in frames}) > 10


def test_a_wrapper_may_keep_or_change_what_the_env_returns():
    task, twin = PixelAtari("Pong"), PixelAtari("Pong")
    task.env.reset(seed=0)[0][:] = 0
    twin.reset()
    assert np.array_equal(task.env.step(0)[0], twin.step(0)[0])


@pytest.mark.parametrize("max_frames", [101, 102, 103, 104])
def test_the_last_frame_is_from_the_last_two_screens_wherever_the_game_ends(max_frames):
    env = plain_env("Freeway", max_num_frames_per_episode=max_frames)
    env.reset(seed=0)
    screens = []
    while not env.unwrapped.ale.game_over():
        screens.append(env.step(0)[0])
    task = PixelAtari("Freeway", noop_max=0, max_frames=max_frames)
    task.reset()
    expected = small_grey(np.maximum(*screens[-2:]))
    assert np.abs(play_to_done(task)[0][-1].astype(int) - expected).max() <= 1
    assert np.array_equal(task.render(), screens[-1])


def test_dataset_has_full_frames_and_actions():
    env = plain_env("AirRaid")
    screens = [env.reset(seed=0)[0]] + [env.step(action)[0] for action in np.repeat([1, 2, 3, 0], 4)]
    task = PixelAtari("AirRaid", dataset=True, noop_max=0)
    task.reset()
    task.step(3)
    task.step(0)
    frames, actions = task.dataset_env.get_saved()
    assert actions == [1, 2, 3, 0]
    expected = [screens[0], *(np.maximum(screens[last - 1], screens[last]) for last in (4, 8, 12, 16))]
    assert np.array_equal(frames, expected)
    assert frames[0].shape == (250, 160, 3)

    task.dataset_env.clear_saved()
    task.step(4)
    assert (len(frames), len(task.dataset_env.saved_obs), task.dataset_env.saved_actions) == (5, 1, [4])


def test_ram_is_128_bytes_and_renders():
    task = RamAtari("Pong", seed=1)
    state = task.reset()
    assert (task.state_dim, task.action_dim, state.dtype) == (128, 6, np.uint8)
    assert task.render().shape == (210, 160, 3)
    assert np.array_equal(RamAtari("Pong", seed=1, scale_states=True).reset(), state.astype(np.float32) / 255)


def test_nothing_reaches_the_terminal():
    script = "from deeprl_tasks import PixelAtari; print(PixelAtari('Pong').reset().sum())"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == (f"{PixelAtari('Pong').reset().sum()}\n", "")


@pytest.mark.parametrize(
    ("game", "size"), [("Riverraid", 84), ("AirRaid", (110, 80)), ("Pong", (13, 159)), ("Qbert", 1)]
)
def test_numpy_gives_the_frames_of_the_compiled_code(game, size, monkeypatch):
    def states():
        task = PixelAtari(game, frame_size=size)
        return [task.reset(), *(task.step(action)[0] for action in random_actions(task, 60))]

    compiled = states()
    monkeypatch.setattr(shrinking, "shrink", None)
    assert np.array_equal(states(), compiled)


@pytest.mark.parametrize("channels_last", [False, True])
def test_colour_frames_are_opencvs_too(channels_last):
    task = PixelAtari(
        "Riverraid", history_length=2, dataset=True, grayscale=False, channels_last=channels_last
    )
    state, frames = task.reset(), []
    assert state.shape == task.state_dim == ((84, 84, 6) if channels_last else (6, 84, 84))
    for action in random_actions(task, 20):
        newest = cv2.resize(task.dataset_env.saved_obs[-1], (84, 84), interpolation=cv2.INTER_AREA)
        frames = [(frames or [newest])[-1], newest]
        planes = state if channels_last else np.moveaxis(state, 0, -1)
        assert np.abs(planes.astype(int) - np.dstack(frames)).max() <= 1
        state = task.step(action)[0]


def test_without_fire_a_reset_takes_no_step():
    env = plain_env("Breakout")
    screen = env.reset(seed=0)[0]
    task = PixelAtari("Breakout", noop_max=0, dataset=True, fire_on_reset=False)
    assert np.abs(task.reset()[-1].astype(int) - small_grey(screen)).max() <= 1
    assert task.dataset_env.saved_actions == []
    assert np.array_equal(RamAtari("Breakout", 0, fire_on_reset=False).reset(), env.unwrapped.ale.getRAM())


@pytest.mark.parametrize("options", [{"fire_on_reset": False}, {"grayscale": False, "history_length": 1}])
def test_a_state_from_before_these_options_is_one_with_their_defaults(options):
    task = PixelAtari("Pong", history_length=3)
    task.reset()
    state = task.get_state()
    del state["settings"]["fire_on_reset"], state["settings"]["grayscale"]
    task.set_state(state)
    with pytest.raises(ValueError, match=next(iter(options))):
        PixelAtari("Pong", **{"history_length": 3} | options).set_state(state)
