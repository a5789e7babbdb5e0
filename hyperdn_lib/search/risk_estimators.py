"""Estimators of the mean squared error that need no clean image. A is the denoiser, and w is new noise."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from hyperdn_lib.image.conversion import Array

Denoise = Callable[[Array], Array]
Split = Callable[[], tuple[Array, Array]]  # draws two versions of an image whose noises are independent
NoiseLevel = float | Array  # one value, or one for each sample, which is 0 where there is no noise
THINNING_FRACTION = 0.15  # the fraction of the photons that Poisson R2R uses as its target


@dataclass(frozen=True)
class Risk:
    """A risk estimator on one image. Its functions are not closures, so that it can be pickled."""

    inputs: list[Array]  # the images to denoise
    references: list[Array]
    compute_loss: Callable[..., Any]  # (*outputs, *references) → a number; it accepts arrays and tensors
    reconstruct_image: Callable[[Denoise], Array]  # the final estimate, given the tuned denoiser
    amplification: float = 1  # the factor by which `reconstruct_image` multiplies an error in the denoiser's output


def _compute_squared_error(output: Any, target: Any) -> Any:
    return ((output - target) ** 2).mean()


def _draw_white_noise(y: Array, sigma: NoiseLevel, rng: np.random.Generator) -> Array:
    return np.asarray(sigma, np.float32) * rng.standard_normal(y.shape, np.float32)


def _denoise_once(y: Array, denoise: Denoise) -> Array:
    return denoise(y)


def make_noise2noise_risk(y: Array, second: Array) -> Risk:
    """‖A(y) − y′‖², for a second shot y′ with independent noise of zero mean (Lehtinen et al. 2018)."""
    return Risk([y], [second], _compute_squared_error, partial(_denoise_once, y))


def make_noisy_as_clean_risk(y: Array, sigma: NoiseLevel, rng: np.random.Generator) -> Risk:
    """‖A(y + w) − y‖² (Xu et al. 2020)."""
    return Risk([y + _draw_white_noise(y, sigma, rng)], [y], _compute_squared_error, partial(_denoise_once, y))


def _extrapolate_output(z: Array, alpha: float, denoise: Denoise) -> Array:
    return ((1 + alpha**2) * denoise(z) - z) / alpha**2


def make_noisier2noise_risk(y: Array, sigma: NoiseLevel, rng: np.random.Generator, alpha: float = 1.0) -> Risk:
    """‖A(z) − y‖² with z = y + αw. The estimate extrapolates from z through A(z) (Moran et al. 2020)."""
    z = y + _draw_white_noise(y, alpha * sigma, rng)
    return Risk([z], [y], _compute_squared_error, partial(_extrapolate_output, z, alpha), amplification=1 + alpha**-2)


def _average_outputs(split: Split, draws: int, denoise: Denoise) -> Array:
    return reduce(np.add, (denoise(split()[0]) / draws for _ in range(draws)))


def _make_r2r_risk(split: Split, draws: int) -> Risk:
    """Recorrupted-to-Recorrupted (Pang et al. 2021). The estimate averages the outputs of `draws` further splits."""
    first, second = split()
    return Risk([first], [second], _compute_squared_error, partial(_average_outputs, split, draws))


def _split_gaussian(y: Array, sigma: NoiseLevel, rng: np.random.Generator, alpha: float) -> tuple[Array, Array]:
    w = _draw_white_noise(y, sigma, rng)
    return y + alpha * w, y - w / alpha


def make_gaussian_r2r_risk(
    y: Array, sigma: NoiseLevel, rng: np.random.Generator, alpha: float = 0.5, draws: int = 50
) -> Risk:
    """‖A(y + αw) − (y − w/α)‖²."""
    return _make_r2r_risk(partial(_split_gaussian, y, sigma, rng, alpha), draws)


def _split_poisson(y: Array, gain: float, noise_mask: NoiseLevel, rng: np.random.Generator) -> tuple[Array, Array]:
    photon_counts = np.rint(np.maximum(y, 0) / gain).astype(int)
    target = (gain * rng.binomial(photon_counts, THINNING_FRACTION)).astype(np.float32)
    target = np.where(noise_mask, target, THINNING_FRACTION * y)
    return (y - target) / (1 - THINNING_FRACTION), target / THINNING_FRACTION


def make_poisson_r2r_risk(
    y: Array, gain: float, noise_mask: NoiseLevel, rng: np.random.Generator, draws: int = 50
) -> Risk:
    """R2R by binomial thinning: each photon goes either to the denoiser's input or to the target."""
    return _make_r2r_risk(partial(_split_poisson, y, gain, noise_mask, rng), draws)


def _compute_sure(
    probe_variance: float, step: float, variance: float, output: Any, probed_output: Any, y: Any, probe: Any
) -> Any:
    """The divergence is a finite difference of size `step` along `probe`."""
    divergence_term = 2 * probe_variance * (probe * (probed_output - output)).mean() / step
    return _compute_squared_error(output, y) + divergence_term - variance


def make_sure_risk(y: Array, sigma: NoiseLevel, rng: np.random.Generator) -> Risk:
    """‖A(y) − y‖² + 2σ²·div A(y) − σ², with the divergence from one random probe (Ramani, Blu and Unser 2008)."""
    probe, level = np.sign(_draw_white_noise(y, sigma, rng)), float(np.max(sigma))
    compute_loss = partial(_compute_sure, level**2, 0.1 * level, float(np.mean(np.square(sigma))))
    return Risk([y, y + 0.1 * level * probe], [y, probe], compute_loss, partial(_denoise_once, y))


GAUSSIAN_RISKS: dict[str, Callable[..., Risk]] = {
    "nac": make_noisy_as_clean_risk,
    "nr2n": make_noisier2noise_risk,
    "r2r": make_gaussian_r2r_risk,
    "sure": make_sure_risk,
}
RISK_METHODS = ("n2n", *GAUSSIAN_RISKS)
