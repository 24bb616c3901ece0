"""``make``: from a name to a task."""

import sys

import gymnasium
import numpy as np
import pytest

import deeprl_tasks
from deeprl_tasks import ParallelizedTask, load_results, make
from deeprl_tasks.tasks.registry import build_task
from tests.pool.oracle import assert_same


@pytest.fixture
def notices(caplog):
    """The warnings that are logged."""
    return lambda: [record.message for record in caplog.records]


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes the user's module ``my_games``."""
    monkeypatch.syspath_prepend(tmp_path)
    yield (tmp_path / "my_games.py").write_text
    sys.modules.pop("my_games", None)
    gymnasium.registry.pop("MyGame-v0", None)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("CartPole-v1", "ClassicalControl"),
        ("Pendulum-v1", "ClassicalControl"),
        ("LunarLander-v3", "Box2D"),
        ("BipedalWalker-v3", "Box2DContinuous"),
        ("LunarLanderContinuous-v3", "Box2DContinuous"),
        ("Hopper-v5", "GymTask"),
        ("FrozenLake-v1", "GymTask"),
        ("Pong", "PixelAtari"),
        ("Pong-ramNoFrameskip-v4", "RamAtari"),
        ("RoboschoolAnt-v1", "Roboschool"),
        ("procgen:coinrun", "Procgen"),
    ],
)
def test_a_name_gets_its_familys_class(name, family, tmp_path):
    with make(name, tmp_path) as task:
        assert type(task) is getattr(deeprl_tasks, family)
        assert np.shape(task.reset()) == task.observation_space.shape
    assert len(list(tmp_path.glob("*.monitor.csv"))) == 1


def test_an_envs_own_action_scale_and_time_limit_are_kept():
    assert make("CartPole-v1").max_steps == 500
    task, env = make("Pendulum-v1"), gymnasium.make("Pendulum-v1")
    assert task.action_space == env.action_space
    task.reset(seed=0)
    env.reset(seed=0)
    assert_same(task.step(np.array([0.7]))[0], env.step(np.array([0.7]))[0])


def test_keywords_reach_the_class_and_the_env():
    assert make("CartPole-v1", max_steps=9).max_steps == 9
    assert make("Pendulum-v1", g=3.7).env.unwrapped.g == 3.7
    assert make("LunarLander-v3", continuous=True).action_dim == 2
    with pytest.raises(TypeError, match="gravitty"):
        make("LunarLander-v3", gravitty=-5)


# Gymnasium-Robotics, which other tests import, registers its own in its place.
RETIRED_HOPPER = gymnasium.registry["Hopper-v2"]


@pytest.mark.parametrize(
    ("retired", "successor"),
    [
        ("Pendulum-v0", "Pendulum-v1"),
        ("LunarLanderContinuous-v2", "LunarLanderContinuous-v3"),
        ("BipedalWalker-v2", "BipedalWalker-v3"),
        ("Hopper-v2", "Hopper-v5"),
    ],
)
def test_a_retired_id_gives_its_successor_with_one_notice(retired, successor, notices, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Hopper-v2", RETIRED_HOPPER)
    assert make(retired).name == deeprl_tasks.GymTask(retired).name == successor
    (notice,) = notices()
    assert retired in notice and successor in notice


def test_a_pool_gives_that_notice_once_for_all_its_workers(notices, capfd):
    with ParallelizedTask("Pendulum-v0", 4, processes=2, kernels=False) as pool:
        assert pool.name == "Pendulum-v1"
    assert len(notices()) == 1 and capfd.readouterr() == ("", "")


@pytest.mark.filterwarnings("error")
def test_an_old_id_that_still_works_and_a_name_without_a_version(notices):
    assert (make("CartPole-v0").name, make("CartPole").name) == ("CartPole-v0", "CartPole-v1")
    assert not notices()


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("CartPol-v1", "CartPole-v1"),
        ("cartpole", "CartPole-v1"),
        ("CartPole-v9", "CartPole-v1"),
        ("Breakot", "Breakout"),
        ("RoboschoolAnnt-v1", "RoboschoolAnt-v1"),
        ("procgen:coinrum", "coinrun"),
        ("qqqqqqqq", "deeprl-tasks list"),
        ("", "deeprl-tasks list"),
        ("no_such_module:factory", "no_such_module"),
        ("json:no_such_factory", "no_such_factory"),
    ],
)
def test_an_unknown_name_gets_a_hint(name, hint):
    with pytest.raises(ValueError, match=hint):
        make(name)


def named_lake(name):
    return gymnasium.make("FrozenLake-v1", map_name=name)


def test_name_is_the_tasks_name_or_else_an_option():
    assert make(name="CartPole-v1", log_dir=None, max_steps=3).max_steps == 3
    assert make(f"{__name__}:named_lake", name="8x8").observation_space.n == 64


def test_a_name_must_be_a_string():
    with pytest.raises(TypeError, match="name"):
        make(None)


@pytest.mark.parametrize(
    ("name", "simulator", "command"),
    [("LunarLander-v3", "Box2D", "pip install box2d"), ("Hopper-v5", "mujoco", "pip install mujoco")],
)
def test_a_missing_simulator_gets_its_install_command(name, simulator, command, monkeypatch):
    monkeypatch.setitem(sys.modules, simulator, None)
    with pytest.raises(ImportError, match=command):
        make(name)


@pytest.mark.parametrize("name", ["an_env", "a_task", "a_task_without_log_dir", "MyGame-v0"])
def test_a_users_module_provides_factories_and_ids(module, name, tmp_path):
    module(
        "import gymnasium\n"
        "from deeprl_tasks import GymTask\n"
        "from tests.pool.envs import Counter\n"
        "gymnasium.register('MyGame-v0', Counter)\n"
        "an_env = lambda length: Counter(length)\n"
        "a_task = lambda length, log_dir: GymTask(Counter(length), log_dir)\n"
        "a_task_without_log_dir = lambda length: GymTask(Counter(length))\n"
    )
    task = make(f"my_games:{name}", tmp_path / "logs", length=1)
    task.reset()
    assert task.step(0)[2]
    assert load_results(tmp_path / "logs").lengths.tolist() == [1]


def test_a_modules_own_missing_import_is_not_hidden(module):
    module("import not_installed_anywhere\n")
    with pytest.raises(ModuleNotFoundError, match="not_installed_anywhere"):
        make("my_games:factory")


def test_a_function_is_called_once_and_gets_log_dir_only_by_name(tmp_path):
    calls = []

    def forwarding(**kwargs):
        calls.append(kwargs)
        return gymnasium.make("CartPole-v1", **kwargs)

    with build_task(forwarding, tmp_path, max_episode_steps=1) as task:
        task.reset()
        task.step(0)
    with pytest.raises(TypeError, match="gravitty"):
        build_task(forwarding, tmp_path, gravitty=1)
    assert calls == [{"max_episode_steps": 1}, {"gravitty": 1}] and len(load_results(tmp_path)) == 1
