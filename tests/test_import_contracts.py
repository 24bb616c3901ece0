import grimp
import pytest

from tests.import_contracts import circle_in, offences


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


@pytest.mark.parametrize(
    ("source", "circle"),
    [
        ("import os", set()),
        ("def later():\n    import ring.first", {"ring.first", "ring.second"}),
        ("if TYPE_CHECKING:\n    from ring.first import Name", {"ring.first", "ring.second"}),
    ],
)
def test_a_circle_is_found_however_it_is_hidden(tmp_path, monkeypatch, source, circle):
    (tmp_path / "ring").mkdir()
    for name, text in {"__init__": "", "first": "import ring.second", "second": source}.items():
        (tmp_path / "ring" / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    assert set(circle_in(grimp.build_graph("ring", cache_dir=None))) == circle
