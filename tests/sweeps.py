"""Leaves a part of each costly sweep to ``make test``, and marks its other cases as slow."""

from collections import defaultdict

import pytest


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    sweeps = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sweep") and not any(map(item.get_closest_marker, ("slow", "ray"))):
            sweeps[item.parent, item.originalname].append(item)
    for cases in sweeps.values():
        quick = _covering(cases)[: cases[0].get_closest_marker("sweep").kwargs.get("at_most")]
        for case in cases:
            if case not in quick:
                case.add_marker(pytest.mark.slow)


def _covering(cases):
    """A few of the cases, in which each argument still takes each of its values."""
    unseen = {case: {(name, id(value)) for name, value in case.callspec.params.items()} for case in cases}
    chosen = []
    while any(unseen.values()):
        chosen.append(best := max(cases, key=lambda case: len(unseen[case])))
        unseen = {case: values - unseen[best] for case, values in unseen.items()}
    return chosen
