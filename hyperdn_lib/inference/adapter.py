"""Adapters: linear models on a predictor's features, which add a denoiser without retraining a network."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hyperdn_lib.denoisers.base import Denoiser
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.noise.base import Noise
from hyperdn_lib.noise.estimation import estimate_rms_noise, estimate_sigma, estimate_sigma_precisely

KEY_FEATURES = [1, 3, -2, -1]  # indices of the adapter features: noise level, content and the two contrasts
EXTRAPOLATION_THRESHOLD = 0.15  # decades of noise level outside the training samples' range
STORED_NAMES = {"label_count": "labels", "anchors": "places", "best_points": "bests"}  # field → key in a file


@dataclass(frozen=True)
class Adapter:
    """Predicts search coordinates as `(features - centre) @ weights`.

    Without `anchors`, that is the whole model. `hd.adapt` also stores its training samples, and fits one weight matrix
    for each option, that is, each combination of integer and categorical parameter values.
    """

    centre: Array
    weights: Array  # features × coordinates; with `anchors`, options × features × coordinates
    label_count: int
    anchors: Array | None = None  # the KEY_FEATURES of each training sample
    best_points: Array | None = None  # the optimal search coordinates of each training sample
    regrets: Array | None = None  # a linear model of each option's regret, on (1, *KEY_FEATURES)
    metric: str | None = None
    ranges: dict[str, Any] | None = None
    trust: dict[str, Any] | None = None  # the leave-one-out gaps, or the reason why they are unknown
    ignores_bound_values: bool = False  # true for adapters from file formats 1 to 3, whose keys omit bound values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Adapter) and self.to_dict() == other.to_dict()

    def to_dict(self) -> dict[str, Any]:
        """The JSON object that a predictor file stores; see docs/formats.md."""
        return {
            STORED_NAMES.get(name, name): value.tolist() if isinstance(value, np.ndarray) else value
            for name, value in vars(self).items()
            if value is not None
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Adapter:
        """The inverse of `to_dict`."""
        field_names = {key: name for name, key in STORED_NAMES.items()}
        values: dict[str, Any] = {
            k: np.array(value) if isinstance(value, list) else value for k, value in stored.items()
        }
        return cls(**{field_names.get(key, key): value for key, value in values.items()})

    def predict_point(self, features: Array, denoiser: Denoiser) -> Array:
        """The search coordinates for one image. With `anchors`, `features` must come from `refine_features`."""
        space, bounds = denoiser.space, (denoiser.space.lower, denoiser.space.upper)
        if self.anchors is None or self.best_points is None:
            return np.clip((features - self.centre) @ self.weights, *bounds)
        clipped = np.clip(features[KEY_FEATURES], self.anchors.min(axis=0), self.anchors.max(axis=0))
        if abs(features[1] - clipped[0]) > EXTRAPOLATION_THRESHOLD:
            return extrapolate_point(self.anchors[:, 0], self.best_points, features[1], denoiser).clip(*bounds)
        features = features.copy()
        features[KEY_FEATURES[1:]] = clipped[1:]  # the linear model is valid only within the samples' range
        option = int((np.r_[1, clipped] @ self.regrets).argmin())
        point = (features - self.centre) @ self.weights[option]
        if len(self.weights) == 1:  # one model for all options: categorical values come from the nearest sample
            nearest = np.square(self.anchors - clipped).sum(axis=1).argmin()
            point = np.where([bool(item.choices) for item in space.hyperparameters], self.best_points[nearest], point)
        return np.clip(point, *bounds)


def refine_features(features: Array, y: Array, noise: Noise, is_user_image: bool = True) -> Array:
    """Insert an indicator that separates user images from bundled ones, and re-estimate the noise level."""
    features = np.insert(features, 4, 0.3 * is_user_image)
    if noise.is_white_gaussian or not noise.is_built_in:
        level = (
            estimate_sigma_precisely(y) if noise.is_built_in else max(estimate_rms_noise(y), estimate_sigma(y), 1e-3)
        )
        features[1:3] = np.log10(level / 0.07) ** np.array([1, 2])
    return features


def extrapolate_point(levels: Array, best_points: Array, level: float, denoiser: Denoiser) -> Array:
    """The mean optimum of the samples nearest to the log noise `level`, moved along a ridge-regression trend.

    Only samples with the nearest one's discrete parameter values count. The step is at most half a decade.
    """
    order = np.abs(levels - level).argsort()
    matching = order[(best_points[order] == best_points[order[0]])[:, ~denoiser.space.continuous_mask].all(axis=1)]
    nearest, offsets = matching[: len(matching) // 10 + 1], levels[matching] - levels[matching].mean()
    prior_slope = np.array([item.noise_exponent or 0 for item in denoiser.space.hyperparameters])
    slope = (offsets @ best_points[matching] + 0.1 * prior_slope) / (offsets @ offsets + 0.1)
    return best_points[nearest].mean(axis=0) + slope * np.clip(level - levels[nearest].mean(), -0.5, 0.5)
