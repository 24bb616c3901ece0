"""Datasets that the real Minari loads, and whose env it recovers."""

from functools import partial

import gymnasium
import minari
import numpy as np
import pytest

from deeprl_tasks import ParallelizedTask, make
from deeprl_tasks.adapters import to_minari, to_torch
from deeprl_tasks.normalizers import RescaleNormalizer, normalize
from tests.pool.agents.envs import Relay

pytestmark = pytest.mark.filterwarnings("ignore:.*is (set to )?None")
NAME = "tests/random-v0"


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


def random_policy(space):
    space.seed(0)
    return lambda states: [space.sample() for _ in range(2)]


class Nested(gymnasium.Env):
    """Three steps. A state has the step's number, and that many letters."""

    observation_space = gymnasium.spaces.Dict(
        step=gymnasium.spaces.Discrete(4), word=gymnasium.spaces.Text(4)
    )
    action_space = gymnasium.spaces.Tuple([gymnasium.spaces.Discrete(2), gymnasium.spaces.Box(0, 1, (2,))])
    faults = ()

    def reset(self, seed=None, options=None):
        self.steps = 0
        return {"step": 0, "word": "a"}, {}

    def step(self, action):
        self.steps += 1
        if self.steps == 3 and self.faults:
            raise self.faults.pop()
        return {"step": self.steps, "word": "a" * (1 + self.steps)}, 1.0, self.steps == 3, False, {}


@pytest.mark.parametrize(
    ("name", "options", "is_gymnasiums"),
    [
        ("CartPole-v1", {}, True),
        ("Blackjack-v1", {}, True),
        ("Pendulum-v1", {"max_steps": 25}, None),
        ("Pong", {"max_frames": 200, "history_length": 1, "channels_last": True, "grayscale": False}, False),
    ],
)
def test_the_recovered_env_replays_the_dataset(name, options, is_gymnasiums):
    with ParallelizedTask(
        partial(make, name, **options) if options else name, 2, processes=0, copy=False
    ) as tasks:
        tasks.reset(seed=[7, 8])
        with tasks.collect(random_policy(tasks.action_space), 8, ahead=0) as rollouts:
            chosen = (next(rollouts) for _ in range(8))
            to_minari(chosen, NAME, *[name] * bool(options), options=options, algorithm_name="random")
        results = tasks.episode_results()
    dataset = minari.load_dataset(NAME)
    episodes = list(dataset)
    assert dataset.total_steps == 128 and len(results) >= 2
    assert [each.rewards.sum() for each in episodes[: len(results)]] == pytest.approx(results.returns)
    assert all(each.terminations[-1] != each.truncations[-1] for each in episodes)
    assert is_gymnasiums in (None, "deeprl_tasks" not in dataset.env_spec.entry_point)
    with dataset.recover_environment() as env:
        assert any(replays(env, episode, seed) for episode in episodes[:4] for seed in (7, 8))


def replays(env, episode, seed):
    states, steps = [env.reset(seed=seed)[0]], []
    for action in episode.actions:
        state, *step, _ = env.step(action)
        states.append(state), steps.append(step)
        if any(step[1:]):
            break
    stored = episode.observations
    stored_steps = np.column_stack([episode.rewards, episode.terminations, episode.truncations])
    stored_states = np.transpose(stored) if isinstance(stored, tuple) else stored
    return np.array_equal(states, stored_states) and np.array_equal(steps, stored_steps)


def test_resets_restarts_and_the_end_cut_episodes_short(monkeypatch):
    def policy(states):
        return [(1, np.zeros(2, np.float32))]

    with ParallelizedTask(Nested, 1, processes=0, on_failure="restart") as tasks:
        tasks.reset()
        rollouts = [tasks.rollout(policy, 4)]
        tasks.reset()
        monkeypatch.setattr(Nested, "faults", [RuntimeError("a fault")])
        rollouts.append(to_torch(tasks).rollout(policy, 5))
    episodes = list(to_minari(rollouts, NAME, Nested()))
    assert rollouts[1].restarted.sum() == 1
    assert [each.observations["step"].tolist() for each in episodes] == [[0, 1, 2, 3], [0, 1]] * 2
    assert [each.terminations.any() for each in episodes] == [True, False] * 2
    assert (episodes[1].observations["word"], episodes[1].actions[0].tolist()) == (["a", "aa"], [1])


def test_refusals_leave_no_dataset(datasets):
    with (
        ParallelizedTask("CartPole-v1", 2, processes=0) as tasks,
        ParallelizedTask(Relay, 1, processes=0) as team,
    ):
        tasks.reset(), team.reset()
        scaled = normalize(tasks, RescaleNormalizer(2)).rollout(lambda states: [0, 0], 2)
        with pytest.raises(TypeError, match="one agent"):
            to_minari(team.rollout(lambda states: [[1, 1, 1]], 2), NAME)
    with pytest.raises(TypeError, match="normalised"):
        to_minari(scaled, NAME)
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        to_minari(scaled, NAME, "MountainCar-v0")
    with pytest.raises(TypeError, match="rollouts"):
        to_minari([], NAME)
    assert not list(datasets.iterdir())
