import subprocess
import sys

from deeprl_tasks.common import extras
from deeprl_tasks.tasks.registry import families
from tests.cli.commands import invoke, reported


def listed(*arguments):
    return {entry["family"]: entry for entry in reported("list", *arguments)["families"]}


def test_every_name_is_shown_whole_and_belongs_to_one_family():
    words = invoke("list").stdout.split()
    entries = listed()
    assert {"Atari", "Box2D", "MuJoCo", "Procgen", "Roboschool", "Unity", "BeoGym"} <= entries.keys()
    for title, entry in entries.items():
        for name in entry["names"]:
            assert name in words
            assert [family.title for family in families() if family.claims(name)] == [title]


def test_says_how_to_get_what_is_missing(monkeypatch):
    assert listed()["Atari"]["missing"] is None
    monkeypatch.setattr(extras, "find_spec", lambda module: module not in ("ale_py", "docker"))
    entries = listed()
    assert entries["Atari"]["missing"] == "pip install ale-py"
    assert "Pong" in entries["Atari"]["names"]
    assert "docker" in entries["Unity"]["missing"]
    assert entries["Remote"]["missing"] is None
    assert "Atari (missing: pip install ale-py)" in invoke("list").stdout


def test_text_chooses_families_and_names():
    assert {title: entry["names"] for title, entry in listed("COINRUN").items()} == {
        "Procgen": ["procgen:coinrun"]
    }
    assert listed("atari") == {"Atari": listed()["Atari"]}
    assert reported("list", "no such thing", status=1)["families"] == []


def test_says_which_step_path_is_in_use(monkeypatch):
    for setting, path, words in (
        ("1", "compiled", "the compiled step"),
        ("0", "python", "the plain Python step"),
    ):
        monkeypatch.setenv("DEEPRL_TASKS_COMPILED", setting)
        assert reported("list")["step_path"] == path
        assert words in invoke("list").stdout


def test_loads_no_simulator():
    code = "import sys, deeprl_tasks.cli as cli; cli.main(['list'], standalone_mode=False)"
    code += "; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1].split()
    assert not {"ale_py", "Box2D", "mujoco", "pybullet", "grpc", "torch"}.intersection(loaded)
