"""Estimates of an image's noise level and noise spectrum, from the noisy image alone."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from hyperdn_lib.image.conversion import Array, to_float32, to_frame_array
from hyperdn_lib.image.filters import apply_haar_step, split_luma_chroma
from hyperdn_lib.image.patches import ENERGY_FLOOR, PATCH_SIZE, sample_patches
from hyperdn_lib.image.regions import extract_noisy_region, is_thin
from hyperdn_lib.noise.models import NOISES


def _compute_eigenvalues(patches: Array) -> Array:
    """Return the eigenvalues of the covariance of small windows inside `patches`, in ascending order."""
    size = 4 if len(patches) == 3 else 6
    windows = sliding_window_view(patches, (size, size), axis=(1, 2))[:, ::2, ::2]
    vectors = np.array(windows.transpose(3, 1, 2, 0, 4, 5), float, order="C")
    vectors = vectors.reshape(len(vectors), -1, len(patches) * size * size)  # patch, window, sample
    vectors -= vectors.mean(axis=(0, 1))
    # BLAS computes each patch's small product in one thread. For `np.cov` it would start more threads, which then
    # spin for 0.1 s and slow down torch and the solvers.
    scatter = (vectors.mT @ vectors).sum(axis=0)
    return np.linalg.eigvalsh(scatter / (vectors.shape[0] * vectors.shape[1] - 1))


def _select_noise_eigenvalues(eigenvalues: Array) -> Array:
    """Drop the largest eigenvalues until the mean is at most the median, as it is for noise alone. Keep at least 4."""
    counts = np.arange(1, len(eigenvalues) + 1)
    means, medians = eigenvalues.cumsum() / counts, (eigenvalues[(counts - 1) // 2] + eigenvalues[counts // 2]) / 2
    return eigenvalues[: counts[means <= medians].max(initial=4)]


def estimate_sigma(y: ArrayLike) -> float:
    """Estimate σ of white Gaussian noise from the small eigenvalues of patches (Chen, Zhu and Heng 2015)."""
    y = to_frame_array(y)
    if is_thin(y) or 8 < y.shape[0] * y.shape[1] < 1000:  # too few patches: use the median absolute deviation
        second_differences = np.diff(to_float32(y), 2, axis=int(y.shape[1] > y.shape[0]))
        return float(np.median(np.abs(second_differences)) / 0.6745 / 6**0.5)
    patches = sample_patches(extract_noisy_region(y))
    coarse_variances = apply_haar_step(apply_haar_step(patches)[0])[0].var(axis=(1, 2)).sum(axis=0)
    smoothest = patches[..., coarse_variances.argsort()[: max(len(coarse_variances) // 3, 16)]]
    return float(max(_select_noise_eigenvalues(_compute_eigenvalues(smoothest)).mean(), 0) ** 0.5)


def estimate_sigma_precisely(y: Array) -> float:
    """Refine `estimate_sigma` with the diagonal chrominance details of smooth patches, which halves its error.

    For a greyscale image, the result is that of `estimate_sigma`, and at least 0.001.
    """
    sigma, patches = max(estimate_sigma(y), 1e-3), sample_patches(extract_noisy_region(y))
    if len(patches) == 1:
        return sigma
    approximation, details = apply_haar_step(split_luma_chroma(patches)[1])
    texture_energies = np.square(apply_haar_step(approximation)[1]).sum(axis=(0, 1, 2, 3))
    smooth_indices = texture_energies.argsort()[: 2 * patches.shape[3] // 3 + 1]
    return float(np.clip(np.square(details[:, 2, ..., smooth_indices]).mean() ** 0.5, 0.8 * sigma, 1.25 * sigma))


def estimate_rms_noise(y: Array) -> float:
    """Return the RMS of the finest diagonal details over all patches and channels, which is σ for white noise.

    `estimate_sigma` reads only the smoothest patches, which are the least noisy if the noise depends on the signal.
    """
    details = apply_haar_step(sample_patches(extract_noisy_region(y)))[1]
    return float(np.square(details[:, 2]).mean() ** 0.5)


def compute_power_spectrum(patches: Array) -> Array:
    """Return each patch's periodogram under a Hann window, scaled so that white noise gives its variance."""
    window = np.outer(*[np.hanning(PATCH_SIZE + 2)[1:-1]] * 2)[..., None]
    coefficients = np.fft.fft2((patches - patches.mean(axis=(1, 2), keepdims=True)) * window, axes=(1, 2))
    return np.square(np.abs(coefficients)) / np.square(window).sum()


def estimate_coarse_noise(y: Array) -> float:
    """Return the RMS of second-level Haar details in the smoothest patches, which is σ for white noise.

    It uses the chrominance of a colour image.
    """
    chroma = split_luma_chroma(sample_patches(extract_noisy_region(y)))[1]
    details = apply_haar_step(apply_haar_step(chroma)[0])[1]
    return float(np.quantile(np.square(details).mean(axis=(0, 1, 2, 3)), 0.1) ** 0.5)


def estimate_gain(y: ArrayLike, read_noise: bool = True) -> dict[str, float]:
    """Fit `variance = gain * mean + read_noise**2` to the patches. With `read_noise=False`, the intercept is 0."""
    from scipy.optimize import nnls

    patches = sample_patches(extract_noisy_region(to_frame_array(y), None if read_noise else NOISES["poisson"]))
    chroma_details = split_luma_chroma(apply_haar_step(patches)[1][:, 2])[1]  # these contain the least texture
    variance = np.square(chroma_details).mean(axis=(0, 1, 2)).astype(float)
    mean = np.maximum(patches.mean(axis=(0, 1, 2)), 0).astype(float)
    design = np.stack([mean, np.full_like(mean, read_noise)], axis=1)
    fitted, is_inlier = np.full_like(variance, variance.mean()), np.ones(len(variance), bool)
    # Iteratively reweighted least squares: a variance's error is proportional to it, and textured patches are outliers.
    for _ in range(6):
        weight = is_inlier / (fitted + 0.05 * variance.mean() + ENERGY_FLOOR)
        coefficients = nnls(design * weight[:, None], variance * weight)[0]
        fitted = design @ coefficients
        is_inlier = variance <= max(1.6, np.median(variance / (fitted + ENERGY_FLOOR))) * (fitted + ENERGY_FLOOR)
    return {"gain": max(float(coefficients[0]), 1e-4), "read_noise": float(coefficients[1] ** 0.5)}


def compute_periodogram(y: Array) -> Array:
    """Return the windowed power at each frequency, averaged over channels. White noise gives its variance."""
    from scipy.signal.windows import tukey

    channels, window = np.atleast_3d(y), np.outer(tukey(y.shape[0], 0.3), tukey(y.shape[1], 0.3))
    spectrum = np.fft.rfft2((channels - channels.mean(axis=(0, 1))) * window[..., None], axes=(0, 1))
    return np.square(np.abs(spectrum)).mean(axis=2) / np.square(window).sum()


def estimate_sigma_from_spectrum(y: Array, signal_power: Array) -> float:
    """Fit `periodogram = sigma**2 + c * signal_power` at the 60% of the frequencies where that power is lowest."""
    from scipy.optimize import nnls

    is_selected = signal_power <= np.quantile(signal_power, 0.6)
    power, signal = compute_periodogram(y)[is_selected], signal_power[is_selected]
    design = np.stack([np.ones_like(signal), signal / (signal.mean() + 1e-30)], axis=1)
    fitted = np.full_like(power, power.mean() + 1e-30)
    for _ in range(5):  # a periodogram's standard deviation equals its mean
        coefficients = nnls(design / fitted[:, None], power / fitted)[0]
        fitted = design @ coefficients + 1e-30
    return float(coefficients[0] ** 0.5)
