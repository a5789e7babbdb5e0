import pytest
from scipy.ndimage import gaussian_filter

import hyperdn_lib as hd


@pytest.mark.parametrize("width", [0.3, 1.7, 30])
def test_gaussian_blur_matches_scipy(width, crop):
    expected = gaussian_filter(crop[:20], width, axes=(0, 1))
    assert hd.solve(crop[:20], "gaussian-blur", width=width) == pytest.approx(expected, abs=2e-4)
