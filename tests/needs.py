"""Skips the tests that need something which this system lacks. With ``--no-skips``, they fail instead."""

import shutil
import subprocess
from ctypes.util import find_library
from functools import cache
from pathlib import Path

import pytest


def _has_user_namespaces():
    command = ["unshare", "--map-root-user", "--mount", "mount", "-t", "tmpfs", "tmpfs", "/dev/shm"]
    return shutil.which("unshare") and subprocess.run(command, capture_output=True).returncode == 0


#: What ``pytest.mark.needs`` can name, and how to look for each.
NEEDS = {
    "glib": lambda: find_library("glib-2.0"),
    "Qt": lambda: find_library("Qt5Gui"),
    "OSMesa or EGL": lambda: find_library("OSMesa") or find_library("EGL"),
    "openssl": lambda: shutil.which("openssl"),
    "user namespaces": _has_user_namespaces,
}


@cache
def _lacks(need):
    return not NEEDS[need]()


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Fail each test that would be skipped.")
    parser.addoption("--list-skips", metavar="FILE", help="Write the skipped tests' ids, for `pytest @FILE`.")


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        if _lacks(*marker.args):
            pytest.skip(f"this system lacks {marker.args[0]}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    # Procgen is one of the cases of many tests, so its own error marks them.
    if report.failed and "It needs glib" in report.longreprtext and _lacks("glib"):
        report.outcome, report.longrepr = "skipped", ("Procgen", None, "this system lacks glib")
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"No test may be skipped. {report.longrepr[-1]}"
    return report


def pytest_terminal_summary(terminalreporter, config):
    if name := config.getoption("--list-skips"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        skipped = terminalreporter.stats.get("skipped", [])
        Path(name).write_text("".join(f"{report.nodeid}\n" for report in skipped), encoding="utf-8")
