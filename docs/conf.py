"""Sphinx's settings for the manual: ``sphinx-build -E -W docs build/docs``.

The pages link to each other as files, `text <pool.rst#seeds>`__, so that the links also work where a git host
shows the sources. ``link_pages`` turns them into references, and Sphinx warns of any that is broken.
"""

import posixpath
from urllib.parse import urlsplit

import click
from docutils import nodes
from docutils.parsers.rst import Directive
from sphinx import addnodes

import deeprl_tasks.cli

project = "deeprl_tasks"
author = project_copyright = "The deeprl_tasks developers"
release = deeprl_tasks.__version__

extensions = ["sphinx.ext.autodoc"]
highlight_language = "none"
html_theme_options = {"page_width": "1200px", "body_max_width": "none"}

autodoc_default_options = {
    "members": True,
    "undoc-members": True,
    "imported-members": True,
    "show-inheritance": True,
    # Each task's class would repeat these from BaseTask.
    "exclude-members": "reset_info, pool_hooks",
    # A class shows what it inherits, except from these: another entry shows that, or they are not ours.
    "inherited-members": (
        "BaseTask, Recording, Records, Engine, Normalizer, TaskError, "
        "VectorEnv, SyncVectorEnv, OSError, BaseException, int, tuple, object"
    ),
}
autodoc_member_order = "bysource"
# With their aliases expanded, the types would bury the names and the defaults.
autodoc_typehints = "none"
# The manual builds without the optional libraries.
autodoc_mock_imports = ["dm_env", "dm_env_rpc", "google", "grpc", "msgpack", "pettingzoo", "ray"]
autodoc_mock_imports += ["stable_baselines3", "torch"]


class CommandHelp(Directive):
    """``.. command-help:: run`` shows what ``deeprl-tasks run --help`` prints."""

    required_arguments = 1

    def run(self):
        [name] = self.arguments
        program = click.Context(deeprl_tasks.cli.main, info_name="deeprl-tasks", terminal_width=110)
        command = deeprl_tasks.cli.main.get_command(program, name)
        return [nodes.literal_block(text=command.get_help(click.Context(command, program, name)))]


def label_sections(app, page):
    """Give each section the label that a link to it has, such as ``pool.rst#seeds``."""
    labels, name = app.env.domains["std"], app.env.docname
    for section in page.findall(nodes.section):
        anchor = section["ids"][0]
        labels.note_hyperlink_target(f"{name}.rst#{anchor}", name, anchor, section[0].astext())


def link_pages(app, page):
    """Replace each link to a page or a section with a reference, and to any other file with a download."""
    for link in list(page.findall(nodes.reference)):
        target = link.get("refuri", "")
        url = urlsplit(target)
        if url.scheme or not url.path:
            continue
        text = nodes.inline("", "", *link.children)
        path = posixpath.normpath(posixpath.join(posixpath.dirname(app.env.docname), url.path))
        if path.endswith(".rst") and not path.startswith("../"):
            kind, target = ("ref", f"{path}#{url.fragment}") if url.fragment else ("doc", f"/{path[:-4]}")
            reference = addnodes.pending_xref(
                "", text, refdomain="std", reftype=kind, reftarget=target, refexplicit=True, refwarn=True
            )
        else:
            reference = addnodes.download_reference("", "", text, reftarget=url.path)
        reference.source, reference.line = link.parent.source, link.parent.line
        link.replace_self(reference)


def setup(app):
    app.add_directive("command-help", CommandHelp)
    app.connect("doctree-read", label_sections)
    # Before Sphinx collects the downloads, which it does at the default priority of 500.
    app.connect("doctree-read", link_pages, priority=400)
