"""The verdict of an engine's trial against the installed env. A process tries each engine once."""

from collections.abc import Callable

from deeprl_tasks.common.notices import notice

#: What a trial reports when its two plays differ.
DIFFERENT_RESULTS = "the installed Gymnasium computes something else"

_faults: dict[object, str | None] = {}


def passes_trial(name: str, key: object, find_fault: Callable[[], str | None]) -> bool:
    """Whether the env called ``name`` may use its engine. If not, the user gets a notice.

    ``find_fault`` gives the reason why not, or None. It is called once for each ``key``.
    """
    if key not in _faults:
        try:
            _faults[key] = find_fault()
        except Exception as error:  # another version of a library can fail in any way
            _faults[key] = f"it failed with {type(error).__name__}: {error}"
    if (fault := _faults[key]) is not None:
        notice(f"{name} runs without its kernel, more slowly but with the same results, because {fault}.")
    return fault is None
