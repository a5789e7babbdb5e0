"""95% confidence intervals for means over training seeds and test images.

Each sample is an array of seeds × images. Seeds and photographs are two independent sources of variation, so their
variances add; crops of one photograph count as one cluster. Gaps are positive and skewed, so the interval of a mean
is formed on the log scale. docs/verdicts.md describes the method.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from hyperdn_lib.image.conversion import Array


class Interval(NamedTuple):
    """An estimate with its 95% bounds, and the parts of its variance that come from photographs and from seeds."""

    estimate: float
    lower: float
    upper: float
    photo_variance: float
    seed_variance: float

    def __str__(self) -> str:
        return f"{self.estimate:.3f} ({self.lower:.3f} to {self.upper:.3f})"


class Influence(NamedTuple):
    """Each photograph's and each seed's contribution to the error of an estimate, to first order."""

    photos: Array
    seeds: Array

    def compute_variances(self) -> tuple[float, float]:
        """Return the variance that the photographs add, and the variance that the seeds add."""
        photo_variance, seed_variance = (len(part) / max(len(part) - 1, 1) * float(part @ part) for part in self)
        return photo_variance, seed_variance

    def compute_half_width(self) -> float:
        """Return Student's half-width, with Satterthwaite's degrees of freedom. It is NaN for a single photograph."""
        if len(self.photos) < 2:
            return np.nan
        variances = np.array(self.compute_variances())
        if not variances.any():
            return 0.0
        counts = np.array([len(self.photos), max(len(self.seeds), 2)])
        degrees_of_freedom = 1 / ((variances / variances.sum()) ** 2 / (counts - 1)).sum()
        return float(stdtrit(degrees_of_freedom, 0.975) * np.sqrt(variances.sum()))


def compute_influence(values: Array, photos: Sequence[object] | Array) -> Influence:
    """Return the influence on the mean of `values`, whose columns come from the given `photos`."""
    deviations = (values - values.mean()) / values.size
    cluster_indices, _ = pd.factorize(np.asarray(photos))
    return Influence(np.bincount(cluster_indices, deviations.sum(axis=0)), deviations.sum(axis=1))


def compute_mean_interval(values: Array, photos: Sequence[object] | Array) -> Interval:
    """Return the interval of the mean: on the log scale for gaps, and symmetric if `values` have both signs.

    A gap can be slightly negative, since an oracle's search has a finite precision. Such values count as gaps while
    the negative ones amount to under a tenth of the positive ones.
    """
    mean, influence = float(values.mean()), compute_influence(values, photos)
    half_width = influence.compute_half_width()
    if -values[values < 0].sum() < 0.1 * values[values > 0].sum():
        factor = float(np.exp(half_width / mean))
        return Interval(mean, mean / factor, mean * factor, *influence.compute_variances())
    return Interval(mean, mean - half_width, mean + half_width, *influence.compute_variances())


def compute_difference_interval(first: Array, second: Array, photos: Sequence[object] | Array) -> Interval:
    """Return the interval of mean(first) − mean(second), paired by image and by seed.

    An array with one row is a method without seeds. Student's interval of the paired differences is shifted toward
    the side to which they are skewed (Johnson 1978), by the skewness among photographs and among seeds.
    """
    differences = first - second
    mean, influence = float(differences.mean()), compute_influence(differences, photos)
    half_width, variances = influence.compute_half_width(), influence.compute_variances()
    third_moment = float((influence.photos**3).sum() + (influence.seeds**3).sum())
    # The Cornish–Fisher term of the studentised mean at z = 1.96. Only the bound on the long tail's side moves.
    shift = third_moment / sum(variances) * (2 * 1.96**2 + 1) / 6 if any(variances) else 0.0
    return Interval(mean, mean - half_width + min(shift, 0), mean + half_width + max(shift, 0), *variances)


def compute_ratio_interval(numerator: Array, denominator: Array, photos: Sequence[object] | Array) -> Interval:
    """Return the interval of mean(numerator) / mean(denominator), paired by image and by seed, on the log scale."""
    ratio = float(numerator.mean() / denominator.mean())
    influence = compute_influence(numerator / numerator.mean() - denominator / denominator.mean(), photos)
    factor = float(np.exp(influence.compute_half_width()))
    photo_variance, seed_variance = influence.compute_variances()
    return Interval(ratio, ratio / factor, ratio * factor, ratio**2 * photo_variance, ratio**2 * seed_variance)
