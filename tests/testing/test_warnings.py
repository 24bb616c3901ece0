import time
import warnings
from functools import partial

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

from deeprl_tasks.testing import CheckFailed, check_task
from deeprl_tasks.testing.inspections import leaks
from tests import faulty
from tests.testing import flawed

#: Each flaw with its kind, words of its warning, and whether Gymnasium's check_env raises or warns of it.
FLAWS = [
    (flawed.IgnoresItsSeed, "ignored-seed", "one state for every seed", True),
    (flawed.NeverSeeds, "ignored-seed", "does not seed self.np_random", True),
    (flawed.FixesItsOwnGenerator, "ignored-seed", "draws from FixesItsOwnGenerator.generator", False),
    (flawed.KeepsItsSpeed, "kept-state", "At step 1, the reward is", True),
    (flawed.TimesItself, "infos", "info['timing']['now'] is", True),
    (flawed.OneArray, "aliasing", "the state shares", True),
    (flawed.OneFirstState, "aliasing", "In what reset returns", True),
    (flawed.OneInfo, "aliasing", "the info['counts'] shares", True),
    (flawed.OneArrayInATask, "aliasing", "the state shares", None),
    (flawed.EndsWithOne, "interface", "a bool as terminated, but found the type int", False),
    (flawed.RewardInAnArray, "interface", "as the reward, but found an array", True),
    (flawed.ListAsState, "interface", "an array of float32 as the state, but found the type list", True),
    (flawed.Halves, "interface", "found an array of float16", True),
    (flawed.NoInfo, "interface", "a dict as the info of a step, but found None", True),
    (flawed.FourValues, "interface", "found (ndarray, float, bool, dict)", True),
    (flawed.CutAtOnce, "interface", "first step is already truncated", True),
    (flawed.ResetWithoutInfo, "interface", "reset to return (state, info)", True),
    (flawed.TakesNoOptions, "interface", "TakesNoOptions.reset takes no options", True),
    (flawed.RefusesOptions, "interface", "options={}: Its reset raised TypeError", True),
    (flawed.DefaultSeed, "interface", "default seed=7", True),
    (flawed.NeedsASeedFirst, "interface", "without a seed: Its reset raised AttributeError", True),
    (flawed.NoEnv, "interface", "not a gymnasium.Env", True),
    (flawed.EmptyActions, "interface", "An empty Dict", True),
    (flawed.ClosesOnce, "interface", "closed twice: Its close raised AttributeError", False),
    (flawed.RenderRaises, "render", "in the mode 'rgb_array' raised ZeroDivisionError", False),
    (flawed.UndeclaredRenderRaises, "render", "render raised ZeroDivisionError", False),
    (flawed.DrawsFloats, "render", "found a float64 array", False),
    (flawed.cannot_print, "render", "in the mode 'ansi' raised KeyError", True),
    (flawed.unknown_mode, "render", "'ascii' is not in metadata", True),
]
# Gymnasium says these of sound envs too.
ADVICE = ("not having a spec", "different from the unwrapped")


def warnings_of(task_fn, skip=(), **arguments):
    outcomes = check_task(task_fn, skip=["worker", *skip], **arguments)
    return [warning for outcome in outcomes.values() for warning in outcome.warnings]


def gymnasium_objects(task_fn):
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            check_env(task_fn())
        except Exception:
            return True
    return any(not any(words in str(each.message) for words in ADVICE) for each in caught)


@pytest.mark.parametrize(("task_fn", "kind", "words", "theirs"), FLAWS, ids=[each[2] for each in FLAWS])
@pytest.mark.usefixtures("without_workers")
@pytest.mark.slow
def test_a_flaw_fails_no_check_and_gives_warnings_of_its_own_kind(task_fn, kind, words, theirs):
    found = warnings_of(task_fn, skip=["leaks"])
    assert {warning.partition(":")[0] for warning in found} == {kind}, found
    assert words in "".join(found)
    if theirs is not None:
        assert gymnasium_objects(task_fn) == theirs


@pytest.mark.parametrize(
    ("task_fn", "start", "words"),
    [
        (flawed.KeepsEveryState, "leaks: Its memory is up", "faulty.py:"),
        (flawed.KeepsBigArrays, "leaks: Its memory is up", "in 150 steps"),
        (flawed.LeaksInNativeCode, "leaks: Its memory is up", "Native code holds it"),
        (flawed.LeaksDescriptors, "leaks: Its open descriptors are up", "resets"),
        (flawed.LeavesBoundsWithOddSeeds, "interface: With the seed 1", "the state[0]"),
        (flawed.RenderCrashes, "render: Its render", "SIGABRT"),
    ],
)
@pytest.mark.slow
def test_what_only_a_worker_of_its_own_can_show(task_fn, start, words, monkeypatch):
    monkeypatch.setattr(leaks, "_STRETCHES", (2, 4, 8, 16))
    [warning] = warnings_of(task_fn, skip=["seed"], timeout=100)
    assert warning.startswith(start) and words in warning, warning


@pytest.mark.slow
def test_a_history_with_a_bound_is_no_leak():
    assert warnings_of(partial(flawed.KeepsEveryState, 500), skip=["seed"], strict=True) == []


@pytest.mark.usefixtures("without_workers")
@pytest.mark.parametrize(
    "task_fn",
    [
        flawed.Deterministic,
        flawed.StepsInItsReset,
        flawed.OverAnyEnv,
        flawed.Draws,
        pytest.param(lambda: gymnasium.wrappers.RecordEpisodeStatistics(faulty.Walk()), id="timed episodes"),
    ],
)
@pytest.mark.sweep(at_most=2)
def test_no_false_warning(task_fn):
    assert warnings_of(task_fn, skip=["leaks"], strict=True) == []


@pytest.mark.slow
def test_a_strict_check_fails_on_a_warning_and_goes_on():
    with pytest.raises(CheckFailed, match=r"(?s)checks: step\..*aliasing: In what step returns") as caught:
        check_task(flawed.OneArray, strict=True, skip="worker")
    statuses = [outcome.status for outcome in caught.value.outcomes.values()]
    assert statuses == ["passed", "failed", "passed", "passed", "passed", "skipped"]


@pytest.mark.usefixtures("without_workers")
def test_a_kind_of_warning_can_be_skipped():
    assert warnings_of(flawed.KeepsItsSpeed, skip=["kept-state", "leaks"], strict=True) == []


def test_a_render_that_hangs_is_only_a_warning():
    [warning] = warnings_of(flawed.RenderHangs, timeout=2, skip=["seed", "leaks"])
    assert "Its render did not return within the time limit of 2 s" in warning


@pytest.mark.usefixtures("without_workers")
def test_a_library_that_the_machine_lacks_is_no_fault_of_the_task():
    step = check_task(flawed.LacksALibrary, strict=True, skip=["leaks", "worker"])["step"]
    assert step.detail.endswith("render not checked: pygame is not installed")


@pytest.mark.slow
def test_only_a_strict_check_follows_a_slow_task_to_its_leak():
    class Slow(flawed.KeepsBigArrays):
        def reward(self, action):
            time.sleep(0.012)
            return super().reward(action)

    arguments = {"timeout": 2, "skip": ["seed", "worker", "episodes"]}
    assert "leaks not checked" in check_task(Slow, **arguments)["step"].detail
    with pytest.raises(CheckFailed, match="leaks: Its memory is up"):
        check_task(Slow, strict=True, **arguments)
