"""Ctrl-C at any line of a pool's start or close leaves no process and no descriptor behind."""

import gc
import os
import random
import signal
import sys
from pathlib import Path

import psutil
import pytest

import deeprl_tasks
from deeprl_tasks import ParallelizedTask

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
    count = min(int(os.environ.get("INTERRUPTED_LINES", 60)), len(lines))
    for line in sorted(lines, key=lot)[:count]:
        try:
            start_and_close(line)
        except KeyboardInterrupt:
            interrupts += 1
        descriptors, children = holdings()
        assert descriptors <= before[0] and children <= before[1], line
    assert interrupts > count * 0.9
