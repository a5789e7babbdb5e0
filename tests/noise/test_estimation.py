import numpy as np
import pytest

import hyperdn_lib as hd
from hyperdn_lib.image.patches import sample_patches
from hyperdn_lib.noise.estimation import _compute_eigenvalues, _select_noise_eigenvalues, estimate_gain, estimate_sigma


@pytest.mark.parametrize("sigma", [0.02, 0.08, 0.2])
def test_estimate_sigma_on_colour_image(sigma, photo):
    assert estimate_sigma(hd.add_noise(photo, "gaussian", 0, sigma=sigma).image) == pytest.approx(sigma, rel=0.05)


def test_estimate_sigma_on_greyscale_image(photo):
    assert estimate_sigma(hd.add_noise(photo[..., 0], "gaussian", 0, sigma=0.1).image) == pytest.approx(0.1, rel=0.1)


def test_estimate_gain_recovers_gain_and_read_noise(photo):
    expected = {"gain": 0.02, "read_noise": 0.06}
    y = hd.add_noise(photo, "poisson-gaussian", 0, **expected).image
    assert estimate_gain(y) == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_noise_eigenvalues_equal_a_direct_computation(channel_count, photo):
    patches = sample_patches(hd.add_noise(photo[:48, :64, :channel_count], "gaussian", 0, sigma=0.03).image)
    size = 4 if channel_count == 3 else 6
    starts = range(0, 17 - size, 2)
    windows = [patches[:, i : i + size, j : j + size, n].ravel() for i in starts for j in starts for n in range(12)]
    expected = np.linalg.eigvalsh(np.cov(windows, rowvar=False))
    while expected.mean() > np.median(expected):
        expected = expected[:-1]
    np.testing.assert_allclose(_select_noise_eigenvalues(_compute_eigenvalues(patches)), expected)
