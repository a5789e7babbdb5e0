import pickle

import numpy as np
import pytest
import torch

import hyperdn_lib as hd
from hyperdn_lib.search.tuning import make_objective, tune_normalised

SIGMA = 0.1


def shrink_to_grey(y, k):
    """A linear denoiser, for which each risk has a closed-form minimiser."""
    return 0.5 + k * (y - 0.5)


@pytest.fixture(scope="module")
def shots(photo):
    return [hd.add_noise(photo, "gaussian", seed, sigma=SIGMA).image for seed in (0, 1)]


@pytest.mark.parametrize("optimiser", ["scipy", "gradient"])
@pytest.mark.parametrize("method", ["n2n", "nac", "nr2n", "r2r", "sure"])
def test_each_risk_has_its_closed_form_minimiser(method, optimiser, photo, shots):
    signal, noise = np.mean((photo - 0.5) ** 2), SIGMA**2
    recorrupted_minimiser = (signal + noise) / (signal + 2 * noise)
    expected = {
        "nac": recorrupted_minimiser,
        "nr2n": recorrupted_minimiser,
        "r2r": signal / (signal + 1.25 * noise),
    }.get(method, signal / (signal + noise))
    denoiser = hd.Denoiser(shrink_to_grey, k=(0, 1, "linear"), differentiable=True)
    second = {"second": shots[1]} if method == "n2n" else {}
    assert hd.tune(shots[0], denoiser, method, optimiser=optimiser, sigma=SIGMA, **second).params["k"] == pytest.approx(
        expected, abs=0.01
    )


def test_noisier2noise_corrects_its_bias_for_a_linear_denoiser(photo, shots):
    tuned = hd.tune(shots[0], hd.Denoiser(shrink_to_grey, k=(0, 1, "linear")), "nr2n", sigma=SIGMA)
    signal = np.mean((photo - 0.5) ** 2)
    assert np.mean((tuned.image - photo) ** 2) == pytest.approx(1 / (1 / signal + 1 / (2 * SIGMA**2)), rel=0.03)


@pytest.mark.parametrize("method", ["n2n", "r2r", "sure"])
def test_tuned_tv_is_within_half_a_percent_of_the_oracle(method, photo, shots):
    tuned = hd.tune(shots[0], "l2-tv", method, **({"second": shots[1]} if method == "n2n" else {}))
    assert hd.psnr(tuned.image, photo) > 0.995 * hd.oracle(shots[0], photo, "l2-tv").psnr


def test_sure_estimates_the_true_error(photo, shots):
    objective = make_objective(shots[0], hd.Denoiser(shrink_to_grey, k=(0, 1, "linear")), "sure", sigma=SIGMA)
    assert objective(np.array([0.7])) == pytest.approx(np.mean((shrink_to_grey(shots[0], 0.7) - photo) ** 2), rel=0.02)


@pytest.mark.parametrize("denoiser", ["l2-tv", "nll-tv"])
def test_r2r_handles_photon_counts(denoiser, photo):
    noisy = hd.add_noise(photo, "poisson", 0, gain=0.04)
    best = hd.oracle(noisy.image, photo, denoiser, **(noisy.observed if denoiser == "nll-tv" else {}))
    assert hd.psnr(hd.tune(noisy.image, denoiser, noise="poisson", draws=20).image, photo) > 0.99 * best.psnr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "n2n"}, "second shot"),
        ({"method": "n2v"}, "unknown method"),
        ({"noise": "bw-impulse"}, "impulse"),
        ({"method": "sure", "noise": "poisson"}, "assumes Gaussian"),
        ({"optimiser": "gradient"}, "not written in torch"),
        ({"sigma": 25}, "0–1 scale"),
        ({"sigma": -1}, "sigma must be"),
        ({"noise": "pink"}, "unknown noise"),
    ],
)
def test_violated_assumptions_raise(options, message, crop):
    with pytest.raises(ValueError, match=message):
        hd.tune(crop, "l2-tv", **options)


def test_parameter_without_gradient_raises(crop):
    threshold = hd.Denoiser(lambda y, k: torch.where(y > k, y, 0), k=(0.1, 1), differentiable=True)
    with pytest.raises(ValueError, match="no finite gradient"):
        hd.tune(crop, threshold, optimiser="gradient")


@pytest.mark.parametrize("alpha", [0.3, 1])
def test_nr2n_image_is_within_tolerance_after_extrapolation(alpha, crop):
    tuned = hd.tune(hd.add_noise(crop, "gaussian", 0, sigma=0.2).image, "l2-tv", "nr2n", sigma=0.2, alpha=alpha)
    expected = tuned.objective.risk.reconstruct_image(lambda z: hd.solve(z, "l2-tv", iterations=3000, **tuned.params))
    assert np.sqrt(np.mean((tuned.image - expected) ** 2)) < 1e-3


@pytest.mark.parametrize("tune", [hd.tune, tune_normalised])
@pytest.mark.parametrize("method", ["nac", "nr2n", "r2r", "sure"])
def test_result_can_be_pickled_before_its_image_is_computed(tune, method, crop):
    result = tune(hd.add_noise(crop, "gaussian", 0, sigma=SIGMA).image, "l2-tv", method)
    restored = pickle.loads(pickle.dumps(result))
    assert (restored.params, restored.calls) == (result.params, result.calls)
    assert restored.objective.path == result.objective.path and np.array_equal(restored.image, result.image)
