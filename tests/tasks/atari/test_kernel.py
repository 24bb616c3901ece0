"""The Atari kernel, beside the plain path, and its shorter way to start a game, beside ALE's reset."""

import logging

import numpy as np
import pytest

from deeprl_tasks import PixelAtari, RamAtari
from deeprl_tasks.tasks.families.atari import starts
from deeprl_tasks.tasks.families.atari.emulator import Emulator
from deeprl_tasks.tasks.families.atari.starts import FORGETFUL_ROMS, Starts
from tests.tasks.twins import Twins


@pytest.fixture
def real_resets(monkeypatch):
    """Gets an entry whenever `Starts` falls back on ALE's reset."""
    calls, real = [], starts._real_reset
    monkeypatch.setattr(starts, "_real_reset", lambda ale: calls.append(ale) or real(ale))
    return calls


def consoles(rom):
    quick, real = (Emulator(rom, 0.0, None, None, None) for _ in range(2))
    quick.starts = Starts(rom)
    return quick, real


def play_alike(pair, generator, games):
    """Games that end anywhere, every other one with random RAM. Every frame and state must be the same."""
    for game in range(games):
        ram = generator.integers(256, size=128 * (game % 2)).tolist()
        actions = generator.integers(18, size=generator.integers(2, 60)).tolist()
        traces = []
        for emulator in pair:
            for address, byte in enumerate(ram):
                emulator.ale.setRAM(address, byte)
            emulator.new_game()
            trace = [emulator.ale.cloneState().serialize(), emulator.latest.tobytes()]
            for action in actions:
                trace += [
                    emulator.play(action, 1),
                    emulator.latest.tobytes(),
                    emulator.ale.getRAM().tobytes(),
                ]
            traces.append(
                [*trace, emulator.ale.cloneState().serialize(), emulator.ale.getScreenRGB().tobytes()]
            )
        assert traces[0] == traces[1], f"game {game}"


@pytest.mark.parametrize("rom", sorted(FORGETFUL_ROMS))
def test_a_restored_start_is_ales_own_in_every_mode(rom, real_resets):
    pair, generator = consoles(rom), np.random.default_rng(0)
    play_alike(pair, generator, 60)
    assert len(real_resets) == 4
    modes, difficulties = pair[0].ale.getAvailableModes(), pair[0].ale.getAvailableDifficulties()
    for position, mode in enumerate(modes[1:]):
        for emulator in pair:
            emulator.ale.setMode(mode)
            emulator.ale.setDifficulty(difficulties[position % len(difficulties)])
        play_alike(pair, generator, 7)
    assert len(real_resets) == 4 * len(modes)


def test_starts_stay_exact_when_the_generator_renews_its_words(real_resets):
    pair, generator = consoles("breakout"), np.random.default_rng(0)
    play_alike(pair, generator, 5)
    quick, real = pair
    while int(starts._LAYOUT.fullmatch(quick.ale.cloneState().serialize())["position"]) < 621:
        quick.new_game()
    real.ale.restoreState(quick.ale.cloneState())
    play_alike(pair, generator, 15)
    assert len(real_resets) == 5


def test_a_game_that_fails_the_trial_is_reset_by_ale(real_resets, caplog):
    with caplog.at_level(logging.WARNING):
        play_alike(consoles("qbert"), np.random.default_rng(0), 8)
    assert len(real_resets) == 8 and caplog.text.count("plays through each start of qbert") == 1


@pytest.mark.parametrize(
    "task_fn",
    [
        lambda: PixelAtari("Breakout"),
        lambda: PixelAtari("Breakout", frame_skip=1, noop_max=0, max_frames=40, dataset=True, mode=8),
        lambda: RamAtari("Breakout", episode_life=False, max_frames=200, scale_states=True, difficulty=1),
        lambda: PixelAtari("Qbert", channels_last=True, scale_states=True, clip_rewards=True, max_frames=500),
    ],
)
def test_games_with_various_options(task_fn):
    with Twins(task_fn, 2) as twins:
        twins.play(450)
        twins.expect("kernel")
        assert twins.ends > 6
        twins.both("render")
        twins.both("apply", lambda task: task.get_state()["game"])


def test_a_pool_leaves_out_breakouts_resets_only_on_the_kernel():
    with Twins("Breakout", 1) as twins:
        has_starts = lambda task: task.env.emulator.starts is not None  # noqa: E731
        assert (twins.fast.apply(has_starts), twins.plain.apply(has_starts)) == ([True], [False])
