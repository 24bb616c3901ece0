import os
import sys
import time
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces

from deeprl_tasks import Actor, BeoGym, GymTask, PolicyOutput
from deeprl_tasks.errors import UnknownTask
from deeprl_tasks.tasks.gym.masks import legal_action
from deeprl_tasks.testing import CheckFailed, check_task
from tests import faulty
from tests.tasks import stand_ins

BEYOND_STEPS = ("spaces", "seed", "episodes", "worker")
# Without these kinds of warnings, a check starts one worker fewer.
TRIALS = ("interface", "leaks", "render")


def failures(task_fn, skip=(), **arguments):
    with pytest.raises(CheckFailed) as caught:
        check_task(task_fn, skip=[*TRIALS, *([skip] if isinstance(skip, str) else skip)], **arguments)
    found = {check: each.detail for check, each in caught.value.outcomes.items() if each.status == "failed"}
    assert all(detail in str(caught.value) for detail in found.values())
    return found


def statuses(task_fn, **arguments):
    return {check: outcome.status for check, outcome in check_task(task_fn, **arguments).items()}


@pytest.mark.parametrize(
    ("task_fn", "check", "words"),
    [
        (faulty.NoMap, "build", ["constructor", "FileNotFoundError: the map is missing", "faulty.py"]),
        (faulty.Raises, "step", ["step 5", "ZeroDivisionError", "in reward"]),
        (faulty.Crashes, "step", ["step 5", "SIGKILL"]),
        (faulty.LeavesBounds, "spaces", ["step 12", "terminal state[1]", "7.0"]),
        (faulty.Unseeded, "seed", ["step 1", "the reward"]),
        (faulty.Endless, "episodes", ["400 steps"]),
        (faulty.SharesItsClock, "worker", ["beside a second task", "the reward is 2.0 instead of 1.0"]),
        (lambda: 3, "build", ["returned 3"]),
        (faulty.CannotClose, "step", ["close", "the window is stuck"]),
        (faulty.FiveValues, "step", ["5 values"]),
        (faulty.AllowsNothing, "step", ["step 3", "allows no action"]),
        (faulty.Masked, "step", ["illegal move"]),
        (faulty.Handmade, "step", ["no action space", "policy"]),
        (faulty.Doubles, "spaces", ["float32", "float64"]),
        (faulty.NanState, "spaces", ["step 3", "['arm'][0] is nan"]),
        (faulty.InfiniteState, "spaces", ["step 3", "state[1] is -inf"]),
        (faulty.NanReward, "spaces", ["step 4", "finite reward"]),
        (partial(faulty.SamplesItself, state_dim=5), "spaces", ["state_dim is 5"]),
        (faulty.GlobalNoise, "seed", ["first reset", "the state[0]", "draws from np.random,"]),
        (faulty.LockInInfo, "worker", ["info['lock'] cannot be pickled"]),
    ],
)
@pytest.mark.sweep(at_most=7)  # these come first, and have a fault for each check
def test_a_fault_fails_its_own_check_and_no_other(task_fn, check, words):
    found = failures(task_fn, max_steps=400, skip=() if check in ("seed", "worker") else "worker")
    assert list(found) == [check]
    assert [word for word in words if word not in found[check]] == [], found[check]


def test_a_long_episode_is_watched_to_its_end():
    found = failures(faulty.LeavesBoundsLate, skip=["seed", "worker"])
    assert list(found) == ["spaces"]
    assert "7.0" in found["spaces"]


def test_a_global_that_only_the_caller_has(monkeypatch):
    monkeypatch.setattr(sys, "bonus", 5.0, raising=False)
    assert "the reward is 5.0 instead of 0.0" in failures(faulty.Configured)["worker"]


@pytest.mark.parametrize("task_fn", [faulty.Curriculum, faulty.SavesTooLittle])
@pytest.mark.sweep(at_most=1)
def test_only_resume_finds_what_a_snapshot_misses(task_fn):
    found = failures(task_fn, resume=True)
    assert list(found) == ["resume"]
    assert "get_state and set_state" in found["resume"]


class ForgetsFromItsSecondEpisodeOn(gymnasium.Env):
    """Keeps a generator where no snapshot finds it. A seeded first episode replays all the same."""

    observation_space, action_space = spaces.Box(0, 1, (1,), np.float64), spaces.Discrete(2)
    draw = None

    def __init__(self, pause):
        self.pause = pause

    def reset(self, *, seed=None, options=None):
        if seed is not None or not self.draw:
            generator = np.random.default_rng(seed)
            self.draw = lambda: generator.random(1)
        self.t = 0
        return self.draw(), {}

    def step(self, action):
        time.sleep(self.pause)
        self.t += 1
        return self.draw(), 0.0, False, self.t == 700, {}


@pytest.mark.parametrize("pause", [0, 0.004])
@pytest.mark.slow
def test_resume_reaches_the_second_episode_at_any_speed(pause):
    task_fn = partial(ForgetsFromItsSecondEpisodeOn, pause)
    found = failures(task_fn, resume=True, timeout=2, skip=["seed", "worker", "episodes"])
    assert list(found) == ["resume"]
    assert "step 707" in found["resume"]


@pytest.mark.slow
def test_resume_says_whether_it_crossed_an_episodes_end():
    crossed = check_task(faulty.Walk, resume=True, skip=BEYOND_STEPS + TRIALS)["resume"]
    assert (crossed.status, "end at step 12" in crossed.detail) == ("passed", True)
    endless = check_task(faulty.Endless, resume=True, skip=BEYOND_STEPS + TRIALS, max_steps=50)["resume"]
    assert (endless.status, "could not cross" in endless.detail) == ("skipped", True)


def test_a_failure_has_neither_the_pools_frames_nor_its_advice():
    cause = failures(faulty.LockInInfo, skip="seed")["worker"]
    assert "It failed in step" in cause
    assert [word for word in ("Task 0", "reset()", "deeprl_tasks/pool") if word in cause] == []


@pytest.mark.parametrize(
    ("task_fn", "check", "frame"),
    [(faulty.HangsInConstructor, "build", "__init__"), (faulty.Hangs, "step", "reward")],
)
def test_a_task_that_hangs_is_stopped(task_fn, check, frame):
    before = set(psutil.Process().children(recursive=True))
    cause = failures(task_fn, timeout=2)[check]
    assert "time limit of 2 s" in cause
    assert f"in {frame}" in cause
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_task_that_hangs_only_in_the_caller_is_stopped():
    caller = os.getpid()

    def task_fn():
        return faulty.Hangs() if os.getpid() == caller else faulty.Walk()

    found = failures(task_fn, timeout=2, policy=lambda states: [0])
    assert "hangs in this process" in found["worker"]


def test_an_endless_episode_ends_with_the_time_limit():
    assert (
        "time limit of 2 s"
        in failures(faulty.Endless, timeout=2, max_steps=10**9, skip=["seed", "worker"])["episodes"]
    )


def test_a_limit_beyond_the_wait_leaves_episodes_undecided():
    outcomes = check_task(
        lambda: gymnasium.wrappers.TimeLimit(faulty.Endless(), 500), max_steps=50, skip="worker"
    )
    assert outcomes["episodes"].status == "skipped"
    assert "500 steps" in outcomes["episodes"].detail


def test_a_limit_that_is_not_enforced():
    def task_fn():
        task = GymTask(faulty.Endless())
        task.max_steps = 20
        return task

    assert "max_steps is 20" in failures(task_fn, max_steps=50, skip="worker")["episodes"]


@pytest.mark.parametrize(
    ("task_fn", "check"),
    [
        (faulty.Doubles, "spaces"),
        (faulty.Unseeded, "seed"),
        (faulty.Endless, "episodes"),
        (faulty.LockInInfo, "worker"),
    ],
)
@pytest.mark.sweep(at_most=2)
def test_a_check_can_be_skipped(task_fn, check):
    found = statuses(task_fn, skip=[check, *TRIALS])
    assert found == dict.fromkeys(["build", "step", *BEYOND_STEPS], "passed") | {check: "skipped"}


def test_a_task_that_does_not_repeat_must_still_work_in_a_pool():
    assert "cannot be pickled" in failures(faulty.LockInInfo, skip="seed")["worker"]


@pytest.mark.parametrize(
    "task_fn",
    [
        faulty.MaskInInfo,
        faulty.MaskInState,
        faulty.MaskByMethod,
        lambda rank: faulty.Walk(length=5 + rank),
        "Blackjack-v1",
        "Pendulum-v1",
        "LunarLanderContinuous-v3",
        "Hopper-v5",
        "Breakout",
        "RoboschoolHopper-v1",
        "procgen:starpilot",
    ],
)
@pytest.mark.slow
def test_no_false_alarm(task_fn):
    assert set(statuses(task_fn, resume=True, strict=True, timeout=100).values()) == {"passed"}


@pytest.mark.slow
def test_no_false_alarm_with_running_statistics():
    found = statuses(lambda: gymnasium.wrappers.NormalizeReward(faulty.Walk()), resume=True)
    assert set(found.values()) == {"passed"}


@pytest.mark.parametrize("task_fn", [faulty.ReusesItsArrays, faulty.SamplesItself])
@pytest.mark.sweep(at_most=1)
def test_no_false_alarm_with_generators_of_its_own(task_fn):
    assert set(statuses(task_fn).values()) == {"passed"}


@pytest.mark.slow
def test_no_false_alarm_on_beogym(monkeypatch):
    monkeypatch.syspath_prepend(stand_ins.FOLDER)
    assert set(statuses(partial(BeoGym, "CMU", stand_ins.FOLDER), strict=True).values()) == {"passed"}


@pytest.mark.slow
def test_the_policy_gets_batches_and_its_actions_are_played():
    seen = []

    def policy(states):
        seen.append(states["action_mask"].shape)
        return PolicyOutput(states["action_mask"].argmax(1), {})

    check_task(faulty.MaskInState, policy=policy, skip=BEYOND_STEPS)
    assert set(seen) == {(1, 3)}
    assert "illegal move 0" in failures(faulty.MaskInState, policy=lambda states: [0])["step"]


@pytest.mark.usefixtures("without_workers")
@pytest.mark.slow
def test_an_actor_sees_starts_rewards_and_masks_and_keeps_its_memory_in_every_play():
    class Counts(Actor):
        def start(self, observation_space, action_space):
            return np.int64(0)

        def act(self, seen, steps):
            assert seen.starts.tolist() == (steps == 0).tolist()
            assert seen.rewards.tolist() == (steps % 3).tolist()
            assert seen.action_mask.argmax(1).tolist() == ((steps + 1) % 3).tolist()
            return (steps + 1) % 3, steps + 1

    found = statuses(faulty.MaskByMethod, policy=Counts(), resume=True, strict=True, skip="leaks")
    assert set(found.values()) == {"passed"}


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        (lambda states: states.nothing, "The policy raised AttributeError"),
        (lambda states: 1, "must return a batch"),
        (lambda states: [3], "from 0 to 2"),
        (lambda states: time.sleep(1000), "policy did not return"),
    ],
)
@pytest.mark.sweep(at_most=1)
def test_a_faulty_policy_gets_the_blame(policy, words):
    assert words in failures(faulty.Walk, policy=policy, timeout=2)["step"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"skip": "build"},
        {"skip": ["sede"]},
        {"timeout": 0},
        {"timeout": None},
        {"max_steps": 0},
        {"policy": "f"},
    ],
    ids=str,
)
def test_bad_arguments(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        check_task(faulty.Walk, **arguments)


def test_a_built_task_or_an_unknown_name_is_a_bad_argument():
    with pytest.raises(TypeError, match="function that builds"):
        check_task(faulty.Walk())
    with pytest.raises(UnknownTask, match="CartPole-v1"):
        check_task("CartPol-v1")


@pytest.mark.parametrize(
    ("space", "mask", "only"),
    [
        (spaces.Discrete(3, start=5), [False, True, False], 6),
        (spaces.MultiDiscrete([2, 3]), np.array([0, 1, 0, 0, 1]), [1, 2]),
        (spaces.MultiDiscrete([2, 3], start=[1, 1]), (np.array([1, 0]), np.array([0, 1, 0])), [1, 2]),
        (spaces.Tuple([spaces.Discrete(2)] * 2), ([0, 1], [1, 0]), (1, 0)),
        (spaces.Dict(move=spaces.Discrete(2)), {"move": [0, 1]}, {"move": 1}),
    ],
)
def test_masks_in_every_form(space, mask, only):
    for _ in range(10):
        np.testing.assert_equal(legal_action(space, mask), only)


def test_a_mask_of_the_wrong_size():
    with pytest.raises(ValueError, match="3 flags"):
        legal_action(spaces.Discrete(3), [1, 1])
