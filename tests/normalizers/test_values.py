"""The normalisers by themselves."""

import io

import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose

from deeprl_tasks.normalizers import (
    EqualWidthBinner,
    ExpandDims,
    ImageNormalizer,
    MinMaxNormalizer,
    RescaleNormalizer,
    Reshape,
    RunningStatsNormalizer,
    SignNormalizer,
)

INF = np.inf


@pytest.mark.parametrize(
    ("normalizer", "values", "expected"),
    [
        (RescaleNormalizer(0.5), [2, -3], [1, -1.5]),
        (RescaleNormalizer(2), np.uint8([200]), [400]),
        (ImageNormalizer(), np.uint8([0, 51, 255]), [0, 0.2, 1]),
        (SignNormalizer(), [-7.5, 0, 0.01], [-1, 0, 1]),
        (SignNormalizer(), -3, -1),
        (MinMaxNormalizer([0, -2], [10, 2]), [[5, -2], [10, 1]], [[0.5, 0], [1, 0.75]]),
        (MinMaxNormalizer(spaces.Box(10, 210, (2,), np.uint8)), np.uint8([0, 110]), [0, 0.5]),
        (MinMaxNormalizer(0, 1), [-5, 5, INF, np.nan], [0, 1, 1, np.nan]),
        (MinMaxNormalizer(3, 3), [2, 3, 4], [0, 0, 0]),
        (MinMaxNormalizer([-INF, 1, np.finfo(np.float32).min], [INF, INF, 0]), [-9, 9, -9], [-9, 9, -9]),
        (EqualWidthBinner(4, 0, 8), [-1, 0, 1.9, 2, 7.9, 8, 1e308, INF], [0, 0, 0, 1, 3, 3, 3, 3]),
        (EqualWidthBinner([2, 10], 0, 1), [[0.55, 0.55]], [[1, 5]]),
        (EqualWidthBinner(49, 0, 49), np.arange(49), np.arange(49)),
        (EqualWidthBinner(4, 3, 3), [2, 3, 4], [0, 0, 0]),
        (EqualWidthBinner(4, -INF, INF), [-INF, -2, -0.5, 0.5, 2, INF], [0, 0, 1, 2, 3, 3]),
        (EqualWidthBinner(4, 10, INF), [0, 10.5, 11.5, 99], [0, 1, 2, 3]),
        (EqualWidthBinner(4, -INF, 10), [-99, 8.5, 9.5, 20], [0, 1, 2, 3]),
        (Reshape((2, -1)), [1, 2, 3, 4], [[1, 2], [3, 4]]),
        (Reshape(-1), [[1], [2]], [1, 2]),
        (ExpandDims(-1), [1, 2], [[1], [2]]),
    ],
)
def test_results(normalizer, values, expected):
    with np.errstate(all="raise", under="ignore"):
        result = normalizer(values)
    assert np.shape(result) == np.shape(expected)
    assert_allclose(result, expected, rtol=1e-6)
    normalizer.set_read_only()
    normalizer.load_state_dict(normalizer.state_dict())
    assert_allclose(normalizer(values), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "build", [ImageNormalizer, SignNormalizer, RunningStatsNormalizer, lambda: MinMaxNormalizer(0, 9)]
)
@pytest.mark.parametrize(("given", "expected"), [("uint8", "float32"), ("float32",) * 2, ("float64",) * 2])
def test_precision_is_kept_and_the_input_left_alone(build, given, expected):
    values = np.array([[3, 5]], given)
    assert build()(values).dtype == expected and values.tolist() == [[3, 5]]


def test_running_statistics_are_those_of_all_values_so_far():
    values = np.random.default_rng(0).normal([1e6, 0], [1, 1e-3], (60, 2))
    normalizer = RunningStatsNormalizer()
    for start, stop in [(0, 1), (1, 20), (20, 20), (20, 60)]:
        seen = values[:stop]
        expected = (values[start:stop] - seen.mean(0)) / np.sqrt(seen.var(0) + 1e-6)
        assert_allclose(normalizer(values[start:stop]), expected, atol=1e-8)


def test_running_statistics_take_single_values_and_more_axes():
    normalizer = RunningStatsNormalizer(shape=2)
    assert normalizer([1, 10]).tolist() == [0, 0]
    assert_allclose(normalizer([[[3, 30]]]), [[[1, 1]]], rtol=1e-5)
    rewards = RunningStatsNormalizer(clip=0.5)
    assert [rewards(1.0), rewards(3.0)] == [0, 0.5]


def test_read_only_statistics_and_values_that_are_not_finite_teach_nothing():
    normalizer = RunningStatsNormalizer(read_only=True)
    assert_allclose(normalizer([5.0]), [5], rtol=1e-5)
    normalizer.unset_read_only()
    assert_allclose(normalizer([0, np.nan, 2, INF]), [-1, np.nan, 1, INF], rtol=1e-5)
    normalizer.set_read_only()
    assert_allclose(normalizer([11]), [10], rtol=1e-5)
    assert normalizer.state_dict() == {"": {"count": 2, "mean": 1.0, "variance": 1.0}}


def test_statistics_go_through_a_torch_checkpoint():
    generator = np.random.default_rng(0)
    first, second, file = RunningStatsNormalizer(), RunningStatsNormalizer(), io.BytesIO()
    first(generator.random((9, 2, 3)))
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    values = generator.random((4, 2, 3))
    assert first(values).tolist() == second(values).tolist()


SCALAR_STATISTICS = {"": {"count": 1, "mean": 0.0, "variance": 0.0}}


@pytest.mark.parametrize(
    ("error", "words", "misuse"),
    [
        (TypeError, "coef", lambda: RescaleNormalizer("2")),
        (ValueError, "finite", lambda: RescaleNormalizer(INF)),
        (TypeError, "numbers", lambda: SignNormalizer()({"a": 1})),
        (ValueError, "at most high", lambda: MinMaxNormalizer(2, 1)),
        (ValueError, "low and high", lambda: MinMaxNormalizer()([1])),
        (ValueError, "does not fit", lambda: MinMaxNormalizer([0, 0], 1)([[1], [1]])),
        (ValueError, "at least 1", lambda: EqualWidthBinner(0)),
        (TypeError, "integer", lambda: EqualWidthBinner(2.5)),
        (ValueError, "does not fit", lambda: EqualWidthBinner([2, 2], 0, 1)([1, 1, 1])),
        (ValueError, "NaN", lambda: EqualWidthBinner(2, 0, 1)([np.nan])),
        (ValueError, "does not fit", lambda: Reshape(3)([1, 2])),
        (TypeError, "axis", lambda: ExpandDims(None)),
        (TypeError, "shape=", lambda: RunningStatsNormalizer((4,))),
        (ValueError, "clip", lambda: RunningStatsNormalizer(clip=0)),
        (ValueError, "shape", lambda: RunningStatsNormalizer(shape=2)([1, 2, 3, 4])),
        (ValueError, "shapes", lambda: RunningStatsNormalizer(shape=2).load_state_dict(SCALAR_STATISTICS)),
        (ValueError, "state_dict", lambda: RunningStatsNormalizer().load_state_dict({"mean": 1})),
        (ValueError, "learns nothing", lambda: SignNormalizer().load_state_dict(SCALAR_STATISTICS)),
    ],
)
def test_misuse(error, words, misuse):
    with pytest.raises(error, match=words):
        misuse()
