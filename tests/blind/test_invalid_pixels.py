"""Masked, no-data and constant pixels keep their values, and do not affect the valid pixels."""

import numpy as np
import pytest

import hyperdn_lib as hd

ROWS, COLUMNS = np.indices((128, 128))
MAX_LOSS_DB = 0.7  # the stripes remove one pixel in nine, so the others have fewer neighbours
MASKS = {
    "scattered": np.random.default_rng(1).random((128, 128)) < 0.02,
    "stripes": ROWS % 9 == 4,
    "border": (COLUMNS > 80) | (ROWS < 5),
}


@pytest.fixture(scope="module")
def pair(photo):
    x = 200 + 100 * photo[:128, :128].mean(axis=2)
    return x + np.random.default_rng(0).normal(0, 6, x.shape), x


def compute_valid_psnr(u, x, mask):
    return -10 * np.log10(np.mean((np.asarray(u)[~mask] - x[~mask]) ** 2))


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("denoiser", ["auto", "l2-tv"])
def test_masked_array_keeps_its_mask_and_its_masked_values_are_not_read(name, denoiser, pair):
    (y, x), mask = pair, MASKS[name]
    first, second = (np.ma.array(np.where(mask, value, y), mask=mask) for value in (-9999, np.nan))
    result = hd.denoise(first, denoiser)
    assert np.array_equal(result.image.mask, mask) and (result.image.data[mask] == -9999).all()
    assert np.array_equal(result.image.compressed(), hd.solve(second, result.denoiser, **result.params).compressed())
    assert result.params == hd.denoise(second, denoiser).params
    assert (
        compute_valid_psnr(result.image, x, mask)
        > compute_valid_psnr(hd.denoise(y, denoiser).image, x, mask) - MAX_LOSS_DB
    )


@pytest.mark.parametrize(
    ("name", "value"), [*((name, -9999) for name in MASKS), ("stripes", 250), ("border", 0), ("border", 310)]
)
def test_fill_value_is_kept_and_does_not_bleed(name, value, pair):
    (y, x), mask = pair, MASKS[name]
    filled = np.where(mask, value, y)
    result = hd.denoise(filled)
    assert result.image[mask] == pytest.approx(value, abs=1e-3)
    assert np.array_equal(result.image, hd.solve(filled, result.denoiser, **result.params))
    assert compute_valid_psnr(result.image, x, mask) > compute_valid_psnr(hd.denoise(y).image, x, mask) - MAX_LOSS_DB


def test_each_frame_and_channel_of_a_stack_has_its_own_mask(crop):
    y = np.stack([hd.add_noise(crop, "gaussian", seed, sigma=0.1).image for seed in range(3)])
    mask = np.random.default_rng(0).random(y.shape) < np.reshape([0, 0.05, 1], (3, 1, 1, 1))
    u = hd.denoise(np.ma.array(np.where(mask, np.inf, y), mask=mask), channel_axis=-1).image
    assert np.array_equal(u.mask, mask) and np.array_equal(u.data[0], hd.denoise(y[0]).image)
    assert ((u[1] - crop) ** 2).mean() < 0.3 * 0.1**2


def test_frequent_hot_pixels_are_removed_and_do_not_set_the_range(pair):
    (y, x), mask = pair, MASKS["scattered"]
    u = hd.denoise(np.where(mask, 65535, np.rint(y)).astype(np.uint16)).image * 65535
    assert compute_valid_psnr(u, x, ROWS < 0) > compute_valid_psnr(hd.denoise(y).image, x, ROWS < 0) - MAX_LOSS_DB
