"""Eight denoisers that the predictor was not trained on. Notebook 10 adapts it to each, and `hyperdn verify` too."""

import numpy as np
from scipy import fft, ndimage, signal
from skimage.restoration import denoise_nl_means, denoise_wavelet

from hyperdn_lib.api import solve
from hyperdn_lib.denoisers.base import Denoiser
from hyperdn_lib.image.conversion import Array

# Each function's name is the denoiser's name in the committed tables.


def non_local_means(y: Array, h: float, size: int = 5) -> Array:
    """Average similar patches of side `size`. A larger `h` accepts less similar patches."""
    return denoise_nl_means(y, patch_size=size, patch_distance=4, h=h, channel_axis=-1)


def wavelet(y: Array, sigma: float, mode: str = "soft") -> Array:
    """Threshold the wavelet coefficients for the noise level `sigma`."""
    return denoise_wavelet(y, sigma=sigma, mode=mode, channel_axis=-1, convert2ycbcr=True)


def inverse_tv(y: Array, trust: float) -> Array:
    """Apply TV, with a parameter that decreases as the noise level increases."""
    return solve(y, "l2-tv", lam=trust**-0.5)


def blur(y: Array, width: float) -> Array:
    """Apply a Gaussian filter with the standard deviation `width`."""
    return ndimage.gaussian_filter(y, width, axes=(0, 1))


def blend(y: Array, keep: float) -> Array:
    """Mix the fraction `keep` of the noisy image with a blurred copy."""
    return keep * y + (1 - keep) * blur(y, 1.5)


def wiener(y: Array, power: float) -> Array:
    """Apply a local 5×5 Wiener filter for the noise variance `power`."""
    return np.dstack([signal.wiener(channel, 5, power) for channel in np.moveaxis(y, 2, 0)])


def low_pass(y: Array, cutoff: float) -> Array:
    """Attenuate the frequencies above `cutoff`, a fraction of the Nyquist frequency."""
    frequency = np.hypot(*np.meshgrid(*(np.arange(n) / n for n in y.shape[:2]), indexing="ij"))[..., None]
    return fft.idctn(fft.dctn(y, axes=(0, 1)) / (1 + (frequency / cutoff) ** 4), axes=(0, 1))


def perona_malik(y: Array, edge: float) -> Array:
    """Run 12 steps of a diffusion that stops at differences larger than `edge`."""
    for _ in range(12):
        padded = np.pad(y, ((1, 1), (1, 1), (0, 0)), "edge")
        steps = padded[2:, 1:-1] - y, padded[:-2, 1:-1] - y, padded[1:-1, 2:] - y, padded[1:-1, :-2] - y
        y = y + 0.2 * sum(step / (1 + np.mean(step**2, axis=2, keepdims=True) / edge**2) for step in steps)
    return y


EXAMPLE_DENOISERS = {
    denoiser.name: denoiser
    for denoiser in (
        Denoiser(non_local_means, h=(0.003, 0.5)),
        Denoiser(wavelet, sigma=(0.002, 1)),
        Denoiser(inverse_tv, trust=(1, 1e6)),
        Denoiser(blend, keep=(-0.5, 1, "linear")),
        Denoiser(blur, width=(0.2, 5)),
        Denoiser(wiener, power=(1e-5, 1)),
        Denoiser(low_pass, cutoff=(0.03, 5)),
        Denoiser(perona_malik, edge=(0.001, 1)),
    )
}
