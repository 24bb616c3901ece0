import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from deeprl_tasks import __version__
from deeprl_tasks.cli import main
from tests.cli.commands import invoke, script_report, start_script

COMMANDS = ["run", "bench", "check", "report", "list", "serve", "install"]


def test_help_lists_every_command_with_a_whole_sentence():
    lines = invoke("-h").stdout.partition("Commands:\n")[2].splitlines()
    assert [line.split()[0] for line in lines] == COMMANDS
    assert not any(line.endswith("...") for line in lines)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_takes_json(command):
    assert "--json" in invoke(command, "--help").stdout


def test_an_unknown_command_is_wrong_usage():
    assert invoke("options").exit_code == 2


def test_python_dash_m():
    assert __version__ in subprocess.check_output(
        [sys.executable, "-m", "deeprl_tasks", "--version"], text=True
    )


def test_a_closed_pipe_ends_a_command_quietly(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    with start_script(tmp_path, "list", stdout=writing) as process:
        os.close(writing)
        assert process.stderr.read() == ""


def test_bench_finds_a_task_in_the_working_directory(tmp_path):
    arguments = ("-n", 1, "--against", "none", "--rounds", 1, "--window", 0.01)
    assert script_report(tmp_path, "bench", "mine:Maze", *arguments)["contenders"]["pool"]["processes"] == 1


def test_a_name_that_the_encoding_of_stdout_lacks_is_escaped(tmp_path):
    arguments = ["run", "CartPole-v1", "--steps", "8", "--processes", "0", "--log-dir", str(tmp_path / "学")]
    result = CliRunner("cp1252").invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0 and r"\u5b66" in result.stdout
