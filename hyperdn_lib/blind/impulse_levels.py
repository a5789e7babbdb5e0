"""Finds the intensity range in which an image's impulses are 0 and 1, as they are in the networks' training data."""

import numpy as np
from scipy.ndimage import median_filter

from hyperdn_lib.image.conversion import Array, to_finite_float
from hyperdn_lib.image.intensity import IntensityRange, compute_robust_range

MIN_IMPULSE_COUNT = 10  # of each sign, to estimate their levels
MIN_IMPULSE_FRACTION = 0.005  # of each sign, for a fit to be trusted
MIN_LEVEL_PRECISION = 0.01  # a fitted level that is this close to 0 or 1 is rounded to it
MIN_EXACT_FRACTION = 0.5  # if more of the impulses lie exactly on their two levels, no other noise was added to them
MAX_SPAN_RATIO = 2  # levels that are further apart than this multiple of the image's range are hot pixels
FIT_SAMPLE_COUNT = 6000


def fit_impulse_levels(values: Array, medians: Array) -> tuple[float, float]:
    """Fit the dark and bright impulse levels by EM. The mixture's components are the local median and those levels."""
    levels, deviations = np.quantile(values, [0.02, 0.98]), np.full(3, np.abs(values - medians).mean() + 1e-3)
    weights = np.array([0.9, 0.05, 0.05])
    for _ in range(30):
        distances = np.square([values - medians, values - levels[0], values - levels[1]])
        posterior = (weights / deviations)[:, None] * np.exp(-distances / (2 * deviations**2)[:, None]) + 1e-12
        posterior /= posterior.sum(axis=0)
        weights, levels = posterior.mean(axis=1), posterior[1:] @ values / posterior[1:].sum(axis=1)
        deviations = np.sqrt((posterior * distances).mean(axis=1) / weights) + 1e-3
        deviations[1:] = np.minimum(deviations[1:], 2 * deviations[0])
    lower, upper = np.quantile(medians, [0.25, 0.75])
    is_valid = weights.min() > MIN_IMPULSE_FRACTION and levels[0] < lower + deviations[0] and levels[1] > upper + 1e-3
    # A level that equals 0 or 1 within the fit's precision is rounded to that value.
    levels = np.where(np.abs(levels - (0, 1)) < np.maximum(deviations[1:], MIN_LEVEL_PRECISION), (0, 1), levels)
    return (float(levels[0]), float(levels[1])) if is_valid else (0, 1)


def align_with_impulses(y: Array, is_impulse: Array, initial: IntensityRange) -> IntensityRange:
    """Return the range that maps the two impulse levels of `y` to 0 and 1, or `initial` if there are no such levels."""
    samples = to_finite_float(y[..., : is_impulse.shape[2]])
    values, midpoint = samples[is_impulse], np.mean(compute_robust_range(samples))
    dark, bright = values[values < midpoint], values[values > midpoint]
    if min(len(dark), len(bright)) < MIN_IMPULSE_COUNT:
        return initial
    low, high = float(np.median(dark)), float(np.median(bright))
    if np.isin(values, (low, high)).mean() <= MIN_EXACT_FRACTION:  # other noise biases the impulses' medians
        normalised = initial.normalise(samples)
        medians, stride = median_filter(normalised, (3, 3, 1)), normalised.size // FIT_SAMPLE_COUNT | 1
        levels = fit_impulse_levels(normalised.ravel()[::stride], medians.ravel()[::stride])
        if levels == (0, 1):
            return initial
        low, high = (initial.black + level * initial.span for level in levels)
    return IntensityRange(low, high) if high - low < MAX_SPAN_RATIO * initial.span else initial
