"""``ParallelizedTask`` and all behind it. ``docs/architecture.rst`` follows one step through the package."""
