import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyperdn_lib.data.line_art import draw_line_art
from hyperdn_lib.image.validity import fill_invalid, fill_missing, find_constant_pixels, find_extreme_values

NOISY = np.random.default_rng(0).normal(0.5, 0.1, (60, 70, 3)).astype(np.float32)
ROWS, COLUMNS = np.indices(NOISY.shape[:2])


@pytest.mark.parametrize("mask", [ROWS < 0, COLUMNS > 66, ROWS % 10 == 4, (ROWS // 12 + COLUMNS // 12) % 2 > 0])
@pytest.mark.parametrize("value", [0, 0.5, -9999])
def test_constant_borders_and_stripes_are_found_exactly(mask, value):
    assert np.array_equal(find_constant_pixels(np.where(mask[..., None], value, NOISY)), mask)


def test_paper_and_zero_counts_are_valid_pixels():
    counts = np.random.default_rng(0).poisson(np.where(COLUMNS < 50, 0.02, 0.3)[..., None])
    strokes = draw_line_art(3).min(axis=2, keepdims=True) > 127
    assert not find_constant_pixels(counts).any() and not find_constant_pixels(strokes).any()


def test_extreme_values_are_frequent_and_distant():
    is_marked = (ROWS * COLUMNS % 41 == 1)[..., None]
    assert find_extreme_values(NOISY) == find_extreme_values(np.where(is_marked, -1, NOISY)) == [None, None]
    assert find_extreme_values(np.where(is_marked, -9999, NOISY)) == [-9999, None]
    assert find_extreme_values(np.where(is_marked, 300, NOISY)) == [None, 300]


@given(
    st.integers(1, 30),
    st.integers(1, 30),
    st.floats(0, 1),
    st.booleans(),
    st.sampled_from([fill_invalid, fill_missing]),
)
def test_filling_keeps_valid_samples_and_reads_no_others(height, width, fraction, is_per_sample, fill):
    y = NOISY[:height, :width]
    mask = np.random.default_rng(1).random(y.shape if is_per_sample else (height, width, 1)) < fraction
    mask = np.broadcast_to(mask, y.shape)
    filled = fill(np.where(mask, np.nan, y), mask)
    assert np.isfinite(filled).all() and np.array_equal(filled[~mask], y[~mask])
