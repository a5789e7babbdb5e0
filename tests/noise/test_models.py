import numpy as np
import pytest
from scipy import stats

import hyperdn_lib as hd
from hyperdn_lib.noise.base import NOISE_NAMES

GREY = np.full((200, 200, 3), 0.4, np.float32)


def test_gaussian_noise_is_normal_and_not_clipped():
    y = hd.add_noise(GREY, "gaussian", 0, sigma=0.3).image
    assert stats.kstest(y.ravel(), stats.norm(0.4, 0.3).cdf).pvalue > 0.01
    assert y.min() < 0 and y.max() > 1


def test_poisson_noise_follows_poisson_distribution():
    counts = hd.add_noise(GREY, "poisson", 0, gain=0.1).image.ravel() / 0.1
    assert counts == pytest.approx(counts.round(), abs=1e-4)
    frequencies = np.bincount(counts.round().astype(int))[:10] / counts.size
    assert frequencies == pytest.approx(stats.poisson(4).pmf(range(10)), abs=0.004)


def test_read_noise_adds_its_variance():
    y = hd.add_noise(GREY, "poisson-gaussian", 0, gain=0.02, read_noise=0.05).image
    assert (y.mean(), y.var()) == pytest.approx((0.4, 0.02 * 0.4 + 0.05**2), rel=0.02)


@pytest.mark.parametrize(("kind", "full_pixel_fraction"), [("bw-impulse", 0.2), ("rgb-impulse", 0.2**3)])
def test_impulses_are_half_salt_half_pepper(kind, full_pixel_fraction):
    y = hd.add_noise(GREY, kind, 0, amount=0.2).image
    assert ((y == 0).mean(), (y == 1).mean()) == pytest.approx((0.1, 0.1), abs=0.005)
    assert (y != GREY).all(axis=2).mean() == pytest.approx(full_pixel_fraction, abs=0.005)


@pytest.mark.parametrize(
    ("kind", "get_level", "low", "high"),
    [
        ("gaussian", lambda levels: levels["sigma"] * 255, 5, 50),
        ("rgb-impulse+gaussian", lambda levels: levels["amount"], 0.05, 0.3),
        ("poisson", lambda levels: 1 / levels["gain"], 2, 128),
        ("poisson-gaussian", lambda levels: levels["read_noise"] * 255, 0.5, 16),
    ],
)
def test_levels_are_uniform_over_the_papers_ranges(kind, get_level, low, high):
    levels = [get_level(hd.add_noise(GREY[:1, :1], kind, seed).levels) for seed in range(400)]
    assert low <= min(levels) and max(levels) <= high
    assert stats.kstest(levels, stats.uniform(low, high - low).cdf).pvalue > 0.01


@pytest.mark.parametrize("kind", NOISE_NAMES)
def test_noise_depends_on_the_seed_alone(kind, crop):
    first, other, repeated = (hd.add_noise(crop, kind, seed) for seed in (1, 2, 1))
    redrawn = hd.add_noise(crop, kind, 1, draw=1)
    assert np.array_equal(first.image, repeated.image) and not np.array_equal(first.image, other.image)
    assert redrawn.levels == first.levels and not np.array_equal(first.image, redrawn.image)


def test_mixture_applies_impulses_then_gaussian_noise(crop):
    impulses, gaussian, mixture = (
        hd.add_noise(crop, kind, 5).image for kind in ("bw-impulse", "gaussian", "bw-impulse+gaussian")
    )
    assert mixture == pytest.approx(impulses + gaussian - crop, abs=1e-6)


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="gausian"):
        hd.add_noise(GREY, "gausian", 0)
    with pytest.raises(TypeError, match="amount"):
        hd.add_noise(GREY, "gaussian", 0, amount=0.1)
