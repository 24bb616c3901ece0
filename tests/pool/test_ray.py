"""What is special to Ray on one node. The rest of the pool's tests run on it through ``make_pool``."""

import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from deeprl_tasks import ParallelizedTask, TaskTimeout, WorkerDied, load_results, make
from deeprl_tasks.errors import NotReady
from tests.pool.envs import Counter, Probe
from tests.pool.oracle import assert_same
from tests.pool.ray_fixtures import CPUS, wait_for_an_idle_cluster
from tests.pool.reliability.faulty import Traps, Walk
from tests.pool.reliability.watching import is_running, wait_until

pytestmark = pytest.mark.ray


@pytest.fixture
def on_ray(ray_cluster, open_pool):
    wait_for_an_idle_cluster()
    return lambda *args, **kwargs: open_pool(*args, backend="ray", **kwargs)


@pytest.fixture
def traps(tmp_path):
    return Traps(tmp_path / "traps")


class Actor(Probe):
    def reserved(self):
        import ray

        return ray.get_runtime_context().get_assigned_resources()

    def start_daemon(self):
        return subprocess.Popen(["sleep", "300"], start_new_session=True).pid


def free(resource):
    import ray

    return ray.available_resources().get(resource, 0)


def test_pong_plays_and_rolls_out_as_it_does_locally(on_ray, open_pool):
    pools = [on_ray("Pong", 4, seed=0, processes=1), open_pool("Pong", 4, seed=0, processes=0)]
    weights = np.random.default_rng(0).integers(6, size=100_000)  # enough to go through the object store
    played = []
    for pool in pools:
        first = pool.reset()
        stepped = [pool.step([2, 3, 0, 1])[:3] for _ in range(3)]  # from the second on, in pieces
        rollout = pool.rollout(lambda states: weights[states.sum((1, 2, 3)) % len(weights)], 16)
        rollout.states[:] //= 2  # what Ray's object store holds is read-only
        played.append((first, stepped, rollout.states, rollout.actions, rollout.next_states))
    assert_same(*played)


def test_actors_get_what_ray_options_ask_for_and_give_it_back(on_ray):
    pool = on_ray(Actor, 4, ray_options={"num_cpus": 2, "num_gpus": 0.5, "resources": {"arm": 1}})
    assert len(set(pool.pids)) == 2
    assert pool.call("reserved") == [{"CPU": 2, "GPU": 0.5, "arm": 1}] * 4
    assert {each["CUDA_VISIBLE_DEVICES"] for each in pool.call("variables")} == {"0"}
    assert {each["OMP_NUM_THREADS"] for each in pool.call("variables")} == {"2"}
    pool.close()
    wait_until(lambda: (free("CPU"), free("GPU"), free("arm")) == (CPUS, 1, 2))


def test_a_pool_fills_the_cluster_and_a_second_one_shares_its_cpus(on_ray):
    train = on_ray(Actor, CPUS + 1)
    assert len(set(train.pids)) == CPUS and train.call("reserved") == [{"CPU": 1}] * (CPUS + 1)
    assert train.call("library_threads", ids=0) == [{1}]
    assert on_ray(Actor, 1).call("reserved") == [{}]
    with pytest.raises(NotReady, match="4 CPU in all, on 1 node, with 0 CPU free"):
        on_ray(Actor, 1, ray_options={"num_cpus": 1})


@pytest.mark.parametrize(
    ("arguments", "asked"),
    [
        ({"processes": CPUS + 1}, "5 actors of 1 CPU"),
        ({"processes": 2, "ray_options": {"num_gpus": 1}}, "2 actors of 1 CPU and 1 GPU"),
        ({"ray_options": {"resources": {"leg": 1}}}, "1 actor of 1 CPU and 1 leg"),
        ({"ray_options": {"num_cpus": CPUS + 1}}, "1 actor of 5 CPU"),
    ],
)
def test_a_cluster_that_is_too_small_is_an_error(on_ray, arguments, asked):
    with pytest.raises(NotReady, match=f"too small for {asked}:"):
        on_ray(Counter, 8, **arguments)


def test_a_placement_group_is_the_room_that_there_is(on_ray):
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    group = ray.util.placement_group([{"CPU": 1}])
    try:
        options = {"scheduling_strategy": PlacementGroupSchedulingStrategy(group)}
        with pytest.raises(NotReady, match="placement group is too small"):
            on_ray(Counter, 2, processes=2, ray_options=options)
        with on_ray(Counter, 2, ray_options=options) as pool:
            assert len(set(pool.pids)) == 1
    finally:
        ray.util.remove_placement_group(group)


def test_an_actor_that_is_never_placed_is_an_error(on_ray, monkeypatch):
    monkeypatch.setattr("deeprl_tasks.pool.transports.ray.connection._START_SECONDS", 1.0)
    with pytest.raises(TaskTimeout, match="got no actor from Ray in 1 s"):
        on_ray(Counter, 1, ray_options={"label_selector": {"rack": "none"}})


def test_tasks_that_wait_get_an_actor_each_beyond_the_cpus(on_ray):
    def waiting_task():
        task = make("CartPole-v1")
        task.waits = True
        return task

    with pytest.raises(NotReady, match="Tasks that wait get an actor each"):
        on_ray(waiting_task, 2, ray_options={"resources": {"arm": 2}})
    assert len(set(on_ray(waiting_task, CPUS + 1).pids)) == CPUS + 1


@pytest.mark.parametrize("options", [{"max_restarts": 1}, {"name": "a"}, {"cpus": 1}, {"num_cpus": -1}])
def test_options_that_cannot_work_are_refused(on_ray, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        on_ray(Counter, 1, ray_options=options)


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        ("kill", WorkerDied, "exited or was killed"),
        ("segfault", WorkerDied, r"(?s)crashed \(Segmentation fault\).*in segfault"),
        ("native", TaskTimeout, "(?s)timeout of 1 s.*in hold_the_gil"),
    ],
)
def test_a_loss_names_the_running_task(on_ray, traps, fault, error, words):
    pool = on_ray(lambda rank: Walk(rank, traps), 3, processes=1, timeout=1 if error is TaskTimeout else None)
    pool.reset()
    process = psutil.Process(pool.pids[0])
    traps.set(1, "step", fault)
    with pytest.raises(error, match=words) as caught:
        pool.step([0] * 3)
    assert caught.value.index == 1
    wait_until(lambda: not is_running(process))
    assert pool.reset()[:, 0].tolist() == [0, 1, 2]


def test_a_constructor_that_hangs_meets_start_timeout(on_ray, traps):
    traps.set(1, "build", "sleep")
    with pytest.raises(TaskTimeout, match="in sleep_for_ever") as caught:
        on_ray(lambda rank: Walk(rank, traps), 2, processes=1, start_timeout=3)
    assert caught.value.index == 1


def test_the_timeout_is_for_one_step_of_one_task_and_notices_a_stopped_actor(on_ray, traps):
    pool = on_ray(lambda rank: Walk(rank, traps), 2, processes=1, timeout=2.5)
    pool.reset()
    for rank in range(2):
        traps.set(rank, "step", *["dawdle"] * 6)
    pool.rollout(lambda states: [0, 0], 5)
    pool.send([0, 0])
    time.sleep(3)
    pool.recv()
    process = psutil.Process(pool.pids[0])
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED)  # or another thread may still answer
    with pytest.raises(TaskTimeout):
        pool.step([0, 0])
    wait_until(lambda: not is_running(process))


@pytest.mark.parametrize("ending", ["close", "kill"])
def test_what_a_task_started_ends_with_its_actor(on_ray, ending):
    pool = on_ray(Actor, 1)
    actor, daemon = psutil.Process(pool.pids[0]), psutil.Process(pool.call("start_daemon")[0])
    if ending == "kill":
        actor.kill()
    else:
        pool.close()
    wait_until(lambda: not is_running(actor) and not is_running(daemon))


def test_modules_and_the_working_directory_are_the_callers_of_now(on_ray, tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "late_module.py").write_text(
        "from tests.pool.envs import Counter\ndef build():\n    return Counter(int(open('length').read()))"
    )
    (tmp_path / "length").write_text("2")
    monkeypatch.syspath_prepend(tmp_path / "code")
    monkeypatch.chdir(tmp_path)
    assert "late_module" not in sys.modules
    with on_ray("late_module:build", 1, log_dir="logs") as pool:
        pool.reset()
        pool.rollout(lambda states: [0], 4)
    assert load_results(tmp_path / "logs").lengths.tolist() == [2, 2]


def test_a_task_fn_that_cannot_be_pickled_is_not_forked(ray_cluster):
    with open(os.devnull, "w") as file, pytest.raises(TypeError, match="captures 'file'"):
        ParallelizedTask(lambda: Counter(file.fileno()), 1, backend="ray")
