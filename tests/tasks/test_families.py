"""Families are found by themselves, and one from another package can declare all that a built-in one can."""

import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from deeprl_tasks import (
    BaseTask,
    GymTask,
    ParallelizedTask,
    SnapshotError,
    TaskError,
    load_results,
    make,
    saved_as,
)
from tests.cli.commands import reported

PLUGIN = """
from deeprl_tasks import Family, GymTask

def build(name, log_dir, **options):
    return GymTask("FrozenLake-v1", log_dir, **options)

FAMILY = Family("Ponds", lambda: ["Pond", "CartPole-v1"], build=build, missing=lambda: "pip install water")
BAD_CLAIMS = Family("Bad", claims=lambda name: 1 / 0)
"""
WELLS = Path(__file__).with_name("stand_ins") / "wells.py"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs the modules ``ponds`` and ``wells`` with these entry points."""

    def install(**entry_points):
        (tmp_path / "ponds.py").write_text(PLUGIN)
        shutil.copy(WELLS, tmp_path)
        (record := tmp_path / "ponds-1.dist-info").mkdir()
        (record / "METADATA").write_text("Metadata-Version: 2.1\nName: ponds\nVersion: 1\n")
        lines = [f"{name} = {target}" for name, target in entry_points.items()]
        (record / "entry_points.txt").write_text("\n".join(["[deeprl_tasks.families]", *lines]))
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    sys.modules.pop("ponds", None)
    sys.modules.pop("wells", None)


def test_an_entry_point_adds_names_but_cannot_take_a_built_in_one(install):
    install(ponds="ponds:FAMILY")
    assert make("Pond", map_name="8x8").state_dim == 64
    assert make("CartPole-v1").name == "CartPole-v1"
    (entry,) = reported("list", "ponds")["families"]
    assert (entry["names"], entry["missing"]) == (["Pond", "CartPole-v1"], "pip install water")
    with pytest.raises(ValueError, match="Did you mean Pond"):
        make("Pondd")


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("no_such_module:FAMILY", "ModuleNotFoundError"),
        ("ponds:build", "Expected a deeprl_tasks.Family"),
        ("ponds:BAD_CLAIMS", "ZeroDivisionError"),
    ],
)
def test_a_broken_entry_point_gives_one_notice_and_stops_no_other_name(install, caplog, target, cause):
    install(broken=target, ponds="ponds:FAMILY")
    assert make("Pond").name == make("Pond").name == "FrozenLake-v1"
    (message,) = caplog.messages
    assert "'broken'" in message and target in message and cause in message


@pytest.mark.parametrize(
    ("name", "family"), [("CartPole-v1", "classic"), ("Taxi", "toy_text"), ("Pong-ram", "atari")]
)
def test_a_built_in_name_imports_no_other_family_and_no_entry_point(install, tmp_path, name, family):
    install(ponds="ponds:FAMILY")
    script = f"import sys, deeprl_tasks; sys.path.append({str(tmp_path)!r}); deeprl_tasks.make({name!r})"
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{script}; print(*sys.modules)"], text=True
    ).split()
    prefix = "deeprl_tasks.tasks.families."
    assert {module.split(".")[3] for module in loaded if module.startswith(prefix)} == {family}
    assert "ponds" not in loaded


def play_wells(kernels, processes, autoreset, folder):
    """All that a pool of wells gives back through a mix of commands, and its paths along the way."""
    generator, results, paths = np.random.default_rng(0), [], []
    settings = {"kernels": kernels, "processes": processes, "autoreset": autoreset}
    with ParallelizedTask("Well", 4, folder, seed=0, **settings) as pool:

        def play():
            for step in range(30):
                ids = generator.permutation(4)[: 4 - step % 3].tolist() if step % 2 else None
                states, rewards, dones, infos = pool.step(
                    generator.integers(3, size=len(ids or range(4))), ids
                )
                for info in infos:
                    info.get("episode", {}).pop("t", None)
                results.append(repr((states, rewards, dones, list(infos), pool.reset_infos)))
                if not autoreset and dones.any():
                    pool.reset(np.array(ids or range(4))[dones].tolist())
            results.append(pool.get_attr("level"))
            paths.append(pool.paths[0])

        pool.reset()
        play()
        saved = pool.state_dict()
        pool.set_attr("leak", 1, [0])
        play()
        pool.set_attr("leak", 0, [0])
        pool.load_state_dict(saved)
        play()
        pool.clone(0, [3])
        play()
    return (results, load_results(folder).returns.tolist()), paths


@pytest.mark.parametrize(("processes", "autoreset"), [(0, True), (0, False), (2, True)])
def test_an_entry_points_engine_changes_nothing_but_the_path(install, tmp_path, processes, autoreset):
    install(wells="wells:FAMILY")
    fast, paths = play_wells(True, processes, autoreset, tmp_path / "fast")
    plain, _ = play_wells(False, 0, autoreset, tmp_path / "plain")
    assert fast == plain
    assert len(plain[1]) > 20
    assert paths == ["kernel", "plain", "kernel", "kernel"]


def test_an_engines_failure_names_its_task(install):
    install(wells="wells:FAMILY")
    with ParallelizedTask("Well", 3, processes=0) as pool:
        pool.reset()
        pool.set_attr("level", -9, [1])
        with pytest.raises(TaskError, match=r"Task 1 .*dry"):
            pool.step([0, 0, 0])
        pool.reset()
        assert pool.step([0, 0, 0])[3].array("poured").tolist() == [0, 0, 0]
        assert pool.paths == ["kernel"] * 3


class Odometer(gymnasium.Env):
    """Its count outlives an episode."""

    observation_space, action_space = gymnasium.spaces.Discrete(1000), gymnasium.spaces.Discrete(2)
    count = 0

    def reset(self, *, seed=None, options=None):
        return self.count, {}

    def step(self, action):
        self.count += 1
        return self.count, 0.0, False, False, {}


class Bonus(gymnasium.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        state, _, *rest = self.env.step(action)
        return state, float(self.steps), *rest


class Lottery(gymnasium.RewardWrapper):
    """No snapshot finds its generator, and no replay repeats it."""

    def __init__(self, env):
        super().__init__(env)
        generator = np.random.default_rng()
        self.draws = (generator.random() for _ in range(100))

    def reward(self, reward):
        return next(self.draws)


@saved_as("Car", arguments=["gear"])
class Car(BaseTask):
    def __init__(self, gear=1, paint="red"):
        super().__init__()
        self.name, self.env = "Car", gymnasium.wrappers.TimeLimit(Odometer(), 5)

    def get_state(self):
        return self.env.unwrapped.count

    def set_state(self, state):
        self.env.unwrapped.count = state


def copied(saving, loading):
    """The next five steps of a pool, and of another that has loaded its snapshot."""
    with ParallelizedTask(saving, 1, processes=0) as pool, ParallelizedTask(loading, 1, processes=0) as other:
        pool.reset()
        for _ in range(7):
            pool.step([0])
        other.load_state_dict(pool.state_dict())
        return [np.array([each.step([0])[:3] for _ in range(5)]).tolist() for each in (pool, other)]


def test_a_declared_get_state_covers_the_env_and_known_wrappers_are_saved_beside_it():
    original, copy = copied(Car, lambda: Car(paint="blue"))
    assert copy == original


def test_it_does_not_answer_for_a_wrapper_that_a_user_adds():
    def under(wrapper):
        car = Car()
        car.env = wrapper(car.env)
        return car

    original, copy = copied(*[lambda: under(Bonus)] * 2)
    assert copy == original
    with pytest.raises(SnapshotError, match="replaying"):
        copied(*[lambda: under(Lottery)] * 2)


def test_declared_arguments_must_agree():
    with pytest.raises(SnapshotError, match="gear is 2"):
        copied(Car, lambda: Car(2))


def test_a_subclass_declares_nothing():
    class Lake(GymTask):
        def __init__(self, label):
            super().__init__("FrozenLake-v1", is_slippery=False)

    original, copy = copied(lambda: Lake("one"), lambda: Lake("other"))
    assert copy == original


def test_a_renamed_argument_keeps_its_stored_name():
    class Automobile(Car):
        def __init__(self, ratio=1):
            Car.__init__.__wrapped__(self)

    with pytest.raises(TypeError, match="gear"):
        saved_as("Car", arguments=["gear"])(Automobile)
    saved_as("Car", arguments={"gear": "ratio"})(Automobile)
    original, copy = copied(lambda: Car(gear=3), lambda: Automobile(ratio=3))
    assert copy == original
    with pytest.raises(SnapshotError, match="gear is 4"):
        copied(lambda: Car(gear=3), lambda: Automobile(ratio=4))
