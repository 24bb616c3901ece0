"""Installing Procgen's engine, from wheels made here. ``make test`` installs the makers' own."""

import hashlib
import json
import os
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from deeprl_tasks.cli import main
from deeprl_tasks.tasks.families.procgen import FAMILY, engine, install

PLAY = "import deeprl_tasks; print(deeprl_tasks.make('procgen:maze').reset().shape)"


@pytest.fixture
def real():
    found = install.find_engine()
    assert found, f"Run `{install.COMMAND}` before the tests."
    return found


@pytest.fixture
def cache(real, tmp_path, monkeypatch):
    """An empty cache, and an index that has only what is put in ``tmp_path``."""
    folder = tmp_path / "my cäche"
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    return folder / "deeprl_tasks"


def write_wheel(folder, files):
    path = folder / install.WHEEL
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(
            "procgen-0.10.7.dist-info/METADATA", "Metadata-Version: 2.1\nName: procgen\nVersion: 0.10.7\n"
        )
        wheel.writestr("procgen-0.10.7.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        for name, data in files.items():
            wheel.writestr(f"procgen/{name}", data)
    return path, hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture
def small_wheel(cache, tmp_path, monkeypatch):
    files = {"data/prebuilt/libenv.so": "not a library", "data/assets/a.png": "picture", "env.py": ""}
    path, digest = write_wheel(tmp_path, files)
    monkeypatch.setattr(install, "WHEEL_SHA256", digest)
    return path


def run(*arguments):
    return CliRunner().invoke(main, ["install", *map(str, arguments)])


def python(code, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", code],
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.mark.needs("glib")
@pytest.mark.slow
def test_several_installs_at_once_give_one_engine_that_plays(real, cache, tmp_path):
    files = {
        f"data/assets/{path.relative_to(real.assets)}": path.read_bytes()
        for path in real.assets.rglob("*.png")
    }
    _, digest = write_wheel(tmp_path, {**files, "data/prebuilt/libenv.so": real.library.read_bytes()})
    code = (
        "from deeprl_tasks.cli import main; from deeprl_tasks.tasks.families.procgen import install\n"
        f"install.WHEEL_SHA256 = {digest!r}; main(['install', 'procgen', '--json'])"
    )
    reports = [json.loads(process.communicate()[0]) for process in [python(code) for _ in range(3)]]
    assert sorted(report["unpacked"] for report in reports) == [False, False, True]
    assert all(Path(report["library"]).is_relative_to(cache) for report in reports)
    assert sorted(path.name for path in cache.iterdir()) == ["procgen-0.10.7", "procgen.lock"]
    assert python(PLAY, LC_ALL="C").communicate() == ("(64, 64, 3)\n", "")


def test_an_importable_package_is_used_as_it_is(real, cache, tmp_path, monkeypatch):
    package = tmp_path / "site" / "procgen"
    (package / "data" / "prebuilt").mkdir(parents=True)
    (package / "__init__.py").write_text("import gym3")
    (package / "data" / "assets").symlink_to(real.assets)
    (package / "data" / "prebuilt" / "libenv.so").symlink_to(real.library)
    monkeypatch.syspath_prepend(package.parent)
    assert install.install() == ((package / "data/prebuilt/libenv.so", package / "data/assets"), False)
    assert not cache.exists()


def test_without_an_engine_the_error_gives_the_command(cache):
    assert FAMILY.missing() == "deeprl-tasks install procgen"
    with pytest.raises(ImportError, match="deeprl-tasks install procgen"):
        engine.load.__wrapped__()


def test_a_library_that_does_not_load_names_glib(small_wheel):
    install.install(small_wheel)
    assert FAMILY.missing() is None
    with pytest.raises(ImportError, match="glib"):
        engine.load.__wrapped__()


def test_a_damaged_engine_counts_as_missing_and_is_replaced(small_wheel, cache):
    found, _ = install.install(small_wheel)
    (found.assets / "a.png").write_text("")
    (cache / ".procgen-draft-of-a-killed-install").mkdir()
    assert install.find_engine() is None
    assert install.install(small_wheel) == (found, True)
    assert (found.assets / "a.png").read_text() == "picture"
    assert sorted(path.name for path in cache.iterdir()) == ["procgen-0.10.7", "procgen.lock"]


def test_an_interrupted_install_leaves_nothing(small_wheel, cache, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "write_text", interrupt)
    with pytest.raises(KeyboardInterrupt):
        install.install(small_wheel)
    assert [path.name for path in cache.iterdir()] == ["procgen.lock"]


@pytest.mark.parametrize("given", [True, False])
def test_another_wheel_is_refused_whether_given_or_downloaded(cache, tmp_path, given):
    wheel, digest = write_wheel(tmp_path, {"data/prebuilt/libenv.so": "something else"})
    result = run("procgen", *(["--wheel", wheel] if given else []))
    assert result.exit_code == 1
    assert digest in result.stderr and install.WHEEL_SHA256 in result.stderr
    assert not list(cache.rglob("libenv.so"))


def test_an_index_without_the_wheel_suggests_a_file(cache):
    result = run("procgen")
    assert result.exit_code == 1 and "--wheel FILE" in result.stderr


def test_a_cache_that_cannot_be_written_is_explained(small_wheel, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(small_wheel))
    result = run("procgen", "--wheel", small_wheel)
    assert result.exit_code == 1 and "XDG_CACHE_HOME" in result.stderr


@pytest.mark.parametrize("arguments", [[], ["atari"], ["procgen", "--wheel", "absent.whl"]])
def test_wrong_usage_is_status_2(arguments):
    assert run(*arguments).exit_code == 2


@pytest.mark.parametrize(
    ("system", "machine", "tag"),
    [("win32", "AMD64", "win_amd64"), ("darwin", "x86_64", "macosx_10_9_x86_64"), ("linux", "aarch64", None)],
)
def test_each_system_asks_for_its_own_wheel(cache, monkeypatch, system, machine, tag):
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(install.platform, "machine", lambda: machine)
    there = runpy.run_path(install.__file__)
    if tag:
        assert there["WHEEL"] == f"procgen-0.10.7-cp310-cp310-{tag}.whl" and len(there["WHEEL_SHA256"]) == 64
    else:
        with pytest.raises(OSError, match="from source"):
            there["install"]()
