"""``adapters.AsyncVectorEnv`` against Gymnasium's own."""

import inspect
import multiprocessing
import os
import random
from contextlib import ExitStack, closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NameNotFound, NoAsyncCallError
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit

from deeprl_tasks import load_results
from deeprl_tasks.adapters import AsyncVectorEnv, make_vec
from deeprl_tasks.kernels import has_kernel
from tests.adapters.drop_in_envs import SPACES, Fragile, Gated, Locked, Witness, assert_same
from tests.pool.reliability.watching import wait_until

PEER = partial(gymnasium.vector.AsyncVectorEnv, context="fork")
FORKS = {"processes": 2, "context": "fork"}


@pytest.fixture
def opened():
    with ExitStack() as stack:
        yield lambda envs: stack.enter_context(closing(envs))


def random_call(chance, envs):
    """A method's name, its arguments and its keywords."""
    count, roll = envs.num_envs, chance.random()
    if roll < 0.1:
        mask = np.array([True, *(chance.random() < 0.5 for _ in range(count - 1))])
        seed = chance.choice([None, 5, [None, *range(count - 1)]])
        options = chance.choice([None, {}, {"level": 2}, {"reset_mask": mask}])
        return "reset", (), {"seed": seed, "options": options}
    if roll < 0.25:
        return chance.choice(
            [
                ("set_attr", ("bonus", chance.choice([1, list(range(count))])), {}),
                ("get_attr", ("name",), {}),
                ("call", ("echo", 1), {"ids": 2}),
                ("render", (), {}),
            ]
        )
    actions = envs.action_space.sample()
    if isinstance(actions, np.ndarray):
        forms = [
            actions,
            actions + 300,
            actions.astype(np.int16),
            actions.astype(np.float32),
            actions.tolist(),
        ]
        actions = chance.choice([*forms, actions[:, None]])
    return "step", (actions,), {}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("seed", range(len(SPACES)))
@pytest.mark.sweep
def test_any_calls_give_what_gymnasium_gives(opened, mode, seed):
    chance, names = random.Random(f"{mode} {seed}"), list(SPACES)
    build = partial(Witness, chance.choice(names), names[seed])
    env_fns = [lambda rank=rank: TimeLimit(build(rank), 5) for rank in range(3)]
    theirs = opened(PEER(env_fns, autoreset_mode=mode))
    placement = [FORKS, {"processes": 0}, {"processes": 2}][seed % 2 if seed else 2]
    ours = opened(AsyncVectorEnv(env_fns, autoreset_mode=mode, **placement))
    for name in ("observation_space", "single_observation_space", "action_space", "metadata", "render_mode"):
        assert getattr(ours, name) == getattr(theirs, name)
    theirs.action_space.seed(seed)
    assert_same(ours.reset(), theirs.reset())
    for _ in range(150):
        name, args, keywords = random_call(chance, theirs)
        assert_same(getattr(ours, name)(*args, **keywords), getattr(theirs, name)(*args, **keywords), name)


def test_it_has_gymnasiums_arguments_and_methods():
    def parameters(function):
        return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]

    theirs = parameters(gymnasium.vector.AsyncVectorEnv)
    assert parameters(AsyncVectorEnv)[: len(theirs)] == theirs
    assert parameters(make_vec) == parameters(gymnasium.make_vec)
    assert {name for name in dir(gymnasium.vector.AsyncVectorEnv) if name[0] != "_"} <= set(
        dir(AsyncVectorEnv)
    )


def test_functions_get_no_arguments(opened, tmp_path):
    def build(rank=100, log_dir="mine", **others):
        env = Witness()
        env.got = rank, log_dir, others
        return env

    assert opened(AsyncVectorEnv([build], processes=0, log_dir=tmp_path)).get_attr("got") == (
        (100, "mine", {}),
    )


def test_functions_that_seed_numpy_get_their_own_numbers(opened, monkeypatch):
    class Drawing(Witness):
        def draw(self):
            return np.random.random()

    def build(rank):
        np.random.seed(rank)
        return Drawing()

    monkeypatch.setenv("DEEPRL_TASKS_PROCESSES", "1")
    envs = opened(AsyncVectorEnv([partial(build, rank) for rank in range(2)], context="fork"))
    envs.reset(seed=3)
    assert envs.call("draw") == tuple(np.random.RandomState(rank).random() for rank in range(2))


def test_each_async_call_runs_before_its_wait(opened, tmp_path):
    envs = opened(AsyncVectorEnv([partial(Gated, tmp_path)] * 2, **FORKS))
    calls = [
        (envs.reset_async, envs.reset_wait, {"reset"}),
        (partial(envs.step_async, [0, 1]), envs.step_wait, {"step"}),
        (partial(envs.step_async, [0, 0]), envs.step_wait, {"step", "reset"}),
        (partial(envs.call_async, "wait", "call"), envs.call_wait, {"call"}),
    ]
    for start, wait, begun in calls:
        for path in tmp_path.iterdir():
            path.unlink()
        start()
        wait_until(lambda begun=begun: {path.name for path in tmp_path.iterdir()} == begun)
        with pytest.raises(AlreadyPendingCallError):
            envs.get_attr("steps")
        with pytest.raises(multiprocessing.TimeoutError):
            wait(timeout=0.01)
        (tmp_path / "open").touch()
        wait(timeout=60)
        with pytest.raises(NoAsyncCallError):
            wait()


def test_a_step_after_a_timeout_gives_its_own_result(opened, tmp_path):
    envs = opened(AsyncVectorEnv([partial(Gated, tmp_path)], **FORKS))
    (tmp_path / "open").touch()
    envs.reset()
    (tmp_path / "open").unlink()
    envs.step_async([0])
    with pytest.raises(multiprocessing.TimeoutError):
        envs.step_wait(0)
    (tmp_path / "open").touch()
    assert envs.step([0])[0].tolist() == [2]


@pytest.mark.parametrize("how", [{"terminate": True}, {"timeout": 0.01}])
def test_close_can_end_a_stuck_call(tmp_path, how):
    envs = AsyncVectorEnv([partial(Gated, tmp_path)], close_timeout=None, **FORKS)
    envs.reset_async()
    envs.close(**how)
    with pytest.raises(ClosedEnvironmentError):
        envs.reset()


def test_exceptions_keep_their_class_and_a_reset_goes_on(opened):
    envs = opened(AsyncVectorEnv([Fragile] * 2, **FORKS))
    for action, kind in ((1, KeyError), (2, Locked)):
        envs.reset()
        with pytest.raises(kind) as caught:
            envs.step([0, action])
        assert "Task 1" in caught.value.__notes__[0] and "drop_in_envs.py" in str(caught.value.__cause__)
    envs.reset()
    with pytest.raises(AttributeError):
        envs.get_attr("state_dim")  # the task around the env has one
    assert envs.step([0, 0])[0].tolist() == [1, 1]
    with pytest.raises(ZeroDivisionError):
        AsyncVectorEnv([lambda: 1 / 0], **FORKS)


@pytest.mark.parametrize("on_failure", ["restart", "resume"])
def test_a_worker_may_die_while_one_of_its_envs_is_reset(opened, tmp_path, on_failure):
    build = partial(Fragile, tmp_path / "died")
    envs = opened(AsyncVectorEnv([build] * 2, processes=1, context="fork", on_failure=on_failure))
    envs.reset()
    envs.step([0, 0]), envs.step([0, 0])
    envs.reset(options={"reset_mask": np.array([False, True])})
    assert envs.step([0, 0])[2].tolist() == [True, False]
    states, _, _, truncated, infos = envs.step([0, 3])
    restarted = on_failure == "restart"
    assert states.tolist() == [0, 1 if restarted else 2] and truncated.tolist() == [False, restarted]
    assert ("restarted" in infos) == restarted
    assert envs.step([0, 0])[0].tolist() == [1, 0 if restarted else 3]


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize(
    "build", [partial(gymnasium.make, "CartPole-v1"), Witness], ids=["native", "replayed"]
)
@pytest.mark.parametrize("steps", [1, 30])
def test_a_snapshot_goes_on_exactly(opened, tmp_path, mode, build, steps):
    def play(envs, count):
        forms = [np.array([1, 0]), np.array([1, 1], np.int32), [0, 1]]
        return [envs.step(forms[step % 3]) for step in range(count)]

    first, second = (opened(AsyncVectorEnv([build] * 2, autoreset_mode=mode, processes=0)) for _ in range(2))
    first.reset()
    first.set_attr("bonus", 2)
    play(first, steps)
    first.tasks.save(tmp_path / "envs.snapshot")
    second.tasks.load(tmp_path / "envs.snapshot")
    for ours, theirs in zip(play(second, 40), play(first, 40), strict=True):
        assert_same(ours[:4], theirs[:4])


@pytest.mark.parametrize("mode", AutoresetMode)
def test_log_dir_gets_each_episode_once(tmp_path, mode):
    class Over(Fragile):
        def step(self, action):
            state, *_ = super().step(action)
            return state, 1.0, state >= 3, False, {}

    with closing(AsyncVectorEnv([Over], autoreset_mode=mode, log_dir=tmp_path, processes=0)) as envs:
        envs.reset()
        for _ in range(7):
            envs.step([0])
    assert load_results(tmp_path).returns.tolist() == [3] * (1 if mode is AutoresetMode.DISABLED else 2)


def test_spaces_are_compared_as_gymnasium_does(opened):
    def build(size):
        env = Fragile()
        env.observation_space = spaces.Discrete(size)
        return env

    env_fns = [partial(build, 5), partial(build, 9)]
    with pytest.raises(RuntimeError, match="observation_mode='different'"):
        AsyncVectorEnv(env_fns, processes=0)
    envs = opened(AsyncVectorEnv(env_fns, observation_mode="different", processes=0))
    assert envs.observation_space == spaces.MultiDiscrete([5, 9])
    with pytest.raises(RuntimeError, match="action space"):
        AsyncVectorEnv([Witness, partial(Witness, actions="box")], processes=0)


def test_a_custom_worker_is_refused():
    with pytest.raises(ValueError, match="worker="):
        AsyncVectorEnv([Witness], worker=print)


def test_make_vec_equals_gymnasiums(opened):
    arguments = {"wrappers": [partial(TimeLimit, max_episode_steps=9)], "sutton_barto_reward": True}
    theirs = opened(gymnasium.make_vec("CartPole-v1", 2, "sync", **arguments))
    ours = opened(make_vec("CartPole-v1", 2, vector_kwargs={"context": "forkserver"}, **arguments))
    assert ours.spec.id == "CartPole-v1"
    for envs in (ours, opened(make_vec(theirs.spec))):
        assert_same(envs.reset(seed=3), theirs.reset(seed=3))
        for _ in range(25):
            assert_same(envs.step(np.array([0, 1])), theirs.step(np.array([0, 1])))
    with pytest.raises(NameNotFound):
        make_vec("CartPol-v1", vectorization_mode="sync")


def test_make_vec_in_sync_mode_has_its_envs_unless_it_is_given_a_pools_keywords(opened):
    envs = opened(make_vec("CartPole-v1", 2, "sync", {"autoreset_mode": "SameStep"}))
    assert [has_kernel(env) for env in envs.envs] == [True, True]
    pooled = opened(make_vec("CartPole-v1", 2, "sync", {"seed": 0}))
    assert pooled.tasks.pids == [os.getpid()] * 2


def test_an_envs_own_statistics_reach_the_infos(opened):
    envs = opened(AsyncVectorEnv([lambda: RecordEpisodeStatistics(Fragile())], processes=0))
    envs.reset()
    assert [envs.step([0])[4] for _ in range(3)][-1]["episode"]["r"].tolist() == [3]
