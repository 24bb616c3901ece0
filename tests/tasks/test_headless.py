"""Rendering on a machine without a display."""

import os
import subprocess
import sys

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
