"""Runs the manual's examples. ``make docs`` checks its markup and its links."""

import re
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
from docutils import nodes

from deeprl_tasks.cli import main
from tests.documents import code_in, parse
from tests.test_public_api import MODULES

ROOT = Path(__file__).parents[1]
README, DOCS = ROOT / "README.rst", ROOT / "docs"
META_WORLD = DOCS / "metaworld.rst"  # tests/metaworld runs it
PAGES = [README, *sorted(DOCS.rglob("*.rst"))]
WITH_EXAMPLES = [page for page in PAGES if page != META_WORLD and code_in(page, "python")]


def run_python(*arguments, folder):
    result = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def run_examples(page, folder):
    """The page's Python as one script, and then its commands, which may take a policy from that script."""
    (folder / "agent.py").write_text(code_in(page, "python"), encoding="utf-8")
    run_python("agent.py", folder=folder)
    for command in filter(None, code_in(page, "sh").splitlines()):
        program, *arguments = shlex.split(command)
        assert program == "deeprl-tasks"
        run_python("-m", "deeprl_tasks", *arguments, folder=folder)
        if "--plot" in arguments:
            assert (folder / arguments[arguments.index("--plot") + 1]).stat().st_size


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.relative_to(ROOT).as_posix())
@pytest.mark.slow
def test_examples_run(page, tmp_path):
    run_examples(page, tmp_path)


def test_the_reference_shows_every_public_name_and_command():
    text = "".join(page.read_text(encoding="utf-8") for page in (DOCS / "reference").glob("*.rst"))
    shown = set(re.findall(r"^\.\. (?:auto\w+|command-help):: (\S+)", text, re.MULTILINE))
    modules = [import_module(name) for name in MODULES if name not in shown]
    names = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    assert {*names, *main.list_commands(None)} - shown == set()


@pytest.mark.parametrize("name", ["README.rst", "CHANGELOG.rst"])
def test_a_page_outside_the_manual_is_valid_and_its_links_lead_somewhere(name):
    tree = parse(ROOT / name)
    faults = [*tree.parse_messages, *tree.transform_messages]
    assert [fault.astext() for fault in faults if fault["level"] >= 2] == []
    targets = [node.get("refuri", "") for node in tree.findall(nodes.reference)]
    targets += [node["uri"] for node in tree.findall(nodes.image)]
    files = [target.partition("#")[0] for target in targets if ":" not in target]
    assert files and [file for file in files if not (ROOT / file).exists()] == []


def test_sphinx_follows_links_between_files_and_warns_of_broken_ones(tmp_path):
    broken = ["lost.rst", "sub/other.rst#lost-part", "lost.py"]
    links = " ".join(f"`{target} <{target}>`_" for target in ["sub/other.rst#a-part", "agent.py", *broken])
    (tmp_path / "index.rst").write_text(f"Index\n=====\n\n{links}\n\n.. toctree::\n\n   sub/other\n")
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/other.rst").write_text("Other\n=====\n\nA part\n------\n\n`Back <../index.rst>`__\n")
    (tmp_path / "agent.py").touch()

    build = run_python("-m", "sphinx", "-q", "-c", DOCS, ".", "html", folder=tmp_path)

    warnings = [line for line in build.stderr.splitlines() if "WARNING" in line]
    assert len(warnings) == len(broken) and all("lost" in warning for warning in warnings)
    page = (tmp_path / "html" / "index.html").read_text(encoding="utf-8")
    assert '<a class="reference internal" href="sub/other.html#a-part"><span class="std std-ref">' in page
    page = (tmp_path / "html/sub/other.html").read_text(encoding="utf-8")
    assert '<a class="reference internal" href="../index.html"><span class="doc">Back' in page
    assert list(tmp_path.glob("html/_downloads/*/agent.py"))
