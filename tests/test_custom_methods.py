"""Custom parameters, metrics and tensors, checked against brute-force search and scikit-image."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from skimage.metrics import structural_similarity
from skimage.restoration import denoise_wavelet

import hyperdn_lib as hd
from hyperdn_lib.data import datasets

pytestmark = pytest.mark.filterwarnings("ignore:the best")
CLEAN = [crop.load_pixels() for crop in datasets.sample_crops("bundled-test", 64, 6, (0.4, 1))]
SIGMAS = 0.03, 0.15, 0.07, 0.05, 0.19, 0.1
NOISY = [hd.add_noise(x, "gaussian", i, sigma=SIGMAS[i]).image for i, x in enumerate(CLEAN)]
X, Y = CLEAN[5], NOISY[5]


def filter_window(y, size, kind):
    assert type(size) is int
    return {"mean": ndimage.uniform_filter, "median": ndimage.median_filter}[kind](y, (size, size, 1))


def denoise_with_wavelets(y, sigma, mode):
    return denoise_wavelet(y, sigma, mode=mode, wavelet_levels=2, channel_axis=-1, convert2ycbcr=True)


def blur(y, width):
    return ndimage.gaussian_filter(y, width, axes=(0, 1))


WINDOW = hd.Denoiser(filter_window, size=(1, 5, "int"), kind={"mean", "median"})
WAVELET = hd.Denoiser(denoise_with_wavelets, sigma=(0.005, 0.5), mode={"soft", "hard"})
BLUR = hd.Denoiser(blur, width=(0.2, 5))


def compute_ssim(u, x):
    return structural_similarity(u.clip(0, 1), x, data_range=1, channel_axis=-1)


def compute_gap(denoiser, params, y=Y, x=X):
    return hd.oracle(y, x, denoiser).psnr - hd.psnr(hd.solve(y, denoiser, **params), x)


@settings(max_examples=6)
@given(st.integers(0, 5))
def test_oracle_equals_brute_force_on_a_small_discrete_space(i):
    y, x = NOISY[i], CLEAN[i]
    best = max(itertools.product(range(1, 6), ("mean", "median")), key=lambda p: hd.psnr(filter_window(y, *p), x))
    result = hd.oracle(y, x, WINDOW)
    assert result.params == {"size": best[0], "kind": best[1]} and result.score == hd.psnr(filter_window(y, *best), x)


def test_oracle_combines_categorical_and_continuous_parameters():
    dense = itertools.product(np.geomspace(0.03, 0.3, 60), ("soft", "hard"))
    assert hd.oracle(Y, X, WAVELET).psnr > max(hd.psnr(denoise_with_wavelets(Y, *p), X) for p in dense) - 0.02


@pytest.mark.parametrize("denoiser", [WINDOW, pytest.param(WAVELET, marks=pytest.mark.slow)])
def test_tune_and_adapt_accept_discrete_parameters(denoiser, tmp_path):
    assert (
        compute_gap(
            denoiser, hd.tune(Y, denoiser, "n2n", second=hd.add_noise(X, "gaussian", 9, sigma=0.1).image).params
        )
        < 0.1
    )
    hd.adapt(denoiser, NOISY[:2], CLEAN[:2]).save(tmp_path / "p")
    predictor = hd.Predictor.load(tmp_path / "p")
    assert (
        np.mean(
            [compute_gap(denoiser, predictor.predict(y, denoiser), y, x) for y, x in zip(NOISY, CLEAN, strict=True)]
        )
        < 0.3
    )


@settings(max_examples=5)
@given(st.lists(st.floats(-0.8, 0.8), min_size=4, max_size=4), st.integers(0, 40), st.sampled_from("abc"))
def test_many_parameters_stay_within_the_budget(centre, count, letter):
    calls = []

    def scale_noise(y, n, tag, **continuous):
        calls.append(n)
        offsets = np.subtract(list(continuous.values()), centre)
        return (
            X
            + (y - X)
            * 0.1
            * (1 + offsets @ offsets + offsets.sum() ** 2 + ((n - count) / 20) ** 2 + (tag != letter)) ** 0.5
        )

    denoiser = hd.Denoiser(scale_noise, n=(0, 40, "int"), tag=set("abc"), **dict.fromkeys("pqrs", (-1, 1, "linear")))
    assert hd.oracle(Y, X, denoiser).psnr > hd.psnr(X + 0.1 * (Y - X), X) - 0.05 and len(calls) <= 300


def test_adapt_takes_many_parameters():
    def blur_luma_and_chroma(y, width, input_weight, colour, passes):
        grey = y.mean(axis=2, keepdims=True)
        return input_weight * y + (1 - input_weight) * (blur(grey, width * passes**0.5) + blur(y - grey, colour))

    denoiser = hd.Denoiser(
        blur_luma_and_chroma, width=(0.2, 3), input_weight=(0, 0.5, "linear"), colour=(0.3, 5), passes=(1, 3, "int")
    )
    predictor = hd.adapt(denoiser, NOISY[:2], CLEAN[:2], widen=False)
    assert compute_gap(denoiser, predictor.predict(NOISY[1], denoiser), NOISY[1], CLEAN[1]) < 0.2


@pytest.mark.parametrize("metric", ["ssim", compute_ssim, lambda u, x: -1e-6 * np.abs(u - x).mean()])
def test_the_oracle_maximises_any_metric(metric):
    metric_function = compute_ssim if metric == "ssim" else metric
    dense = [metric_function(hd.solve(Y, "l2-tv", lam=lam), X) for lam in np.geomspace(0.03, 0.3, 50)]
    result = hd.oracle(Y, X, "l2-tv", metric=metric)
    u = hd.solve(Y, "l2-tv", **result.params)
    assert result.score == pytest.approx(metric_function(u, X), rel=1e-5) and result.score > max(
        dense
    ) - 0.005 * np.ptp(dense)
    assert result.psnr == pytest.approx(hd.psnr(u, X), abs=1e-3)


def test_adapt_optimises_and_records_a_custom_metric():
    def score_against_blur(u, x):
        return -np.square(u - blur(x, 2)).mean()

    predictor = hd.adapt(BLUR, NOISY[:3], CLEAN[:3], metric=score_against_blur)
    assert predictor.predict(Y, BLUR)["width"] == pytest.approx(
        hd.oracle(Y, X, BLUR, metric=score_against_blur).params["width"], 0.1
    )
    assert predictor.adapters["blur(width) with gaussian noise"].metric == "score_against_blur"


def test_trust_equals_explicit_leave_one_out_gaps(capsys):
    trust = hd.adapt(BLUR, NOISY[:3], CLEAN[:3], widen=False).trust
    widths, gaps = [hd.oracle(y, x, BLUR).params["width"] for y, x in zip(NOISY[:3], CLEAN, strict=False)], []
    for i, (a, b) in enumerate([(1, 2), (0, 2), (0, 1)]):
        others = hd.adapt(BLUR, [NOISY[a], NOISY[b]], [CLEAN[a], CLEAN[b]], widen=False)
        predictions = others.predict(NOISY[i], BLUR), {"width": (widths[a] * widths[b]) ** 0.5}
        gaps.append([compute_gap(BLUR, params, NOISY[i], CLEAN[i]) for params in predictions])
    assert [trust["gap"], trust["constant_gap"]] == pytest.approx(np.mean(gaps, axis=0), abs=0.03)
    assert "leave-one-out" in capsys.readouterr().err and hd.adapt(BLUR, [Y], [X], widen=False).trust is None


@pytest.mark.parametrize("widen", [False, True])
def test_extrapolation_is_no_worse_than_the_nearest_label(widen):
    noisy = [hd.add_noise(x, "gaussian", 0, sigma=sigma).image for x, sigma in zip(CLEAN, (0.07, 0.08), strict=False)]
    predictor = hd.adapt(BLUR, noisy, CLEAN[:2], widen=widen)
    for sigma, nearest in ((0.004, 0), (0.6, 1)):
        y = hd.add_noise(X, "gaussian", 1, sigma=sigma).image
        label = hd.oracle(noisy[nearest], CLEAN[nearest], BLUR).params
        assert compute_gap(BLUR, predictor.predict(y, BLUR), y) < compute_gap(BLUR, label, y) + 0.05


def test_tensor_inputs_give_tensor_outputs():
    y, x = (torch.tensor(np.stack(images[:2])).permute(0, 3, 1, 2) for images in (NOISY, CLEAN))
    for function in (
        lambda y, x: hd.denoise(y).image,
        lambda y, x: hd.solve(y, "l2-tv", **hd.predict(y, "l2-tv")),
        lambda y, x: hd.solve(y, "l2-tv", **hd.oracle(y, x, "l2-tv").params),
        lambda y, x: hd.tune(y, "l2-tv", "sure").image,
    ):
        batch, single = function(y.clone().requires_grad_(), x), function(y[1], x[1])
        assert batch.shape == y.shape and batch.dtype == torch.float32
        assert torch.allclose(batch[1], single, rtol=0, atol=1e-5)  # batched prediction rounds differently
        assert single.permute(1, 2, 0).numpy() == pytest.approx(function(NOISY[1], CLEAN[1]), abs=2e-3)
    assert hd.add_noise(x.bfloat16(), "gaussian", 0).image.shape == x.shape and hd.psnr(y[0], x[0]) > 30
    assert hd.adapt(BLUR, y, x, widen=False).predict(y[0], BLUR)["width"] > 0.2


def test_torch_module_can_be_a_denoiser():
    class Pool(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.dropout = torch.nn.Dropout()

        def forward(self, batch, input_weight):
            return input_weight * batch + (1 - input_weight) * self.dropout(batch.mean((2, 3), keepdim=True))

    module, signal = Pool(), X.var(axis=(0, 1)).mean()
    for options, optimiser in (({}, "scipy"), ({"differentiable": True}, "gradient")):
        denoiser = hd.Denoiser(module, input_weight=(0, 1, "linear"), **options)
        result = hd.tune(Y, denoiser, "sure", sigma=0.1, optimiser=optimiser).params
        assert result["input_weight"] == pytest.approx(signal / (signal + 0.01), abs=0.03) and module.training


def test_deepinv_denoiser_keeps_no_state_between_calls():
    from deepinv.models import TVDenoiser

    denoiser = hd.Denoiser(TVDenoiser(n_it_max=40), sigma=(0.01, 0.5))
    first = hd.solve(Y, denoiser, sigma=0.08)
    hd.solve(1 - Y, denoiser, sigma=0.3)
    assert np.array_equal(hd.solve(Y, denoiser, sigma=0.08), first) and hd.psnr(first, X) > hd.psnr(Y, X) + 4


@pytest.mark.parametrize("denoiser", ["auto", "nlm", BLUR])
def test_change_increases_with_strength(denoiser):
    results = [hd.denoise(Y, denoiser, strength=strength) for strength in (0, 0.5, 1, 2)]
    changes = [np.abs(each.image - Y).mean() for each in results]
    assert changes[0] == 0 and np.diff(changes).min() > 0
    assert all(np.array_equal(each.image, hd.solve(Y, each.denoiser, **each.params)) for each in results)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hd.adapt(BLUR, [Y], metric="ssim"), "needs clean images"),
        (lambda: hd.tune(Y, BLUR, metric="ssim"), "needs clean images"),
        (lambda: hd.oracle(Y, X, BLUR, metric="lpips"), "metric"),
        (lambda: hd.oracle(Y, X, BLUR, metric=lambda u, x: np.nan), "returned nan"),
        (lambda: hd.solve(Y, WINDOW, size=2.5, kind="mean"), "integer"),
        (lambda: hd.solve(Y, WINDOW, size=2, kind="mode"), "one of 'mean', 'median'"),
        (lambda: hd.tune(Y, WINDOW, optimiser="gradient"), "no gradient"),
        (lambda: hd.Denoiser(filter_window, size=(1.5, 3, "int")), "integer"),
        (lambda: hd.Denoiser(filter_window, kind={"mean"}), "two or more"),
        (lambda: hd.denoise(Y, strength=-1), "strength"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
