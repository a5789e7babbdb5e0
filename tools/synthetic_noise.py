"""The noises on which the networks of `mapped-tv` train. Each function draws its levels, and returns a noisy `x`."""

import numpy as np
from numpy.random import Generator
from scipy.ndimage import convolve, gaussian_filter, gaussian_filter1d, uniform_filter1d

from hyperdn_lib.image.conversion import Array
from hyperdn_lib.noise.models import add_camera_noise, compress_jpeg
from tools.synthetic_images import draw_log_uniform


def _draw_sigma(rng: Generator) -> float:
    return (rng.uniform(5, 55) if rng.random() < 0.65 else draw_log_uniform(rng, 2, 130)) / 255


def _draw_white_noise(shape: tuple[int, ...], rng: Generator) -> Array:
    return rng.standard_normal(shape, np.float32)


def add_gaussian_noise(x: Array, rng: Generator) -> Array:
    return x + _draw_sigma(rng) * _draw_white_noise(x.shape, rng)


def add_faint_noise(x: Array, rng: Generator) -> Array:
    return x + draw_log_uniform(rng, 0.003, 0.05) * _draw_white_noise(x.shape, rng)


def add_photon_noise(x: Array, rng: Generator, peak_range: tuple[float, float] = (2, 2000)) -> Array:
    """Draw photon counts whose mean at `x` = 1 lies in `peak_range`. Some sensors add read noise."""
    peak = draw_log_uniform(rng, *peak_range)
    read_noise = (rng.random() < 0.35) * draw_log_uniform(rng, 0.05, 2)
    return (rng.poisson(peak * x.clip(0)) + read_noise * _draw_white_noise(x.shape, rng)) / peak


def add_speckle(x: Array, rng: Generator) -> Array:
    """Multiply by the speckle of radar or ultrasound, as an intensity or an amplitude. Some is oversampled."""
    look_count = 1 if rng.random() < 0.3 else draw_log_uniform(rng, 1, 50)
    speckle = rng.gamma(look_count, 1, x.shape)
    if rng.random() < 0.2:
        speckle = gaussian_filter(speckle, rng.uniform(0.4, 1), axes=(0, 1))
    speckle **= rng.choice([1, 1, 0.5])
    return x * speckle / speckle.mean()


def add_rician_noise(x: Array, rng: Generator) -> Array:
    """Return the magnitude of a complex signal with Gaussian noise, as in MRI."""
    real, imaginary = draw_log_uniform(rng, 0.01, 0.2) * _draw_white_noise((2, *x.shape), rng)
    return np.hypot(x + real, imaginary)


def add_monochrome_grain(x: Array, rng: Generator) -> Array:
    """Add noise that is wholly or mostly the same in all channels."""
    grain = _draw_white_noise((*x.shape[:2], 1), rng)
    grain = grain + (rng.random() < 0.3) * rng.random() * _draw_white_noise(x.shape, rng)
    grain = gaussian_filter(grain, (rng.random() < 0.3) * rng.uniform(0.4, 0.9), axes=(0, 1))
    return x + rng.uniform(4, 45) / 255 * grain / grain.std()


def add_uneven_noise(x: Array, rng: Generator) -> Array:
    """Add white noise whose level varies up to tenfold, radially or across a straight edge."""
    position = np.indices(x.shape[:2]) / len(x) - rng.uniform(-0.5, 1.5, (2, 1, 1))
    ramp = np.hypot(*position) if rng.random() < 0.8 else position[0] > position[1]
    sigma = min(_draw_sigma(rng), 0.3) * draw_log_uniform(rng, 1, 12) ** (ramp / max(ramp.max(), 1) - 0.8)
    return x + sigma[..., None] * _draw_white_noise(x.shape, rng)


def add_correlated_noise(x: Array, rng: Generator) -> Array:
    noise = _draw_white_noise(x.shape, rng) + rng.choice([0, 0, 0, 1, 4]) * _draw_white_noise((*x.shape[:2], 1), rng)
    noise = gaussian_filter(noise, draw_log_uniform(rng, 0.45, 2), axes=(0, 1))
    return x + draw_log_uniform(rng, 2.2, 40) / 255 * noise / noise.std()


def add_streaks(x: Array, rng: Generator) -> Array:
    """Add noise that is correlated along one axis only, as that of a scanning instrument is."""
    noise, axis = _draw_white_noise(x.shape, rng), int(rng.integers(2))
    if rng.random() < 0.5:
        noise = uniform_filter1d(noise, int(rng.integers(2, 7)), axis)
    else:
        noise = gaussian_filter1d(noise, draw_log_uniform(rng, 0.5, 3), axis)
    return x + draw_log_uniform(rng, 4, 45) / 255 * noise / noise.std()


def add_compressed_noise(x: Array, rng: Generator) -> Array:
    return compress_jpeg(x + draw_log_uniform(rng, 3, 45) / 255 * _draw_white_noise(x.shape, rng), rng)


def add_processed_noise(x: Array, rng: Generator) -> Array:
    """Add the library's `camera` noise."""
    return add_camera_noise(x, draw_log_uniform(rng, 2, 13 if rng.random() < 0.8 else 30) / 255, rng, rng)


def add_blotchy_noise(x: Array, rng: Generator) -> Array:
    """Add the faint grain and the blotches that remain after a camera's own noise reduction, and compress."""
    grain = add_camera_noise(np.full_like(x, 0.4), draw_log_uniform(rng, 1.6, 7) / 255, rng, rng, 0) - 0.4
    blotches = gaussian_filter(_draw_white_noise(x.shape, rng), draw_log_uniform(rng, 2, 6), axes=(0, 1))
    grain += rng.uniform(0, 0.6) * grain.std() * blotches / blotches.std()
    brightness = x.mean(axis=2, keepdims=True)  # the noise may fall toward black and toward white
    grain *= np.minimum(0.2 + brightness * rng.uniform(2, 12), 1) * np.exp(rng.uniform(0, 2) * (0.3 - brightness))
    return compress_jpeg(x + grain, rng)


def add_sensor_noise(x: Array, rng: Generator) -> Array:
    """Pass photon and read noise through a camera's pipeline: demosaicking, colour matrix, gamma, filters and JPEG."""
    linear = np.broadcast_to(x.clip(0) ** 2.2, (*x.shape[:2], 3))
    gain = draw_log_uniform(rng, 1e-4, 1e-2) * rng.uniform([1.3, 1, 1.3], [2.4, 1, 2.4])  # includes white balance
    noise = np.sqrt(gain * (linear + draw_log_uniform(rng, 1e-3, 0.03))) * _draw_white_noise(linear.shape, rng)
    rows, columns = np.indices(x.shape[:2])
    is_sampled = np.expand_dims(rows % 2 + columns % 2, 2) == np.arange(3)
    kernel = np.outer([1, 2, 1], [1, 2, 1])[..., None]
    noise = convolve(noise * is_sampled, kernel) / convolve(is_sampled.astype(float), kernel)
    luma = noise.mean(axis=2, keepdims=True)
    chroma = gaussian_filter(noise - luma, draw_log_uniform(rng, 0.3, 4), axes=(0, 1)) * rng.uniform(1, 2)
    luma = luma + rng.uniform(-0.8, 1) * (luma - gaussian_filter(luma, rng.uniform(0.7, 1.5), axes=(0, 1)))
    slope = (linear + 0.005) ** (1 / 2.2 - 1) / 2.2  # of the gamma curve
    y = (x + (slope * (luma + chroma))[..., -x.shape[2] :]).clip(0, 1)
    return compress_jpeg(y, rng) if rng.random() < 0.75 else y


NOISE_KINDS = {
    "none": lambda x, rng: x,
    "gaussian": add_gaussian_noise,
    "faint": add_faint_noise,
    "photons": add_photon_noise,
    "few photons": lambda x, rng: add_photon_noise(x, rng, (0.1, 6)),
    "many photons": lambda x, rng: add_photon_noise(x, rng, (30, 50_000)),
    "speckle": add_speckle,
    "rician": add_rician_noise,
    "monochrome": add_monochrome_grain,
    "uneven": add_uneven_noise,
    "correlated": add_correlated_noise,
    "streaks": add_streaks,
    "jpeg": add_compressed_noise,
    "camera": add_processed_noise,
    "blotches": add_blotchy_noise,
    "sensor": add_sensor_noise,
}


def draw_impulses(shape: tuple[int, ...], kind: str, rng: Generator) -> tuple[Array, Array]:
    """Return the mask and the values of impulses. `kind` is "salt and pepper", "random values" or "hot pixels"."""
    shape = shape if rng.random() < 0.5 else (*shape[:2], 1)
    if kind == "hot pixels":
        values = rng.choice([1, draw_log_uniform(rng, 1, 300)]) * rng.uniform(rng.choice([0.5, 1, 1]), 1, shape)
        return rng.random(shape) < draw_log_uniform(rng, 2e-4, 0.02), values
    fraction = rng.uniform(0.03, 0.35) if rng.random() < 0.55 else draw_log_uniform(rng, 5e-4, 0.5)
    if kind == "random values":
        return rng.random(shape) < np.clip(fraction, 0.005, 0.3), rng.random(shape)
    dark, bright = (0, 1) if rng.random() < 0.75 else (rng.uniform(0, 0.12), rng.uniform(0.8, 1))
    is_bright = rng.random(shape) < rng.choice([0, 1, 0.5], p=[0.04, 0.06, 0.9])
    return rng.random(shape) < fraction, np.where(is_bright, bright, dark)
