"""``ParallelizedTask`` and all behind it. ``docs/architecture.rst`` follows requests through the package."""

from deeprl_tasks.pool import upgrade

upgrade.keep_pickled_names()
