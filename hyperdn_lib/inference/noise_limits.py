"""The warning for an image whose noise level is far outside a network's training range."""

import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.filters import filter_median
from hyperdn_lib.image.patches import sample_patches
from hyperdn_lib.noise.base import Noise
from hyperdn_lib.noise.estimation import estimate_sigma

LOWER_MARGIN, UPPER_MARGIN = 0.55, 1.6  # factors beyond the training range at which `hyperdn` loses about 0.5 dB


def measure_noise_level(y: Array, noise: Noise) -> float:
    """Return the estimated σ or, for impulses, the fraction of samples that differ from a 3×3 median by over 0.4."""
    if not noise.has_impulses:
        return float(estimate_sigma(y))
    patches = sample_patches(y)
    return float(np.mean(np.abs(patches[:, 1:-1, 1:-1] - filter_median(patches)) > 0.4))


def compute_noise_limits(levels: Iterable[float]) -> list[float]:
    """Return the limits outside which a network that was trained on these noise levels warns."""
    levels = sorted(levels)
    return [LOWER_MARGIN * levels[0], UPPER_MARGIN * levels[-1]]


def get_paper_noise_limits(noise: Noise) -> list[float]:
    """Return the limits for the paper's training ranges, whose bounds are given in `measure_noise_level`'s units."""
    return compute_noise_limits((0.02, 0.21) if noise.has_impulses else (5 / 255, 0.42 if noise.has_poisson else 0.2))


def warn_if_outside_limits(images: Iterable[Array], noise: Noise, limits: list[float]) -> None:
    """Warn once if the noise level of any of `images` is outside `limits`."""
    for level in (measure_noise_level(y, noise) for y in images):
        if not limits[0] <= level <= limits[1]:
            quantity = "fraction of impulses" if noise.has_impulses else "noise level sigma, on the 0–1 scale,"
            warnings.warn(
                f"the image is far outside the model's training range: its estimated {quantity} is {level:.3g}, and "
                f"the model is reliable from {limits[0]:.3g} to {limits[1]:.3g}. The predicted parameters can lose "
                'several dB. Use model="hyperdn+", or fine-tune on labels at this level.',
                skip_file_prefixes=(str(Path(__file__).parents[1]),),
            )
            return
