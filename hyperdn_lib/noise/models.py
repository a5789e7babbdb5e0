"""The noise models of the paper's Appendix A, and our model of a camera's noise. Only the latter clips."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hyperdn_lib.image.axes import ChannelAxis, ImageStack
from hyperdn_lib.image.conversion import OPPONENT, Array, to_float32, to_uint8
from hyperdn_lib.noise.base import NOISE_NAMES, Noise, NoisySample
from hyperdn_lib.utils.rng import make_rng

# The paper's ranges, sampled uniformly. "peak" is the photon count of a white pixel, 1 / gain.
LEVEL_RANGES = {
    "sigma": (5 / 255, 50 / 255),
    "amount": (0.05, 0.30),
    "peak": (2, 128),
    "read_noise": (0.5 / 255, 16 / 255),
}
# Sampled log-uniformly, for predictors that must handle more than the paper's levels.
WIDE_LEVEL_RANGES = {
    "sigma": (1 / 255, 110 / 255),
    "amount": (0.002, 0.45),
    "peak": (1.5, 2000),
    "read_noise": (0.2 / 255, 25 / 255),
}
CAMERA_SIGMA_RANGE = (2 / 255, 13 / 255)


class BuiltInNoise(Noise):
    """One of `NOISE_NAMES`, or "none". This class is the only code that interprets those names."""

    is_built_in = True

    def __init__(self, name: str) -> None:
        self.name = self.key = self.label = name
        self.is_absent, self.is_mixture, self.is_correlated = name == "none", "+" in name, name == "camera"
        self.is_white_gaussian, self.is_pure_poisson = name == "gaussian", name == "poisson"
        self.has_gaussian, self.has_poisson = "gaussian" in name, "poisson" in name
        self.has_impulses, self.has_pixel_impulses = "impulse" in name, "bw-impulse" in name
        self.is_pure_impulse = self.has_impulses and not self.is_mixture
        self.is_sparse = self.has_impulses or self.is_pure_poisson

    @property
    def components(self) -> list[str]:
        return [] if self.is_absent else self.name.split("+")

    def make_file_name(self, shape: tuple[int, ...]) -> str:
        return self.name

    def add_to_frame(
        self, x: Array, seed: int | str, *, wide: bool = False, draw: int = 0, fixed_levels: Mapping[str, Any] = {}
    ) -> NoisySample:
        _validate_levels(fixed_levels)
        y, levels = to_float32(x).copy(), {}

        def draw_level(name: str) -> float:
            """The level is drawn even if it is fixed, so that fixing it does not change the noise."""
            value = np.exp(rng.uniform(*np.log(WIDE_LEVEL_RANGES[name]))) if wide else rng.uniform(*LEVEL_RANGES[name])
            return float(fixed_levels.get(name, value))

        for component in self.components:
            rng = make_rng(seed, component)
            pixel_rng = make_rng(seed, component, draw) if draw or component == "camera" else rng
            if component == "gaussian":
                levels["sigma"] = draw_level("sigma")
                y += levels["sigma"] * pixel_rng.standard_normal(y.shape, np.float32)
            elif component.endswith("impulse"):
                levels["amount"] = amount = draw_level("amount")
                uniform = pixel_rng.random(y.shape[:2] if component == "bw-impulse" else y.shape, np.float32)
                y[uniform < amount] = 1
                y[uniform < amount / 2] = 0
            elif component == "camera":
                levels["sigma"] = fixed_levels.get("sigma", float(np.exp(rng.uniform(*np.log(CAMERA_SIGMA_RANGE)))))
                y = add_camera_noise(y, levels["sigma"], rng, pixel_rng)
            else:  # y = gain · Poisson(x / gain) + N(0, read_noise²)
                levels["gain"] = gain = fixed_levels.get("gain", 1 / draw_level("peak"))
                levels["read_noise"] = read_noise = draw_level("read_noise") if component == "poisson-gaussian" else 0.0
                y = (gain * pixel_rng.poisson(np.maximum(y, 0) / gain)).astype(np.float32)
                y += read_noise * pixel_rng.standard_normal(y.shape, np.float32)
        if unused_names := [name for name, value in fixed_levels.items() if levels.get(name) != value]:
            raise TypeError(f"{self} noise has no level {', '.join(sorted(unused_names))}")
        return NoisySample(y, levels)


def _validate_levels(fixed_levels: Mapping[str, Any]) -> None:
    for name, value in fixed_levels.items():
        if not 0 <= value < np.inf or (name == "amount" and value > 1) or (name == "gain" and not value):
            requirements = {"amount": "a fraction of the samples, from 0 to 1", "gain": "positive and finite"}
            raise ValueError(f"{name} must be {requirements.get(name, 'finite and not negative')}; got {value!r}")


NOISES = {name: BuiltInNoise(name) for name in (*NOISE_NAMES, "none")}
GAUSSIAN = NOISES["gaussian"]


def get_noise(noise: str | Noise) -> Noise:
    """Return the built-in noise of this name, or the `Noise` itself."""
    if isinstance(noise, Noise):
        return noise
    if callable(noise):
        raise TypeError("wrap the function first: hd.Noise(function, level=(low, high))")
    if noise not in NOISES:
        raise ValueError(f"unknown noise {noise!r}; choose from {', '.join(NOISE_NAMES)}, or pass an hd.Noise")
    return NOISES[noise]


def mix_noises(first: str | Noise, second: str | Noise) -> Noise:
    """Return the built-in mixture that applies `first` and then `second`."""
    return get_noise(f"{first}+{second}")


def restore_noise(key: str) -> Noise:
    """Return the noise that a predictor stores as `key`. No file holds code, so a user's noise cannot be sampled."""
    return NOISES.get(key) or Noise(_raise_missing_function, name=key)


def _raise_missing_function(x: Array, rng: np.random.Generator) -> Array:
    raise TypeError("a predictor stores only the name of a noise. Pass the hd.Noise itself.")


def get_nearest_source_noise(noise: Noise, needs_gain: bool) -> Noise:
    """Return the noise nearest to `noise` among those that the pretrained predictors have labels for.

    `needs_gain` is true for a denoiser that models photon counts.
    """
    if noise.has_impulses:
        return get_noise(noise.name.replace("+poisson", "+gaussian"))
    return (noise if noise.is_pure_poisson else NOISES["poisson-gaussian"]) if needs_gain else GAUSSIAN


def compress_jpeg(y: Array, rng: np.random.Generator) -> Array:
    """Encode and decode `y` as JPEG, with a common quality and chroma subsampling drawn by `rng`."""
    from PIL import Image

    buffer, image = io.BytesIO(), Image.fromarray(to_uint8(y[..., 0] if y.shape[2:] == (1,) else y))
    image.save(
        buffer, "JPEG", quality=int(rng.choice([75, 75, 75, 85, 92, 97])), subsampling=rng.choice([2, 2, 2, 1, 0])
    )
    return to_float32(np.asarray(Image.open(buffer))).reshape(y.shape)


def add_camera_noise(
    x: Array,
    sigma: float,
    camera_rng: np.random.Generator,
    pixel_rng: np.random.Generator,
    jpeg_probability: float = 0.8,
) -> Array:
    """Add spatially correlated luminance and chrominance noise that is stronger in shadows, clip, and compress.

    `camera_rng` draws the correlation lengths and other properties of the camera, and `pixel_rng` the noise itself.
    """
    from scipy.ndimage import gaussian_filter

    def draw_field(min_width: float, max_width: float) -> Array:
        """Return unit-variance Gaussian noise, correlated at a random width and at 3.5 times that width."""
        width, coarse_weight = camera_rng.uniform(min_width, max_width), camera_rng.uniform(0.15, 0.45)
        fields = [
            gaussian_filter(pixel_rng.standard_normal(x.shape[:2], np.float32), blur_width, mode="wrap")
            for blur_width in (width, 3.5 * width)
        ]
        fine, coarse = (field / max(float(np.sqrt(np.mean(field**2))), 1e-9) for field in fields)
        return (fine + coarse_weight * coarse) / (1 + coarse_weight**2) ** 0.5

    image = np.atleast_3d(x)
    noise = draw_field(0.35, 0.95)[..., None]
    if image.shape[2] == 3:
        chroma_weight = camera_rng.uniform(0.3, 1.2)
        noise = noise + sum(chroma_weight * draw_field(0.7, 2.4)[..., None] * axis for axis in OPPONENT[1:])
    local_sigma = sigma * np.exp(camera_rng.uniform(0, 1.5) * (0.4 - image.mean(axis=2, keepdims=True)))
    y = np.clip(image + local_sigma * noise, 0, 1).astype(np.float32).reshape(x.shape)
    return compress_jpeg(y, camera_rng) if camera_rng.random() < jpeg_probability else y


def add_noise(
    x: ArrayLike,
    kind: str | Noise,
    seed: int | str,
    *,
    wide: bool = False,
    draw: int = 0,
    channel_axis: ChannelAxis = "auto",
    **fixed_levels: Any,
) -> NoisySample:
    """Add synthetic noise to a clean image.

    Parameters
    ----------
    x : array_like
        The clean image, on 0–1 or of an unsigned dtype.
    kind : str or Noise
        "gaussian", "poisson", "poisson-gaussian", "bw-impulse", "rgb-impulse", "bw-impulse+gaussian",
        "rgb-impulse+gaussian", "bw-impulse+poisson", "camera", or a `Noise`.
    seed : int or str
        Each component has its own generator. With equal seeds, a mixture therefore contains the same impulses and
        the same Gaussian noise as its two components alone.
    wide : bool
        Draw the levels of a built-in noise log-uniformly from wider ranges than the paper's.
    draw : int
        Another value keeps the levels and changes the noise.
    channel_axis : int, None or "auto"
        As in `solve`. The frames of a stack share their levels.
    **fixed_levels
        The noise's levels: `sigma`, `amount`, `gain` or `read_noise` for a built-in one. A level that is omitted is
        drawn from its range.

    Returns
    -------
    NoisySample
        The noisy `image` and the dictionary of its `levels`.

    Examples
    --------
    >>> round(float(add_noise(np.zeros((300, 300)), "gaussian", seed=0, sigma=0.1).image.std()), 2)
    0.1
    """
    noise, stack = get_noise(kind), ImageStack(x, channel_axis, has_alpha=False)
    samples = [
        noise.add_to_frame(frame, seed, wide=wide, draw=draw * len(stack.frames) + i, fixed_levels=fixed_levels)
        for i, frame in enumerate(stack.frames)
    ]
    return NoisySample(stack.assemble(sample.image for sample in samples), samples[0].levels)
