"""The adapter where RLlib is absent. With RLlib, it is tested in tests/rllib."""

import subprocess
import sys

CODE = """
import sys
sys.modules["ray"] = None
from deeprl_tasks import MultiTask
from deeprl_tasks.adapters import RLlibGameReturns, to_rllib

for use in (RLlibGameReturns, lambda: to_rllib(MultiTask({"pole": "CartPole-v1"}))):
    try:
        use()
    except ImportError as error:
        print(error)
"""


def test_the_names_import_and_their_use_gives_the_install_command():
    result = subprocess.run([sys.executable, "-c", CODE], capture_output=True, text=True, check=True)
    assert result.stdout.count('pip install "ray[rllib]"') == 2
