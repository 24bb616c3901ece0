import gc

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit, vector

from deeprl_tasks import ClassicalControl, MultiTask, ParallelizedTask, PixelAtari, TaskError
from deeprl_tasks.adapters import to_gymnasium
from tests.adapters.envs import Bare, Chatty, Counter, Lives

every_mode = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)
COUNT = 4


@pytest.fixture
def adapted():
    pools = []

    def adapt(task_fn, mode=AutoresetMode.NEXT_STEP, processes=0, render_mode=None, **settings):
        pools.append(ParallelizedTask(task_fn, COUNT, processes=processes, **settings))
        return to_gymnasium(pools[-1], mode, render_mode=render_mode)

    yield adapt
    for pool in pools:
        pool.close()


def plain(value):
    """Without clock times, and with numpy's scalars as Python's: a pool gives a Discrete state as int64."""
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items() if key != "t"}
    if isinstance(value, tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        return tuple(map(plain, value))
    return value.item() if isinstance(value, np.generic) else value


def assert_same(found, expected):
    assert data_equivalence(plain(found), plain(expected), exact=True), (found, expected)


def play_both(ours, theirs, mode, steps, options=None):
    """Asserts that both give the same, and returns all (terminated, truncated) pairs that ended episodes."""
    assert_same(ours.reset(seed=7, options=options), theirs.reset(seed=7, options=options))
    theirs.action_space.seed(0)
    ends = []
    for _ in range(steps):
        actions = theirs.action_space.sample()
        _, _, terminated, truncated, _ = expected = theirs.step(actions)
        assert_same(ours.step(actions), expected)
        done = terminated | truncated
        ends += zip(terminated[done].tolist(), truncated[done].tolist(), strict=True)
        if mode is AutoresetMode.DISABLED and done.any():
            assert_same(ours.reset(options={"reset_mask": done}), theirs.reset(options={"reset_mask": done}))
    assert ends
    return set(ends)


def sync(env_fn, mode):
    env_fns = env_fn if isinstance(env_fn, list) else [env_fn]
    return SyncVectorEnv(env_fns * (COUNT // len(env_fns)), autoreset_mode=mode)


@every_mode
@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "Taxi-v4", "Hopper-v5"])
@pytest.mark.sweep
def test_real_envs_equal_sync_vector_env(adapted, name, mode):
    name = name if name in gymnasium.registry else "Taxi-v3"
    ours, theirs = adapted(name, mode), sync(lambda: gymnasium.make(name), mode)
    for attribute in ("observation_space", "action_space", "single_action_space", "metadata", "render_mode"):
        assert getattr(ours, attribute) == getattr(theirs, attribute)
    play_both(ours, theirs, mode, 220)


@every_mode
@pytest.mark.parametrize("settings", [{"processes": 2}, {"copy": False}], ids=str)
@pytest.mark.sweep(at_most=2)
def test_nested_spaces_and_infos_equal_sync_vector_env(adapted, mode, settings, tmp_path):
    ours = adapted(Chatty, mode, log_dir=tmp_path, **settings)
    ends = play_both(ours, sync(Chatty, mode), mode, 100, options={"start": 9})
    assert ends == {(True, False), (False, True)}


@every_mode
def test_an_episode_that_terminates_at_its_time_limit_has_both_flags(adapted, mode):
    env_fns = [lambda limit=limit: TimeLimit(Counter(4), limit) for limit in (3, 4, 5)] + [Counter]
    ends = play_both(adapted(env_fns, mode), sync(env_fns, mode), mode, 20)
    assert ends == {(True, False), (False, True), (True, True)}


@every_mode
def test_a_game_goes_on_after_a_lost_life(adapted, mode):
    play_both(adapted(Lives, mode), sync(Lives, mode), mode, 20)


@every_mode
@pytest.mark.sweep(at_most=1)
def test_atari_lives_equal_sync_vector_env_over_single_tasks(adapted, mode):
    ours = adapted(lambda: PixelAtari("Breakout"), mode)
    play_both(ours, sync(lambda: to_gymnasium(PixelAtari("Breakout")), mode), mode, 170)
    assert len(ours.tasks.episode_results()) > 0


@pytest.mark.filterwarnings("ignore:.*out of date")
@every_mode
def test_mixed_games_add_no_key(adapted, mode):
    env_fns = [lambda name=name: gymnasium.make(name) for name in ("CartPole-v0", "CartPole-v1")]
    play_both(adapted(env_fns, mode), sync(env_fns, mode), mode, 50)


@every_mode
def test_an_envs_own_episode_statistics_are_kept(adapted, mode):
    def env_fn():
        return RecordEpisodeStatistics(Counter())

    play_both(adapted(env_fn, mode), sync(env_fn, mode), mode, 12)


@every_mode
def test_resets_in_between_equal_sync_vector_env(adapted, mode):
    ours, theirs = adapted(Chatty, mode), sync(Chatty, mode)
    generator = np.random.default_rng(0)
    theirs.action_space.seed(0)
    assert_same(ours.reset(seed=[5, 1, 5, 2]), theirs.reset(seed=[5, 1, 5, 2]))
    for turn in range(150):
        actions = theirs.action_space.sample()
        states, _, terminated, truncated, _ = result = ours.step(actions)
        assert_same(result, theirs.step(actions))
        states["position"][:] = 0  # they are the caller's
        mask = (generator.random(COUNT) < 0.2) | ((terminated | truncated) & (mode is AutoresetMode.DISABLED))
        if mask.any():
            seed = [None, turn, [turn, None, 3, None]][turn % 3]
            options = (
                {"reset_mask": mask} if turn % 4 else {"reset_mask": mask, "start": 2} if turn % 8 else {}
            )
            found = ours.reset(seed=seed, options=options)
            assert_same(found, theirs.reset(seed=seed, options=dict(options)))


@every_mode
def test_vector_wrappers_give_what_they_give_on_sync_vector_env(adapted, mode, tmp_path):
    def wrapped(envs):
        envs = vector.RecordEpisodeStatistics(envs)
        if mode is AutoresetMode.NEXT_STEP:
            envs = vector.NormalizeReward(vector.NormalizeObservation(envs))
        return vector.ClipReward(envs, 0, 0.5)

    ours = adapted(lambda log_dir: ClassicalControl("CartPole-v1", None, log_dir), mode, log_dir=tmp_path)
    theirs = sync(lambda: gymnasium.make("CartPole-v1"), mode)
    if mode is AutoresetMode.DISABLED:
        # SyncVectorEnv takes the mask out of the options, so that the wrapper starts everyone's count anew.
        theirs.reset = lambda seed, options, reset=theirs.reset: reset(seed=seed, options=dict(options or {}))
    play_both(wrapped(ours), wrapped(theirs), mode, 100)


def test_results_of_a_pool_without_copies_stay_as_they_were(adapted):
    envs = adapted(Counter, "SameStep", copy=False)
    envs.reset()
    states, _, terminated, _, _ = envs.step([1] * COUNT)
    for _ in range(3):
        envs.step([0] * COUNT)
    assert states.tolist() == [[1, 1]] * COUNT and not terminated.any()


def test_an_info_keeps_every_tasks_value(adapted):
    class Noting(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"x": [0, 0.7][action], "y": [np.ones(2), "text"][action]}

    envs = adapted(Noting)
    envs.reset()
    infos = envs.step([0, 1, 0, 1])[4]
    assert infos["x"].tolist() == [0, 0.7, 0, 0.7]
    assert infos["y"][1] == "text" and infos["y"][0].tolist() == [1, 1]


def test_an_unseeded_reset_takes_the_pools_seed(adapted):
    states, _ = adapted("CartPole-v1", seed=[3, 4, 5, 6]).reset()
    assert_same(states, sync(lambda: gymnasium.make("CartPole-v1"), "NextStep").reset(seed=3)[0])


def test_attributes_and_calls(adapted):
    envs = adapted(Chatty)
    envs.reset(seed=10)
    envs.set_attr("gain", [1, 2, 3, 4])
    assert envs.call("scaled", 2, by=5) == (10, 20, 30, 40)
    envs.set_attr("gain", 7)
    assert envs.get_attr("gain") == (7,) * COUNT
    assert envs.np_random_seed == (10, 11, 12, 13) and len(envs.np_random) == COUNT
    with pytest.raises(AttributeError, match="absent"):
        envs.get_attr("absent")
    with pytest.raises(ValueError, match="4 values"):
        envs.set_attr("gain", [1, 2])


def test_rendering(adapted):
    envs = adapted("CartPole-v1", render_mode="rgb_array")
    envs.reset()
    assert envs.render_mode == "rgb_array"
    assert [frame.shape for frame in envs.render()] == [(400, 600, 3)] * COUNT


def test_a_task_without_a_space_gets_that_of_its_first_state(adapted):
    envs = adapted(Bare)
    assert envs.reset(seed=0)[0] in envs.observation_space
    assert envs.step([1] * COUNT)[0].tolist() == [[1, 1]] * COUNT


def test_bad_calls_move_nothing(adapted):
    envs = adapted([lambda: Counter(1), Counter])
    with pytest.raises(ValueError, match="all of them first"):
        envs.reset(options={"reset_mask": np.arange(COUNT) == 0})
    envs.reset()
    envs.step([0] * COUNT)
    for error, arguments in [
        (ValueError, {"seed": [1, 2]}),
        (TypeError, {"seed": 1.5}),
        (TypeError, {"options": {"reset_mask": [True] * COUNT}}),
        (ValueError, {"options": {"reset_mask": np.zeros(COUNT, bool)}}),
        (ValueError, {"options": {"reset_mask": np.ones(2, bool)}}),
    ]:
        with pytest.raises(error):
            envs.reset(**arguments)
    for actions in ([0, 0], np.zeros(5, int), np.array([0, 9, 0, 0])):
        with pytest.raises(ValueError, match="actions"):
            envs.step(actions)
    assert envs.step([0] * COUNT)[0][:, 0].tolist() == [0, 2, 0, 2]


def test_a_finished_task_does_not_step_in_disabled_mode(adapted):
    envs = adapted(lambda: Counter(1), "Disabled")
    envs.reset()
    envs.step([0] * COUNT)
    with pytest.raises(RuntimeError, match="reset"):
        envs.step([0] * COUNT)


class Fragile(Counter):
    def step(self, action):
        if action:
            raise OSError("broken")
        return super().step(action)


@every_mode
def test_a_restarted_task_is_truncated(adapted, mode):
    envs = adapted(Fragile, mode, on_failure="restart")
    envs.reset()
    envs.step([0] * COUNT)
    states, _, terminated, truncated, infos = envs.step([0, 1, 0, 0])
    assert truncated.tolist() == [False, True, False, False] and not terminated.any()
    if mode is AutoresetMode.SAME_STEP:
        assert infos["final_obs"][1][0] == 1 and infos["final_info"]["restarted"][1]
    else:
        assert states[1, 0] == 1 and infos["restarted"][1]
        states = envs.step([0] * COUNT)[0] if mode is AutoresetMode.NEXT_STEP else envs.reset()[0]
    assert states[1, 0] == 0


def test_a_reset_mends_a_failure_during_a_step_with_resets(adapted):
    envs = adapted([lambda: Counter(1), Fragile])
    envs.reset()
    envs.step([0] * COUNT)
    with pytest.raises(TaskError, match="broken"):
        envs.step([0, 1, 0, 0])
    envs.reset()
    assert envs.step([0] * COUNT)[0][:, 0].tolist() == [1] * COUNT


def test_the_pool_closes_with_the_adapter_and_outlives_a_dropped_one():
    with ParallelizedTask(Counter, 2, processes=0) as tasks:
        to_gymnasium(tasks)
        gc.collect()
        tasks.reset()
        to_gymnasium(tasks).close()
        with pytest.raises(RuntimeError, match="closed"):
            tasks.reset()


def test_bad_arguments(adapted):
    with pytest.raises(ValueError, match="SameStep"):
        adapted(Counter, "later")
    with pytest.raises(ValueError, match="rgb_array"):
        adapted(Counter, render_mode="human")
    with pytest.raises(TypeError, match="pool or a task"):
        to_gymnasium("CartPole-v1")
    with MultiTask({"one": Counter}) as multi, pytest.raises(TypeError, match="to_pettingzoo"):
        to_gymnasium(multi)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_the_score_of_a_whole_atari_game_is_in_the_infos(mode):
    with ParallelizedTask(lambda: PixelAtari("Breakout"), 1, seed=0, processes=0) as tasks:
        envs, games, ends = to_gymnasium(tasks, mode), [], 0
        envs.reset()
        while not games:
            _, _, terminated, _, infos = envs.step(tasks.sample_actions())
            ends += terminated[0]
            games += [
                each["whole_game"] for each in (infos, infos.get("final_info", {})) if "whole_game" in each
            ]
        results = tasks.episode_results()
    assert ends == 5
    assert [(game["r"][0], game["l"][0]) for game in games] == [(results.returns[0], results.lengths[0])]
