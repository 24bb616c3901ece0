"""The platforms and Pythons that have wheels, and how to fetch a foreign one's Python and packages."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
WORK, WHEELS = ROOT / "build" / "wheels", ROOT / "dist"
#: With a t, it is free-threaded.
PYTHONS = ("3.11", "3.12", "3.13", "3.14", "3.14t")


class Platform(NamedTuple):
    conda: str
    zig: str
    tag: str
    #: The end of an extension's file name. {} stands for the Python, as in 311 or 314t.
    suffix: str


PLATFORMS = {
    "linux-x86_64": Platform(
        "linux-64", "x86_64-linux-gnu.2.28", "manylinux_2_28_x86_64", ".cpython-{}-x86_64-linux-gnu.so"
    ),
    "linux-aarch64": Platform(
        "linux-aarch64",
        "aarch64-linux-gnu.2.28",
        "manylinux_2_28_aarch64",
        ".cpython-{}-aarch64-linux-gnu.so",
    ),
    "macos-arm64": Platform("osx-arm64", "aarch64-macos.11.0", "macosx_11_0_arm64", ".cpython-{}-darwin.so"),
    "macos-x86_64": Platform("osx-64", "x86_64-macos.11.0", "macosx_11_0_x86_64", ".cpython-{}-darwin.so"),
    "win-amd64": Platform("win-64", "x86_64-windows-gnu", "win_amd64", ".cp{}-win_amd64.pyd"),
    # Windows has the same headers on both processors, and conda-forge has few Pythons for this one.
    "win-arm64": Platform("win-64", "aarch64-windows-gnu", "win_arm64", ".cp{}-win_arm64.pyd"),
}


def run(*command, **options):
    """Run a command, and show its output only if it fails."""
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    if done.returncode:
        sys.exit(f"{done.stdout}\nThis failed: {' '.join(map(str, command))}")


def fetch_python(platform, python, folder, *others):
    """Put conda-forge's Python into ``folder``. ``others`` are further packages or options."""
    if not (folder / "conda-meta").exists():
        build = f"*_cp{python.replace('.', '')}" if python >= "3.13" else "*_cpython"
        create = [
            "micromamba",
            "create",
            "-qy",
            "-c",
            "conda-forge",
            "--platform",
            platform.conda,
            "-p",
            folder,
        ]
        systems = {"CONDA_OVERRIDE_GLIBC": "2.28", "CONDA_OVERRIDE_OSX": "11.0", "CONDA_OVERRIDE_WIN": "10"}
        run(*create, f"python={python.rstrip('t')}={build}", *others, env=os.environ | systems)


def fetch_packages(platform, python, folder, *requirements):
    """Unpack that platform's wheels into ``folder``."""
    tags = [platform.tag]
    if "manylinux" in platform.tag:  # pip does not try the older ones by itself
        tags += [
            platform.tag.replace("_2_28", older) for older in ("_2_27", "_2_26", "_2_24", "_2_17", "2014")
        ]
    choice = [*(f"--platform={tag}" for tag in tags), "--python-version", python, "--only-binary=:all:"]
    run(sys.executable, "-m", "pip", "install", "--upgrade", "--target", folder, *choice, *requirements)
