"""The Atari tasks in pools with and without kernels, and their shorter way to start a game."""

import numpy as np
import pytest

from deeprl_tasks import PixelAtari, RamAtari
from deeprl_tasks.tasks.families.atari import emulator
from deeprl_tasks.tasks.families.atari.emulator import FORGETFUL_ROMS
from tests.tasks.twins import Twins


def console_of(rom, mode=None, difficulty=None):
    return RamAtari(rom, mode=mode, difficulty=difficulty).env.emulator


def consoles(monkeypatch, rom, *switches):
    """One that restores each start, and one that leaves it to ALE."""
    for roms in {rom}, set():
        monkeypatch.setattr(emulator, "FORGETFUL_ROMS", roms)
        yield console_of(rom, *switches)


def chips(ale):
    """The saved state, without the count of frames and the generator that only a reset draws from."""
    saved = ale.cloneState().serialize()
    return saved[:8], ale.getEpisodeFrameNumber(), saved[saved.index(b"M6502") :]


def play_alike(pair, games):
    """Games that end anywhere, every other one with random RAM. Every frame and state must be the same."""
    generator = np.random.default_rng(0)
    for game in range(games):
        ram = generator.integers(256, size=128 * (game % 2)).tolist()
        actions = generator.integers(18, size=generator.integers(2, 60)).tolist()
        traces = []
        for console in pair:
            for address, byte in enumerate(ram):
                console.ale.setRAM(address, byte)
            console.new_game()
            trace = [chips(console.ale), console.latest.tobytes()]
            for action in actions:
                trace += [console.play(action, 1), console.latest.tobytes(), console.ale.getRAM().tobytes()]
            traces.append([*trace, chips(console.ale), console.ale.getScreenRGB().tobytes()])
        if traces[0] != traces[1]:
            return False
    return True


@pytest.mark.parametrize("rom", sorted(FORGETFUL_ROMS))
def test_a_restored_start_is_ales_own(rom, monkeypatch):
    quick, real = pair = list(consoles(monkeypatch, rom, None, None))
    assert play_alike(pair, 60)
    assert quick.ale.getFrameNumber() < real.ale.getFrameNumber() / 10
    for console in pair:
        console.ale.setMode(console.ale.getAvailableModes()[-1])
    assert play_alike(pair, 4)


@pytest.mark.slow
@pytest.mark.parametrize("rom", sorted(FORGETFUL_ROMS))
def test_a_restored_start_is_ales_own_in_every_mode(rom, monkeypatch):
    ale = console_of(rom).ale
    for mode in ale.getAvailableModes():
        for difficulty in ale.getAvailableDifficulties():
            assert play_alike(list(consoles(monkeypatch, rom, mode, difficulty)), 30), (mode, difficulty)


def test_other_games_remember_the_last_one(monkeypatch):
    assert not play_alike(list(consoles(monkeypatch, "qbert", None, None)), 8)


@pytest.mark.parametrize(
    "task_fn",
    [
        lambda: PixelAtari("Breakout"),
        lambda: PixelAtari("Breakout", frame_skip=1, noop_max=0, max_frames=40, dataset=True, mode=8),
        lambda: RamAtari("Breakout", episode_life=False, max_frames=200, scale_states=True, difficulty=1),
        lambda: PixelAtari("Qbert", channels_last=True, scale_states=True, clip_rewards=True, max_frames=500),
    ],
)
@pytest.mark.sweep(at_most=2)
def test_games_with_various_options(task_fn):
    with Twins(task_fn, 2) as twins:
        twins.play(450)
        twins.expect("kernel")
        assert twins.ends > 6
        twins.both("render")
        twins.both("apply", lambda task: task.get_state()["game"])
