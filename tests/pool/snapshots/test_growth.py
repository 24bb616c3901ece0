"""Long runs: records go to disk, memory and descriptors stay flat, and a Ctrl-C spoils no record."""

import os
import signal
import sys
import tracemalloc

import numpy as np
import psutil
import pytest

from deeprl_tasks.pool.caller import history, spill
from tests.pool.reliability import faulty
from tests.pool.snapshots.envs import Walk
from tests.pool.snapshots.runs import play
from tests.pool.snapshots.test_exact import inline


def test_an_episode_on_disk_comes_back_and_its_room_is_used_again(monkeypatch):
    monkeypatch.setattr(spill, "MEMORY_BYTES", 1000)
    with inline(lambda: Walk(0.0), seed=0) as pool, inline(lambda: Walk(0.0)) as other:
        sizes = []
        for _ in range(4):
            pool.reset()
            for _ in range(3):
                play(pool, 200)
                pool.step(np.ones((1, 2)), ids=[1])
                pool.call_lasting("add_drift", 0.5)
            file = pool._scheduler.dispatcher.history.spill.file
            sizes.append(os.fstat(file.fileno()).st_size)
        other.load_state_dict(pool.state_dict())
        assert play(other, 20) == play(pool, 20)
        assert 0 < sizes[-1] <= 2 * sizes[0]
    assert file.closed


class SelfPlay(Walk):
    updates = 0

    def store(self, weights):
        self.weights, self.updates = weights, self.updates + 1

    def hide(self, weights):
        os.environ["WEIGHTS"] = str(weights[0])


@pytest.mark.parametrize(
    ("how", "method"), [("call", "store"), ("call_lasting", "store"), ("call_lasting", "hide")]
)
def test_the_arguments_of_calls_do_not_pile_up(monkeypatch, how, method):
    monkeypatch.setenv("WEIGHTS", "")
    with inline(SelfPlay, 1, seed=0) as pool:
        tracemalloc.start()
        for update in range(150):
            getattr(pool, how)(method, np.full(25_000, float(update)))
            pool.reset()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert held < 10 * 2**20
        os.environ["WEIGHTS"] = ""
        (saved,) = pool.capture()
        pool.apply(lambda task: setattr(task.env, "drift", 1.0))
        pool.restore(saved)
        if method == "store":
            assert len(saved) < 2**20
            assert pool.get_attr("updates") == [150] and pool.get_attr("weights")[0][0] == 149
        else:
            assert os.environ["WEIGHTS"] == "149.0"


def test_clones_leave_no_memory_and_no_descriptor_behind(open_pool):
    levels, table = [os.urandom(1024) for _ in range(1024)], np.ones(2**15)

    class Maze(Walk):
        def step(self, action):
            self.drift = levels[0][0] + table[0]
            return super().step(action)

    pool = open_pool(Maze, 2, seed=0, processes=1)
    pool.reset()
    worker, sizes = psutil.Process(pool.pids[0]), []
    for _ in range(2):
        for _ in range(60):
            pool.clone(0, [1])
        sizes.append(
            (
                worker.memory_info().rss >> 20,
                len(worker.open_files()) if os.name == "nt" else worker.num_fds(),
            )
        )
    assert sizes[1][0] - sizes[0][0] < 25 and sizes[1][1] - sizes[0][1] < 12


def test_a_ctrl_c_at_any_line_of_the_history_spoils_no_later_snapshot():
    def interrupted(pool, wanted):
        """Returns the lines that ran."""
        lines = set()

        def trace(frame, event, argument):
            if frame.f_code.co_filename not in (history.__file__, spill.__file__):
                return None
            lines.add(line := (frame.f_code.co_filename, frame.f_lineno))
            if line == wanted and event == "line":
                sys.settrace(None)
                signal.raise_signal(signal.SIGINT)
            return trace

        pool.step([0, 1])
        pool._scheduler.dispatcher.history.due.add(range(2))
        sys.settrace(trace)
        try:
            pool.step([1, 0])
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        return lines

    with inline(lambda rank: faulty.Walk(rank, length=3), seed=0) as pool:
        pool.reset()
        play(pool, 4)
        for line in sorted(interrupted(pool, None)):
            play(pool, 4)
            interrupted(pool, line)
            pool.reset()
            play(pool, 4)
            states = pool.latest_states()
            np.testing.assert_array_equal(pool.load_state_dict(pool.state_dict()), states)
