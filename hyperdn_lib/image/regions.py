"""The regions of an image that contain noise.

Borders, masks, clipped areas and constant channels contain none, and would bias an estimate of the noise level.
"""

from typing import Protocol

import numpy as np

from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.patches import PATCH_SIZE, extract_blocks, make_montage

SMALL_BLOCK_COUNT, LARGE_BLOCK_COUNT = 96, 4096  # the sample sizes of a quick check and of a thorough one


class NoiseTraits(Protocol):
    """The attributes of a `Noise` that this package reads. None stands for a noise that has neither."""

    is_sparse: bool
    has_poisson: bool


def _get_window_corners(array: Array) -> tuple[Array, ...]:
    """Return four views: the samples of every 2×2 window. The first two axes are spatial, here and below."""
    return array[:-1, :-1], array[:-1, 1:], array[1:, :-1], array[1:, 1:]


def _find_constant_windows(array: Array) -> Array:
    """Return the mask of 2×2 windows whose samples are equal."""
    first, *others = _get_window_corners(array)
    return np.logical_and.reduce([first == other for other in others])


def _find_flat_samples(array: Array) -> Array:
    """Return the mask of samples inside a constant 4×4 square, which does not occur under noise."""
    if min(array.shape[:2]) < 4:
        return np.zeros(array.shape, bool)
    mask = _find_constant_windows(array)
    for _ in range(2):  # erosion
        mask = np.logical_and.reduce(_get_window_corners(mask))
    for _ in range(3):  # dilation
        mask = np.logical_or.reduce(_get_window_corners(np.pad(mask, [(1, 1)] * 2 + [(0, 0)] * (array.ndim - 2))))
    return mask


def _find_fill_samples(array: Array) -> Array:
    """Return the mask of flat samples in a border, a masked area or a clipped area.

    JPEG compression also leaves flat areas, but their values mostly occur in textured areas too.
    """
    mask = _find_flat_samples(array)
    values, counts = np.unique(array[mask], return_counts=True)
    is_common = counts > 0.001 * array.size
    candidates = zip(values[is_common], counts[is_common], strict=True)
    return mask & np.isin(array, [value for value, count in candidates if count > 0.5 * (array == value).sum()])


def is_non_constant(channel: Array) -> bool:
    """Return whether an H×W channel has more than one value. A subsample is tested first, for speed."""
    return bool((channel[::16, ::16] != channel[0, 0]).any() or (channel != channel[0, 0]).any())


def is_thin(y: Array) -> bool:
    """Return whether `y` is a strip that is narrower than half a patch and at least two patches long."""
    return min(y.shape[:2]) < PATCH_SIZE // 2 and max(y.shape[:2]) >= 2 * PATCH_SIZE


def _fold_strip(y: Array) -> Array:
    """Cut a thin H×W×C strip into segments one patch long, and stack them vertically."""
    strip = y if y.shape[0] < y.shape[1] else y.swapaxes(0, 1)
    segments = strip[:, : strip.shape[1] // PATCH_SIZE * PATCH_SIZE].reshape(len(strip), -1, PATCH_SIZE, y.shape[2])
    return segments.swapaxes(0, 1).reshape(-1, PATCH_SIZE, y.shape[2])


def extract_noisy_region(y: Array, noise: NoiseTraits | None = None) -> Array:
    """Return a greyscale or RGB image, made of parts of `y`, in which every patch contains noise.

    The result is `y` itself if all of it is noisy, or if no usable part is.
    """
    image, is_sparse = np.atleast_3d(y), noise is not None and noise.is_sparse
    channels = [i for i in range(image.shape[2]) if is_non_constant(image[..., i])] or [0]
    if is_thin(y):
        y = image = _fold_strip(image)
    if len(channels) < image.shape[2] or len(channels) not in (1, 3):  # not RGB: stack the channels as greyscale
        y = image = np.concatenate([image[..., i : i + 1] for i in channels])
    if (
        min(image.shape[:2]) < PATCH_SIZE
        or _find_constant_windows(extract_blocks(image, SMALL_BLOCK_COUNT)).mean() < 0.002
    ):
        return y
    # Impulses and low photon counts leave many samples unchanged, so only a wholly constant block is evidence of fill.
    blocks = extract_blocks(image)
    is_fill = (blocks == blocks[0, 0]).all(axis=(0, 1, 2)) if is_sparse else _find_fill_samples(blocks)
    if is_fill.mean() < 0.01:
        return y
    for size in (PATCH_SIZE, PATCH_SIZE // 2):  # smaller blocks fit the holes of a fine mask
        blocks = extract_blocks(image, LARGE_BLOCK_COUNT, size, margin=3)  # the margin detects fill at a block's edge
        blocks, is_fill = blocks[3:-3, 3:-3], _find_fill_samples(blocks)[3:-3, 3:-3]
        is_fill = is_fill & is_fill.all(axis=2, keepdims=True) if is_sparse else is_fill
        is_noisy = ~is_fill.any(axis=(0, 1, 2))
        if is_noisy.mean() > 0.3 * (1 - is_fill.any(axis=2).mean()) and is_noisy.sum() * size**2 >= 4 * PATCH_SIZE**2:
            fill_values, blocks = np.unique(blocks[is_fill]), blocks[..., is_noisy]
            # Blocks of clean text contain no flat 4×4 square either, but much background between the letters.
            is_background = _find_constant_windows(blocks) & np.isin(blocks[1:, 1:], fill_values)
            return make_montage(blocks) if is_background.mean() < 0.12 else y
    return y


def compute_noise_mask(y: Array, noise: NoiseTraits | None = None) -> Array | float:
    """Return 1 for samples with noise and 0 for fill, or the scalar 1 if `y` has no fill."""
    return 1.0 if extract_noisy_region(y, noise) is y else (~_find_fill_samples(y)).astype(np.float32)


def measure_roughness(blocks: Array) -> float:
    """Return the median magnitude of the diagonal Haar details, which is 0.67σ for white Gaussian noise."""
    a, b, c, d = _get_window_corners(blocks.astype(float))
    return float(np.median(np.abs(a - b - c + d)[::2, ::2])) / 2


def is_noise_free(channel: Array) -> bool:
    """Return whether an H×W channel is as smooth as a mask or an alpha matte. 8-bit quantisation is not noise."""
    blocks = extract_blocks(extract_noisy_region(channel), SMALL_BLOCK_COUNT).astype(float)
    return bool(measure_roughness(blocks) <= 0.0025 * np.ptp(blocks))
