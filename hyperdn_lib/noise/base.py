"""`Noise`: the one interface through which labelling, predictors and the study use a noise."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hyperdn_lib.image.conversion import Array, to_float32
from hyperdn_lib.utils.bound_values import describe_bound_values
from hyperdn_lib.utils.cache_keys import hash_bytecode, hash_settings
from hyperdn_lib.utils.file_reads import record_reads
from hyperdn_lib.utils.ranges import parse_range
from hyperdn_lib.utils.rng import make_rng

NOISE_NAMES = (
    "gaussian",
    "poisson",
    "poisson-gaussian",
    "bw-impulse",
    "rgb-impulse",
    "bw-impulse+gaussian",
    "rgb-impulse+gaussian",
    "bw-impulse+poisson",
    "camera",
)
OBSERVED_LEVELS = ("gain", "read_noise")
ADD_NOISE_ARGUMENTS = {"x", "kind", "seed", "wide", "draw", "channel_axis"}


class NoiseError(ValueError):
    """A noise function raised an exception, or did not return a finite, reproducible image with its input's shape."""


@dataclass(frozen=True)
class NoisySample:
    """A noisy image and its noise levels."""

    image: Array
    levels: dict[str, Any]

    @property
    def observed(self) -> dict[str, float]:
        """The levels that a calibrated camera reports: the gain and read noise of Poisson noise."""
        return {name: self.levels[name] for name in OBSERVED_LEVELS if name in self.levels}


class Noise:
    """A function `f(x, rng, **levels)` that returns a noisy image, with a range for each level.

    Parameters
    ----------
    function : callable
        Takes one clean frame as float32 on 0–1, and a NumPy `Generator`, which must be its only source of randomness.
        It returns an image of the same shape.
    name : str, optional
        The name by which predictors and tables identify the noise. The default is the function's name.
    **ranges
        For each level, as in `Denoiser`: `(low, high)` on a log scale, `(low, high, "linear")`, `(low, high, "int")`,
        or a set of names or numbers. A level is drawn uniformly on its scale.

    Attributes
    ----------
    key : str
        What a predictor stores: the name, and the constants that a partial or a closure has bound. It omits the
        ranges, so that a predictor can be tested on other levels than it was trained on.
    label : str
        What a table shows: `key`, followed by the ranges unless `name` was given.

    Examples
    --------
    >>> import hyperdn_lib as hd
    >>> def add_speckle(x, rng, looks):
    ...     return x * rng.gamma(looks, 1 / looks, x.shape)
    >>> speckle = hd.Noise(add_speckle, looks=(1, 100))
    >>> round(float(hd.add_noise(np.ones((300, 300)), speckle, seed=0, looks=4).image.std()), 2)
    0.5
    """

    # What the library knows about a noise. It assumes none of these of a user's noise.
    is_built_in = False
    is_absent = False  # "none"
    is_mixture = False
    is_white_gaussian = False  # additive white Gaussian noise and nothing else
    is_pure_poisson = False  # Poisson noise and nothing else
    is_pure_impulse = False  # impulses and nothing else
    is_correlated = False  # between pixels
    is_sparse = False  # leaves many samples equal to their neighbours, as impulses and low photon counts do
    has_gaussian = False
    has_poisson = False
    has_impulses = False
    has_pixel_impulses = False  # impulses that replace all the channels of a pixel

    def __init__(self, function: Callable[..., Any], /, *, name: str | None = None, **ranges: Any) -> None:
        if not callable(function):
            raise TypeError(f"a noise is a function f(x, rng, **levels); got {function!r}")
        if name is not None and not (isinstance(name, str) and name):
            raise ValueError(f"name must be a non-empty string; got {name!r}")
        if reserved := sorted(ADD_NOISE_ARGUMENTS & set(ranges)):
            raise ValueError(f"a level cannot be named {reserved[0]}, which is an argument of hd.add_noise")
        self.function, self.ranges = function, {level: parse_range(level, spec) for level, spec in ranges.items()}
        self.name: str = name or str(getattr(function, "__name__", "noise"))
        if self.name == "<lambda>":
            self.name = f"lambda-{hash_bytecode(function)[:6]}"
        self.key = f"custom-{self.name}" if self.name in (*NOISE_NAMES, "none", "auto") else self.name
        if bound_values := describe_bound_values(function):
            self.key += f" [{bound_values}]"
        self.label = self.key if name or not ranges else f"{self.key}({self._describe_ranges()})"

    def __repr__(self) -> str:
        return f"Noise({self.label!r})"

    def __str__(self) -> str:
        return self.key

    def _describe_ranges(self) -> str:
        return ", ".join(f"{name} {level_range}" for name, level_range in sorted(self.ranges.items()))

    @property
    def components(self) -> list[str]:
        """The keys of the single noises in this one, in the order in which they are applied."""
        return [self.key]

    def add_to_frame(
        self, x: Array, seed: int | str, *, wide: bool = False, draw: int = 0, fixed_levels: Mapping[str, Any] = {}
    ) -> NoisySample:
        """Add noise to one frame, with the arguments of `hd.add_noise`."""
        if unknown_names := sorted(set(fixed_levels) - set(self.ranges)):
            raise TypeError(f"{self} noise has no level {', '.join(unknown_names)}")
        x = to_float32(x)
        levels = {name: each.draw_value(make_rng(seed, "level", name)) for name, each in self.ranges.items()}
        levels |= fixed_levels
        call = f"{self.name}({', '.join(f'{name}={value!r}' for name, value in levels.items())})"
        try:
            # Both arrays are copied: the function may modify its input, and may reuse its output buffer.
            with record_reads(f"noise {self.name}"):
                y = np.array(self.function(x.copy(), make_rng(seed, "pixels", draw), **levels))
        except Exception as error:
            raise NoiseError(f"{call} raised {type(error).__name__}: {error}") from error
        if y.shape != x.shape:
            raise NoiseError(f"{call} must return the noisy image, of shape {x.shape}; got shape {y.shape}")
        if y.dtype.kind not in "fu":
            raise NoiseError(f"{call} returned {y.dtype}, not floats on the 0–1 scale or unsigned integers")
        if not np.isfinite(y).all():
            raise NoiseError(f"{call} returned NaN or infinite values")
        return NoisySample(to_float32(y), levels)

    def make_file_name(self, shape: tuple[int, ...]) -> str:
        """Return a name for label files of images of `shape`, which differs between any two noises.

        It ends in a hash of the ranges and of the noise on a test image. Unlike a hash of the code, that survives a
        refactoring or an upgrade of Python. A label stores only a seed, so the noise must be reproducible.
        """
        x = make_rng("test image").random(shape, np.float32)
        *images, repeated = (self.add_to_frame(x, seed).image for seed in (0, 1, 2, 3, 0))
        if not np.allclose(images[0], repeated, atol=1e-5):
            raise NoiseError(f"{self} gave two different images for one seed. Draw all its randomness from `rng`.")
        # Four significant digits of a projection are insensitive to floating-point rounding.
        projection = np.vdot(np.subtract(images, x, dtype=float), make_rng("projection").normal(size=(4, *shape)))
        checksum = hash_settings(self.key, self._describe_ranges(), f"{projection:.3e}")
        return f"{re.sub(r'[^A-Za-z0-9]+', '-', self.name).strip('-')[:40]}-{checksum[:8]}"
