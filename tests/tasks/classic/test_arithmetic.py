import numpy as np
import pytest

from deeprl_tasks.tasks.families.classic.physics import arithmetic, pcg64


@pytest.mark.filterwarnings("ignore:overflow")
def test_rounding_to_float16_is_numpys():
    halves = np.arange(0, 0x7C00, 7, dtype=np.uint16).view(np.float16)
    ties = (halves.astype(float) + np.nextafter(halves, np.float16("inf")).astype(float)) / 2
    values = np.concatenate([halves, ties, np.nextafter(ties, 0), -np.nextafter(ties, np.inf)])
    values = np.append(values, [65519.9, 65520, -1e9, np.inf, 1e-300])
    assert [arithmetic.rounded(value, 16) for value in values.tolist()] == values.astype(np.float16).tolist()


@pytest.mark.filterwarnings("ignore:overflow")
def test_the_stream_is_numpys_and_leaves_its_spare_word_alone():
    ours, theirs = np.random.default_rng(5), np.random.default_rng(5)
    for generator in (ours, theirs):
        generator.integers(10, dtype=np.uint32)  # keeps half of a 64-bit word for later
    stream = np.rec.array([pcg64.read(ours)], dtype=pcg64.FIELDS)[0]
    assert [pcg64.uniform(stream, -1.5, 4.0) for _ in range(500)] == theirs.uniform(-1.5, 4, 500).tolist()
    pcg64.write(stream, ours)
    assert ours.bit_generator.state == theirs.bit_generator.state
