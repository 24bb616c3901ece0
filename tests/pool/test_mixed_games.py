"""Many games in one pool."""

from functools import partial

import pytest

from deeprl_tasks import PixelAtari, load_results, make
from tests.pool.conftest import on_transports
from tests.pool.oracle import assert_same


def test_each_episode_says_which_game_it_was(make_pool, tmp_path):
    games = [partial(make, "CartPole-v0", max_steps=2), partial(make, "CartPole-v1", max_steps=3)]
    pool = make_pool(games, 5, tmp_path)
    assert pool.name == "CartPole-v0"
    assert pool.names == ["CartPole-v0", "CartPole-v1", "CartPole-v0", "CartPole-v1", "CartPole-v0"]
    pool.reset()
    infos = [info for _ in range(6) for info in pool.step([0] * 5)[3] if "episode" in info]
    assert {(info["game"], info["episode"]["l"]) for info in infos} == {
        ("CartPole-v0", 2),
        ("CartPole-v1", 3),
    }
    assert len(list(tmp_path.iterdir())) == 2
    for results in (load_results(tmp_path), pool.episode_results()):
        lengths = {game: each.lengths.tolist() for game, each in results.by_game().items()}
        assert lengths == {"CartPole-v0": [2] * 9, "CartPole-v1": [3] * 4}


@on_transports("inline", "fork")
def test_a_rollouts_episodes_say_which_game_they_were(make_pool):
    pool = make_pool(["CartPole-v0", "CartPole-v1"], 3, seed=0)
    pool.reset()
    episodes = pool.rollout(lambda states: [0] * len(states), 15).episodes
    assert {episode["task"]: episode["game"] for episode in episodes} == dict(enumerate(pool.names))


@on_transports("inline", "fork")
@pytest.mark.parametrize(
    ("games", "space"),
    [
        (["CartPole-v1", "Acrobot-v1"], "observation_space"),
        (["LunarLander-v3", "LunarLanderContinuous-v3"], "action_space"),
    ],
)
def test_differing_spaces_are_an_error_that_names_both(make_pool, games, space):
    with pytest.raises(ValueError, match=f"{space}.*{games[0]}.*{games[1]}"):
        make_pool(games, 4)


@on_transports("fork")
def test_atari_games_share_a_pool_with_the_full_action_space(make_pool):
    names = ["PongNoFrameskip-v4", "BreakoutNoFrameskip-v4"]
    with pytest.raises(ValueError, match=r"Pong.*Breakout.*full_action_space=True"):
        make_pool(names, 2)
    games = [partial(PixelAtari, name, full_action_space=True) for name in names]
    pool = make_pool(games, 2)
    pool.reset(seed=[1, 2])
    states = pool.step([17, 17])[0]
    with games[1]() as alone:
        alone.reset(seed=2)
        assert_same(states[1], alone.step(17)[0])
