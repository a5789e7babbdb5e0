"""Baselines that need no trained network: constants, rules in σ, risk estimators and scikit-image's denoisers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from skimage import restoration

from hyperdn_lib.api import tune
from hyperdn_lib.denoisers.base import Params
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.inference.predictor import Predictor
from hyperdn_lib.noise.estimation import estimate_sigma
from hyperdn_lib.search.labels import LabelSet, Source, compute_image_checksum
from hyperdn_lib.search.tuning import TuneResult
from hyperdn_lib.study.evaluation import EvaluationSample, ParameterSelector


def estimate_wavelet_sigma(y: Array) -> float:
    """Return scikit-image's wavelet estimate of the noise's standard deviation."""
    return float(restoration.estimate_sigma(y, average_sigmas=True, channel_axis=-1 if y.ndim == 3 else None))


def select_constant(params: Params, sample: EvaluationSample, source: Source) -> Params:
    """Return `params`, whatever the image."""
    return params


def make_constant_selector(name: str, params: Params) -> ParameterSelector:
    """Return `select_constant` as a selector."""
    return ParameterSelector(name, partial(select_constant, params))


def compute_mean_label(labels: LabelSet) -> Params:
    """Return the mean of each oracle parameter."""
    return {name: float(labels.table[f"best_{name}"].mean()) for name in labels.source.resolved_denoiser.space.names}


def make_mean_label_selector(labels: LabelSet) -> ParameterSelector:
    """Select the mean of the training labels for every image: the paper's Avg-oracle."""
    return make_constant_selector("mean-label", compute_mean_label(labels))


def make_label_selector(name: str, labels: LabelSet, tests: LabelSet) -> ParameterSelector:
    """For each image of `tests`, select the optimum of the label with the same index, such as a composed one."""
    checksums, points = tests.table["check"].to_numpy(), labels.points

    def select(sample: EvaluationSample, source: Source) -> Params:
        index = np.abs(checksums - compute_image_checksum(sample.image)).argmin()
        return source.resolved_denoiser.space.decode_point(points[index])

    return ParameterSelector(name, select)


def average_selectors(name: str, first: ParameterSelector, second: ParameterSelector) -> ParameterSelector:
    """Select the mean of two selectors' parameters: the paper's CNN-mean and Mean-opt."""

    def select(sample: EvaluationSample, source: Source) -> Params:
        first_params, second_params = first.select(sample, source), second.select(sample, source)
        return {key: (first_params[key] + second_params[key]) / 2 for key in first_params}

    return ParameterSelector(name, select, first.seed, "cuda" if "cuda" in (first.device, second.device) else "cpu")


def cap_selector(selector: ParameterSelector, max_lam: float) -> ParameterSelector:
    """Limit the selector's λ to `max_lam`."""
    return replace(
        selector,
        name=f"{selector.name}-capped",
        select=lambda sample, source: {"lam": min(selector.select(sample, source)["lam"], max_lam)},
    )


def make_sigma_rule_selector(labels: LabelSet, seed: int) -> ParameterSelector:
    """Select c·σ̂² for DiffPIR, or c·σ̂ for another denoiser with one parameter. c is a geometric mean over `labels`."""
    (hyperparameter,) = labels.source.resolved_denoiser.space.hyperparameters
    name, exponent = hyperparameter.name, hyperparameter.noise_exponent or 1
    sigmas = np.array([estimate_sigma(labels.make_sample(index)[1].image) for index in range(len(labels))])
    factor = float(np.exp(np.log(labels.table[f"best_{name}"] / sigmas**exponent).mean()))

    def select(sample: EvaluationSample, source: Source) -> Params:
        return {name: factor * estimate_sigma(sample.image) ** exponent}

    return ParameterSelector("sigma-squared" if exponent == 2 else "sigma-linear", select, seed)


def select_by_power_law(factor: float, exponent: float, sample: EvaluationSample, source: Source) -> Params:
    """Return λ = `factor`·σ̂^`exponent`, where σ̂ is `estimate_wavelet_sigma`."""
    return {"lam": factor * estimate_wavelet_sigma(sample.image) ** exponent}


def make_power_law_selector(labels: LabelSet) -> ParameterSelector:
    """Select λ = c·σ̂ᵏ, with log c and k fitted to `labels` by least squares."""
    sigmas = [estimate_wavelet_sigma(labels.make_sample(index)[1].image) for index in range(len(labels))]
    exponent, log_factor = np.polyfit(np.log(sigmas), np.log(labels.table["best_lam"]), 1)
    return ParameterSelector("power-law", partial(select_by_power_law, float(np.exp(log_factor)), float(exponent)))


def select_by_sure(known_sigma: bool, sample: EvaluationSample, source: Source) -> Params:
    """Minimise Monte-Carlo SURE over the whole range, with the true σ or with `estimate_sigma`."""
    sigma = sample.levels["sigma"] if known_sigma else estimate_sigma(sample.image)
    return tune(sample.image, source.resolved_denoiser, "sure", sigma=sigma).params


def make_sure_selector(known_sigma: bool) -> ParameterSelector:
    """Return `select_by_sure` as a selector."""
    return ParameterSelector("sure" if known_sigma else "sure-estimated-sigma", partial(select_by_sure, known_sigma))


def select_by_tuning(
    method: str,
    known_level: bool,
    predictor: Predictor | None,
    sample: EvaluationSample,
    source: Source,
    **options: Any,
) -> TuneResult:
    """Run `hd.tune` with `method`: given the true noise level if `known_level`, and started at `predictor`'s answer."""
    level_name, denoiser = "gain" if source.resolved_noise.is_pure_poisson else "sigma", source.resolved_denoiser
    options |= {level_name: sample.levels[level_name]} if known_level else {}
    options |= {"second": sample.draw_second_image()} if method == "n2n" else {}
    start = predictor.predict(sample.image, denoiser) if predictor else None
    return tune(sample.image, denoiser, method, noise=source.noise, start=start, **options)


def make_tuning_selector(
    name: str, method: str, known_level: bool = True, predictor: Predictor | None = None, **options: Any
) -> ParameterSelector:
    """Return `select_by_tuning` as a selector. `options` are passed to `hd.tune`."""
    select = partial(select_by_tuning, method, known_level, predictor, **options)
    return ParameterSelector(name, select, device=predictor.network.device.type if predictor else "cpu")


def calibrate_tv_weight(y: Array, denoise: Callable[[Array, float], Array]) -> float:
    """Return the best of 10 TV weights around σ̂ by scikit-image's J-invariant calibration of `denoise(y, lam)`."""
    candidates = {
        "lam": estimate_wavelet_sigma(y) * np.geomspace(0.25, 2.5, 10),
        "channel_axis": [-1 if y.ndim == 3 else None],  # makes scikit-image mask all channels of a pixel together
    }
    _, (tested, losses) = restoration.calibrate_denoiser(
        y, lambda y, lam, channel_axis: denoise(y, lam), candidates, extra_output=True
    )
    return float(tested[int(np.argmin(losses))]["lam"])


def make_calibration_selector() -> ParameterSelector:
    """Select λ by `calibrate_tv_weight`. The plain solver is scored, since it beats its J-invariant version."""

    def select(sample: EvaluationSample, source: Source) -> Params:
        denoiser = source.resolved_denoiser
        return {"lam": calibrate_tv_weight(sample.image, lambda y, lam: denoiser.bind(y)({"lam": lam}, 2e-3))}

    return ParameterSelector("calibrate-denoiser", select)


def denoise_with_wavelets(y: Array) -> Array:
    """Apply scikit-image's wavelet shrinkage to a colour image."""
    return restoration.denoise_wavelet(y, channel_axis=-1, convert2ycbcr=True)


def denoise_with_nl_means(y: Array) -> Array:
    """Apply scikit-image's non-local means to a colour image, with the parameters of its documentation."""
    sigma = estimate_wavelet_sigma(y)
    return restoration.denoise_nl_means(y, 5, 6, 0.6 * sigma, sigma=sigma, channel_axis=-1)


def run_scikit_image_denoisers(y: Array) -> dict[str, Array]:
    """Return the results of three scikit-image denoisers on a colour image with Gaussian noise of unknown level."""
    denoise_tv = partial(restoration.denoise_tv_chambolle, channel_axis=-1)
    return {
        "wavelet": denoise_with_wavelets(y),
        "non-local-means": denoise_with_nl_means(y),
        "calibrated-tv": denoise_tv(y, calibrate_tv_weight(y, denoise_tv)),
    }
