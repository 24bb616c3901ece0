"""Videos and episode results of one task."""


class Recording:
    """The part of ``BaseTask`` that records."""
