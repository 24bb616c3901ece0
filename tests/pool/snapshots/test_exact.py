"""A loaded pool goes on exactly as the saved one does."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from deeprl_tasks import ParallelizedTask, load_results
from tests.pool.snapshots.envs import TASK_FNS, Walk
from tests.pool.snapshots.runs import STEPS_AFTER, play

ROOT = Path(__file__).parents[3]


def inline(task_fn, count=2, log_dir=None, **kwargs):
    return ParallelizedTask(task_fn, count, log_dir, processes=0, **kwargs)


@pytest.mark.parametrize("kind", TASK_FNS)
@pytest.mark.slow
def test_a_new_interpreter_with_another_layout_goes_on_bit_for_bit(kind, tmp_path):
    path = tmp_path / "pool.snapshot"
    with inline(TASK_FNS[kind], seed=5) as pool:
        pool.reset()
        play(pool, 336)
        states, *_ = pool.step(pool.sample_actions())
        pool.save(path)
        unbroken = play(pool, STEPS_AFTER, states)
    subprocess.run([sys.executable, "-m", "tests.pool.snapshots.runs", kind, path], check=True, cwd=ROOT)
    assert json.loads(Path(f"{path}.json").read_text()) == unbroken
    assert unbroken[1] > 0, "the steps must cross the end of an episode"


@pytest.mark.parametrize("kind", ["CartPole", "own env", "structured"])
@pytest.mark.sweep
def test_every_transport_saves_and_loads(kind, make_pool):
    with inline(TASK_FNS[kind], 3, seed=1, kernels=False) as first:
        first.reset()
        play(first, 45)
        pool = make_pool(TASK_FNS[kind], 3)
        pool.load_state_dict(first.state_dict())
        assert play(pool, 60) == play(first, 60)
        expected = play(pool, 10)
        assert play(first, 10) == expected
        first.reset()
        first.load_state_dict(pool.state_dict())
        assert play(first, 60) == play(pool, 60)


@pytest.mark.parametrize("kind", ["CartPole", "own env", "own wrapper", "normalised LunarLander"])
def test_saving_disturbs_nothing_and_a_loaded_pool_can_be_saved_at_any_step(kind):
    with inline(TASK_FNS[kind], seed=2) as plain, inline(TASK_FNS[kind], seed=2) as hopping:
        plain.reset()
        hopping.reset()
        for steps in (0, 1, 7, 30, 90, 1, 300):
            assert play(hopping, steps) == play(plain, steps)
            hopping.load_state_dict(hopping.state_dict())


def test_attribute_changes_lasting_calls_and_options_are_replayed_in_order():
    with inline(lambda: Walk(0.01), seed=3) as pool, inline(lambda: Walk(0.01)) as other:
        pool.set_attr("drift", 0.25)
        pool.reset(options={"level": 3})
        play(pool, 4)
        pool.call_lasting("add_drift", 1.0, ids=[1])
        play(pool, 3)
        pool.set_attr("drift", -2.0, ids=[0])
        pool.step(np.ones((1, 2), np.float64), ids=[0])
        pool.set_options({"level": 50})
        other.set_attr("end_chance", 1.0)  # must not outlast the load
        other.load_state_dict(pool.state_dict())
        assert other.get_attr("drift") == [-2.0, 1.25]
        assert other.reset_infos == pool.reset_infos
        assert play(other, 500) == play(pool, 500)
        np.testing.assert_array_equal(other.reset(), pool.reset())


def test_a_changed_attribute_comes_back_on_the_kernel():
    with inline("CartPole-v1", seed=0) as pool, inline("CartPole-v1") as other:
        pool.reset()
        play(pool, 5)
        pool.set_attr("gravity", 30.0)
        other.load_state_dict(pool.state_dict())
        assert other.paths == ["kernel"] * 2
        assert play(other, 100) == play(pool, 100)


def test_a_pool_that_was_never_reset_keeps_its_seeds():
    with inline(Walk, seed=8) as pool, inline(Walk) as other:
        other.load_state_dict(pool.state_dict())
        np.testing.assert_array_equal(other.reset(), pool.reset())


@pytest.mark.parametrize("kind", ["CartPole", "own env"])
def test_a_finished_task_still_needs_its_reset(kind):
    with inline(TASK_FNS[kind], 1, seed=0, autoreset=False) as pool:
        pool.reset()
        while not pool.step(pool.sample_actions())[2][0]:
            pass
        with inline(TASK_FNS[kind], 1, autoreset=False) as other:
            other.load_state_dict(pool.state_dict())
            with pytest.raises(RuntimeError, match="reset"):
                other.step(other.sample_actions())
            np.testing.assert_array_equal(other.reset(), pool.reset())


def test_a_state_dict_passes_through_torch_load_with_its_defaults(tmp_path):
    import torch

    with inline(Walk, seed=0) as pool, inline(Walk) as other:
        pool.reset()
        play(pool, 20)
        torch.save({"tasks": pool.state_dict()}, tmp_path / "checkpoint.pt")
        other.load_state_dict(torch.load(tmp_path / "checkpoint.pt")["tasks"])
        assert play(other, 50) == play(pool, 50)


def test_the_log_of_a_resumed_run_is_that_of_the_unbroken_one(tmp_path):
    from stable_baselines3.common.monitor import load_results as sb3_load_results

    task_fn, broken = TASK_FNS["CartPole"], tmp_path / "broken"
    with inline(task_fn, 2, tmp_path / "whole", seed=4) as pool:
        pool.reset()
        play(pool, 300)
        whole_average = pool.average_return()
    with inline(task_fn, 2, broken, seed=4) as pool:
        pool.reset()
        play(pool, 100)
        pool.save(tmp_path / "one")
        _, lost = play(pool, 70)
    for load, save in (("one", "two"), ("two", "three")):
        with inline(task_fn, 2, broken) as pool:
            pool.load(tmp_path / load)
            play(pool, 100)
            pool.save(tmp_path / save)
            resumed_average = pool.average_return()
    whole, resumed = load_results(tmp_path / "whole"), load_results(broken)
    np.testing.assert_array_equal(resumed.returns, whole.returns)
    np.testing.assert_array_equal(resumed.lengths, whole.lengths)
    assert resumed_average == whole_average
    assert lost > 0
    assert len(sb3_load_results(str(broken))) == len(whole.returns) + lost
