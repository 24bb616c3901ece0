"""Running commands in this process, or as the installed script in a folder of the user's."""

import json
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from deeprl_tasks.cli import main

#: Unlike ``python -m``, the script does not get the working directory on its path from Python.
SCRIPT = str(Path(sys.executable).with_name("deeprl-tasks"))

USERS_MODULE = """
import os, time
import gymnasium, numpy as np

print("importing")

class Maze(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, size=3, hangs_after=None):
        os.write(1, b"building\\n")
        self.size, self.hangs_after, self.steps = size, hangs_after, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if self.steps == self.hangs_after:
            open("hanging", "w").close()
            time.sleep(1000)
        self.t, self.steps = self.t + 1, self.steps + 1
        return np.zeros(1, np.float32), float(action), self.t == self.size, False, {}

gymnasium.register("MyMaze-v0", Maze)

def act(states):
    print("acting")
    return np.ones(len(states), int)
"""


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def reported(*arguments, status=0):
    """The JSON of a command that ends with this status."""
    result = invoke(*arguments, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def start_script(folder, *arguments, **popen):
    """The script's process, in a folder that has ``USERS_MODULE`` as mine.py."""
    (folder / "mine.py").write_text(USERS_MODULE)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([SCRIPT, *map(str, arguments)], cwd=folder, **pipes | popen)


def script_report(folder, *arguments):
    with start_script(folder, *arguments, "--json") as process:
        stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    return json.loads(stdout)
