"""Training with evaluations in it is compared with the same training without them."""

import copy
import functools
import itertools
import os
import random
import signal
import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from numpy.testing import assert_equal
from stable_baselines3 import PPO
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
    unwrap_vec_normalize,
)

from deeprl_tasks import (
    Actor,
    Box2D,
    GymTask,
    MultiTask,
    NotReady,
    ParallelizedTask,
    PixelAtari,
    WorkerDied,
    evaluate,
    load_results,
    make,
)
from deeprl_tasks.adapters import AsyncVectorEnv, DummyVecEnv, SubprocVecEnv, SyncVectorEnv, to_sb3, to_torch
from deeprl_tasks.normalizers import ReturnNormalizer, RunningStatsNormalizer, normalize
from tests.pool.agents.envs import spread


class Drift(gymnasium.Env):
    """Has no get_state, so a pool replays it."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)
    wind = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.trail = [self.draw()]
        return self.state(), {}

    def step(self, action):
        self.trail.append(self.trail[-1] + int(action) + self.wind + self.draw())
        return self.state(), self.trail[-1], len(self.trail) > 7, False, {}

    def state(self):
        return np.array([len(self.trail), self.trail[-1]])

    def draw(self):
        return self.np_random.random()


class Unsaved(Drift):
    """Its steps depend on something outside, and its starts on its seed."""

    def __init__(self):
        self.device = threading.Lock()

    def step(self, action):
        return super().step(action + random.SystemRandom().getrandbits(40))


class Gusty(Drift):
    """Draws from numpy's global generator."""

    def draw(self):
        return np.random.random()


class Ageing(Drift):
    """Each episode is windier than the last."""

    def reset(self, **settings):
        self.wind += 1
        return super().reset(**settings)


def stacked(name="CartPole-v1"):
    env = wrappers.RecordEpisodeStatistics(gymnasium.make(name, max_episode_steps=9))
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(Monitor(env)))


def still(states):
    return np.zeros(len(states), int)


def start(task_fn="CartPole-v1", **settings):
    return ParallelizedTask(task_fn, 2, **{"seed": 0, "processes": 0} | settings)


def train(tasks, interlude, steps=12):
    """All that a training loop gets to see."""
    interlude()
    seen = [tasks.reset()]
    for step in range(steps):
        if step % 5 == 2:
            interlude()
        seen += [*tasks.step(tasks.sample_actions())[:3], tasks.reset_infos, tasks.acting]
    results = tasks.episode_results()
    return [*seen, results.returns, results.lengths, tasks.paths, tasks.restores]


POOLS = {
    "an engine": start,
    "workers": lambda: start(stacked, processes=2, start_method="fork"),
    "replayed": lambda: start(Drift),
    "global generator": lambda: start(Gusty),
    "a counter of episodes": lambda: start(Ageing),
    "Box2D": lambda: start(lambda: make("LunarLander-v3", max_episode_steps=9)),
    "MuJoCo": lambda: start(lambda: stacked("Hopper-v5")),
    "agents": lambda: start(spread),
    "the same env again": lambda: ParallelizedTask(lambda env=Drift(): env, 1, seed=0, processes=0),  # noqa: B008
    "next step": lambda: start(Drift, autoreset=gymnasium.vector.AutoresetMode.NEXT_STEP),
    "resuming": lambda: start(Drift, on_failure="resume"),
    "normalised": lambda: normalize(start(Drift), RunningStatsNormalizer(), rewards=ReturnNormalizer()),
}


@pytest.mark.parametrize("build", POOLS.values(), ids=POOLS)
def test_a_pool_goes_on_as_if_nothing_had_happened(build):
    with build() as plain, build() as tasks:
        found = train(tasks, lambda: evaluate(tasks, lambda _: tasks.sample_actions(), 3, seed=0))
        assert_equal(found, train(plain, lambda: None))


def test_atari_goes_on_in_the_middle_of_its_game():
    def build():
        return ParallelizedTask(lambda: PixelAtari("Breakout", max_frames=200), 1, seed=0, processes=0)

    with build() as plain, build() as tasks:
        assert_equal(train(tasks, lambda: evaluate(tasks, still, 1), 6), train(plain, lambda: None, 6))


def test_the_evaluation_plays_the_tasks_as_they_are_set_up():
    with start(Drift) as tasks:
        calm = evaluate(tasks, still, 2, seed=0).returns
        tasks.set_attr("wind", 1.0)
        np.testing.assert_allclose(evaluate(tasks, still, 2, seed=0).returns, calm + 28)
        assert tasks.get_attr("wind") == [1.0, 1.0]


@pytest.mark.parametrize("has_begun", [False, True])
def test_what_a_call_has_changed_outlasts_an_evaluation(has_begun):
    with start(Drift) as tasks:
        if has_begun:
            tasks.reset()
        tasks.apply(lambda task: setattr(task.env, "wind", 2.0))
        evaluate(tasks, still, 2)
        assert tasks.get_attr("wind") == [2.0, 2.0]


def test_unseeded_evaluations_differ_but_repeat_with_the_run_and_after_a_load():
    def evaluations(tasks, count):
        return [each for _ in range(count) for each in evaluate(tasks, still, 2).returns]

    with start(Drift) as tasks, start(Drift) as other, start(Drift, seed=9) as loaded:
        first, snapshot, later = evaluations(tasks, 2), tasks.state_dict(), evaluations(tasks, 2)
        loaded.load_state_dict(snapshot)
        assert len({*first, *later}) == 8
        assert (evaluations(other, 2), evaluations(loaded, 2)) == (first, later)


@pytest.mark.parametrize("ahead", [0, 2])
def test_a_collector_goes_on_with_its_rollouts_and_its_random_policy(ahead):
    def collected(evaluates):
        generator, found = np.random.default_rng(), []
        with start(Drift, processes=1, start_method="fork") as tasks:
            tasks.reset()
            with tasks.collect(lambda states: generator.integers(2, size=2), 5, ahead=ahead) as rollouts:
                for rollout in itertools.islice(rollouts, 5):
                    found += [rollout.states, rollout.actions, len(tasks.episode_results())]
                    if evaluates:
                        assert len(evaluate(tasks, still, 2, seed=0)) == 2
        return found

    assert_equal(collected(True), collected(False))


def test_the_rollouts_that_a_snapshot_stored_outlast_an_evaluation():
    with start() as tasks:
        tasks.reset()
        with tasks.collect(still, 4) as rollouts:
            next(rollouts)
            snapshot, expected = tasks.state_dict(), [next(rollouts).states for _ in range(2)]
        tasks.load_state_dict(snapshot)
        evaluate(tasks, still, 2)
        assert_equal([tasks.rollout(still, 4).states for _ in range(2)], expected)


@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt, WorkerDied])
def test_training_goes_on_after_an_evaluation_that_failed(failure):
    def policy(states):
        if failure is not WorkerDied:
            raise failure
        os.kill(tasks.pids[0], signal.SIGKILL)
        return still(states)

    def fail():
        with pytest.raises(failure):
            evaluate(tasks, policy, 2)

    with start(stacked) as plain, start(stacked, processes=1, start_method="fork") as tasks:
        assert_equal(train(tasks, fail, 5), train(plain, lambda: None, 5))


@pytest.mark.parametrize("evaluations", [1, 2])
def test_a_task_that_cannot_be_saved_is_cut_short_and_gets_new_seeds(evaluations):
    starts = []
    with start([Unsaved, Drift]) as tasks, start(Drift) as plain:
        tasks.reset(), plain.reset()
        for _ in range(3):
            before = tasks.step([0, 0])[0]
            for _ in range(evaluations):
                evaluate(tasks, still, 2, seed=0)
            states, rewards, dones, infos = tasks.step([0, 0])
            assert (dones[0], rewards[0], infos[0]["restarted"], infos.truncated[0]) == (True, 0, True, True)
            assert_equal(infos[0]["terminal_observation"], before[0])
            assert_equal(states[1], [plain.step([0, 0]) for _ in range(2)][1][0][1])
            starts.append(tuple(states[0]))
        assert len(tasks.episode_results()) == 0
    assert len(set(starts)) == 3 and {steps for steps, _ in starts} == {1}


def test_a_rollout_ends_the_episode_of_a_task_that_cannot_be_saved():
    with start(Unsaved) as tasks:
        tasks.reset()
        last = tasks.rollout(still, 2).next_states
        evaluate(tasks, still, 2)
        rollout = tasks.rollout(still, 2)
    assert rollout.restarted.tolist() == [[True, True], [False, False]]
    assert_equal([rollout.states[0], rollout.terminal_observations], [last, last])


def test_a_snapshot_is_refused_during_an_evaluation():
    with start() as tasks, pytest.raises(NotReady, match="evaluation"):
        evaluate(tasks, lambda states: tasks.state_dict(), 1)


def drifting():
    return Monitor(Drift())


@pytest.mark.parametrize("env_fn", [stacked, drifting, functools.partial(stacked, "Hopper-v5")])
@pytest.mark.parametrize("kind", [SyncVectorEnv, DummyVecEnv, AsyncVectorEnv, SubprocVecEnv])
def test_the_drop_in_classes_go_on_too(kind, env_fn):
    def trained(evaluates):
        envs = kind([env_fn] * 2, **{"processes": 0} if kind in (AsyncVectorEnv, SubprocVecEnv) else {})
        is_sb3 = kind in (DummyVecEnv, SubprocVecEnv)
        space = envs.action_space if is_sb3 else envs.single_action_space
        space.seed(0)
        seen = [(envs.seed(0), envs.reset()) if is_sb3 else envs.reset(seed=0)]
        for step in range(24):
            actions = np.array([space.sample(), space.sample()])
            if evaluates and step % 8 == 3:
                assert len(evaluate(envs, lambda _: actions, 3, seed=0)) == 3  # noqa: B023
            seen.append(envs.step(actions)[:-1])
        envs.close()
        return seen

    assert_equal(trained(True), trained(False))


@pytest.mark.parametrize("name", ["LunarLander-v3", "BipedalWalker-v3", "ale_py:ALE/Pong-v5"])
def test_a_simulator_in_this_process_waits_while_a_spare_one_plays(name):
    def trained(evaluates):
        envs = SyncVectorEnv([lambda: gymnasium.make(name, max_episode_steps=20)])
        envs.action_space.seed(0)
        seen = [envs.reset(seed=0)]
        for step in range(45):
            actions = envs.action_space.sample()
            if evaluates and step in (5, 30):
                assert len(evaluate(envs, lambda _: actions, 1, seed=1)) == 1  # noqa: B023
            seen.append(envs.step(actions))
        return seen

    assert_equal(trained(True), trained(False))


@pytest.mark.parametrize("kind", [SyncVectorEnv, DummyVecEnv])
def test_an_env_in_this_process_that_cannot_be_saved_is_truncated(kind):
    envs, starts = kind([Unsaved]), set()
    envs.reset()
    for _ in range(3):
        before = envs.step(np.array([0]))[0]
        for _ in range(2):
            evaluate(envs, still, 1, seed=0)
        states, _, *flags, infos = envs.step(np.array([0]))
        if kind is SyncVectorEnv:
            assert_equal([states, flags], [before, [[False], [True]]])
            states = envs.step(np.array([0]))[0]
        else:
            assert infos[0]["TimeLimit.truncated"]
            assert_equal(infos[0]["terminal_observation"], before[0])
        starts.add(tuple(states[0]))
    assert len(starts) == 3 and {steps for steps, _ in starts} == {1}


LONE = {
    "known": lambda log_dir: make("Pendulum-v1", log_dir, max_episode_steps=7),
    "Box2D": lambda log_dir: Box2D("BipedalWalker-v3", log_dir, max_episode_steps=7),
    "plain attributes": lambda log_dir: GymTask(Drift(), log_dir),
    "normalised": lambda log_dir: normalize(
        GymTask(Drift(), log_dir), RunningStatsNormalizer(), rewards=ReturnNormalizer()
    ),
    "several tasks": lambda log_dir: MultiTask({"one": Drift, "other": Drift}, log_dir),
}


@pytest.mark.parametrize("build", LONE.values(), ids=LONE)
def test_a_lone_task_goes_on_too(build, tmp_path):
    def trained(task, interlude):
        seen = [task.reset(seed=0)]
        for step in range(21):
            action = task.sample_action()
            if step % 7 == 3:
                interlude(np.array([[*action.values()] if isinstance(action, dict) else action]))
            seen.append(task.step(action)[:3])
            if step % 7 == 6:
                seen.append(task.reset())
        return [*seen, sorted(task.episode_results().returns)]

    scores = []
    with build(tmp_path) as task, build(None) as plain:
        found = trained(task, lambda actions: scores.append(evaluate(task, lambda _: actions, 1).mean_return))
        assert_equal(found, trained(plain, lambda _: None))
    results = load_results(tmp_path)
    assert len(set(scores)) == 3
    np.testing.assert_allclose(sorted(results.returns[~results.columns["evaluation"]]), found[-1], 1e-6)
    np.testing.assert_allclose(results.returns[results.columns["evaluation"]].sum(), sum(scores), 1e-6)


def test_a_lone_task_that_cannot_be_saved_asks_for_a_reset():
    task = GymTask(Unsaved())
    task.reset()
    evaluate(task, still, 1)
    with pytest.raises(NotReady, match="reset"):
        task.step(0)
    task.reset()
    assert task.step(0)[0][0] == 2


def test_a_lone_task_s_own_error_is_raised_and_it_stays_open():
    class Failing(Drift):
        def step(self, action):
            raise OSError("broken")

        def close(self):
            pytest.fail("closed")

    with pytest.raises(OSError, match="broken"):
        evaluate(GymTask(Failing()), still, 1)


@pytest.mark.parametrize("kind", [DummyVecEnv, SubprocVecEnv])
def test_sb3_learns_the_same_weights_and_its_monitor_logs_the_same_rows(kind, tmp_path):
    def trained(name):
        settings = {"processes": 0} if kind is SubprocVecEnv else {}
        envs = kind([lambda: Monitor(gymnasium.make("CartPole-v1"), str(tmp_path / name / "0"))], **settings)
        model = PPO("MlpPolicy", envs, n_steps=32, batch_size=32, n_epochs=1, seed=0)
        for _ in range(3):
            model.learn(32, reset_num_timesteps=False)
            if name == "evaluated":
                evaluate(envs, model.predict, 2)
        envs.close()
        return model.policy.parameters_to_vector(), load_results(tmp_path / name).returns

    assert_equal(trained("evaluated"), trained("plain"))


def with_picture():
    picture = gymnasium.spaces.Box(0, 255, (5, 6, 1), np.uint8)
    return wrappers.TransformObservation(
        Drift(),
        lambda state: {"place": state, "picture": np.full(picture.shape, state[0], np.uint8)},
        gymnasium.spaces.Dict(place=Drift.observation_space, picture=picture),
    )


class Watcher(Actor):
    def start(self, observation_space, action_space):
        self.space, self.states = observation_space, []

    def act(self, seen, memory):
        self.states.append(seen.states)
        return np.zeros(2, int), None


@pytest.mark.parametrize(
    "build",
    [
        lambda: VecNormalize(VecFrameStack(VecMonitor(SubprocVecEnv([Drift] * 2, processes=0)), 3)),
        lambda: VecTransposeImage(
            VecFrameStack(VecNormalize(DummyVecEnv([with_picture] * 2), norm_obs_keys=["place"]), 2)
        ),
    ],
    ids=["arrays", "dicts"],
)
def test_the_policy_sees_what_sb3_s_wrappers_show_and_they_go_on_too(build):
    def played(envs, steps):
        return [copy.deepcopy(envs.step(np.zeros(2, int))[:3]) for _ in range(steps)]

    envs, plain, frozen, watcher = build(), build(), build(), Watcher()
    for each in (envs, plain, frozen):
        each.seed(0), each.reset(), played(each, 3)
    results = evaluate(envs, watcher, 4, seed=[5, 6])
    assert_equal(played(envs, 9), played(plain, 9))
    unwrap_vec_normalize(frozen).training = False
    frozen.seed(5)
    expected = [copy.deepcopy(frozen.reset()), *(states for states, _, _ in played(frozen, 13))]
    assert_equal(watcher.states, expected)
    assert watcher.space == envs.observation_space and results.lengths.tolist() == [7] * 4


def test_the_policy_plays_through_gymnasium_s_vector_wrappers_and_they_go_on_too():
    class Pushing(Actor):
        def start(self, observation_space, action_space):
            self.highest, self.states = action_space.high, []

        def act(self, seen, memory):
            self.states.append(seen.states)
            return push, None

    def build():
        envs = SyncVectorEnv([lambda: gymnasium.make("Pendulum-v1", max_episode_steps=6)] * 2)
        envs = vector.RescaleAction(vector.RecordEpisodeStatistics(envs), np.float32(0), np.float32(10))
        envs = vector.ClipReward(vector.NormalizeReward(vector.NormalizeObservation(envs)), -1, 1)
        envs.reset(seed=0), played(envs, 3)
        return envs

    def played(envs, steps):
        return [envs.step(push)[:4] for _ in range(steps)]

    vector, push, actor = wrappers.vector, np.float32([[3], [9]]), Pushing()
    envs, plain, frozen = build(), build(), build()
    evaluate(envs, actor, 2, seed=[5, 6])
    assert_equal(played(envs, 9), played(plain, 9))
    frozen.env.env.update_running_mean = False
    assert_equal(actor.states, [frozen.reset(seed=5)[0], *(step[0] for step in played(frozen, 5))])
    assert actor.highest == 10


def test_another_wrapper_is_refused_since_the_policy_would_miss_it():
    with pytest.raises(TypeError, match="what it wraps"):
        evaluate(type("Mine", (VecNormalize,), {})(DummyVecEnv([Drift])), still, 1)
    with start(spread) as tasks, pytest.raises(TypeError, match="several"):
        evaluate(to_sb3(tasks), still, 1)


def test_the_global_generators_are_put_back_and_a_seed_repeats_a_random_policy():
    def draws():
        return random.random(), np.random.random(), torch.rand(1).item()

    def policy(states):
        seen.append(draws())
        return still(states)

    def after(seeds):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        for seed in seeds:
            evaluate(tasks, policy, 2, seed=seed)
        return draws()

    seen = []
    with start(Drift) as tasks:
        assert after([None, None, 5, 5]) == after([]) not in seen
    assert len(set(seen[:21])) == 21 and seen[14:21] == seen[21:]


class Noisy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Dropout(), torch.nn.Linear(3, 1))
        self.frozen = torch.nn.Dropout().eval()

    def forward(self, states):
        return self.frozen(self.layers(torch.as_tensor(states)))

    def act(self, states):
        return torch.nn.functional.dropout(self.forward(states), training=self.training)


@pytest.mark.parametrize(
    "form",
    [
        lambda network: network,
        lambda network: network.act,
        lambda network: lambda states: network(states),
        lambda network: torch.compile(network, backend="eager"),
        lambda network: torch.compile(lambda states: network(states), backend="eager"),
    ],
    ids=["module", "method", "function", "compiled module", "compiled function"],
)
def test_modules_play_in_evaluation_mode_and_get_their_own_back(form):
    network = Noisy()
    modes = [each.training for each in network.modules()]
    with to_torch(start(lambda: make("Pendulum-v1", max_episode_steps=5))) as tasks:
        found = evaluate(tasks, form(network), 2, seed=0)
        assert [each.training for each in network.modules()] == modes
        assert network.layers[0].num_batches_tracked == 0
        assert_equal(found.returns, evaluate(tasks, network.eval(), 2, seed=0).returns)
