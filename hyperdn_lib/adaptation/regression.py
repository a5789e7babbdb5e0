"""Fitting an adapter: Bayesian linear regression from a frozen network's features to the oracle parameters.

The prior favours an offset and a slope on the noise level. The image content and the network's features get weight
only as far as the labels support it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hyperdn_lib.denoisers.base import Denoiser
from hyperdn_lib.denoisers.search_space import SearchSpace
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.inference.adapter import Adapter
from hyperdn_lib.inference.predictor import Predictor, make_adapter_key
from hyperdn_lib.noise.base import Noise
from hyperdn_lib.search.grid import make_spline_basis
from hyperdn_lib.search.labels import LabelSet
from hyperdn_lib.search.optimisers import History, get_best_evaluation, make_quadratic_features


class WeightPrior(NamedTuple):
    """The standard deviations of three groups of weights, and the expected residual gap in dB."""

    content_std: float
    network_std: float
    contrast_std: float
    residual_db: float


WEIGHT_PRIORS = tuple(
    WeightPrior(*values) for values in itertools.product((0.3, 1), (0, 0.1, 0.3), (0, 0.1, 0.3), (0.01, 0.03, 0.1))
)
DEFAULT_WEIGHT_PRIOR = WeightPrior(0.7, 0.1, 0.1, 0.03)  # for fewer than 10 labels, too few to compare priors


@dataclass(frozen=True)
class LocalOptimum:
    """The best point for the noisy image `y`. A step s from it loses about sᵀ·curvature·s dB."""

    y: Array
    point: Array
    curvature: Array


def fit_spline_hessian(surface: Array, axes: Sequence[Array], point: Array) -> Array:
    """Return a positive definite `LocalOptimum.curvature`, from a quadratic fit to the spline around `point`."""
    local_axes = [
        np.clip(coordinate + np.ptp(axis) / len(axis) * np.linspace(-0.7, 0.7, 5), axis[0], axis[-1])
        for axis, coordinate in zip(axes, point, strict=True)
    ]
    for axis, local_axis in zip(axes, local_axes, strict=True):
        surface = np.tensordot(surface, make_spline_basis(axis)(local_axis), axes=(0, 1))
    steps = np.stack(np.meshgrid(*local_axes, indexing="ij"), axis=-1).reshape(-1, len(axes)) - point
    design = np.hstack([np.ones((len(steps), 1)), make_quadratic_features(steps)])
    upper = np.zeros((len(axes), len(axes)))
    upper[np.triu_indices(len(axes))] = -np.linalg.lstsq(design, surface.ravel(), rcond=None)[0][1 + len(axes) :]
    eigenvalues, eigenvectors = np.linalg.eigh((upper + upper.T) / 2)
    return eigenvectors * np.abs(eigenvalues) @ eigenvectors.T + np.diag([0.1 / np.ptp(axis) ** 2 for axis in axes])


def fit_diagonal_hessian(history: History, space: SearchSpace) -> Array:
    """Return a diagonal `LocalOptimum.curvature`, fitted to the better half of scattered evaluations."""
    best, points, scores = get_best_evaluation(history), np.array(list(history)), np.array(list(history.values()))
    is_near = scores >= np.median(scores)
    diagonal = np.linalg.lstsq(np.square(points - best.point)[is_near], best.score - scores[is_near], rcond=None)[0]
    return np.diag(np.abs(diagonal) + 1 / np.square(space.upper - space.lower))


def extract_local_optima(labels: LabelSet) -> list[LocalOptimum]:
    """Convert stored labels to regression targets."""
    axes = labels.source.resolved_denoiser.space.axes
    return [
        LocalOptimum(labels.make_sample(i)[1].image, point, fit_spline_hessian(surface, axes, point))
        for i, (point, surface) in enumerate(zip(labels.points, labels.surfaces, strict=True))
    ]


def fit_linear_model(
    features: Array, optima: Sequence[LocalOptimum], space: SearchSpace, priors: Sequence[WeightPrior] = WEIGHT_PRIORS
) -> tuple[Array, Array]:
    """Return the features' centre, and the posterior mean of the weights under the prior with the highest evidence."""
    centre = np.r_[0, features.mean(axis=0)[1:]]
    design, targets = features - centre, np.array([optimum.point for optimum in optima])
    prior_mean = np.zeros((design.shape[1], targets.shape[1]))
    prior_mean[:2] = targets.mean(axis=0), [each.noise_exponent or 0 for each in space.hyperparameters]
    residuals, slope_std = (targets - design @ prior_mean).ravel(), 0.6 if space.has_known_noise_scaling else 3
    # One decade of a log-scale parameter counts as much as a third of a linear parameter's range.
    scales = np.diag([1 if each.scale == "log" else np.ptp(each.grid) / 3 for each in space.hyperparameters]) ** 2
    # A label constrains the fit least along the directions in which its surface is flat.
    inverse_curvatures = np.linalg.inv([optimum.curvature for optimum in optima])
    label_covariance = np.einsum("ij,iab->iajb", np.eye(len(optima)), inverse_curvatures).reshape(targets.size, -1)
    candidates = []
    for prior in priors if len(optima) >= 10 else [DEFAULT_WEIGHT_PRIOR]:
        network_stds, contrast_stds = np.full(design.shape[1] - 6, prior.network_std), [prior.contrast_std] * 2
        variances = np.r_[10, slope_std, 0.15, prior.content_std, network_stds, contrast_stds] ** 2
        covariance = np.kron(design * variances @ design.T, scales) + prior.residual_db * label_covariance
        dual_weights = np.linalg.solve(covariance, residuals)
        log_evidence = -residuals @ dual_weights - np.linalg.slogdet(covariance)[1]
        candidates.append((log_evidence, (design * variances).T @ dual_weights.reshape(targets.shape) @ scales))
    return centre, prior_mean + max(candidates, key=lambda candidate: candidate[0])[1]


def add_adapter(
    predictor: Predictor, denoiser: Denoiser, optima: Sequence[LocalOptimum], noise: str | Noise = "gaussian"
) -> Predictor:
    """Return a copy of `predictor` with a linear adapter for `denoiser`, fitted to `optima`."""
    features = np.array([predictor.compute_adapter_features(optimum.y, noise) for optimum in optima])
    centre, weights = fit_linear_model(features, optima, denoiser.space)
    adapter = Adapter(centre, weights, len(optima))
    return replace(predictor, adapters=predictor.adapters | {make_adapter_key(denoiser, noise): adapter})
