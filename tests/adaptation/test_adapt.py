import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from skimage.restoration import denoise_wavelet

import hyperdn_lib as hd
from hyperdn_lib.data import datasets
from hyperdn_lib.denoisers.filters import nlm


def denoise_with_wavelets(y, sigma):
    return denoise_wavelet(y, sigma=sigma, channel_axis=-1, convert2ycbcr=True)


DENOISERS = {
    "nlm": "nlm",
    "wavelet": hd.Denoiser(denoise_with_wavelets, sigma=(0.002, 1)),
    "decreasing in sigma": hd.Denoiser(lambda y, trust: hd.solve(y, "l2-tv", lam=trust**-0.5), trust=(1, 1e6)),
}


def make_pairs(dataset, sigmas, size=96):
    clean = [crop.load_pixels() for crop in datasets.sample_crops(dataset, size, len(sigmas), (0.4, 1))]
    return [
        hd.add_noise(x, "gaussian", i, sigma=s / 255).image for i, (x, s) in enumerate(zip(clean, sigmas, strict=True))
    ], clean


def compute_mean_gap(predictor, denoiser):
    gaps = [
        hd.oracle(y, x, denoiser).psnr - hd.psnr(hd.solve(y, denoiser, **predictor.predict(y, denoiser)), x)
        for y, x in zip(*make_pairs("bundled-test", [6, 12, 25, 48]), strict=True)
    ]
    return np.mean(gaps)


@pytest.mark.filterwarnings("ignore:the best")
@pytest.mark.parametrize(
    ("name", "sigmas"),
    [pytest.param("nlm", (20, 22), marks=pytest.mark.slow), ("wavelet", (10, 40)), ("decreasing in sigma", (20, 22))],
)
def test_two_pairs_adapt_to_a_new_denoiser(name, sigmas):
    assert compute_mean_gap(hd.adapt(DENOISERS[name], *make_pairs("bundled-train", sigmas)), DENOISERS[name]) < 0.2


@pytest.mark.filterwarnings("ignore:the best")
def test_twelve_pairs_adapt_two_parameters():
    def blend_with_blur(y, width, input_weight):
        return input_weight * y + (1 - input_weight) * gaussian_filter(y, width, axes=(0, 1))

    denoiser = hd.Denoiser(blend_with_blur, width=(0.3, 8), input_weight=(-1, 1, "linear"))
    assert compute_mean_gap(hd.adapt(denoiser, *make_pairs("bundled-train", np.geomspace(5, 50, 12))), denoiser) < 0.5


def test_adapt_without_clean_images():
    denoiser = DENOISERS["decreasing in sigma"]
    assert compute_mean_gap(hd.adapt(denoiser, noisy=make_pairs("bundled-train", [8, 15, 30, 45])[0]), denoiser) < 0.15


def test_adapted_predictor_round_trips_and_keeps_other_predictions(tmp_path, crop):
    y, denoiser = hd.add_noise(crop, "gaussian", 0).image, DENOISERS["wavelet"]
    adapted = hd.adapt(denoiser, [y], [crop])
    adapted.save(tmp_path / "denoiser.safetensors")
    loaded = hd.Predictor.load(tmp_path / "denoiser.safetensors")
    assert loaded.predict(y, denoiser) == adapted.predict(y, denoiser)
    assert loaded.predict(y, "huber-tgv") == hd.predict(y, "huber-tgv")
    with pytest.raises(ValueError, match="hd.adapt"):
        hd.predict(y, denoiser)


def test_optimum_on_a_bound_warns(crop):
    with pytest.warns(UserWarning, match="sigma is on its upper bound"):
        hd.adapt(
            hd.Denoiser(denoise_with_wavelets, sigma=(0.005, 0.02)),
            [hd.add_noise(crop, "gaussian", 0, sigma=0.1).image],
            [crop],
        )


def test_invalid_arguments_raise(crop):
    with pytest.raises(ValueError, match="lists of images"):
        hd.adapt("nlm", crop, crop)
    with pytest.raises(ValueError, match="as many clean"):
        hd.adapt("nlm", [crop, crop], [crop])
    with pytest.raises(ValueError, match="impulse"):
        hd.adapt("nlm", [crop], noise="bw-impulse")


def test_range_without_effect_warns(crop):
    with pytest.warns(UserWarning, match=r"same result over its whole range.*h in 0.003–0.01"):
        hd.adapt(
            hd.Denoiser(nlm, h=(0.003, 0.01)),
            [hd.add_noise(crop, "gaussian", 0, sigma=0.15).image],
            [crop],
            widen=False,
        )


def test_fixed_size_denoiser_gets_whole_synthetic_images():
    def blur_fixed_size(y, width):
        return gaussian_filter(y.reshape(128, 128, 3), width, axes=(0, 1))

    denoiser, (noisy, clean) = hd.Denoiser(blur_fixed_size, width=(0.1, 20)), make_pairs("bundled-train", [10, 40], 128)
    assert hd.adapt(denoiser, noisy, clean).adapters["blur_fixed_size(width) with gaussian noise"].label_count == 2 + 6


def test_widen_limits_the_synthetic_sample_count():
    adapters = hd.adapt("gaussian-blur", *make_pairs("bundled-train", [10, 40]), widen=5).adapters
    assert adapters["gaussian-blur(width) with gaussian noise"].label_count == 2 + 5


@pytest.mark.filterwarnings("ignore:the best", "ignore:.*same result")
@pytest.mark.parametrize(
    ("width_range", "has_clean_images", "reason"),
    [((0.2, 8), False, "no clean images"), ((5, 20), True, "lower bound"), ((0.01, 0.02), True, "same result")],
)
def test_trust_claims_no_gap_if_the_oracle_is_unknown(width_range, has_clean_images, reason, tmp_path, capsys):
    denoiser = hd.Denoiser(lambda y, width: gaussian_filter(y, width, axes=(0, 1)), width=width_range)
    noisy, clean = make_pairs("bundled-train", [10, 20], 48)
    hd.adapt(denoiser, noisy, clean if has_clean_images else None, widen=False).save(tmp_path / "predictor")
    trust = hd.Predictor.load(tmp_path / "predictor").trust
    assert np.isnan([trust["gap"], trust["constant_gap"]]).all() and reason in trust["reason"]
    assert "gap to the oracle is unknown" in capsys.readouterr().err
