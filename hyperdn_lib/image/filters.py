"""Small transforms and 3×3 filters. Unless stated otherwise, they work on C×H×W×N patches."""

from functools import reduce

import numpy as np

from hyperdn_lib.image.conversion import OPPONENT, Array


def apply_haar_step(patches: Array) -> tuple[Array, Array]:
    """Return one orthonormal Haar level: the approximation, and the three detail bands stacked on axis 1.

    The bands are horizontal, vertical and diagonal.
    """
    row_sum, row_difference = patches[:, 0::2] + patches[:, 1::2], patches[:, 0::2] - patches[:, 1::2]
    a, b, c, d = row_sum[:, :, 0::2], row_sum[:, :, 1::2], row_difference[:, :, 0::2], row_difference[:, :, 1::2]
    return (a + b) / 2, np.stack([a - b, c + d, c - d], axis=1) / 2


def split_luma_chroma(patches: Array) -> tuple[Array, Array]:
    """Return the luminance channel and the two chrominance channels. Greyscale patches are returned as both."""
    if len(patches) == 1:
        return patches, patches
    opponent = np.einsum("ij,j...->i...", OPPONENT, patches)
    return opponent[:1], opponent[1:]


def _compute_median_of_three(a: Array, b: Array, c: Array) -> Array:
    return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))


def filter_median(patches: Array) -> Array:
    """Return the median of the row medians of each 3×3 window. The one-pixel border is dropped."""
    row_medians = _compute_median_of_three(patches[:, :, :-2], patches[:, :, 1:-1], patches[:, :, 2:])
    return _compute_median_of_three(row_medians[:, :-2], row_medians[:, 1:-1], row_medians[:, 2:])


def pad_by_reflection(patches: Array) -> Array:
    """Add a one-pixel border."""
    return np.pad(patches, [(0, 0), (1, 1), (1, 1)] + [(0, 0)] * (patches.ndim - 3), mode="reflect")


def filter_median_twice(patches: Array) -> Array:
    """Apply `filter_median` twice, which removes clusters of impulses too. The shape is preserved."""
    return filter_median(pad_by_reflection(filter_median(pad_by_reflection(patches))))


def is_saturated(values: Array) -> Array:
    """Return the mask of values that are exactly 0 or 1."""
    return (values == 0) | (values == 1)


def filter_binomial(patches: Array) -> Array:
    """Apply the 3×3 binomial filter. The shape is preserved."""
    padded = pad_by_reflection(patches)
    row_sums = padded[:, :, :-2] + 2 * padded[:, :, 1:-1] + padded[:, :, 2:]
    return (row_sums[:, :-2] + 2 * row_sums[:, 1:-1] + row_sums[:, 2:]) / 16


def inpaint_samples(patches: Array, mask: Array, median: Array) -> Array:
    """Replace each sample in `mask` by a weighted mean of its unmasked neighbours or, without any, by `median`."""
    valid = (~mask).astype(np.float32)
    return np.where(mask, (filter_binomial(valid * patches) + 0.02 * median) / (filter_binomial(valid) + 0.02), patches)


def get_neighbours(array: Array) -> list[Array]:
    """Return eight views: the neighbours of `array[1:-1, 1:-1]`. The first two axes are spatial."""
    shifts = np.s_[:-2], np.s_[1:-1], np.s_[2:]
    return [array[rows, columns] for rows in shifts for columns in shifts if not rows == columns == shifts[1]]


def measure_neighbour_excess(values: Array, neighbours: list[Array]) -> tuple[Array, Array]:
    """Return the signed distance of each value outside its neighbours' range, and the width of that range."""
    low, high = reduce(np.minimum, neighbours), reduce(np.maximum, neighbours)
    return np.maximum(values - high, low - values), high - low
