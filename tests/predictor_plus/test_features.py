import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hyperdn_lib as hd
from hyperdn_lib.predictor_plus.encoders import GaussianEncoder, ImpulseEncoder, MixtureEncoder, StatisticsEncoder

ENCODERS = StatisticsEncoder(1), GaussianEncoder(1), ImpulseEncoder(1), MixtureEncoder(1)
FUNCTIONS = [encoder.prepare for encoder in ENCODERS]
compute_statistics, _, compute_impulse_statistics, _ = FUNCTIONS


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 4), st.sampled_from([0, 1e-6, 1]))
def test_statistics_are_finite_at_any_size(height, width, channel_count, contrast):
    y = contrast * np.random.default_rng(0).random((height, width, channel_count))
    for function in FUNCTIONS:
        assert function(y).shape == function(np.zeros((1, 1))).shape and np.isfinite(function(y)).all()


def test_statistics_do_not_depend_on_image_size(photo):
    small, large = (hd.add_noise(np.tile(photo, (n, n, 1)), "gaussian", 0, sigma=0.1).image for n in (1, 5))
    assert np.abs(compute_statistics(small) - compute_statistics(large)).mean() < 0.03


def test_rgb_image_with_equal_channels_is_treated_as_grey(photo):
    assert np.array_equal(compute_statistics(photo[..., [1, 1, 1]]), compute_statistics(photo[..., 1]))


@pytest.mark.parametrize("noise", ["bw-impulse", "rgb-impulse"])
def test_saturated_regions_are_not_counted_as_impulses(noise, photo):
    x = photo.copy()
    x[:64], x[-64:] = 1, 0
    y = hd.add_noise(x, noise, 0, amount=0.1).image
    assert compute_impulse_statistics(y)[0] / 20 == pytest.approx(0.1, rel=0.05)


@pytest.mark.parametrize("encoder", ENCODERS)
def test_batch_statistics_equal_those_of_single_images(encoder, photo):
    images = [hd.add_noise(photo[seed * 50 :][:48, :70], "bw-impulse+gaussian", seed).image for seed in range(3)]
    images += [images[0][..., [1, 1, 1]], images[1][:20], hd.add_noise(photo[:48, :70], "rgb-impulse", 0).image]
    np.testing.assert_allclose(encoder.prepare_batch(images), [encoder.prepare(y) for y in images], atol=1e-5)
