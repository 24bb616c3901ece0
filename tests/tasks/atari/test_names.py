import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from ale_py import roms
from ale_py.registration import rom_id_to_name

from deeprl_tasks import PixelAtari, RamAtari, make
from deeprl_tasks.errors import UnknownTask
from deeprl_tasks.tasks.families.atari import FAMILY, names

TWO_PLAYERS = ("combat", "joust", "maze_craze", "warlords")


@pytest.mark.parametrize(
    ("name", "ram", "sticky"),
    [
        ("MsPacman", False, False),
        ("ms_pacman", False, False),
        ("mspacman", False, False),
        ("Ms-Pacman", False, False),
        ("MsPacman-v5", False, False),
        ("MsPacman-v4", False, False),
        ("MsPacmanNoFrameskip-v4", False, False),
        ("MsPacmanDeterministic-v4", False, False),
        ("MsPacmanNoFrameskip-v0", False, True),
        ("ALE/MsPacman-v5", False, True),
        ("ale_py:ALE/MsPacman-v5", False, True),
        ("ALE/MsPacman-ram-v5", True, True),
        ("MsPacman-ramNoFrameskip-v4", True, False),
        ("MsPacman-ram", True, False),
    ],
)
def test_spellings(name, ram, sticky):
    assert FAMILY.claims(name)
    assert names.parse(name) == ("ms_pacman", ram, sticky)


def test_every_id_that_ale_registers_means_the_same_here():
    specs = [spec for spec in gymnasium.registry.values() if str(spec.entry_point).startswith("ale_py")]
    assert len(specs) > 300
    for spec in specs:
        assert FAMILY.claims(spec.id)
        assert names.parse(spec.id) == (
            spec.kwargs["game"],
            False,
            spec.kwargs["repeat_action_probability"] > 0,
        )


def test_the_listed_names_are_the_bundled_games():
    assert all(map(FAMILY.claims, FAMILY.names()))
    listed = [names.parse(name).rom for name in FAMILY.names()]
    assert sorted([*listed, *TWO_PLAYERS]) == sorted(roms.get_all_rom_ids())


@pytest.mark.parametrize("rom", sorted(set(roms.get_all_rom_ids()) - set(TWO_PLAYERS)))
@pytest.mark.slow
def test_every_game_starts_in_its_true_colours(rom):
    task = PixelAtari(rom_id_to_name(rom), frame_skip=1, dataset=True)
    assert task.reset() in task.observation_space
    for action in range(task.action_dim):
        task.step(action)
        assert np.array_equal(task.dataset_env.saved_obs[-1], task.render())


@pytest.mark.parametrize("rom", TWO_PLAYERS)
def test_games_that_would_end_the_process_are_refused(rom):
    with pytest.raises(UnknownTask, match="two players"):
        make(rom)


def test_make_chooses_the_class_and_passes_options():
    pixels, ram = make("ALE/Pong-v5", history_length=2), make("Pong-ramNoFrameskip-v4", frame_skip=2)
    assert (type(pixels), pixels.name, pixels.state_dim) == (PixelAtari, "ALE-Pong-v5", (2, 84, 84))
    assert (type(ram), ram.max_steps) == (RamAtari, 54_000)
    with pytest.raises(ValueError, match="RamAtari"):
        PixelAtari("Pong-ramNoFrameskip-v4")


@pytest.mark.parametrize("name", ["Blackjack", "Blackjack-v0", "Blackjack-v1", "CartPole-v1", "Pong-v1", ""])
def test_other_ids_are_not_claimed(name):
    assert not FAMILY.claims(name)


def test_a_users_own_id_wins(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Tetris-v0", entry_point="mine:Tetris")
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert [FAMILY.claims(name) for name in ("Tetris-v0", "Tetris", "ALE/Tetris-v5")] == [False, False, True]


@pytest.mark.parametrize("build", [PixelAtari, make])
@pytest.mark.parametrize("name", ["Brekout", "BrekoutNoFrameskip-v4", "ALE/Brekout-v5"])
def test_a_typo_gets_a_suggestion(build, name):
    with pytest.raises(UnknownTask, match="Breakout"):
        build(name)


def test_names_need_no_simulator_and_the_error_has_the_install_command():
    script = """
import sys
sys.modules["ale_py"] = None
from deeprl_tasks import make
from deeprl_tasks.tasks.families.atari import FAMILY
assert FAMILY.claims("PongNoFrameskip-v4") and "Pong" in FAMILY.names()
make("PongNoFrameskip-v4")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install ale-py" in result.stderr.splitlines()[-1]


def test_make_takes_the_render_mode_that_other_families_take():
    task = make("Pong", render_mode="rgb_array")
    task.reset()
    assert task.render().shape == (210, 160, 3)
    with pytest.raises(ValueError, match="render_mode"):
        make("Pong", render_mode="human")
