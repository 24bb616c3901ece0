"""Ctrl-C at any line of a pool's start or close leaks nothing, and elsewhere leaves the pool usable."""

import contextlib
import gc
import os
import random
import signal
import sys
import threading
from pathlib import Path

import psutil
import pytest

import deeprl_tasks
from deeprl_tasks import ParallelizedTask, evaluate
from deeprl_tasks.normalizers import RunningStatsNormalizer, normalize

PACKAGE = str(Path(deeprl_tasks.__file__).parent)


def start_and_close(interrupted_line=None):
    """Sends this process a SIGINT when it first gets to that line. Returns the package's lines that ran."""
    lines, pid = {}, os.getpid()

    def trace(frame, event, argument):
        if os.getpid() != pid or not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        line = frame.f_code.co_filename, frame.f_lineno
        if event == "line" and line not in lines:
            lines[line] = None
            if line == interrupted_line:
                signal.raise_signal(signal.SIGINT)
        return trace

    sys.settrace(trace)
    try:
        pool = ParallelizedTask("FrozenLake-v1", 3, processes=2, start_method="fork")
        pool.close()
    finally:
        sys.settrace(None)
    return list(lines)


def lot(line):
    """Each line draws its own, so that the few lines that depend on timing do not change the sample."""
    file, number = line
    return random.Random(f"{file.removeprefix(PACKAGE)} {number}").random()


def holdings():
    gc.collect()
    return psutil.Process().num_fds(), {child.pid for child in psutil.Process().children()}


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_ctrl_c_during_start_or_close_leaks_nothing():
    """``INTERRUPTED_LINES=10000`` tries every line, and not only a sample."""
    gc.collect()
    gc.freeze()  # which keeps the many collections quick
    start_and_close()
    lines, before, interrupts = start_and_close(), holdings(), 0
    count = min(int(os.environ.get("INTERRUPTED_LINES", 40)), len(lines))
    for line in sorted(lines, key=lot)[:count]:
        try:
            start_and_close(line)
        except KeyboardInterrupt:
            interrupts += 1
        descriptors, children = holdings()
        assert descriptors <= before[0] and children <= before[1], line
    assert interrupts > count * 0.9


def test_ctrl_c_as_a_collector_starts_its_thread_leaves_the_pool_usable(open_pool, monkeypatch):
    def interrupt(thread):
        monkeypatch.undo()
        raise KeyboardInterrupt

    pool = open_pool("FrozenLake-v1", 2, processes=1, start_method="fork")
    pool.reset()
    with pytest.raises(KeyboardInterrupt), pool.collect(lambda states: states * 0, 500, ahead=3) as rollouts:
        monkeypatch.setattr(threading.Thread, "start", interrupt)
        while True:
            next(rollouts)
    pool.reset()
    pool.step([0, 0])
    with pytest.raises(ValueError, match="at most 1000"):
        pool.collect(lambda states: states * 0, 8, ahead=10**9)


@pytest.mark.slow
def test_ctrl_c_as_an_evaluation_begins_or_ends_leaves_the_normaliser_learning(open_pool):
    def evaluate_once(wanted=None):
        """Raises at that call into contextlib or the normalisers' switches. Returns the number of these."""
        calls = 0

        def trace(frame, event, argument):
            nonlocal calls
            is_switch = "read_only" in frame.f_code.co_name or frame.f_code.co_name == "evaluating"
            if is_switch or frame.f_code.co_filename == contextlib.__file__:
                calls += 1
                if calls == wanted:
                    raise KeyboardInterrupt

        sys.settrace(trace)
        try:
            evaluate(pool, lambda states: [0], 1)
        finally:
            sys.settrace(None)
        return calls

    statistics = RunningStatsNormalizer()
    pool = normalize(open_pool("CartPole-v1", 1, seed=0, processes=0), states=statistics)
    pool.reset()
    evaluate_once()
    for call in range(1, evaluate_once() + 1):
        try:
            evaluate_once(call)
        except KeyboardInterrupt:
            assert not (statistics.read_only or pool.inside_evaluate), call
        pool.reset()
