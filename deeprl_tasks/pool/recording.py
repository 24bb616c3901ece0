"""Videos and episode results of a pool."""


class PoolRecording:
    """The part of ``ParallelizedTask`` that records."""
