"""Runs the manual's examples. ``make docs`` checks its markup and its links."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from docutils import nodes

from tests.documents import code_in, parse

ROOT = Path(__file__).parents[1]
README, TUTORIAL = ROOT / "README.rst", ROOT / "docs" / "tutorial.rst"
META_WORLD = ROOT / "docs" / "metaworld.rst"  # tests/metaworld runs it
PAGES = [README, *sorted((ROOT / "docs").glob("*.rst"))]
WITH_EXAMPLES = [page for page in PAGES if page not in (TUTORIAL, META_WORLD) and code_in(page, "python")]


def run_python(*arguments, folder):
    result = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def run_examples(page, folder):
    (folder / "page_examples.py").write_text(code_in(page, "python"), encoding="utf-8")
    run_python("page_examples.py", folder=folder)


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
@pytest.mark.slow
def test_examples_run(page, tmp_path):
    run_examples(page, tmp_path)


@pytest.mark.slow
def test_the_tutorial_trains_an_agent_and_draws_its_curve(tmp_path):
    run_examples(TUTORIAL, tmp_path)  # the page itself asserts the agent's score
    program, *arguments = shlex.split(code_in(TUTORIAL, "sh"))
    assert program == "deeprl-tasks"
    report = run_python("-m", "deeprl_tasks", *arguments, folder=tmp_path)
    assert all(f"seed{seed}" in report.stdout for seed in range(3))
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_the_readme_is_valid_and_its_links_lead_somewhere():
    tree = parse(README)
    faults = [*tree.parse_messages, *tree.transform_messages]
    assert [fault.astext() for fault in faults if fault["level"] >= 2] == []
    targets = [node.get("refuri", "") for node in tree.findall(nodes.reference)]
    targets += [node["uri"] for node in tree.findall(nodes.image)]
    files = [target.partition("#")[0] for target in targets if ":" not in target]
    assert files and [file for file in files if not (ROOT / file).exists()] == []


def test_sphinx_follows_links_between_files_and_warns_of_broken_ones(tmp_path):
    broken = ["lost.rst", "other.rst#lost-part", "lost.py"]
    links = " ".join(f"`{target} <{target}>`_" for target in ["other.rst#a-part", "agent.py", *broken])
    (tmp_path / "index.rst").write_text(f"Index\n=====\n\n{links}\n\n.. toctree::\n   :hidden:\n\n   other\n")
    (tmp_path / "other.rst").write_text("Other\n=====\n\nA part\n------\n")
    (tmp_path / "agent.py").touch()

    build = run_python("-m", "sphinx", "-q", "-c", ROOT / "docs", ".", "html", folder=tmp_path)

    warnings = [line for line in build.stderr.splitlines() if "WARNING" in line]
    assert len(warnings) == len(broken) and all("lost" in warning for warning in warnings)
    page = (tmp_path / "html" / "index.html").read_text(encoding="utf-8")
    assert '<a class="reference internal" href="other.html#a-part"><span class="std std-ref">' in page
    assert list(tmp_path.glob("html/_downloads/*/agent.py"))
