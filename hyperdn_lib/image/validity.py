"""Finds the pixels that hold no measurement, and replaces them so that they affect no estimate and no valid pixel."""

from functools import reduce

import numpy as np

from hyperdn_lib.image.conversion import Array, to_finite_float
from hyperdn_lib.image.patches import MAX_PATCH_COUNT, PATCH_SIZE, extract_blocks, stack_vertically

MIN_RUN_LENGTH = 11  # pixels of one value in a row or a column. It exceeds the side of a JPEG block, and is odd
MIN_RUN_FRACTION = 0.75  # of the pixels that have a fill value, at least this fraction lies in such runs
MIRROR_WIDTH = 8  # pixels
MIN_EXTREME_FRACTION = 0.004  # the robust intensity range ignores extreme values that are rarer than this
MIN_EXTREME_GAP = 10  # the distance from an extreme value to all other values, over their range


def find_extreme_values(y: Array) -> list[float | None]:
    """Return the lowest and the highest value of `y`, each only if it is frequent and far from all other values.

    Such a value marks missing data or hot pixels.

    >>> find_extreme_values(np.resize([0.25, 0.5, 0.75, -9999], (16, 16)))
    [-9999.0, None]
    """
    samples = to_finite_float(extract_blocks(y)).ravel()
    extreme_values: list[float | None] = []
    for value in (float(samples.min()), float(samples.max())):
        others = samples[samples != value]
        is_frequent = 0 < others.size < (1 - MIN_EXTREME_FRACTION) * samples.size
        low, high = (float(others.min()), float(others.max())) if is_frequent else (value, value)
        is_extreme = 0 < MIN_EXTREME_GAP * (high - low) < max(low - value, value - high)
        extreme_values.append(value if is_extreme else None)
    return extreme_values


def _are_pixels_equal(first: Array, second: Array) -> Array:
    return reduce(np.logical_and, np.moveaxis(first == second, 2, 0))  # several times faster than `all(axis=2)`


def find_constant_pixels(y: Array) -> Array:
    """Return the H×W mask of the borders, stripes and clipped regions of an H×W×C image.

    These are runs of one of two fill values, and the gaps narrower than three pixels between them. The mask is
    empty if most other pixels lie in such gaps: the constant value is then the paper of a drawing, or a count of zero.
    """
    from scipy.ndimage import grey_opening, minimum_filter1d

    run_values = []
    for image in (y, y.swapaxes(0, 1)):
        is_repeated = _are_pixels_equal(image[1:], image[:-1])
        run_values.append(image[1:][minimum_filter1d(is_repeated, MIN_RUN_LENGTH - 1, axis=0, mode="constant")])
    candidates = np.concatenate(run_values)
    is_constant = np.zeros(y.shape[:2], bool)
    if not len(candidates):
        return is_constant
    values, counts = np.unique(candidates[:: 1 + len(candidates) // 1000], axis=0, return_counts=True)
    for value in values[counts.argsort()[-2:]]:
        is_equal = _are_pixels_equal(y, value)
        in_row, in_column = (grey_opening(is_equal, size) for size in ((1, MIN_RUN_LENGTH), (MIN_RUN_LENGTH, 1)))
        in_run = in_row if len(y) == 1 else in_column if y.shape[1] == 1 else in_row | in_column
        # A count of zero also forms runs, but it is common outside them too.
        is_rare_elsewhere = (is_equal & ~in_run).sum() <= (1 - MIN_RUN_FRACTION) * (~in_run).sum()
        if is_rare_elsewhere and in_run.sum() >= MIN_RUN_FRACTION * is_equal.sum():
            is_constant |= in_run
    is_valid = grey_opening(~is_constant, (3, 3))
    return ~is_valid & (2 * is_valid.sum() > (~is_constant).sum())


def fill_invalid(y: Array, is_invalid: Array) -> Array:
    """Return `y` with each invalid sample replaced by its mirror image in the nearest valid one.

    A mirror image has the noise of the valid region. Where it is invalid too, the nearest valid sample is used.
    `is_invalid` is H×W, or has the shape of `y`. If no sample is valid, the result is zero.

    >>> fill_invalid(np.array([[9, 9, 1, 2, 3]]), np.array([[True, True, False, False, False]])).tolist()
    [[2, 1, 1, 2, 3]]
    """
    from scipy.ndimage import distance_transform_edt

    if not is_invalid.any():
        return y
    if is_invalid.ndim == 3:
        return np.dstack([fill_invalid(y[..., i], is_invalid[..., i]) for i in range(y.shape[2])])
    if is_invalid.all():
        return np.zeros_like(y)
    targets = np.array(np.nonzero(is_invalid))
    nearest = distance_transform_edt(is_invalid, return_distances=False, return_indices=True)[:, is_invalid]
    mirrored = 2 * nearest - targets - np.sign(nearest - targets)
    mirrored = np.clip(mirrored, 0, np.subtract(is_invalid.shape, 1)[:, None])
    filled = y.copy()
    filled[is_invalid] = y[tuple(np.where(is_invalid[tuple(mirrored)], nearest, mirrored))]
    return filled


def fill_missing(y: Array, is_missing: Array) -> Array:
    """Return `y` with its missing samples mirrored near the valid ones, and constant beyond.

    No denoiser then reads a missing value, and the estimators skip the constant regions.
    """
    from scipy.ndimage import minimum_filter

    if is_missing.all() or not is_missing.any():
        return fill_invalid(y, is_missing)
    is_distant = minimum_filter(is_missing, 2 * MIRROR_WIDTH + 1, axes=(0, 1))
    return np.where(is_distant, np.median(y[~is_missing]).astype(y.dtype), fill_invalid(y, is_missing))


def sample_valid_region(y: Array, is_invalid: Array, block_size: int = PATCH_SIZE) -> Array:
    """Return `y` if all its pixels are valid, and else a column of its most valid blocks, with gaps filled."""
    if not is_invalid.any() or min(y.shape[:2]) < block_size:
        return fill_invalid(y, is_invalid)
    max_count = MAX_PATCH_COUNT * PATCH_SIZE**2 // block_size**2
    blocks, masks = (extract_blocks(array, 8 * max_count, block_size) for array in (y, is_invalid))
    valid_fractions = 1 - masks.mean(axis=(0, 1, 2))
    indices = np.flatnonzero(valid_fractions >= 0.8 * valid_fractions.max())
    indices = indices[:: 1 + (len(indices) - 1) // max_count]
    return fill_invalid(stack_vertically(blocks[..., indices]), stack_vertically(masks[..., indices])[..., 0])
