"""The examples in a reStructuredText page. As a script, it prints those in Python."""

import sys
from pathlib import Path

from docutils import nodes
from docutils.core import publish_doctree


def parse(page):
    """The page's tree, without Sphinx's own directives. Faulty markup is left to Sphinx's build to report."""
    settings = {"report_level": 5, "syntax_highlight": "none"}
    return publish_doctree(page.read_text(encoding="utf-8"), str(page), settings_overrides=settings)


def code_in(page, language):
    blocks = parse(page).findall(nodes.literal_block)
    return "\n\n".join(block.astext() for block in blocks if language in block["classes"])


if __name__ == "__main__":
    print(code_in(Path(sys.argv[1]), "python"))
