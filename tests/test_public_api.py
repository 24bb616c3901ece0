"""``public_api.txt`` is what programs may rely on. It may only grow.

After adding to the public names, write it again with ``python -m tests.test_public_api``.
"""

import inspect
import subprocess
import sys
from importlib import import_module
from pathlib import Path

LISTING = Path(__file__).with_name("public_api.txt")
MODULES = ("deeprl_tasks", "deeprl_tasks.adapters", "deeprl_tasks.normalizers", "deeprl_tasks.testing")


def signature_of(function):
    """Without annotations, whose text differs between versions of Python and numpy."""
    parameters = []
    for each in inspect.signature(function).parameters.values():
        opaque = " at 0x" in repr(each.default)
        parameters.append(each.replace(annotation=each.empty, default=... if opaque else each.default))
    return str(inspect.Signature(parameters))


def members_of(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("deeprl_tasks")]
    public = [base for base in ours[1:] if base.__name__ in import_module("deeprl_tasks").__all__]
    yield f"{name}({', '.join(base.__name__ for base in public[:1])})"
    inherited = public[0].__mro__ if public else ()
    members = {
        key: value for base in reversed(ours) if base not in inherited for key, value in vars(base).items()
    }
    members |= dict.fromkeys(inspect.get_annotations(kind).keys() - members.keys())
    for key, value in sorted(members.items()):
        if kind.__name__ == "ProcessWrapper" and not key.isupper():
            continue  # only its commands' numbers are public
        if key == "__init__" or not key.startswith("_"):
            yield f"{name}.{key}{signature_of(value) if inspect.isfunction(value) else ''}"


def listing():
    for module in map(import_module, MODULES):
        for key in sorted(module.__all__):
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            if inspect.isclass(value):
                yield from members_of(name, value)
            else:
                yield f"{name}{signature_of(value) if callable(value) else ''}"


def test_the_public_names_and_signatures_are_those_listed():
    assert list(listing()) == LISTING.read_text().splitlines()


def test_importing_the_public_classes_loads_no_heavy_library():
    heavy = "ale_py Box2D mujoco pybullet pygame torch grpc ray pandas matplotlib av docker"
    script = f"""
import sys
from deeprl_tasks import *
import deeprl_tasks.adapters, deeprl_tasks.normalizers, deeprl_tasks.testing
print(*sorted(set({heavy.split()}) & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


if __name__ == "__main__":
    LISTING.write_text("\n".join(listing()) + "\n")
