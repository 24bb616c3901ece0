"""What ``run --resume`` keeps of a policy's files, secrets and generators, and what ``check`` refuses."""

import json
from pathlib import Path

import numpy as np
import pytest

from deeprl_tasks import Actor, load_results
from tests import faulty
from tests.cli.commands import invoke

WALK = "tests.faulty:Walk"


def traces(states, weights, trace):
    with open(trace, "a") as file:
        file.write("step\n")
    return np.zeros(len(states), int)


def guarded(token):
    return faulty.Walk()


class GeneratorsByPair:
    def __init__(self):
        self.generators = {("pong", 0): np.random.default_rng(1)}

    def __call__(self, states):
        return self.generators["pong", 0].integers(3, size=len(states))


class Idle(Actor):
    pass


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line, log_dir="logs"):
    return invoke("run", *line.split(), "-n2", "--seed=0", "--processes=0", "--resume", "--log-dir", log_dir)


@pytest.mark.parametrize("folder", ["model", "."])
def test_a_change_in_a_folder_of_weights_is_refused_but_logs_and_output_may_grow(folder):
    weights = Path("model", "layers", "first")
    weights.parent.mkdir(parents=True)
    weights.write_text("1")
    line = f"{WALK} --policy {__name__}:traces --policy-arg weights={folder} --policy-arg trace=out --steps"
    assert [run(f"{line} {steps}", "model/logs").exit_code for steps in (30, 60, 90)] == [0, 0, 0]
    weights.write_text("2")
    result = run(f"{line} 120", "model/logs")
    assert (result.exit_code, "SHA-256" in result.stderr) == ((2, True) if folder == "model" else (0, False))


def test_a_token_is_not_recorded_and_may_change():
    first = run(f"{__name__}:guarded token=sesame --steps 24 --json")
    [record] = Path("logs").glob("run-*.json")
    assert "sesame" not in first.stdout + record.read_text()
    released = json.loads(record.read_text())
    released["settings"]["options"]["token"] = "sesame"
    record.write_text(json.dumps(released))
    assert run(f"{__name__}:guarded token=barley --steps 48").exit_code == 0


def test_a_generator_under_any_key_of_a_dict_is_saved():
    for log_dir, steps in [("extended", 48), ("extended", 240), ("unbroken", 240)]:
        run(f"{WALK} --policy {__name__}:GeneratorsByPair --steps {steps}", log_dir)
    assert load_results("extended").returns.tolist() == load_results("unbroken").returns.tolist()


@pytest.mark.parametrize(
    ("option", "words"), [(f"--policy={__name__}:Idle", "must define act"), ("--timeout=1e12", "below 1e9")]
)
def test_check_refuses_bad_settings_without_a_traceback(option, words):
    result = invoke("check", WALK, option)
    assert result.exit_code == 2 and words in result.stderr


def test_a_task_without_an_env_is_logged_with_no_warning(caplog):
    assert run("tests.test_lone_tasks:two_walks --episodes 2").exit_code == 0
    assert len(load_results("logs")) == 2 and not caplog.text


def test_a_run_waits_for_a_reader_that_keeps_a_file_from_being_replaced(monkeypatch):
    """As one does on Windows."""
    replace, refused = Path.replace, set()

    def refuse_once(draft, path):
        if path.suffix in {".json", ".csv"} - refused:
            refused.add(path.suffix)
            raise PermissionError
        return replace(draft, path)

    monkeypatch.setattr(Path, "replace", refuse_once)
    assert run(f"{WALK} --episodes 2").exit_code == 0
    assert len(refused) == len(load_results("logs")) == 2
