"""An adapter goes on exactly from a snapshot of its pool, be it a new adapter or one that has played on."""

import numpy as np
import pytest

from deeprl_tasks import ParallelizedTask
from deeprl_tasks.adapters import to_gymnasium, to_sb3
from deeprl_tasks.normalizers import RunningStatsNormalizer, normalize

RIGHT = np.ones(3, int)


def plain(results):
    if isinstance(results, np.ndarray):
        results = results.tolist()
    if isinstance(results, dict):
        return {key: plain(value) for key, value in results.items()}
    return [*map(plain, results)] if isinstance(results, list | tuple) else results


def pool(normalized):
    tasks = ParallelizedTask("CartPole-v1", 3, seed=0, processes=0, kernels=False)
    return normalize(tasks, RunningStatsNormalizer()) if normalized else tasks


def play(envs, steps, ended):
    """The results of so many steps. ``ended`` is the mask of the step before, for manual resets."""
    results = []
    for _ in range(steps):
        if envs.autoreset_mode.value == "Disabled" and ended.any():
            results.append(envs.reset(options={"reset_mask": ended}))
        results.append(envs.step(RIGHT))
        ended = results[-1][2] | results[-1][3]
    return results, ended


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.sweep(at_most=2)
def test_gymnasium_from_every_step_of_an_episode(mode, normalized):
    envs = to_gymnasium(pool(normalized), mode)
    envs.reset(seed=0)
    ended, ends = np.zeros(3, bool), 0
    for _ in range(12):
        snapshot = envs.tasks.state_dict()
        expected, _ = play(envs, 11, ended)
        for each in (to_gymnasium(pool(normalized), mode), envs):
            each.tasks.load_state_dict(snapshot)
            assert plain(play(each, 11, ended)[0]) == plain(expected)
        envs.tasks.load_state_dict(snapshot)
        _, ended = play(envs, 1, ended)
        ends += ended.sum()
    assert ends == 3


def test_gymnasium_follows_a_time_limit_that_the_snapshot_brings():
    envs = to_gymnasium(pool(False))
    envs.reset(seed=0)
    length = next(step for step in range(1, 99) if envs.step(RIGHT)[2][0])
    envs.set_attr("_max_episode_steps", length)
    envs.reset(seed=0)
    other = to_gymnasium(pool(False))
    other.tasks.load_state_dict(envs.tasks.state_dict())
    *_, (_, _, terminated, truncated, _) = (other.step(RIGHT) for _ in range(length))
    assert terminated[0] and truncated[0]


def test_sb3_has_the_snapshots_reset_infos_and_steps():
    envs, other = (to_sb3(ParallelizedTask("Taxi-v4", 3, seed=seed, processes=0)) for seed in (0, 1))
    envs.reset()
    envs.step(RIGHT)
    other.tasks.load_state_dict(envs.tasks.state_dict())
    assert all(envs.reset_infos)
    np.testing.assert_equal(other.reset_infos, envs.reset_infos)
    np.testing.assert_equal(other.step(RIGHT), envs.step(RIGHT))
