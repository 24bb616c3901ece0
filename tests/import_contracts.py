"""The rules of ``make lint`` that neither ruff nor import-linter has. ``pyproject.toml`` turns them on."""

import ast
import graphlib
from pathlib import Path

from importlinter import Contract, ContractCheck, fields, output


def offences(source):
    """The line and the text of each private import from our package, and of each use of ``__module__``."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(attr="__module__") | ast.Constant(value="__module__"):
                yield node.lineno, "depends on __module__, which a rename changes; use isinstance"
            case ast.ImportFrom(module=module, names=names, level=level):
                for name in names:
                    path = f"{module or ''}.{name.name}".split(".")
                    if (level or path[0] == "deeprl_tasks") and any(map(is_private, path)):
                        yield node.lineno, f"imports the private name {'.'.join(path)}"


def is_private(name):
    """A folder's extension is named ``_compiled``, and is imported like any other of its modules."""
    return name.startswith("_") and not name.endswith("__") and name != "_compiled"


class PublicNamesOnly(Contract):
    """Finds ``offences`` in the package, except in the files and folders that are ``exempt``."""

    exempt = fields.SetField(subfield=fields.StringField(), required=False)

    def check(self, graph, verbose):
        found = [
            f"{path}:{line}: {problem}"
            for path in sorted(Path("deeprl_tasks").rglob("*.py"))
            if not any(map(path.is_relative_to, self.exempt or ()))
            for line, problem in offences(path.read_text(encoding="utf-8"))
        ]
        return ContractCheck(kept=not found, metadata={"offences": found})

    def render_broken_contract(self, check):
        for offence in check.metadata["offences"]:
            output.print_error(offence)


def circle_in(graph):
    """Modules of which each imports the next, ending with the first. Empty if there are none."""
    importers = {each: graph.find_modules_that_directly_import(each) for each in sorted(graph.modules)}
    try:
        graphlib.TopologicalSorter(importers).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


class NoCircles(Contract):
    """The graph has every import statement, also those in functions and under ``TYPE_CHECKING``."""

    def check(self, graph, verbose):
        circle = circle_in(graph)
        return ContractCheck(kept=not circle, metadata={"circle": circle})

    def render_broken_contract(self, check):
        output.print_error(" -> ".join(check.metadata["circle"]))
