"""When numba is loaded, and what becomes of the compiled code."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import deeprl_tasks

SCRIPT = """
import sys
import numpy as np
from deeprl_tasks import make
from deeprl_tasks.tasks.engine import PlainOutputs

task = make("MountainCar-v0")
states = np.array([task.reset(seed=0)])
factory = task.pool_hooks().engine
assert "numba" not in sys.modules
kernel = factory([task], PlainOutputs(states))
assert kernel.restore([0], [None])

from deeprl_tasks.tasks.families.classic import stepper
assert stepper.__file__.startswith(sys.argv[1])
print("cached" if stepper._step_of(kernel._physics).stats.cache_hits else "compiled")
"""


@pytest.fixture
def installed(tmp_path):
    """A copy of the package that has never run."""
    source = Path(deeprl_tasks.__file__).parent
    shutil.copytree(source, tmp_path / "deeprl_tasks", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path


def run(folder):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment.update(HOME=str(folder / "home"), XDG_CACHE_HOME=str(folder / "home"))
    command = [sys.executable, "-c", SCRIPT, str(folder)]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True).strip()


def test_code_is_compiled_once_and_again_when_its_physics_changes(installed):
    assert [run(installed), run(installed)] == ["compiled", "cached"]
    with open(installed / "deeprl_tasks/tasks/families/classic/physics/mountain_car.py", "a") as source:
        source.write("# changed\n")
    assert run(installed) == "compiled"


def test_a_read_only_install_caches_at_home_or_not_at_all(installed):
    # A file where the folder would go stops root too, which permissions do not.
    (installed / "deeprl_tasks/tasks/families/classic/__pycache__").touch()
    (installed / "home").touch()
    assert run(installed) == "compiled"
    (installed / "home").unlink()
    assert [run(installed), run(installed)] == ["compiled", "cached"]
