"""Kernels: for each layer of an env whose class is in ``table.py``, a faster step with the same results."""

from deeprl_tasks.kernels.installing import accelerate, has_kernel, missing_kernels, report_missing

__all__ = ["accelerate", "has_kernel", "missing_kernels", "report_missing"]
