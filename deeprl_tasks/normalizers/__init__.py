"""Normalisers for states, goals and rewards, and ``normalize``, which puts them on a task or a pool."""

from deeprl_tasks.normalizers.attach import normalize
from deeprl_tasks.normalizers.base import Normalizer
from deeprl_tasks.normalizers.bounded import EqualWidthBinner, MinMaxNormalizer
from deeprl_tasks.normalizers.returns import ReturnNormalizer
from deeprl_tasks.normalizers.running import RunningStatsNormalizer
from deeprl_tasks.normalizers.scaling import ImageNormalizer, RescaleNormalizer, SignNormalizer
from deeprl_tasks.normalizers.shapes import ExpandDims, Reshape

__all__ = [
    "EqualWidthBinner",
    "ExpandDims",
    "ImageNormalizer",
    "MinMaxNormalizer",
    "Normalizer",
    "RescaleNormalizer",
    "Reshape",
    "ReturnNormalizer",
    "RunningStatsNormalizer",
    "SignNormalizer",
    "normalize",
]
