"""Rendering on a machine without a display."""

import os
import subprocess
import sys
from ctypes.util import find_library

import gymnasium
import pytest

from deeprl_tasks import ParallelizedTask

SCRIPT = """
import os
from deeprl_tasks import make

task = make("CartPole-v1")
task.reset()
print(task.render().shape, "SDL_VIDEODRIVER" in os.environ)
"""


def test_a_frame_comes_without_an_error_message_and_leaves_the_environment_alone():
    display = ("DISPLAY", "WAYLAND_DISPLAY", "XDG_RUNTIME_DIR", "SDL_VIDEODRIVER")
    env = {name: value for name, value in os.environ.items() if name not in display}
    run = subprocess.run([sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True, check=True)
    assert run.stdout.splitlines()[-1] == "(400, 600, 3) False"
    assert "XDG_RUNTIME_DIR" not in run.stderr


WITHOUT = """
import ctypes, ctypes.util

load, find = ctypes.CDLL.__init__, ctypes.util.find_library

def load_if_there(library, name, *args, **kwargs):
    load(library, "absent" if any(each in str(name) for each in {0}) else name, *args, **kwargs)

ctypes.CDLL.__init__ = load_if_there
ctypes.util.find_library = lambda name: None if name in {0} else find(name)
"""
NEIGHBOURS = """
import gc, os
import gymnasium
from dm_control import suite
from deeprl_tasks import make

def start(name):
    env = gymnasium.make(name, render_mode="rgb_array", width=48, height=48)
    env = gymnasium.wrappers.AddRenderObservation(env)
    return env, lambda: env.reset(seed=0)[0]

physics = suite.load("cartpole", "balance").physics  # imported before the library could act
make("CartPole-v1")
(_, hopper), cartpole = start("Hopper-v5"), lambda: physics.render(48, 48)
first = hopper(), cartpole()
env, pendulum = start("InvertedPendulum-v5")
pendulum()
assert (cartpole() == first[1]).all() and (hopper() == first[0]).all()
env.close()
del env, pendulum
gc.collect()
assert (hopper() == first[0]).all() and (cartpole() == first[1]).all()
print(min(frame.std() for frame in first) > 10, "MUJOCO_GL" in os.environ, os.environ["PYOPENGL_PLATFORM"])
"""
REFUSALS = """
from deeprl_tasks import make

for name in ("Hopper-v5", "shimmy:dm_control/cartpole-balance-v0"):
    with make(name) as task:
        task.reset()
        task.step(task.sample_action())
        try:
            task.render()
        except ImportError as error:
            print(error)
"""


@pytest.fixture
def no_display(monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM"):
        monkeypatch.delenv(name, raising=False)


def output_without(libraries, script):
    run = subprocess.run(
        [sys.executable, "-c", WITHOUT.format(libraries) + script], capture_output=True, text=True
    )
    assert run.returncode == 0 and "Traceback" not in run.stderr, run.stderr
    return run.stdout


@pytest.mark.needs("OSMesa or EGL")
@pytest.mark.slow
def test_mujoco_and_dm_control_draw_side_by_side_on_each_library_that_is_there(no_display):
    pytest.importorskip("dm_control")
    for library, other in (("EGL", "OSMesa"), ("OSMesa", "EGL")):
        if find_library(library):
            assert output_without([other], NEIGHBOURS).split() == ["True", "False", library.lower()]


def test_without_either_library_tasks_play_and_the_error_names_the_package(no_display):
    pytest.importorskip("dm_control")
    assert output_without(["EGL", "OSMesa"], REFUSALS).count("apt-get install libosmesa6") == 2


def seen_in_pixels():
    env = gymnasium.make("Hopper-v5", render_mode="rgb_array", width=32, height=32, camera_name="track")
    return gymnasium.wrappers.AddRenderObservation(env)


@pytest.mark.needs("OSMesa or EGL")
def test_workers_draw_from_the_constructor_on(no_display):
    with ParallelizedTask(seen_in_pixels, 3, processes=2) as tasks:
        frames = tasks.reset(seed=[5, 5, 5])
    assert frames[0].std() > 5 and (frames == frames[0]).all()


TWO_MODELS = """
import gymnasium
from deeprl_tasks import make

make("CartPole-v1")
hopper, ant = (gymnasium.make(name, render_mode="rgb_array", width=48) for name in ("Hopper-v5", "Ant-v5"))
hopper.reset(), ant.reset()
first = hopper.render()
ant.render()
print((hopper.render() == first).all())
hopper.close(), ant.close()
"""


@pytest.mark.needs("OSMesa or EGL")
def test_neighbours_keep_their_frames_with_a_display_too(no_display, monkeypatch, tmp_path):
    monkeypatch.setenv("WAYLAND_DISPLAY", str(tmp_path / "unused"))
    monkeypatch.setenv("MUJOCO_GL", "osmesa" if find_library("OSMesa") else "egl")
    assert output_without([], TWO_MODELS).split() == ["True"]
