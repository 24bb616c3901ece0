"""Procgen in pools with and without kernels."""

import numpy as np
import pytest

from deeprl_tasks import Procgen
from deeprl_tasks.tasks.families.procgen import env
from deeprl_tasks.tasks.families.procgen.engine import with_time_limit
from deeprl_tasks.tasks.families.procgen.games import GAMES, Settings
from tests.pool.oracle import assert_same
from tests.tasks.twins import Twins

TRUNCATED = "TimeLimit.truncated"


def shorten(task):
    """Give the game the time limit that the test has put into `Settings`."""
    task.env.engine.set_state(with_time_limit(task.env.engine.get_state(), task.env.time_limit))


@pytest.mark.slow
def test_all_games_with_random_options_in_one_batch(monkeypatch):
    def task_fn(rank):
        generator, game = np.random.default_rng(rank), list(GAMES)[rank]
        switches = ("use_backgrounds", "center_agent", "restrict_themes", "paint_vel_info")
        options = {switch: bool(generator.integers(2)) for switch in switches}
        return Procgen(game, distribution_mode=("easy", "hard")[generator.integers(2)], **options)

    monkeypatch.setattr(Settings, "time_limit", 60)
    with Twins(task_fn, len(GAMES)) as twins:
        twins.both("apply", shorten)
        cut_short = [info[TRUNCATED] for _ in range(200) for info in twins.step()[3] if TRUNCATED in info]
        twins.expect("kernel")
        assert cut_short.count(True) > 20 and cut_short.count(False) > 5


@pytest.mark.parametrize("options", [{"use_sequential_levels": True}, {"use_generated_assets": True}])
def test_mazes_to_their_real_time_limit(options):
    with Twins(lambda: Procgen("maze", distribution_mode="easy", **options), 3) as twins:
        infos = [info for _ in range(1000) for info in twins.step()[3]]
        twins.expect("kernel")
        assert any(info["prev_level_complete"] for info in infos)
        assert any(info.get(TRUNCATED) for info in infos)


def test_writing_into_the_states_does_not_change_a_last_frame():
    with Twins("procgen:bossfight", 2, copy=False) as twins:
        while twins.ends < 3:
            twins.step()[0][...] = 0


@pytest.mark.parametrize("game", GAMES)
def test_a_used_spare_engine_draws_the_last_frame_as_a_new_one_does(game, monkeypatch):
    monkeypatch.setattr(env, "_spare_engines", {})
    with Procgen(game) as task:
        for seed in range(3):
            task.reset(seed=seed)
            last_frame = task.env._frame_if_cut_short(task.env.engine, 7)
            assert_same(last_frame, task.step(7)[0])
        assert len(env._spare_engines) == 1


def test_a_seed_given_in_mid_episode_starts_the_next():
    with Twins("procgen:bossfight", 2) as twins:
        twins.both("call", "seed", 3)
        while twins.ends < 5:
            twins.step()


def test_large_pictures_in_the_info():
    with Twins(lambda: Procgen("coinrun", render_human=True), 2) as twins:
        assert "rgb" in twins.step()[3][0]
        twins.expect("kernel")
