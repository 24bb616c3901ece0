import pytest

from tests.import_contracts import offences


@pytest.mark.parametrize(
    ("source", "count"),
    [
        ("type(env).__module__.startswith('gym')", 1),
        ("getattr(kind, '__module__')", 1),
        ("from deeprl_tasks.tasks.base import BaseTask, _discrete_action", 1),
        ("from deeprl_tasks.cli._policy import import_policy", 1),
        ("from . import _agents", 1),
        ("from deeprl_tasks import __version__", 0),
        ("from os import _exit", 0),
    ],
)
def test_what_lint_refuses(source, count):
    assert len(list(offences(source))) == count
