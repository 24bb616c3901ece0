"""A pool starts from any kind of program, and its workers are clean."""

import ctypes
import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.managers import SyncManager
from types import ModuleType, SimpleNamespace

import gymnasium
import pytest

from deeprl_tasks import ParallelizedTask, TaskError
from deeprl_tasks.adapters import AsyncVectorEnv
from deeprl_tasks.pool.transports import local, process
from tests.pool.conftest import on_transports
from tests.pool.envs import Counter, Probe
from tests.pool.reliability.watching import kill
from tests.pool.scripts import run_script

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")


def plays(pool):
    pool.reset()
    return pool.step([0] * len(pool))[1].tolist() == [1] * len(pool)


@pytest.mark.parametrize("how", ["file", "module", "stdin", "repl"])
@pytest.mark.sweep(at_most=1)
def test_a_program_without_a_main_guard_runs_once(tmp_path, how):
    source = """
        import dataclasses, gymnasium
        from deeprl_tasks import ParallelizedTask
        from tests.pool.envs import Counter
        print("started")

        @dataclasses.dataclass
        class Note:
            steps: int

        class Mine(Counter):
            def step(self, action):
                return *super().step(action)[:4], {"note": Note(self.steps + BONUS)}

        def main():
            gymnasium.register("Mine-v0", Mine, max_episode_steps=1, kwargs={"rank": 7})
            task_fns = ["Mine-v0", lambda: gymnasium.make("Mine-v0"), Mine]
            with ParallelizedTask(task_fns, 3, processes=1) as pool:
                pool.reset()
                states, _, dones, infos = pool.step([0, 0, 0])
                print(states[:, 0].tolist(), dones.tolist(), [info["note"] == Note(11) for info in infos])

        BONUS = 10
        main()
    """
    result = run_script(tmp_path, source, how=how)
    assert result.stdout == "started\n[7.0, 7.0, 2.0] [True, True, False] [True, True, True]\n"
    assert not result.stderr or how == "repl"


@pytest.mark.parametrize("name", ["Mine-v0", "__main__:Mine"])
def test_a_name_may_point_into_the_script(tmp_path, name):
    source = f"""
        import gymnasium
        from deeprl_tasks import ParallelizedTask
        from tests.pool.envs import Counter

        class Mine(Counter):
            pass

        gymnasium.register("Mine-v0", "__main__:Mine")
        with ParallelizedTask({name!r}, 1, start_method="spawn") as pool:
            print(pool.reset().tolist())
    """
    assert run_script(tmp_path, source).stdout == "[[0.0, 0.0]]\n"


def test_workers_get_the_callers_path_and_folder(open_pool, tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "length.txt").write_text("17")
    (tmp_path / "lib" / "only_on_this_path.py").write_text(
        "import gymnasium, pathlib\n"
        "length = int(pathlib.Path('length.txt').read_text())\n"
        "gymnasium.register('OnPath-v0', 'tests.pool.envs:Counter', kwargs={'length': length})\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "lib")
    monkeypatch.chdir(tmp_path)
    assert open_pool("only_on_this_path:OnPath-v0", 1, processes=1).get_attr("length") == [17]


def test_workers_import_only_what_their_tasks_need(open_pool, monkeypatch):
    # This one's class is in a module that imports pytest.
    unused = gymnasium.envs.registration.EnvSpec("Unused-v0", plays)
    monkeypatch.setitem(gymnasium.registry, unused.id, unused)
    pool = open_pool([Probe, "tests.pool.envs:Probe"], 2, processes=1)
    assert plays(pool)
    heavy = {"pytest", "torch", "grpc", "ray", "pandas", "cv2", "gym", "matplotlib", "click", "rich"}
    simulators = {"ale_py", "Box2D", "mujoco", "pybullet", "pygame"}
    assert not pool.call("modules")[0] & (heavy | simulators)


def test_importing_the_library_loads_nothing_heavy(tmp_path):
    source = """
        import sys
        from deeprl_tasks import BaseTask, Box2D, ClassicalControl, GymTask, ParallelizedTask, make
        heavy = "ale_py Box2D mujoco pybullet pygame torch grpc ray gym pandas"
        print(sorted(sys.modules.keys() & heavy.split()))
    """
    assert run_script(tmp_path, source).stdout == "[]\n"


def test_an_unpicklable_closure_works_by_fork_with_one_notice(open_pool, caplog):
    config = SimpleNamespace(length=5, queue=multiprocessing.get_context("fork").Queue())
    config.queue.put("the logger is running")
    assert config.queue.get(timeout=60)

    def task_fn(log_dir, rank):
        config.queue.put(rank)
        return Counter(config.length)

    pool = open_pool(task_fn, 4, processes=2)
    assert plays(pool) and pool.get_attr("length") == [5] * 4 and os.getpid() not in pool.pids
    assert sorted(config.queue.get(timeout=60) for _ in range(4)) == [0, 1, 2, 3]
    (record,) = caplog.records
    assert "config" in record.message and "fork" in record.message

    assert plays(open_pool(task_fn, 1, start_method="fork"))
    assert len(caplog.records) == 1


@pytest.mark.parametrize("can_fork", [True, False])
def test_where_it_cannot_fork_the_error_names_the_variable(open_pool, monkeypatch, can_fork):
    monkeypatch.setattr("deeprl_tasks.pool.caller.startup.CAN_FORK", can_fork)
    length, guard = 3, threading.Lock()
    for task_fn in (lambda: guard and Counter(length), partial(lambda guard: Counter(), guard=guard)):
        with pytest.raises(TypeError, match="'guard'"):
            open_pool(task_fn, 2, start_method="spawn" if can_fork else None)


@pytest.mark.parametrize("method", [None, "spawn"])
def test_multiprocessings_own_objects_arrive_without_a_fork(open_pool, monkeypatch, caplog, method):
    monkeypatch.setattr(sys, "only_in_caller", True, raising=False)
    context = multiprocessing.get_context("spawn")
    queue, count, (near, far) = context.Queue(), context.Value("i", 0), context.Pipe()
    ranks, private = context.Array("i", 4), ctypes.c_int(7)

    def task_fn(rank):
        with count.get_lock():
            count.value += 1
            far.send(rank)
        far.close()  # a neighbour's copy stays open
        ranks[rank] = rank
        queue.put((private.value, hasattr(sys, "only_in_caller")))
        return Counter()

    pool = open_pool(task_fn, 4, processes=2, start_method=method, on_failure="restart")
    far.close()
    pool.reset()
    kill(pool.pids[0])
    pool.step([0] * 4)
    assert (count.value, ranks[:]) == (6, [0, 1, 2, 3])
    assert sorted(near.recv() for _ in range(6)) == [0, 0, 1, 1, 2, 3]
    assert [queue.get(timeout=60) for _ in range(6)] == [(7, False)] * 6
    pool.close()
    with pytest.raises(EOFError):
        near.recv()
    assert "fork" not in caplog.text


def test_a_proxy_of_a_manager_with_its_own_key_arrives(open_pool):
    with SyncManager(authkey=b"secret", ctx=multiprocessing.get_context("spawn")) as manager:
        ranks = manager.list()
        open_pool(lambda rank: ranks.append(rank) or Counter(), 2, processes=1, start_method="spawn").close()
        assert list(ranks) == [0, 1]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_drop_in_class_that_is_to_spawn_never_forks(method):
    for lock, problem in (
        (threading.Lock(), "lock"),
        (multiprocessing.get_context("fork").Lock(), "get_context"),
    ):
        with pytest.raises(TypeError, match=problem):
            AsyncVectorEnv([lambda lock=lock: Counter()], context=method)


def test_a_class_from_a_module_without_a_file_works_by_fork(open_pool, monkeypatch):
    module = ModuleType("made_in_memory")
    module.Env = type("Env", (Counter,), {"__module__": module.__name__})
    monkeypatch.setitem(sys.modules, module.__name__, module)
    assert plays(open_pool(module.Env, 1))


def test_workers_inherit_no_held_lock_and_no_grpc_channel(tmp_path):
    (tmp_path / "shared.py").write_text("import threading\nlock = threading.Lock()\n")
    source = """
        import sys, threading, time
        from concurrent.futures import ThreadPoolExecutor
        import grpc, psutil, shared
        from deeprl_tasks import ParallelizedTask
        from tests.pool.envs import Probe

        server = grpc.server(ThreadPoolExecutor(1))
        echo = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, context: request)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", echo)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
        call = channel.unary_unary("/Test/Echo")
        assert call(b"before", timeout=60) == b"before"
        threading.Thread(target=lambda: shared.lock.acquire() and time.sleep(600), daemon=True).start()
        while not shared.lock.locked():
            time.sleep(0.01)

        def task_fn():
            with shared.lock:
                return Probe()

        with ParallelizedTask(task_fn, 2, processes=1, start_timeout=60) as pool:
            pool.reset()
            assert "grpc" not in pool.call("modules")[0]
            assert psutil.Process().net_connections() and not psutil.Process(pool.pids[0]).net_connections()
            print(pool.step([0, 0])[1].tolist(), call(b"after", timeout=60))
        server.stop(0).wait()
    """
    assert run_script(tmp_path, source).stdout == "[1.0, 1.0] b'after'\n"


@on_transports("inline", "one-pipe", "fork")
def test_a_pool_outlives_the_thread_that_made_it(make_pool):
    with ThreadPoolExecutor(1) as thread:
        pool = thread.submit(make_pool, Counter, 2).result()
    assert plays(pool)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(plays, pool).result()


@on_transports("one-pipe", "fork")
def test_library_threads_are_capped(make_pool, monkeypatch):
    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    before = dict(os.environ)
    pool = make_pool(Probe, 1)
    assert pool.call("library_threads") == [{1}]
    assert [pool.call("variables")[0][name] for name in THREAD_VARIABLES] == ["1"] * 4
    assert dict(os.environ) == before


@on_transports("one-pipe", "fork")
def test_the_users_own_thread_settings_stand(make_pool, monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setenv("OPENCV_FOR_THREADS_NUM", "3")
    (variables,) = make_pool(Probe, 1).call("variables")
    assert (variables["OMP_NUM_THREADS"], variables["OPENCV_FOR_THREADS_NUM"]) == ("2", "3")
    assert "OPENBLAS_NUM_THREADS" not in variables  # it would override OMP_NUM_THREADS


@on_transports("inline", "one-pipe")
def test_an_unknown_name_gets_close_matches(make_pool):
    with pytest.raises(TaskError, match="CartPole-v1"):
        make_pool("CartPol-v1", 2)


def test_a_fork_that_hangs_before_it_starts_is_tried_again(tmp_path, monkeypatch):
    def hang_once(caps):
        if not (tmp_path / "hung").exists():
            (tmp_path / "hung").touch()
            time.sleep(600)

    monkeypatch.setattr(process, "_cap_loaded_libraries", hang_once)
    monkeypatch.setattr(local, "_FORK_SECONDS", 3.0)
    with ParallelizedTask("FrozenLake-v1", 1, start_method="fork") as pool:
        assert pool.reset().tolist() == [0]
    assert (tmp_path / "hung").exists()
