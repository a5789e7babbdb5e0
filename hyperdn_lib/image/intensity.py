"""Intensity ranges. Search ranges, networks and denoisers assume 0–1, so other images are normalised to it."""

from dataclasses import dataclass

import numpy as np

from hyperdn_lib.image.conversion import Array, get_full_scale, to_finite_float, to_float32
from hyperdn_lib.image.patches import extract_blocks
from hyperdn_lib.image.regions import SMALL_BLOCK_COUNT, NoiseTraits, extract_noisy_region, measure_roughness

STANDARD_WHITE_LEVELS = 255, 1023, 4095, 16383, 65535  # of 8, 10, 12, 14 and 16 bits


@dataclass(frozen=True)
class IntensityRange:
    """The values that map to 0 and to 1. For unsigned integers they are fractions of the dtype's maximum."""

    black: float = 0.0
    white: float = 1.0

    @property
    def span(self) -> float:
        return self.white - self.black

    def normalise(self, y: Array) -> Array:
        """Map `y` from this range to 0–1, as float32."""
        if np.ndim(y) == 1:  # a vector of measurements
            return self.normalise(y[None])[0]
        if self == UNIT_RANGE:
            return to_float32(y)
        values = to_finite_float(y)
        black, white = np.array([self.black, self.white], values.dtype)  # so that white maps to exactly 1
        with np.errstate(over="ignore"):
            return to_float32((values - black) / (white - black))

    def denormalise(self, u: Array) -> Array:
        """Map `u` from 0–1 to this range: as float32, or as float64 if float32 cannot resolve the range."""
        if self == UNIT_RANGE:
            return u
        fits_float32 = abs(self.black) < 1000 * self.span and 1e-30 < self.span < 1e30
        values: Array = u if fits_float32 else u.astype(float)
        return values * self.span + self.black


UNIT_RANGE = IntensityRange()


def _find_standard_range(low: float, high: float, spread: float, step: float = 1) -> IntensityRange | None:
    """Return the smallest 8- to 16-bit range that contains `low` and `high`, if `spread` is at least 40% of it.

    `step` is the value of one quantisation level.
    """
    white = next((step * level for level in STANDARD_WHITE_LEVELS if high <= 1.02 * step * level), np.inf)
    return IntensityRange(0.0, white) if low >= -0.05 * white and spread >= 0.4 * white else None


def compute_robust_range(samples: Array) -> tuple[float, float]:
    """Return the minimum and maximum of `samples`, excluding outliers such as hot pixels."""
    values = np.sort(samples, axis=None)
    low, high = float(values[len(values) // 200]), float(values[-1 - len(values) // 200])
    if low < high:
        values = values[(values >= low - (high - low) / 2) & (values <= high + (high - low) / 2)]
    return float(values[0]), float(values[-1])


def infer_intensity_range(
    y: Array, noise: NoiseTraits | None = None, allow_offset: bool = True, region: Array | None = None
) -> IntensityRange:
    """Infer the range of a noisy image. Black stays at 0 for Poisson noise, and with `allow_offset=False`.

    `region` is the result of `extract_noisy_region`, if the caller has it.
    """
    has_poisson = noise is not None and noise.has_poisson
    region = extract_noisy_region(y, noise) if region is None else region
    blocks = to_finite_float(extract_blocks(region, SMALL_BLOCK_COUNT))
    low, high = compute_robust_range(blocks)
    if low == high:  # the sampled blocks may have missed a sparse signal
        low, high = (float(bound) for bound in to_finite_float(np.array([y.min(), y.max()])))
    # Noisy samples fall far outside the clean range, but the mean of a block does not.
    means = np.clip(blocks, low, high).mean(axis=(0, 1), dtype=float)
    min_mean, max_mean, spread = float(means.min()), float(means.max()), high - low
    if min_mean > -0.15 and max_mean < 1.3 and spread < 8:
        if spread >= 0.5 or not spread:
            return UNIT_RANGE
        if spread >= 0.12 and (has_poisson or measure_roughness(blocks) >= 0.008):
            return UNIT_RANGE
        if high >= 0.15 and np.allclose(255 * blocks, np.rint(255 * blocks), 0, 1e-3):  # a low-contrast 8-bit image
            return UNIT_RANGE
    if not allow_offset or has_poisson or not spread:
        low = min(2 * high, 0) if high <= 0 else 0.0
        return IntensityRange(low, high) if high > low else UNIT_RANGE
    return _find_standard_range(min_mean, max_mean, spread, 1 / get_full_scale(y)) or IntensityRange(low, high)


def infer_clean_range(clean: Array) -> IntensityRange:
    """Infer the range of a clean image. No noise widens its values, so a dark or low-contrast image counts as 0–1."""
    low, high = float(clean.min()), float(clean.max())
    if low == high == 0 or (low > -0.9 and 0.003 < high < 2):
        return UNIT_RANGE
    return _find_standard_range(low, high, high - low) or IntensityRange(low, high if high > low else low + abs(low))
