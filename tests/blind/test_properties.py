"""`hd.denoise` does no harm, keeps the mean, and is continuous: on the generator's kinds, and on others."""

import io

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import gaussian_filter
from skimage import data

import hyperdn_lib as hd
from hyperdn_lib.data.datasets import index_dataset
from hyperdn_lib.data.line_art import draw_line_art
from hyperdn_lib.image.conversion import to_float32, to_uint8
from hyperdn_lib.noise.models import compress_jpeg
from hyperdn_lib.utils.rng import make_rng
from tools.map_examples import EXAMPLE_KINDS, make_example

GUARD_DOUBTS_JPEG = pytest.mark.xfail(reason="the guard takes some JPEG-compressed noise for texture", strict=False)
ROWS, COLUMNS = np.indices((128, 128))


def render_text(size):
    page = Image.new("1", (256, 128), 1)
    lines = "\n".join(["Item 7: i.e. 3,905 jam jars; paid in full, in April."] * 12)
    ImageDraw.Draw(page).multiline_text((2, 2), lines, 0, ImageFont.load_default(size))
    return np.asarray(page, float)


def make_point_sources(count, min_brightness=0.3):
    image, rng = np.zeros((128, 128)), np.random.default_rng(count)
    image[tuple(rng.integers(0, 128, (2, count)))] = rng.uniform(min_brightness, 1, count)
    return image


FINE_STRUCTURES = {
    "small text": lambda: render_text(10),
    "white text": lambda: 1 - render_text(14),
    "a halftone": lambda: np.asarray(Image.fromarray(data.camera()[::3, ::3]).convert("1"), float),
    "a few points": lambda: make_point_sources(30),
    "equal points": lambda: make_point_sources(70, 1),
    "crowded points": lambda: make_point_sources(500),
    "points on a gradient": lambda: ROWS / 700 + 2 * gaussian_filter(make_point_sources(60), 0.5),
    "a Bayer mosaic": lambda: data.coffee()[100 + ROWS, 200 + COLUMNS, ROWS % 2 + COLUMNS % 2] / 255,
    "a zone plate": lambda: 0.5 + 0.3 * np.cos((ROWS**2 + COLUMNS**2) / 110),
    "a chessboard": lambda: 0.2 + 0.6 * ((ROWS // 3 + COLUMNS // 3) % 2),
    # The generator has nothing like these.
    "a Siemens star": lambda: 0.5 + 0.4 * np.cos(48 * np.arctan2(ROWS - 63.5, COLUMNS - 63.5)),
    "a phantom": lambda: data.shepp_logan_phantom()[::3, ::3],
}


def assert_mse_does_not_increase(x, sigma):
    y = hd.add_noise(x, "gaussian", 0, sigma=sigma).image
    before, after = (np.mean((image - x) ** 2) for image in (y, hd.denoise(y).image))
    assert after < max(10**0.01 * before, 10**-4.5)


@pytest.mark.parametrize("sigma", [0, 0.01, 0.04])
@pytest.mark.parametrize("name", FINE_STRUCTURES)
def test_denoise_does_not_increase_mse_on_fine_structure(name, sigma):
    assert_mse_does_not_increase(FINE_STRUCTURES[name](), sigma)


@given(st.floats(0, 3.14), st.floats(0.7, 3.14), st.floats(0.05, 0.45), st.sampled_from([0, 0.01, 0.03]))
@example(1.0, 0.75, 0.25, 0)
@example(0.47, 0.887, 0.373, 0)
def test_denoise_does_not_increase_mse_on_gratings(angle, frequency, contrast, sigma):
    assert_mse_does_not_increase(
        0.5 + contrast * np.cos(frequency * (np.cos(angle) * ROWS + np.sin(angle) * COLUMNS)), sigma
    )


@settings(max_examples=15)
@given(st.integers(300, 10_000))
def test_clean_line_art_is_preserved(index):
    assert hd.psnr(hd.denoise(draw_line_art(index)).image, draw_line_art(index)) >= 45


@pytest.mark.parametrize("name", ["gravel", "grass", "immunohistochemistry", "text"])
def test_clean_texture_keeps_a_psnr_of_40_db(name):
    for x in (getattr(data, name)(), getattr(data, name)()[:160, :160]):
        assert hd.psnr(hd.denoise(x).image, x) >= 40


@pytest.mark.parametrize("denoiser", ["auto", "nlm"])
def test_noise_none_returns_the_input(denoiser, crop):
    y = 273 + hd.add_noise(crop, "gaussian", 0).image.astype(float)
    assert np.array_equal(hd.denoise(y, denoiser, "none").image, y)


@pytest.mark.parametrize("kind", EXAMPLE_KINDS, ids=lambda kind: "-".join(filter(None, kind)))
def test_generated_examples_are_not_harmed_and_keep_their_mean(kind):
    photos = list(index_dataset("bundled-test").values())  # the networks were trained on other photographs
    for is_grey in (False, True):
        x, y, without_impulses = make_example(photos, kind, 96, is_grey, make_rng("properties", kind, is_grey))
        u = hd.denoise(y).image
        assert np.mean((u - x) ** 2) < (10**0.01 * np.mean((y - x) ** 2) or 1e-4)
        assert u.mean() == pytest.approx(y.mean(), rel=0.01) or not np.array_equal(y, without_impulses)


UNSEEN_NOISES = {  # the generator has none of these
    "uniform": lambda x, rng: x + rng.uniform(-0.15, 0.15, x.shape),
    "laplace": lambda x, rng: x + rng.laplace(0, 0.05, x.shape),
    "log-normal": lambda x, rng: x * rng.lognormal(-0.045, 0.3, x.shape),
    "binomial": lambda x, rng: rng.binomial(4, x) / 4,
    "diagonal streaks": lambda x, rng: x + (noise := rng.normal(0, 0.04, x.shape)) + np.roll(noise, (1, 1), (0, 1)),
}


@pytest.mark.parametrize("name", UNSEEN_NOISES)
@pytest.mark.parametrize("channels", [np.s_[:], 1])
def test_unseen_noise_is_reduced_and_the_mean_is_kept(name, channels, photo):
    x = photo[:128, :128, channels]
    y = UNSEEN_NOISES[name](x, np.random.default_rng(0))
    u = hd.denoise(y).image
    assert hd.psnr(u, x) > hd.psnr(y, x) + 1 and u.mean() == pytest.approx(y.mean(), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("blur_width", "is_compressed"), [(0, False), (1, False), (1, True), pytest.param(0, True, marks=GUARD_DOUBTS_JPEG)]
)
def test_three_percent_more_noise_changes_the_psnr_by_under_half_a_db(blur_width, is_compressed, photo):
    x = photo[:96, :96]
    noise = gaussian_filter(np.random.default_rng(0).normal(size=x.shape), blur_width, axes=(0, 1))
    images = [x + sigma * noise / noise.std() for sigma in 3 / 255 * 1.03 ** np.arange(60)]
    psnrs = [hd.psnr(hd.denoise(compress_jpeg(y, make_rng(0)) if is_compressed else y).image, x) for y in images]
    assert np.abs(np.diff(psnrs)).max() < 0.5


def test_low_photon_counts_are_denoised(photo):
    counts = np.random.default_rng(0).poisson(3 * photo[:128, :128]).astype(np.uint8)
    for y, gain in ((counts, 85), (counts / 3, 1)):
        assert hd.psnr(gain * hd.denoise(y).image, photo[:128, :128]) > 22


def test_counts_under_one_photon_on_a_black_background_are_denoised(photo):
    x = np.where(ROWS + COLUMNS < 150, photo[:128, :128, 1], 0)
    y = np.random.default_rng(0).poisson(0.5 * x) / 0.5
    best_blur_psnr = max(hd.psnr(gaussian_filter(y, width), x) for width in (2, 3, 5, 8))
    assert hd.psnr(hd.denoise(y).image, x) > best_blur_psnr - 1


def add_impulses(x, amount, dark=0.0, bright=1.0):
    uniform = np.random.default_rng(0).random((*x.shape[:2], 1)[: x.ndim])
    return np.where(uniform < amount / 2, bright, np.where(uniform < amount, dark, x))


@given(st.sampled_from([0.001, 0.01, 0.1]), st.floats(0, 0.1), st.floats(0.85, 1), st.booleans())
def test_impulses_are_removed_at_any_level_and_density(photo, amount, dark, bright, grey):
    x = photo[:160, :160, 1] if grey else photo[:160, :160]
    y = add_impulses(x, amount, dark, bright)
    assert hd.psnr(hd.denoise(y).image, x) > hd.psnr(y, x) + 10


@pytest.mark.parametrize("quality", [75, 95])
def test_impulses_are_removed_after_jpeg_compression(quality, photo):
    file = io.BytesIO()
    Image.fromarray(to_uint8(add_impulses(photo, 0.05))).save(file, "JPEG", quality=quality)
    y = to_float32(np.asarray(Image.open(file)))
    assert hd.psnr(hd.denoise(y).image, photo) > hd.psnr(y, photo) + 8


def test_random_valued_impulses_are_removed(photo):
    rng = np.random.default_rng(0)
    y = np.where(rng.random(photo.shape) < 0.05, rng.random(photo.shape), photo)
    assert hd.psnr(hd.denoise(y).image, photo) > hd.psnr(y, photo) + 10


@pytest.mark.parametrize(
    ("load_image", "gain"),
    [
        pytest.param(
            lambda: render_text(14), 1, marks=pytest.mark.xfail(reason="the selector keeps impulses on thin text")
        ),
        (lambda: data.horse().astype(float), 12),
    ],
)
def test_impulses_on_line_art_are_removed(load_image, gain):
    x = load_image()
    assert hd.psnr(hd.denoise(add_impulses(x, 0.05)).image, x) > hd.psnr(add_impulses(x, 0.05), x) + gain


@pytest.mark.parametrize("sigma", [0.05, 0.1])
def test_jpeg_compressed_noise_is_removed(sigma, photo):
    file = io.BytesIO()
    Image.fromarray(to_uint8(hd.add_noise(photo, "gaussian", 0, sigma=sigma).image)).save(file, "JPEG", quality=75)
    y = np.asarray(Image.open(file))
    assert hd.psnr(hd.denoise(y).image, photo) > hd.oracle(y, photo, "colour-tv").psnr
