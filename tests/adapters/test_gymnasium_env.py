import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit

from deeprl_tasks import GymTask, Pendulum, load_results, make
from deeprl_tasks.adapters import to_gymnasium
from deeprl_tasks.normalizers import EqualWidthBinner, normalize
from tests.adapters.envs import Bare, Chatty, Counter

TASKS = {
    **{name: lambda name=name: make(name) for name in ("CartPole-v1", "LunarLander-v3", "Hopper-v5", "Pong")},
    "Pendulum": Pendulum,
    "nested": lambda: GymTask(Chatty()),
    "bare": Bare,
    "binned": lambda: normalize(make("MountainCar-v0"), states=EqualWidthBinner(5)),
}


@pytest.mark.filterwarnings("ignore:.*(infinity|not having a spec|symmetric)")
@pytest.mark.parametrize("kind", TASKS)
def test_check_env_passes(kind):
    with to_gymnasium(TASKS[kind]()) as env:
        check_env(env)


@pytest.mark.filterwarnings("ignore:.*(infinity|not having a spec)")
def test_check_env_passes_with_rendering():
    with to_gymnasium(make("CartPole-v1"), render_mode="rgb_array") as env:
        check_env(env)
        assert env.render().shape == (400, 600, 3)


@pytest.mark.parametrize(
    "env_fn", [Chatty, lambda: gymnasium.make("CartPole-v1"), lambda: TimeLimit(Counter(4), 4)]
)
def test_it_plays_like_the_env(env_fn, tmp_path):
    ours, theirs = to_gymnasium(GymTask(env_fn(), tmp_path)), env_fn()
    theirs.action_space.seed(0)
    for seed, options in [(3, {"start": 2}), *[(None, None)] * 5]:
        arguments = {"seed": seed, "options": options}
        assert data_equivalence(ours.reset(**arguments), theirs.reset(**arguments), exact=True)
        done = False
        while not done:
            action = theirs.action_space.sample()
            expected = theirs.step(action)
            assert data_equivalence(ours.step(action), expected, exact=True)
            done = expected[2] or expected[3]
    assert len(load_results(tmp_path)) == 6


def test_gymnasiums_statistics_go_around_a_task_that_logs(tmp_path):
    env = RecordEpisodeStatistics(to_gymnasium(GymTask(Counter(1), tmp_path)))
    env.reset()
    assert env.step(0)[4]["episode"]["r"] == 3


def test_states_get_the_dtype_of_the_space():
    task = Bare()
    task.observation_space = spaces.Box(0, 5, (2,), np.float32)
    env = to_gymnasium(task)
    assert env.reset()[0] in env.observation_space and env.step(1)[0] in env.observation_space


def test_a_task_needs_an_action_space_and_cannot_lose_options():
    task = Bare()
    with pytest.raises(TypeError, match="takes no options"):
        to_gymnasium(task).reset(options={"start": 1})
    task.action_space = None
    with pytest.raises(TypeError, match="action_space"):
        to_gymnasium(task)
