import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from skimage import data

import hyperdn_lib as hd
from hyperdn_lib.blind.classifier import NOISE_CLASSES
from hyperdn_lib.image.conversion import to_uint8
from hyperdn_lib.noise.models import NOISE_NAMES


@pytest.mark.parametrize("noise", NOISE_NAMES[:7])
def test_denoise_matches_per_channel_oracle(noise, photo):
    x = photo[:128, :128]
    noisy = hd.add_noise(x, noise, 7)
    y, model = to_uint8(noisy.image), "huber-tv" if "impulse" in noise else "nll-tv" if "poisson" in noise else "l2-tv"
    result = hd.denoise(y)
    assert hd.psnr(result.image, x) > hd.oracle(y, x, model, **noisy.observed).psnr - 0.1
    assert np.array_equal(result.image, hd.solve(y, result.denoiser, **result.params))
    assert all((substring in result.noise) == (substring in noise) for substring in ("bw", "rgb", "+"))


def test_camera_noise_is_reduced(photo):
    y = hd.add_noise(photo, "camera", 0, sigma=0.04).image
    assert hd.psnr(hd.denoise(y).image, photo) > hd.psnr(y, photo) + 1.5


def render_screenshot():
    figure = Figure(figsize=(5, 4))
    axes = figure.add_subplot(title="A plot, with text and a grid")
    axes.plot(np.sin(np.arange(200) / 5), "k.", markersize=1)
    axes.grid()
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())


CLEAN_IMAGES = {
    "photograph": data.astronaut,
    "grey photograph": data.camera,
    "stars on black": lambda: data.hubble_deep_field()[:400, :400],
    "clipped highlights": lambda: to_uint8(data.coffee() / 100),
    "screenshot": render_screenshot,
    "line art": lambda: to_uint8(data.page() > 110),
    "phantom": data.shepp_logan_phantom,
    "constant": lambda: np.full((20, 30, 3), 255, np.uint8),
}


@pytest.mark.parametrize("name", CLEAN_IMAGES)
def test_clean_image_keeps_a_psnr_of_40_db(name):
    result = hd.denoise(CLEAN_IMAGES[name]())
    assert hd.psnr(result.image, CLEAN_IMAGES[name]()) >= 40 and "impulse" not in result.noise


@pytest.mark.parametrize("denoiser", ["auto", "huber-tv"])
@pytest.mark.parametrize("noise", ["gaussian", "rgb-impulse+gaussian"])
def test_result_is_independent_of_intensity_scale(noise, denoiser, crop):
    y = hd.add_noise(crop, noise, 7).image.clip(0, 1)
    expected = hd.denoise(y, denoiser).image
    for scaled, white in ((np.rint(y * 4095).astype(np.uint16), 4095 / 65535), (y * 255, 255)):
        assert hd.psnr(hd.denoise(scaled, denoiser).image / white, expected.clip(0, 1)) > 55


@pytest.mark.parametrize("shape", [(1, 1), (1, 40, 3), (40, 2), (7, 5, 2), (33, 17, 4), (9, 9, 1), (3, 3, 3)])
def test_any_shape_is_supported(shape):
    for y in (np.random.default_rng(0).random(shape, np.float32), np.full(shape, 300.0)):
        u = hd.denoise(y).image
        assert u.shape == shape and y.min() - 0.1 < u.min() <= u.max() < y.max() + 0.1


def test_denoiser_and_noise_can_be_specified(photo):
    y = hd.add_noise(photo, "gaussian", 0, sigma=0.1).image
    for name in ("l2-tv", "colour-tgv", "nll-tv"):
        result = hd.denoise(y, denoiser=name)
        assert result.denoiser == name and hd.psnr(result.image, photo) > hd.psnr(y, photo) + 6
    assert hd.denoise(y, noise="bw-impulse+gaussian").params["impulses"]
    with pytest.raises(ValueError, match="cannot remove"):
        hd.denoise(y, "colour-tv", "bw-impulse")


def test_classifier_covers_every_noise():
    assert set(NOISE_CLASSES) == {"none", *NOISE_NAMES}
