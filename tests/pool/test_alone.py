"""With default settings, a task does what it would do alone in its process."""

import importlib
import logging
import subprocess
import sys
import textwrap
import threading
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest

from deeprl_tasks import GymTask, TaskError
from deeprl_tasks.adapters import AsyncVectorEnv
from deeprl_tasks.normalizers import RunningStatsNormalizer, normalize
from tests.pool import habits
from tests.pool.conftest import on_transports
from tests.pool.oracle import assert_same

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the reference forks")

SHARING = [habits.Plain, habits.Configured, habits.SeedsInReset, habits.SeedsInConstructor]
IN_MODULES = [habits.InDict, habits.InArray, habits.InClass, habits.InGenerator, habits.AtEnds]
APART = [*IN_MODULES, habits.InEnvironment, habits.InLibrary]


@pytest.fixture(autouse=True)
def cores(monkeypatch):
    def set_cores(count):
        monkeypatch.setenv("DEEPRL_TASKS_PROCESSES", str(count))

    set_cores(1)
    return set_cores


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes and imports a module of the user's."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(name, text):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        monkeypatch.setitem(sys.modules, name, None)
        del sys.modules[name]
        return importlib.import_module(name)

    return write


def played(envs, seed):
    """All that a vector env gives in random play with a second seeded reset. Closes it."""
    actions = np.random.default_rng(seed).integers(3, size=(10, envs.num_envs))
    try:
        results = [envs.reset(seed=seed)[0], *(envs.step(each)[:4] for each in actions[:8])]
        return [*results, envs.reset(seed=seed + 9)[0], *(envs.step(each)[:4] for each in actions[8:])]
    finally:
        envs.close()


def check_layouts(env_fns, seed, cores, counts, gymnasium_too=True):
    expected = played(AsyncVectorEnv(env_fns, processes=len(env_fns), context="fork"), seed)
    if gymnasium_too:
        assert_same(played(gymnasium.vector.AsyncVectorEnv(env_fns, context="fork"), seed), expected)
    for count in counts:
        cores(count)
        assert_same(played(AsyncVectorEnv(env_fns), seed), expected)


@pytest.fixture
def untouched(monkeypatch):
    """Gymnasium builds one env in this process."""
    monkeypatch.setattr(habits.InClass, "built", 0)
    monkeypatch.setitem(habits.CONFIG, "scale", 3.0)
    monkeypatch.setattr(habits.Configured, "bonus", 0.5)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_random_envs_give_the_same_on_every_layout_and_under_gymnasium(untouched, cores, seed):
    generator = np.random.default_rng(seed)
    env_fns = [*generator.choice(APART, 3), *generator.choice(SHARING + APART, generator.integers(1, 4))]
    check_layouts(list(generator.permutation(env_fns)), seed, cores, (1, 2, 3))


@pytest.mark.slow
def test_envs_that_only_draw_give_the_same_on_every_layout(cores):
    env_fns = [habits.Drawing, habits.SeedsInReset, habits.Drawing, habits.SeedsInConstructor]
    pool = partial(AsyncVectorEnv, env_fns, context="fork", seed=0)
    expected = played(pool(processes=4), 1)
    for count in (1, 2, 3):
        cores(count)
        envs = pool()
        assert len(set(envs.tasks.pids)) == count
        assert_same(played(envs, 1), expected)


@pytest.mark.parametrize("kind", [*SHARING, *APART])
@pytest.mark.sweep(at_most=3)
def test_each_habit_gives_gymnasiums_results_and_only_some_cost_processes(untouched, caplog, kind):
    envs = AsyncVectorEnv([kind] * 2, context="fork")
    close, envs.close = envs.close, lambda: None
    found, processes = played(envs, 1), len(set(envs.tasks.pids))
    close()
    assert_same(found, played(gymnasium.vector.AsyncVectorEnv([kind] * 2, context="fork"), 1))
    assert (processes, len(caplog.messages)) == ((2, 1) if kind in APART else (1, 0))


def pair(open_pool, kind, count=3, **arguments):
    """A pool that may choose, and one with a process for each task."""
    arguments = {"seed": 0, "start_method": "fork"} | arguments
    return open_pool(kind, count, **arguments), open_pool(kind, count, processes=count, **arguments)


@pytest.mark.parametrize(
    "kind",
    [
        *(habits.InClosure, habits.InDecorator, habits.InDefault, habits.InAttribute, habits.InIterator),
        habits.InLaterLibrary,
    ],
)
@pytest.mark.sweep(at_most=2)
def test_a_world_that_is_out_of_sight_gets_a_process_too(open_pool, kind):
    pool = open_pool(kind, 2, start_method="fork")
    pool.reset()
    for _ in range(3):
        first, second = pool.step([1, 1])[1]
        assert first == second
    assert len(set(pool.pids)) == 2


@pytest.fixture
def processes_for(open_pool, tmp_path, monkeypatch):
    """How many processes two tasks get whose module has a ``WORLD``, and whose step runs this statement."""
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.syspath_prepend(tmp_path)

    def count(library, world, statement):
        pytest.importorskip(library)
        source = f"""
            import random, {library}
            from tests.pool.habits import Plain
            WORLD = {world}
            class Env(Plain):
                def reward(self, action):
                    {statement}
                    return 0.0
        """
        (tmp_path / "hidden_world.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        pool = open_pool("hidden_world:Env", 2, start_method="fork")
        pool.reset(), pool.step([0, 0])
        return len(set(pool.pids))

    return count


@pytest.mark.parametrize(
    ("library", "world", "move", "sign"),
    [
        ("numpy", "{'table': numpy.zeros(2**24), 'at': 0}", "WORLD['at'] += 1", "WORLD"),
        ("numpy", "numpy.zeros(2**24)", "WORLD[: 2**16] = self.np_random.random()", "WORLD"),
        ("os", "os.environ.update(LEVEL='1')", "os.environ.pop('LEVEL', None)", "LEVEL"),
        ("Box2D", "Box2D.b2World()", "WORLD.Step(1, 1, 1)", "WORLD, with a native"),
        ("pygame", "pygame.display.set_mode((8, 8))", "pygame.display.get_surface().fill(99)", "display"),
        ("pygame", "[pygame.Surface((8, 8))]", "WORLD[0].fill(99)", "change hidden_world.WORLD"),
        ("networkx", "networkx.path_graph(3)", "WORLD.nodes[0]['visited'] = True", "WORLD"),
        ("matplotlib.pyplot", "None", "matplotlib.pyplot.plot([action])", "current figure"),
        pytest.param(
            "numba", "numba.njit(lambda: random.random())", "WORLD()", "numba's", marks=pytest.mark.slow
        ),
    ],
)
def test_a_world_in_a_library_or_a_large_value_is_noticed(processes_for, caplog, library, world, move, sign):
    assert processes_for(library, world, move) == 2 and sign in caplog.text


@pytest.mark.parametrize(
    ("library", "world", "use"),
    [
        ("pygame", "{'wall': pygame.Surface((4, 4))}", "pygame.Surface((8, 8)).blit(WORLD['wall'], (0, 0))"),
        ("pygame", "pygame.font.init() or pygame.font.Font(None, 9)", "WORLD.render('score', True, 'red')"),
        ("pygame", "pygame.time.Clock()", "WORLD.tick()"),
        ("networkx", "networkx.path_graph(3)", "list(WORLD.nodes), list(WORLD.edges)"),
        ("jinja2", "None", "jinja2.Template('{{ action }}').render(action=action)"),
    ],
)
def test_tasks_that_only_read_what_they_have_in_common_share_a_process(processes_for, library, world, use):
    assert processes_for(library, world, use) == 1


def test_a_move_in_a_rollout_changes_nothing(open_pool, cores, tmp_path):
    cores(2)
    pools, results = pair(open_pool, habits.AtEnds, 4), []
    for pool in pools:
        pool.reset()
        with pool.collect(lambda states: [1] * len(states), 2, ahead=2) as rollouts:
            results.append([next(rollouts).rewards for _ in range(6)] + [pool.episode_results().returns])
    assert_same(*results)
    assert len(set(pools[0].pids)) == 4


@pytest.mark.parametrize("on_failure", ["raise", "resume"])
def test_a_move_keeps_changes_options_and_steps_that_are_pending(open_pool, on_failure):
    results = []
    for pool in pair(open_pool, habits.InDict, on_failure=on_failure):
        pool.reset()
        pool.set_attr("steps", 2, 1)
        with pytest.raises(TaskError):
            pool.get_attr("missing")
        pool.autoreset = False
        for task, action in enumerate((1, 2, 2)):
            pool.send([action], [task])
        results.append([pool.recv()[1][:3], pool.step([2, 2, 0])[:3], pool.step([0, 0, 0])[:3]])
        assert len(set(pool.pids)) == 3
    assert_same(*results)


def test_unseeded_envs_are_moved_with_their_generators():
    envs = AsyncVectorEnv([habits.AtEnds] * 2, context="fork")
    envs.reset()
    rewards = [envs.step([0, 0])[1] for _ in range(5)]
    assert len(set(envs.tasks.pids)) == 2 and np.floor(rewards).tolist() == [[0, 0]] * 4 + [[1, 1]]
    envs.close()


def test_envs_with_a_world_in_their_module_are_saved_and_loaded(open_pool):
    pool, expected = pair(open_pool, habits.InArray)
    expected.reset(), expected.step([0, 1, 2])
    snapshot, following = expected.state_dict(), expected.step([2, 1, 0])[1]
    for _ in range(2):
        pool.load_state_dict(snapshot)
        assert_same(pool.step([2, 1, 0])[1], following)


def test_tasks_that_cannot_be_moved_are_an_error_and_then_apart(open_pool):
    pool = open_pool(habits.Unrepeatable, 2, start_method="fork")
    pool.reset()
    with pytest.raises(TaskError, match=r"(?s)another state.*habits.WORLD.*processes=num_workers"):
        pool.step([2, 2])
    pool.reset()
    assert pool.step([2, 2])[1].tolist() == [1, 1]


@pytest.mark.parametrize(("kind", "arguments"), [(habits.Late, {}), (habits.InDict, {"processes": 1})])
def test_a_conflict_that_is_late_or_chosen_is_reported(open_pool, caplog, monkeypatch, kind, arguments):
    monkeypatch.setattr("deeprl_tasks.common.notices._given", set())
    with open_pool(kind, 2, start_method="fork", **arguments) as pool:
        pool.reset()
        for _ in range(310):
            pool.step([2, 2])
    (message,) = caplog.messages
    assert "may have disturbed" in message and "habits.WORLD" in message


def test_envs_that_wait_get_a_process_each_and_go_on(open_pool):
    pools, results = pair(open_pool, habits.Waiting), []
    for pool in pools:
        results.append([pool.reset(), *(pool.step([0, 1, 2])[:3] for _ in range(3))])
    assert_same(*results)
    assert len(set(pools[0].pids)) == 3


@pytest.mark.parametrize("waits_in_reset", [True, False])
def test_waiting_envs_that_never_repeat_move_only_at_their_first_reset(open_pool, waits_in_reset):
    pool = open_pool(partial(habits.Remote, waits_in_reset), 2, start_method="fork")
    pool.reset()
    rewards = [pool.rollout(lambda states: [0] * len(states), 1).rewards[0, 0] for _ in range(3)]
    assert rewards == [1, 2, 3] and len(set(pool.pids)) == 1 + waits_in_reset


def test_a_normalised_task_keeps_its_need_of_a_process(open_pool):
    def build():
        task = GymTask(habits.Plain())
        task.needs_process = "it says so"
        return normalize(task, RunningStatsNormalizer())

    assert len(set(open_pool(build, 2, start_method="fork").pids)) == 2


def test_a_class_that_the_scripts_envs_share_is_watched(open_pool):
    class World:
        position = 0

    class Walker(habits.Plain):
        def reward(self, action):
            World.position += 1
            return float(World.position)

    pool = open_pool(Walker, 2)
    pool.reset()
    assert pool.step([0, 0])[1].tolist() == [1, 1]


def test_the_scripts_settings_reach_workers_and_their_replacements(open_pool, module, monkeypatch, caplog):
    config = module(
        "user_config",
        """
        import dataclasses, numpy as np
        PRESETS = {"easy": {"size": 1}, "hard": {"size": 2}}
        ACTIVE, ARGUMENTS, LOCK, _started, _level = PRESETS["easy"], None, None, False, 0
        TABLE, GENERATOR, UNSEEDED = np.zeros(2**15), np.random.default_rng(0), np.random.default_rng()
        @dataclasses.dataclass
        class Options:
            speed: int = 1
        OPTIONS = Options()
        def shaped(reward): return reward
        def read(table=TABLE, options=OPTIONS):
            return [ACTIVE, PRESETS["easy"], ARGUMENTS, _started, _level, table[-1], options.speed, shaped(1)]
        """,
    )
    config.ACTIVE, config.ARGUMENTS, config.LOCK = config.PRESETS["hard"], {1, 2}, threading.Lock()
    config.TABLE[-1], config.OPTIONS.speed, config._level, config._started = 5, 6, 7, True
    config.shaped, config.GENERATOR = lambda reward: -reward, np.random.default_rng(8)
    monkeypatch.setattr(importlib.import_module("gymnasium.envs.toy_text.frozen_lake"), "LEFT", 9)

    def read(task):
        config, lake = map(importlib.import_module, ("user_config", "gymnasium.envs.toy_text.frozen_lake"))
        return [*config.read(), lake.LEFT, config.GENERATOR.random()], config.UNSEEDED.random()

    expected = [{"size": 2}, {"size": 1}, {1, 2}, False, 7, 5, 6, -1, 9, np.random.default_rng(8).random()]
    with caplog.at_level(logging.WARNING):
        pool = open_pool(habits.Plain, 1, on_failure="restart")
        ((found, draw),) = pool.apply(read)
    assert found == expected and "user_config.LOCK has another value" in caplog.text
    config._level = 0
    pool._scheduler.transport.connection(range(1)).process.send_signal(9)
    pool.reset()
    ((found, other_draw),) = pool.apply(read)
    assert found == expected and draw != other_draw


def test_what_the_script_has_put_into_functions_reaches_the_workers(open_pool, module):
    config = module(
        "user_functions",
        """
        import contextlib
        def setting(value):
            def access(new=None):
                nonlocal value
                return (value := new or value)
            return access
        level, started, MISSING, RATES = setting(1), setting(False), object(), [1]
        class Rules:
            @staticmethod
            @contextlib.contextmanager
            def known(new=MISSING, names=[]):
                names += [] if new is MISSING else [new]
                yield names
        def read(rates=RATES, *, depth=1):
            with Rules.known() as names:
                return [level(), started(), names, read.scale, rates, RATES, depth]
        """,
    )
    with config.Rules.known("maze"):
        config.level(2), config.started(True)
    config.read.scale, config.RATES, config.read.__kwdefaults__["depth"] = 3, [4], 5
    found = open_pool(habits.Plain, 1).apply(lambda task: importlib.import_module("user_functions").read())
    assert found == [[2, False, ["maze"], 3, [1], [4], 5]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "setting", "number"),
    [
        ("torch", "torch.set_default_dtype(torch.float64)", "torch.ones(1)"),
        ("jax", "jax.config.update('jax_enable_x64', True)", "jax.numpy.ones(1)"),
    ],
)
def test_the_settings_of_torch_and_jax_are_there_when_an_envs_module_loads(
    tmp_path, library, setting, number
):
    pytest.importorskip(library)
    env = f"import {library}, gymnasium\nKIND = str({number}.dtype)\n"
    env += "def build():\n    env = gymnasium.make('FrozenLake-v1'); env.kind = KIND; return env"
    (tmp_path / "typed.py").write_text(env)
    script = f"import {library}, deeprl_tasks; {setting}\n"
    script += "with deeprl_tasks.ParallelizedTask('typed:build', 1) as pool: print(pool.get_attr('kind'))"
    assert "float64" in subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)


def test_a_policy_plays_its_modules_present_globals_and_leaves_the_tasks_theirs(open_pool, monkeypatch):
    pool = open_pool(habits.Plain, 2, start_method="fork")
    pool.reset()
    for weight, bonus in ((0, 0), (1, 0), (1, 1)):
        monkeypatch.setattr(habits, "BOARD", np.full(3, weight))
        monkeypatch.setattr(habits.Configured, "bonus", bonus)
        assert pool.rollout(habits.leaning, 1).actions.tolist() == [[weight + bonus] * 2]
    assert pool.apply(lambda task: habits.BOARD[0], 0) == [0] and len(set(pool.pids)) == 1


def test_envs_that_draw_from_torch_give_the_same_on_every_layout(open_pool):
    torch = pytest.importorskip("torch")

    class Torchy(habits.Plain):
        def __init__(self, draws_later):
            self.weight, self.draws_later = torch.rand(()).item(), draws_later

        def reward(self, action):
            return self.weight + (torch.rand(()).item() if self.draws_later else 0)

    for draws_later in (False, True):
        pools = pair(open_pool, partial(Torchy, draws_later), 2)
        found, expected = ([pool.reset(), pool.step([0, 0])[1], pool.step([0, 0])[1]] for pool in pools)
        assert_same(found, expected)
        assert found[1][0] != found[1][1] and len(set(pools[0].pids)) == 1 + draws_later
        # A policy's draws are neither the tasks' nor a sign that these need a process.
        rollout = pools[0].rollout(lambda states: torch.randint(3, (len(states),)).numpy(), 2)
        assert_same(rollout.rewards, np.array([pools[1].step([0, 0])[1] for _ in range(2)]))
        assert len(set(pools[0].pids)) == 1 + draws_later


def test_a_restore_is_no_draw_from_torch():
    torch = pytest.importorskip("torch")

    def build():
        env = habits.Plain()
        env.network = torch.nn.Linear(1, 1)
        return env

    with closing(AsyncVectorEnv([build] * 2, context="fork")) as envs:
        envs.reset()
        envs.tasks.restore(envs.tasks.capture(0), 0)
        envs.step([0, 0])
        assert len(set(envs.tasks.pids)) == 1


@on_transports("ray")
def test_tasks_on_ray_get_the_scripts_settings_and_are_moved(make_pool, monkeypatch):
    monkeypatch.setitem(habits.WORLD, "position", 10)
    pool = make_pool(habits.InDict, 2, processes=None)
    pool.reset()
    assert [pool.step([1, 1])[1].tolist(), pool.step([2, 2])[1].tolist()] == [[10, 10], [11, 11]]


def test_an_installed_package_of_envs_gets_its_settings_and_is_watched(open_pool, tmp_path, monkeypatch):
    (package := tmp_path / "site-packages" / "installed_envs").mkdir(parents=True)
    (package / "world.py").write_text("SPEED, position = 1, 0")
    (package / "__init__.py").write_text(
        "from installed_envs import world\n"
        "from tests.pool.habits import Plain\n"
        "class Walker(Plain):\n"
        "    def reward(self, action):\n"
        "        world.position += world.SPEED\n"
        "        return float(world.position)\n"
    )
    monkeypatch.syspath_prepend(package.parent)
    importlib.import_module("installed_envs").world.SPEED = 3
    pool = open_pool("installed_envs:Walker", 2)
    pool.reset()
    assert pool.step([0, 0])[1].tolist() == [3, 3]


def test_an_installed_package_that_a_task_only_uses_is_watched(open_pool, tmp_path, monkeypatch):
    (package := tmp_path / "site-packages" / "installed_engine").mkdir(parents=True)
    (package / "world.py").write_text("position = 0")
    (package / "__init__.py").write_text(
        "from installed_engine import world\n"
        "def move():\n    world.position += 1\n    return world.position\n"
    )
    monkeypatch.syspath_prepend(package.parent)

    class Walker(habits.Plain):
        def reward(self, action):
            return float(self.engine.move())

        def begin(self, seed):
            self.engine = importlib.import_module("installed_engine")
            return 0

    pool = open_pool(Walker, 2, start_method="fork")
    pool.reset()
    assert pool.step([0, 0])[1].tolist() == [1, 1]
