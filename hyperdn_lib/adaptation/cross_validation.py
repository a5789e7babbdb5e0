"""Fitting an adapter to labelled samples, and estimating its gap by leave-one-out cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hyperdn_lib.adaptation.regression import WeightPrior, fit_linear_model
from hyperdn_lib.adaptation.samples import ImageLabel
from hyperdn_lib.denoisers.base import Denoiser
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.inference.adapter import KEY_FEATURES, Adapter

ADAPTER_PRIORS = WeightPrior(1, 0.1, 0.3, 0.02), WeightPrior(1, 0.3, 0.3, 0.02)
MAX_FOLD_COUNT = 16


@dataclass(frozen=True)
class TrainingSample:
    label: ImageLabel
    features: Array
    image_index: int | None  # of the user's image that it is derived from; None for a bundled photograph


def fit_adapter(samples: Sequence[TrainingSample], denoiser: Denoiser) -> Adapter:
    """For each combination of discrete values, fit one linear model of its optimum and one of its regret."""
    features = np.array([sample.features for sample in samples])
    optima_by_section = zip(*(sample.label.optima for sample in samples), strict=True)
    models = [fit_linear_model(features, optima, denoiser.space, ADAPTER_PRIORS) for optima in optima_by_section]
    anchors = features[:, KEY_FEATURES]
    centred, regrets = anchors - anchors.mean(axis=0), np.array([sample.label.regrets for sample in samples])
    slopes = np.linalg.solve(centred.T @ centred + 0.1 * np.eye(len(KEY_FEATURES)), centred.T @ regrets)
    return Adapter(
        centre=models[0][0],
        weights=np.array([weights for _, weights in models]),
        label_count=len(samples),
        anchors=anchors,
        best_points=np.array([sample.label.best.point for sample in samples]),
        regrets=np.vstack([regrets.mean(axis=0) - anchors.mean(axis=0) @ slopes, slopes]),
    )


def cross_validate(samples: Sequence[TrainingSample], denoiser: Denoiser, image_count: int) -> dict[str, float]:
    """Return the mean leave-one-out `gap`, and the `constant_gap` of the other images' average optimum.

    The first `image_count` samples are the user's images. A fold leaves out one of them, and all that derive from it.
    """
    gaps = []
    for i in np.linspace(0, image_count - 1, min(image_count, MAX_FOLD_COUNT)).astype(int):
        adapter = fit_adapter([sample for sample in samples if sample.image_index != i], denoiser)
        others = np.delete([sample.label.best.point for sample in samples[:image_count]], i, axis=0)
        median = np.sort(others, axis=0)[len(others) // 2]
        constant = np.where(denoiser.space.continuous_mask, others.mean(axis=0), median)
        prediction = adapter.predict_point(samples[i].features, denoiser)
        gaps.append([samples[i].label.compute_gap(point) for point in (prediction, constant)])
    return dict(zip(("gap", "constant_gap"), np.mean(gaps, axis=0).tolist(), strict=True))
