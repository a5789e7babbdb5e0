"""Statistics of a noisy image's patches, which are the inputs of `hyperdn+`.

They are part of the predictor file format: stored weights are valid only with these exact values.

A small image costs mostly NumPy's call overhead, so the `summarise_*` functions process the patches of B images at
once, as a C×16×16×B×N array. They return one row for each image.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.filters import (
    apply_haar_step,
    filter_binomial,
    filter_median,
    filter_median_twice,
    inpaint_samples,
    is_saturated,
    pad_by_reflection,
    split_luma_chroma,
)
from hyperdn_lib.image.patches import ENERGY_FLOOR, PATCH_SIZE, sample_patches

BIN_QUANTILES = np.array([0, 0.08, 0.25, 0.45, 0.65, 0.82, 0.94, 0.99])  # the lower edge of each bin


@lru_cache
def get_bin_layout(sample_count: int) -> tuple[Array, Array]:
    """The start index and the length of each bin in a sorted sample."""
    starts = (BIN_QUANTILES * sample_count).astype(int)
    return starts, np.maximum(np.diff(starts, append=sample_count), 1)


def flatten_images(values: Array) -> Array:
    """Copy a …×B×N array to B rows, one for each image."""
    return np.array(values.transpose(-2, *range(values.ndim - 2), -1), order="C").reshape(values.shape[-2], -1)


def compute_batch_bin_means(values: Array, signed: bool = False) -> Array:
    """Each image's mean of the float32 `values` in each quantile bin. Unlike quantiles, these reflect the tail."""
    rows = flatten_images(values)
    starts, lengths = get_bin_layout(rows.shape[1])
    # Non-negative floats have the same order as their bit patterns, and int32 sorts several times faster.
    (rows if signed else rows.view(np.int32)).sort()
    return np.add.reduceat(rows, starts, axis=1) / lengths


def compute_bin_means(values: Array, signed: bool = False) -> Array:
    """`compute_batch_bin_means` for one image's `values`, of any shape."""
    return compute_batch_bin_means(values.reshape(1, -1), signed)[0]


def compute_masked_bin_means(values: Array, mask: Array) -> Array:
    """`compute_batch_bin_means` of the values in `mask`, and of a zero that keeps the sample non-empty."""
    rows = zip(flatten_images(values), flatten_images(mask), strict=True)
    return np.array([compute_bin_means(np.append(row[row_mask], np.float32(0))) for row, row_mask in rows])


def compute_image_means(values: Array) -> Array:
    """The mean of each image's values, as a B×1 column."""
    return flatten_images(values).mean(axis=1, keepdims=True)


def summarise_images(summarise: Callable[[Array], Array], images: Sequence[ArrayLike]) -> Array:
    """Apply a `summarise_*` function to the patches of `images`, in batches of equal shape."""
    patches = [sample_patches(y) for y in images]
    rows: dict[int, Array] = {}
    for shape in {item.shape for item in patches}:
        indices = [index for index, item in enumerate(patches) if item.shape == shape]
        rows.update(zip(indices, summarise(np.stack([patches[index] for index in indices], axis=-2)), strict=True))
    return np.array([rows[index] for index in range(len(images))])


def iterate_wavelet_energies(approximation: Array) -> Iterator[Array]:
    """Binned energies of the Haar details at four scales, for the channels, the luma and the chroma."""
    for level in range(4):
        approximation, details = apply_haar_step(approximation)
        if level < 2:  # first against second differences separates ramps from steps, which determines TGV's γ
            luma = split_luma_chroma(approximation)[0][0]
            gradient = np.stack([luma[1:] - luma[:-1], (luma[:, 1:] - luma[:, :-1]).swapaxes(0, 1)])
            first, second = np.square(gradient[:, 1:] + gradient[:, :-1]), np.square(gradient[:, 1:] - gradient[:, :-1])
            yield from map(compute_batch_bin_means, (first, second, np.minimum(first, second)))
        for basis_index, coefficients in enumerate((details, *split_luma_chroma(details))):
            energy = coefficients * coefficients
            axial, diagonal = (energy[:, 0] + energy[:, 1]) / 2, energy[:, 2]
            # Sorting dominates the run time, so the finest level is subsampled by 2.
            yield from (compute_batch_bin_means(band[:, :: 1 if level else 2]) for band in (axial, diagonal))
            if basis_index and level < 3:  # mean energy of each patch: the lowest bins measure the noise alone
                yield compute_batch_bin_means((axial + diagonal).mean(axis=(0, 1, 2)))


def iterate_median_energies(median: Array, residual: Array) -> Iterator[Array]:
    """Binned energies of a 3×3 median's residual, which contains the impulses, and of its gradient, which does not."""
    yield from (compute_batch_bin_means(planes**2) for planes in (residual, split_luma_chroma(residual)[1]))
    for lag in (2, 6):
        vertical, horizontal = median[:, lag::2] - median[:, :-lag:2], median[:, :, lag::2] - median[:, :, :-lag:2]
        yield compute_batch_bin_means(vertical**2 + horizontal.swapaxes(1, 2) ** 2)


def iterate_unsaturated_energies(plane: Array) -> Iterator[Array]:
    """Binned squared differences of unsaturated neighbours: the texture that impulse removal would smooth."""
    unsaturated, centre = ~is_saturated(plane), np.s_[1:-1, 1:-1]
    for neighbour in (np.s_[1:-1, 2:], np.s_[2:, 1:-1], np.s_[2:, 2:]):
        mask = unsaturated[centre] & unsaturated[neighbour]
        yield compute_masked_bin_means(np.square(plane[centre] - plane[neighbour]), mask)


def summarise_general(patches: Array) -> Array:
    """The general network's input: bin means and fractions, which do not depend on the image's size."""
    image_count, subset = patches.shape[-2], patches[..., :: 1 + patches.shape[-1] // 128].copy()
    median, interior = filter_median(subset), subset[:, 1:-1, 1:-1]
    residual, saturated = interior - median, is_saturated(interior)
    magnitude, brightness = np.abs(residual), median.mean(axis=(1, 2))
    patch_energies = flatten_images(np.square(residual).mean(axis=(1, 2)))
    energy_by_brightness = np.take_along_axis(patch_energies, flatten_images(brightness).argsort(), axis=1)
    energies = [
        *iterate_wavelet_energies(patches),
        *iterate_median_energies(median, residual),
        *iterate_unsaturated_energies(patches[len(patches) // 2]),
        compute_masked_bin_means(np.square(residual), ~saturated),
        # The mean of each third, since the variance of Poisson noise grows with brightness.
        np.repeat(energy_by_brightness, 3, axis=1).reshape(image_count, 3, -1).mean(axis=2),
    ]
    is_outlier = magnitude > 0.15
    masks = [is_outlier, magnitude > 0.3, magnitude > 0.5, magnitude == 0, saturated, saturated & is_outlier]
    groups = (  # the offsets centre each group near 0
        np.log10(np.hstack(energies) + ENERGY_FLOOR) + 3,
        np.log10(np.hstack([compute_image_means(mask) for mask in masks]) + 1e-3) + 1.5,
        4 * compute_batch_bin_means(brightness, signed=True) - 2,
        np.full((image_count, 1), len(patches) == 1),
    )
    return np.hstack(groups, dtype=np.float32)


def summarise_gaussian(patches: Array) -> Array:
    """The Gaussian specialist's input: wavelet energies, the saturated fraction and the brightness distribution."""
    energies = np.hstack([*iterate_wavelet_energies(patches), compute_image_means(is_saturated(patches)) + 1e-3])
    brightness = compute_batch_bin_means(patches[:, ::2, ::2].mean(axis=(1, 2)), signed=True)
    is_grey = np.full((len(energies), 1), len(patches) == 1)
    return np.hstack([np.log10(energies + ENERGY_FLOOR) + 3, 4 * brightness - 2, is_grey], dtype=np.float32)


def has_saturated_impulses(y: ArrayLike) -> bool:
    """Whether over 80% of the outliers near 0 or 1 equal 0 or 1 exactly. After JPEG, at most two thirds do."""
    patches = sample_patches(y, 128)
    interior = patches[:, 1:-1, 1:-1]
    outliers = interior[(np.abs(interior - filter_median(patches)) > 0.3) & (np.abs(interior - 0.5) > 0.35)]
    return bool(np.count_nonzero(is_saturated(outliers)) > 0.8 * outliers.size)


def summarise_impulses(patches: Array) -> Array:
    """The impulse specialist's input: the error that remaining impulses cause, and the detail that removal destroys.

    The vector is short to limit overfitting, since the optimum of a small crop varies with the noise realisation.
    """
    black, white = ((patches == value).sum(axis=(1, 2), dtype=np.uint16) / PATCH_SIZE**2 for value in (0, 1))
    # Highlights and shadows also saturate, so count black samples in bright patches and white ones in dark patches.
    opposite = compute_image_means(np.where(patches.mean(axis=(1, 2)) > 0.5, black, white))
    rarer = np.minimum(compute_image_means(black), compute_image_means(white))
    amounts = 2 * np.hstack([opposite, rarer, compute_image_means(black + white) / 2])
    # Treat each channel as a separate patch. For a large image, keep one channel of each patch.
    is_large = len(patches) * patches.shape[-1] > 512
    patches = np.concatenate([plane[..., i::3] if is_large else plane for i, plane in enumerate(patches)], axis=-1)[
        None
    ]
    image = inpaint_samples(patches, is_saturated(patches), filter_median_twice(patches))
    energies = [compute_image_means(np.square(image)), compute_image_means(np.square(1 - image))]
    for lag in (1, 2, 4):
        head, tail, full = np.s_[:-lag], np.s_[lag:], np.s_[:]
        for directions in (
            ((head, full, tail, full), (full, head, full, tail)),  # vertical and horizontal
            ((head, head, tail, tail), (head, tail, tail, head)),  # the two diagonals
        ):
            pair = [compute_image_means(np.square(image[:, a, b] - image[:, c, d])) for a, b, c, d in directions]
            energies.append(np.sort(np.hstack(pair)))
    for _ in range(4):  # like a median filter, L1-TV removes small structures regardless of their contrast
        filtered = filter_median(pad_by_reflection(image))
        removed, image = np.abs(image - filtered)[:, 2:-2, 2:-2], filtered
        patch_energies = np.square(removed).mean(axis=(0, 1, 2))
        mean, mean_square, mean_removed = map(compute_image_means, (patch_energies, patch_energies**2, removed))
        energies += [mean, mean_square**0.5, mean_removed**2]
    groups = 20 * amounts, np.log10(amounts[:, :1] + 1e-3), 2 * np.log10(np.hstack(energies) + ENERGY_FLOOR) + 6
    return np.hstack(groups, dtype=np.float32)


def compute_inpainted_statistics(y: ArrayLike) -> Array:
    """Extra inputs for mixtures: gradient and detail energies at five scales, after inpainting probable impulses."""
    patches = sample_patches(y, 128)
    median = filter_median_twice(patches)
    impulse_mask = is_saturated(patches)
    if impulse_mask.mean() < 0.01:  # noise was added after the impulses: select samples nearer 0 or 1 than the median
        impulse_mask = np.abs(patches - 0.25 - median / 2) > 0.3
    image = inpaint_samples(patches, impulse_mask, median)
    energies = [np.array([impulse_mask.mean() ** 2])]
    for scale in range(5):
        vertical, horizontal = np.diff(image, axis=1)[:, :, :-1], np.diff(image, axis=2)[:, :-1]
        luma = vertical.mean(axis=0) ** 2 + horizontal.mean(axis=0) ** 2
        filtered = filter_binomial(image if scale < 2 else filter_binomial(image))
        energies += map(
            compute_bin_means, (vertical**2 + horizontal**2, luma, luma.mean(axis=(0, 1)), np.square(image - filtered))
        )
        image = filtered
    return np.log10(np.concatenate(energies, dtype=np.float32) + ENERGY_FLOOR) + 3


def compute_contrasts(y: ArrayLike, sigma: float) -> list[float]:
    """log₁₀ of the luma detail energy relative to the noise variance, at Haar levels 0 and 2."""
    approximation, contrasts = split_luma_chroma(sample_patches(y))[0], []
    for _ in range(3):
        approximation, details = apply_haar_step(approximation)
        contrasts.append(float(np.log10(np.square(details).mean() / sigma**2 + 0.1)))
    return contrasts[::2]
