"""Default arguments give correct results for any intensity range, mask and axis layout, against the clean image."""

import warnings
from functools import partial

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from skimage.metrics import peak_signal_noise_ratio

import hyperdn_lib as hd
from hyperdn_lib import denoisers
from hyperdn_lib.data import datasets
from hyperdn_lib.noise.models import NOISE_NAMES

X = datasets.Crop("bundled-train", "coffee", 60, 160, 200, 96).load_pixels()
Y = hd.add_noise(X, "gaussian", 0, sigma=0.08).image


def blur(y, width, factor=1):
    return gaussian_filter(y, width * factor, axes=(0, 1))


BLUR = hd.Denoiser(blur, width=(0.2, 5))


def compute_psnr(u, x=X):
    return -10 * np.log10(np.mean((np.asarray(u, float) - x) ** 2))


def assert_reproducible(result, y, **layout):
    assert np.array_equal(result.image, hd.solve(y, result.denoiser, **layout, **result.params))
    return result.image


def adapt_and_solve(y, x=None):
    return hd.solve(y, BLUR, **hd.adapt(BLUR, [y], None if x is None else [x], widen=False).predict(y, BLUR))


METHODS = {
    "denoise": lambda y, x: assert_reproducible(hd.denoise(y), y),
    "predict": lambda y, x: hd.solve(y, "l2-tv", **hd.predict(y, "l2-tv")),
    "sure": lambda y, x: hd.solve(y, "l2-tv", **hd.tune(y, "l2-tv", "sure").params),
    "r2r": lambda y, x: hd.tune(y, BLUR, draws=10).image,
    "adapt": adapt_and_solve,
    "adapt, noisy only": lambda y, x: adapt_and_solve(y),
    "oracle, a solver that clips": lambda y, x: hd.solve(y, "l2-tgv-120", **hd.oracle(y, x, "l2-tgv-120").params),
}
GAINS = st.one_of(st.floats(-8, 8), st.floats(-1.3, 1)).map(lambda power: 10**power)
OFFSETS = st.sampled_from([0, 0, -0.5, 1, -3, 30, 1e5])  # as fractions of the range


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=8)
@given(gain=GAINS, offset=OFFSETS)
def test_result_is_independent_of_intensity_range(method, gain, offset):
    y, x = (image[:48, :48].astype(float) for image in (Y, X))
    u = METHODS[method](gain * (y + offset), gain * (x + offset)) / gain - offset
    assert compute_psnr(u.clip(0, 1), x) > compute_psnr(METHODS[method](y, x).clip(0, 1), x) - 0.3


@given(noise=st.sampled_from(NOISE_NAMES[1:7]), gain=GAINS.map(np.float32), offset=OFFSETS)
@example(noise="bw-impulse", gain=0.5477840042768171, offset=0)
@example(noise="rgb-impulse+gaussian", gain=0.1, offset=1)
def test_denoise_is_independent_of_intensity_range_for_every_noise(noise, gain, offset):
    y = hd.add_noise(X, noise, 1).image.astype(float)
    u = hd.denoise(gain * (y + offset)).image / gain - offset
    assert compute_psnr(u.clip(0, 1)) > hd.psnr(hd.denoise(y).image, X) - 0.3


@settings(max_examples=8)
@given(gain=GAINS)
def test_nll_denoisers_scale_without_offset(gain):
    y = hd.add_noise(X, "poisson", 0, gain=0.02).image
    best = hd.oracle(y, X, "nll-tv", gain=0.02).psnr
    candidates = (
        hd.predict(gain * y, "nll-tv", "poisson"),
        hd.oracle(gain * y, gain * X, "nll-tv", gain=0.02 * gain).params,
    )
    for params in candidates:
        assert params.get("black", 0) == 0 and params["gain"] == pytest.approx(0.02 * gain, rel=0.2)
        assert hd.psnr(hd.solve(gain * y, "nll-tv", **params) / gain, X) > best - 0.3


@pytest.mark.parametrize("method", ["denoise", "predict", "sure"])
@pytest.mark.parametrize(("dtype", "black", "white"), [("u2", 100, 400), ("i2", -1000, 1000), ("u1", 0, 20)])
def test_integer_range_inference_ignores_a_hot_pixel(method, dtype, black, white):
    counts = np.rint(black + (white - black) * Y.clip(0, 1)).astype(dtype)
    counts[0, 0] = maximum = np.iinfo(dtype).max
    u = (METHODS[method](counts, None) * (1 if dtype == "i2" else maximum) - black) / (white - black)
    assert compute_psnr(u[4:], X[4:]) > compute_psnr(METHODS[method](Y.clip(0, 1), None)[4:], X[4:]) - 0.3


def test_noise_levels_are_in_image_units():
    expected = hd.tune(Y, "l2-tv", "sure", sigma=0.08).params["lam"]
    y = 50 * Y - 700
    for start in (None, hd.predict(y, "l2-tv")):
        assert hd.tune(y, "l2-tv", "sure", sigma=4, start=start).params["lam"] == pytest.approx(50 * expected, rel=0.15)
    best = hd.oracle(y, 50 * X - 700, "l2-tv")
    assert best.psnr == pytest.approx(hd.psnr(hd.solve(y, "l2-tv", lam=best.params["lam"]), 50 * X - 700), abs=0.01)


@pytest.mark.parametrize(("black", "white"), [(0, 255), (0, 4095), (0, 1e-6), (-1000, 1000), (280, 300), (-1, 1)])
def test_psnr_infers_or_accepts_data_range(black, white):
    x = (X - X.min()) / np.ptp(X)
    u, x = (black + (white - black) * image.astype(float) for image in (Y.clip(0, 1), x))
    assert hd.psnr(u, x) == pytest.approx(peak_signal_noise_ratio(x, u, data_range=white - black), abs=0.01)
    assert hd.psnr(u, x, data_range=10 * (white - black)) == pytest.approx(hd.psnr(u, x) + 20, abs=0.01)


ROWS, COLUMNS = np.indices(X.shape[:2])
MASKS = {
    "strip": (ROWS < 7, 0),
    "wide border": (np.maximum(abs(ROWS - 48), abs(COLUMNS - 48)) > 30, 1),
    "disc": (np.hypot(ROWS - 48, COLUMNS - 48) > 42, 0.4),
    "checkerboard": ((ROWS // 12 + COLUMNS // 12) % 2 > 0, 0),
    "far below": (COLUMNS < 40, -50),
}


@pytest.mark.parametrize("method", list(METHODS)[:6])
@pytest.mark.parametrize("name", MASKS)
def test_constant_region_does_not_disable_denoising(name, method):
    mask, level = MASKS[name]
    y, x = (np.where(mask[..., None], np.float32(level), image) for image in (Y, X))
    baseline = {"denoise": "colour-tv", "predict": "l2-tv", "sure": "l2-tv"}.get(method, BLUR)
    assert (
        compute_psnr(METHODS[method](y, x), x)
        > compute_psnr(hd.solve(y, baseline, **hd.oracle(y, x, baseline).params), x) - 0.5
    )


@pytest.mark.parametrize("method", ["denoise", "predict", "sure"])
def test_clipped_highlights_and_empty_channels_do_not_disable_denoising(method):
    bright = X + 2 * (COLUMNS[..., None] > 50)
    y = (bright + Y - X).clip(0, 1)
    assert (
        compute_psnr(METHODS[method](y, None)[:, :48], X[:, :48])
        > compute_psnr(METHODS[method](y[:, :48], None), X[:, :48]) - 0.3
    )
    u = METHODS[method](Y * np.float32([0, 1, 0]), None)
    assert (
        compute_psnr(u[..., 1], X[..., 1]) > compute_psnr(METHODS[method](Y[..., 1], None), X[..., 1]) - 0.3
        and not u[..., ::2].any()
    )


@pytest.mark.parametrize("channels", [2, 4, 6])
def test_each_noisy_channel_has_its_own_intensity_range(channels):
    gains = 100.0 ** (np.arange(channels) >= (3 if channels == 4 else 1))
    x = np.dstack([X, X[::-1]])[..., :channels]
    y = hd.add_noise(x, "gaussian", 0, sigma=0.08, channel_axis=-1).image * gains
    u = assert_reproducible(hd.denoise(y, channel_axis=-1), y, channel_axis=-1) / gains
    assert all(compute_psnr(u[..., i], x[..., i]) > 26 for i in range(channels))


@pytest.mark.parametrize("alpha", [np.ones((96, 96)), ROWS > COLUMNS, np.rint(np.hypot(ROWS, COLUMNS) * 1.8) / 255])
@pytest.mark.parametrize("denoiser", ["auto", "l2-tv"])
def test_noise_free_last_channel_is_alpha(alpha, denoiser):
    y = np.dstack([Y, alpha]).astype(np.float32)
    assert np.array_equal(
        assert_reproducible(hd.denoise(y, denoiser), y), np.dstack([hd.denoise(Y, denoiser).image, y[..., 3]])
    )


@settings(max_examples=8)
@given(leading=st.sampled_from([(), (1,), (2,), (2, 1)]), axis=st.sampled_from([None, -1, -3, 0]))
def test_stack_result_equals_per_frame_results(leading, axis):
    x = X[:32, :40, 0] if axis is None else X[:32, :40]
    frames = [hd.add_noise(x, "gaussian", i, sigma=0.04 + 0.1 * i).image for i in range(int(np.prod(leading)))]

    def make_stack(images):
        stack = np.reshape(images, (*leading, *x.shape))
        return stack if axis is None else np.moveaxis(stack, -1, axis)

    y, layout = make_stack(frames), {"channel_axis": axis}
    assert np.array_equal(
        assert_reproducible(hd.denoise(y, **layout), y, **layout), make_stack([hd.denoise(f).image for f in frames])
    )
    for select_params in (
        lambda y, x, **layout: hd.predict(y, "l2-tv", **layout),
        lambda y, x, **layout: hd.tune(y, "l2-tv", "sure", **layout).params,
        lambda y, x, **layout: hd.oracle(y, x, "l2-tv", **layout).params,
    ):
        result = hd.solve(y, "l2-tv", **layout, **select_params(y, make_stack([x] * len(frames)), **layout))
        assert result == pytest.approx(
            make_stack([hd.solve(f, "l2-tv", **select_params(f, x)) for f in frames]), abs=2e-3
        )


@pytest.mark.parametrize("shape", [(1, 2000), (2000, 1, 3), (3, 500)])
def test_thin_image_is_denoised(shape):
    x = np.resize(X if len(shape) == 3 else X[..., 0], shape)
    y = hd.add_noise(x, "gaussian", 0, sigma=0.1).image
    best = hd.oracle(y, x, "l2-tv").psnr
    assert all(hd.psnr(METHODS[method](y, x), x) > best - 0.5 for method in ("denoise", "predict", "sure"))


@pytest.mark.parametrize("name", [name for name in denoisers.DENOISERS if name != "dequip"])
@pytest.mark.parametrize("noise", ["gaussian", "camera", "bw-impulse"])
def test_each_denoiser_and_noise_pair_works_or_raises(name, noise):
    x, denoiser = X[:64, :64], denoisers.get_denoiser(name)
    y = hd.add_noise(x, noise, 3, **({"sigma": 0.05} if noise == "camera" else {})).image
    if "impulse" in noise and denoiser.data_term in ("l2", "nll") and not denoiser.has_weight_maps:
        with pytest.raises(ValueError, match="cannot remove"):
            hd.denoise(y, name)
        return
    result = hd.denoise(y, name)
    camera = {key: result.params[key] for key in ("gain", "read_noise") if key in result.params}
    best = hd.oracle(y, x, name, precision=0.05, **camera).psnr
    assert result.denoiser == name and hd.psnr(result.image, x) > best - (0.7 if noise == "camera" else 0.5)


def test_denoise_accepts_custom_denoiser_and_predictor():
    best, predictor = hd.oracle(Y, X, BLUR).psnr, hd.adapt(BLUR, [Y], [X], widen=False)
    for result in (hd.denoise(Y, BLUR), hd.denoise(Y, BLUR, predictor=predictor)):
        assert hd.psnr(assert_reproducible(result, Y), X) > best - 0.2
    assert hd.denoise(Y, predictor=hd.adapt("gaussian-blur", [Y], [X], widen=False)).denoiser == "gaussian-blur"
    with pytest.raises(ValueError, match="which denoiser="):
        hd.denoise(Y, predictor=predictor)


@pytest.mark.parametrize(("width", "sigma"), [(0.7, 0.03), (1, 0.06), (1.5, 0.1)])
def test_correlated_noise_is_detected(width, sigma):
    noise = blur(Y - X, width)
    y = X + sigma * noise / noise.std()
    with pytest.warns(UserWarning, match="correlated"):
        tuned = hd.tune(y, "l2-tv", "sure")
    best = hd.oracle(y, X, "l2-tv").psnr
    assert hd.psnr(tuned.image, X) > best - 0.5
    assert hd.psnr(hd.solve(y, "l2-tv", **hd.adapt("l2-tv", [y], widen=False).predict(y, "l2-tv")), X) > best - 0.5


def test_search_expands_built_in_bounds_and_warns_at_custom_bounds():
    x = np.full((48, 48), 0.5) + 0.2 * (ROWS > 24)[:48, :48]
    y = hd.add_noise(x, "gaussian", 0, sigma=0.7).image
    dense = max(hd.psnr(hd.solve(y, "l2-tv", lam=lam), x) for lam in np.geomspace(0.5, 8, 25))
    with warnings.catch_warnings(action="error"):
        assert hd.oracle(y, x, "l2-tv").psnr > dense - 0.05
        assert hd.tune(y, "l2-tv", "sure", sigma=0.7).params["lam"] > 0.8 > denoisers.LAM.grid[-1]
    for search in (partial(hd.oracle, y, x), partial(hd.tune, y)):
        with pytest.warns(UserWarning, match="width is on its upper bound, 0.5"):
            search(hd.Denoiser(blur, width=(0.2, 0.5)))


def test_predict_supports_colour_denoisers():
    assert hd.psnr(hd.solve(Y, "colour-tv", **hd.predict(Y, "colour-tv")), X) > hd.oracle(Y, X, "colour-tv").psnr - 0.2


def test_denoiser_may_reuse_its_output_array():
    out = np.empty_like(Y)
    in_place_blur = hd.Denoiser(lambda y, width: gaussian_filter(y, width, axes=(0, 1), output=out), width=(0.2, 5))
    assert hd.tune(Y, in_place_blur, "sure").params == hd.tune(Y, BLUR, "sure").params


def make_blur(factor):
    return lambda y, width: blur(y, width, factor)


@pytest.mark.parametrize("make_function", [lambda factor: partial(blur, factor=factor), make_blur])
def test_adapter_matches_only_equal_bound_values(make_function, tmp_path):
    first, equivalent, other = (hd.Denoiser(make_function(factor), width=(0.02, 5)) for factor in (1, 1, 8))
    hd.adapt(first, [Y], [X], widen=False).save(tmp_path / "p")
    predictor = hd.Predictor.load(tmp_path / "p")
    with pytest.raises(ValueError, match="factor=8"):
        predictor.predict(Y, other)
    both = hd.adapt(other, [Y], [X], widen=False, predictor=predictor)
    assert both.predict(Y, equivalent)["width"] == pytest.approx(8 * both.predict(Y, other)["width"], rel=0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hd.add_noise(X, "bw-impulse", 0, amount=20), "from 0 to 1"),
        (lambda: hd.add_noise(X, "gaussian", 0, sigma=np.nan), "finite"),
        (lambda: hd.add_noise(X, "poisson", 0, gain=0), "positive"),
        (lambda: hd.denoise("photo.jpg"), "imread"),
        (lambda: hd.denoise(np.zeros((8, 20, 20))), "channel_axis=None"),
        (lambda: hd.denoise(X, channel_axis=3), "an axis of"),
        (lambda: hd.solve(X, "l2-tv", lam=0.1, black=2), "white − black"),
        (lambda: hd.solve(X, "l2-tv", lam=[0.1, 0.2], channel_axis=None), "a list of 96"),
        (lambda: hd.psnr(X, X, data_range=0), "data_range"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
