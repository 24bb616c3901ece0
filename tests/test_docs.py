import subprocess
import sys
from pathlib import Path

import pytest
from docutils import nodes

from tests.documents import parse, python_in

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.rst", *sorted((ROOT / "docs").glob("*.rst"))]


def links_in(page):
    tree = parse(page)
    targets = [node.get("refuri", "") for node in tree.findall(nodes.reference)]
    targets += [node["uri"] for node in tree.findall(nodes.image)]
    return {(page.parent / each.partition("#")[0]).resolve() for each in targets if each and ":" not in each}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert [target for target in links_in(page) if not target.exists()] == []


@pytest.mark.parametrize("page", [page for page in PAGES if python_in(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    script = tmp_path / "page_examples.py"
    script.write_text(python_in(page), encoding="utf-8")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
