"""Runs tests on a wheel in dist/: the Windows one under Wine, or the aarch64 one under qemu-user.

Further arguments go to pytest, in place of the usual choice of tests.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys

from platforms import PLATFORMS, ROOT, WHEELS, WORK, fetch_packages, fetch_python, run

PYTHON = "3.11"
PACKAGES = ["ale-py", "hypothesis", "imageio", "mujoco", "opencv-python-headless", "pytest", "pytest-timeout"]
TESTS = [
    "tests/pool/test_every_system.py",
    "tests/pool/test_own_generators.py",
    "tests/pool/test_packed.py",
    "tests/pool/reliability/test_resume.py::test_the_step_completes_with_every_change_in_place",
    "tests/pool/snapshots/test_exact.py",
    "tests/kernels/test_classic.py",
    "tests/kernels/test_mujoco.py",
    "tests/kernels/test_wrappers.py",
    "tests/tasks/atari/test_frames.py",
    "tests/tasks/classic/test_engine.py",
]
NEED_TORCH = "torch or log_of_a_resumed_run"
# Box2D has no wheel for Linux on ARM.
CHOICES = {
    "win-amd64": [*TESTS, "tests/kernels/test_box2d.py", "-k", f"not ({NEED_TORCH})"],
    "linux-aarch64": [*TESTS, "-k", f"not ({NEED_TORCH} or Lunar)"],
}


def under_wine(home):
    # pip runs on this system, so it does not see what only Windows needs: colorama and tzdata.
    install("win-amd64", home / "Lib" / "site-packages", "box2d", "pygame-ce", "colorama", "tzdata")
    # numpy needs the real C runtime, which comes with that Python. A crash must not wait for a debugger.
    os.environ.update(
        WINEPREFIX=f"{home}/wine", WINEDEBUG="-all", WINEDLLOVERRIDES="ucrtbase=n,b;winedbg.exe=d"
    )
    if not (home / "wine").exists():
        run("wine", "winecfg", "-v", "win10")
    return ["wine", home / "python.exe"]


def under_qemu(home):
    install("linux-aarch64", home / "lib" / f"python{PYTHON}" / "site-packages", "pygame-ce")
    # Python takes this script for its own program, so the workers that it starts are emulated too.
    script, system = home / "bin" / "emulated", home / "aarch64-conda-linux-gnu" / "sysroot"
    qemu = shlex.join(["qemu-aarch64", "-cpu", "neoverse-n1", "-L", str(system), "-0", str(script)])
    script.write_text(f'#!/bin/sh\nexec {qemu} {shlex.quote(f"{home}/bin/python{PYTHON}")} "$@"\n')
    script.chmod(0o755)
    return [script]


def install(name, folder, *packages):
    platform, short = PLATFORMS[name], PYTHON.replace(".", "")
    wheel = max(WHEELS.glob(f"*-cp{short}-*{name.split('-')[1]}.whl"), key=os.path.getmtime)
    if not (folder / "pytest").exists():
        fetch_packages(
            platform, PYTHON, folder, "-c", ROOT / "tests/constraints.txt", wheel, *PACKAGES, *packages
        )
    fetch_packages(platform, PYTHON, folder, "--no-deps", wheel)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platform", choices=CHOICES)
    options, chosen = parser.parse_known_args()
    home, is_windows = WORK / f"test-{options.platform}", options.platform == "win-amd64"
    fetch_python(
        PLATFORMS[options.platform], PYTHON, home, *["sysroot_linux-aarch64=2.28"] * (not is_windows)
    )
    python = under_wine(home) if is_windows else under_qemu(home)
    # Away from the checkout, so that the package comes from the wheel.
    shutil.rmtree(home / "work", ignore_errors=True)
    shutil.copytree(ROOT / "tests", home / "work" / "tests")
    shutil.copy(ROOT / "pyproject.toml", home / "work")
    os.environ.pop("PYTHONPATH", None)
    chosen = chosen or CHOICES[options.platform]
    command = [*python, "-m", "pytest", "-q", "--timeout=900", "-m", "not (slow or ray)", *chosen]
    # Under Wine, Python can use only pipes and terminals as its standard streams.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=home / "work", **pipes) as pytest:
        while output := pytest.stdout.read1():
            os.write(1, output)
    sys.exit(pytest.returncode)


if __name__ == "__main__":
    main()
