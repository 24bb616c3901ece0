"""A real cluster of two Ray nodes on this machine. Tests kill the second one."""

import threading

import numpy as np
import pytest

from deeprl_tasks import WorkerDied, load_results
from tests.pool.oracle import assert_same
from tests.pool.reliability.faulty import RANK, Traps, Walk
from tests.pool.reliability.watching import wait_until

pytestmark = pytest.mark.ray


class Traveller(Walk):
    def node(self):
        import ray

        return ray.get_runtime_context().get_node_id()


@pytest.fixture
def traps(tmp_path):
    return Traps(tmp_path / "traps")


@pytest.fixture
def walks(two_nodes, open_pool, traps):
    """Opens four seeded tasks: on the cluster, which they fill, or else in this process."""

    def open_walks(local=False, **settings):
        where = {"processes": 0} if local else {"backend": "ray"}
        return open_pool(lambda rank: Traveller(rank, traps), 4, seed=0, **where, **settings)

    return open_walks


def policy(states):
    return states.sum(1).astype(int) % 4


def play(pool, steps):
    rollout = pool.rollout(policy, steps)
    stepped = pool.step(policy(rollout.next_states))[:3]
    return rollout.states, rollout.rewards, rollout.dones, rollout.terminal_observations, stepped


def on_second_node(pool, two_nodes):
    return np.array(pool.call("node")) == two_nodes.second.node_id


def test_actors_spread_though_one_node_could_hold_them(two_nodes, walks):
    pool = walks(processes=2, ray_options={"num_cpus": 0.5})
    assert on_second_node(pool, two_nodes).sum() == 2


def test_a_run_is_unbroken_by_a_node_that_is_killed_in_mid_rollout(two_nodes, walks, traps, tmp_path, caplog):
    pool, local = (
        walks(on_failure="resume", log_dir=tmp_path / "ray"),
        walks(True, log_dir=tmp_path / "local"),
    )
    assert_same(pool.reset(), local.reset())
    assert_same(play(pool, 20), play(local, 20))
    expected = play(local, 20)
    doomed = on_second_node(pool, two_nodes).nonzero()[0]
    traps.set(doomed[-1], "step", "pass", "pass", "sleep")
    killer = threading.Thread(target=lambda: wait_until(lambda: not traps.left()) and two_nodes.kill_second())
    killer.start()
    found = play(pool, 20)
    killer.join()
    assert_same(found, expected)
    assert_same(play(pool, 20), play(local, 20))
    assert len(doomed) == 2 and len(set(pool.call("node"))) == 1
    assert "lost with the Ray node" in caplog.text
    results = [load_results(tmp_path / name) for name in ("ray", "local")]
    assert len(results[0].returns) > 10 and sorted(results[0].returns) == sorted(results[1].returns)


def test_a_lost_node_restarts_only_its_own_tasks(two_nodes, walks):
    pool, local = walks(on_failure="restart"), walks(True)
    before = pool.reset()
    local.reset()
    lost = on_second_node(pool, two_nodes)
    two_nodes.kill_second()
    states, _, dones, infos = pool.step([1] * 4)
    assert [info.get("restarted", False) for info in infos] == lost.tolist() and dones[lost].all()
    assert_same(np.array([info["terminal_observation"] for info in infos[lost]]), before[lost])
    assert_same(states[~lost], local.step([1] * 4)[0][~lost])
    assert pool.step([1] * 4)[0][:, RANK].tolist() == [0, 1, 2, 3]


def test_a_lost_node_is_raised_and_reserved_cpus_need_another(two_nodes, walks):
    pool = walks(ray_options={"num_cpus": 1})
    pool.reset()
    lost, node = on_second_node(pool, two_nodes), two_nodes.second.node_id
    two_nodes.kill_second()
    with pytest.raises(WorkerDied, match=f"lost with the Ray node {node}") as caught:
        pool.step([1] * 4)
    assert lost[caught.value.index]
    with pytest.raises(WorkerDied, match=r"cannot be replaced.*too small for 2 actors"):
        pool.reset()
    two_nodes.add_second()
    assert pool.reset()[:, RANK].tolist() == [0, 1, 2, 3]
    assert on_second_node(pool, two_nodes).tolist() == lost.tolist()


def test_a_snapshot_moves_to_the_cluster_and_back(walks, open_pool, traps):
    local, pool = open_pool(lambda rank: Traveller(rank, traps), 4, seed=7, processes=1), walks()
    local.reset()
    play(local, 9)
    pool.load_state_dict(local.state_dict())
    assert_same(play(pool, 9), play(local, 9))
    play(pool, 5)
    local.load_state_dict(pool.state_dict())
    assert_same(play(local, 9), play(pool, 9))


@pytest.mark.parametrize("takes_log_dir", [False, True])
def test_only_the_caller_touches_log_dir(two_nodes, open_pool, tmp_path, takes_log_dir):
    """The nodes here do share a disk, so the actors refuse every file operation under the folder."""
    folder = str(tmp_path / "logs")

    def build(log_dir=None):
        import sys

        from deeprl_tasks import GymTask

        def refuse(event, arguments):
            if event.startswith(("open", "os.")) and arguments and str(arguments[0]).startswith(folder):
                raise PermissionError(f"{folder} is not on this node")

        sys.addaudithook(refuse)
        return GymTask(Walk(0, length=3), log_dir=log_dir)

    pool = open_pool(build if takes_log_dir else lambda: build(), 2, folder, backend="ray")
    pool.reset()
    play(pool, 5)
    assert load_results(folder).lengths.tolist() == [3] * 4
