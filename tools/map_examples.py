"""The generator of training examples for both networks of `mapped-tv`.

To fix a failure of `hd.denoise`, add a kind of image or of noise to `EXAMPLE_KINDS`, and train again.
"""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from PIL import Image

from hyperdn_lib.data.datasets import index_dataset
from hyperdn_lib.data.splits import make_validation_mask
from hyperdn_lib.denoisers.mapped_tv import MIN_NOISE_LEVEL, estimate_noise_levels
from hyperdn_lib.image.conversion import Array, to_float32, to_uint8
from hyperdn_lib.image.intensity import infer_intensity_range
from hyperdn_lib.image.validity import fill_invalid, sample_valid_region
from hyperdn_lib.noise.models import compress_jpeg
from hyperdn_lib.utils.rng import make_rng
from tools.synthetic_images import IMAGE_KINDS, Photos, draw_log_uniform, resize_image
from tools.synthetic_noise import NOISE_KINDS, draw_impulses

VALIDATION_FRACTION = 0.05
BUFFER_SIZE = 700  # each batch samples a sliding window of this many examples; a network would overfit fewer


class ExampleKind(NamedTuple):
    image: str  # a key of `IMAGE_KINDS`
    noise: str  # a key of `NOISE_KINDS`
    extra: str = ""  # "resampled", "strip", or a kind of impulses for `draw_impulses`


# The relative frequency of each kind.
EXAMPLE_KINDS = {
    ExampleKind("photo", "gaussian"): 25,
    ExampleKind("enlarged photo", "gaussian"): 1.5,
    ExampleKind("photo", "photons"): 3,
    ExampleKind("photo", "few photons"): 3,
    ExampleKind("partly black photo", "few photons"): 3,
    **{ExampleKind("partly black photo", noise): 0.5 for noise in ("photons", "speckle", "none")},
    ExampleKind("photo", "speckle"): 2.5,
    ExampleKind("photo", "rician"): 1,
    ExampleKind("photo", "monochrome"): 2,
    ExampleKind("photo", "uneven"): 3.5,
    ExampleKind("photo", "correlated"): 6,
    ExampleKind("photo", "streaks"): 2,
    ExampleKind("photo", "jpeg"): 9,
    ExampleKind("photo", "camera"): 2,
    ExampleKind("photo", "sensor"): 1,
    ExampleKind("enlarged photo", "camera"): 2.5,
    ExampleKind("enlarged photo", "blotches"): 5,
    ExampleKind("enlarged photo", "sensor"): 3,
    ExampleKind("photo", "gaussian", "resampled"): 2,
    ExampleKind("photo", "gaussian", "strip"): 1,
    ExampleKind("finished photo", "none"): 6,
    ExampleKind("radiance map", "many photons"): 2,
    **{ExampleKind(image, "none"): 1 for image in ("ink", "grating", "point sources")},
    **{ExampleKind(image, "none"): 0.3 for image in ("mosaic", "shapes", "silhouette", "radiance map")},
    **{ExampleKind(image, "faint"): 1.3 for image in ("ink", "grating", "point sources", "mosaic")},
    **{ExampleKind(image, "gaussian"): 0.5 for image in ("ink", "grating", "point sources", "shapes")},
    **{ExampleKind(image, "photons"): 0.4 for image in ("mosaic", "point sources", "shapes")},
    **{ExampleKind("shapes", noise): 0.3 for noise in ("few photons", "speckle", "rician")},
    **{ExampleKind("tiles", noise): 0.4 for noise in ("none", "faint", "gaussian")},
    ExampleKind("photo", "none", "salt and pepper"): 7,
    ExampleKind("photo", "gaussian", "salt and pepper"): 10,
    ExampleKind("photo", "photons", "salt and pepper"): 1,
    ExampleKind("photo", "jpeg", "salt and pepper"): 1.5,
    ExampleKind("ink", "none", "salt and pepper"): 1.5,
    **{ExampleKind(image, "none", "salt and pepper"): 0.5 for image in ("shapes", "silhouette")},
    **{ExampleKind("photo", noise, "random values"): 0.9 for noise in ("none", "faint")},
    **{ExampleKind("photo", noise, "hot pixels"): 0.7 for noise in ("none", "gaussian", "photons")},
}
IMPULSE_KINDS = "salt and pepper", "random values", "hot pixels"


class Example(NamedTuple):
    """Three versions of one H×W×C image."""

    clean: Array
    noisy: Array
    without_impulses: Array  # `noisy` with all its other noise


def _add_impulses(x: Array, kind: ExampleKind, rng: Generator) -> Example:
    is_impulse, values = draw_impulses(x.shape, kind.extra, rng)
    noise_seed = rng.integers(2**31)

    def add_noise(image: Array) -> Array:
        """Draw the same noise at each call."""
        noise_rng = np.random.default_rng(noise_seed)
        return compress_jpeg(image, noise_rng) if kind.noise == "jpeg" else NOISE_KINDS[kind.noise](image, noise_rng)

    without_impulses = add_noise(x)
    if kind.noise == "jpeg":
        return Example(x, add_noise(np.where(is_impulse, values, x)), without_impulses)
    if kind.extra == "salt and pepper" and rng.random() < 0.7:  # the other noise is added to the impulses too
        values = add_noise(np.where(is_impulse, values, x))
    return Example(x, np.where(is_impulse, values, without_impulses), without_impulses)


def make_example(photos: Photos, kind: ExampleKind, size: int, is_grey: bool, rng: Generator) -> Example:
    """Draw a clean image of at most 192×192 pixels, and add noise."""
    scale = rng.choice([2, draw_log_uniform(rng, 1.1, 3)]) if kind.extra == "resampled" else 1
    x = IMAGE_KINDS[kind.image](photos, round(size / scale), rng)
    x = np.rot90(x, rng.integers(4))[:: rng.choice([-1, 1]), :, :: rng.choice([-1, 1, 1])]
    x = (x.mean(axis=2, keepdims=True) if is_grey or kind.image == "mosaic" else x).astype(np.float32)
    if kind.extra in IMPULSE_KINDS:
        example = _add_impulses(x, kind, rng)
    else:
        y = NOISE_KINDS[kind.noise](x, rng)
        if kind.extra == "resampled":
            method = Image.Resampling(int(rng.choice([1, 2, 3, 3])))  # Lanczos, bilinear or bicubic
            x, y = resize_image(x, size, method), resize_image(y, size, method)
        example = Example(x, y, y)
    is_linear = kind.noise in ("none", "few photons", "many photons", "speckle") or kind.extra == "hot pixels"
    if not is_linear and rng.random() < 0.4:  # clipped and rounded, as in an 8-bit file
        example = Example(x, to_uint8(example.noisy), to_uint8(example.without_impulses))
    return Example(*map(to_float32, example))


def _draw_border_mask(size: int, rng: Generator) -> Array:
    """Return the mask of a rectangle in a corner, or of thin stripes."""
    rows, columns = np.indices((size, size))
    if rng.random() < 0.6:
        return (rows < rng.integers(size)) & (columns < rng.integers(size))
    return (rows, columns)[rng.integers(2)] % rng.integers(6, 40) < rng.integers(1, 4)


def _get_grey_probability(kind: ExampleKind) -> float:
    if kind.image == "mosaic" or kind.noise == "monochrome":
        return float(kind.image == "mosaic")
    is_scientific = kind.noise in ("few photons", "many photons", "speckle", "rician", "streaks")
    return 0.65 if is_scientific or "photo" not in kind.image or kind.extra == "resampled" else 0.22


def make_training_example(
    photos: Photos, impulse_factor: float, index: int, is_grey: bool, frequency_exponent: float = 1
) -> tuple[Example, Array]:
    """Draw example number `index`, and return it on the 0–1 scale with its three noise levels, as `hd.denoise` would.

    `impulse_factor` multiplies the frequency of the kinds that have impulses.
    """
    rng = make_rng("map example", impulse_factor, index, is_grey)
    frequencies = np.array(list(EXAMPLE_KINDS.values())) ** frequency_exponent
    frequencies *= [impulse_factor if kind.extra in IMPULSE_KINDS else 1 for kind in EXAMPLE_KINDS]
    frequencies *= [
        _get_grey_probability(kind) if is_grey else 1 - _get_grey_probability(kind) for kind in EXAMPLE_KINDS
    ]
    kind = list(EXAMPLE_KINDS)[rng.choice(len(frequencies), p=frequencies / frequencies.sum())]
    size = int(rng.choice([96, 128, 160, 192]))
    images, is_invalid = np.stack(make_example(photos, kind, size, is_grey, rng)), np.zeros((size, size), bool)
    if not kind.extra and rng.random() < 0.05:
        is_invalid = _draw_border_mask(size, rng)
        if rng.random() < 0.5:
            images = np.stack([fill_invalid(image, is_invalid) for image in images])
        else:  # `find_constant_pixels` does not find every constant region
            images[:, is_invalid] = rng.choice([0, 1, rng.random()])
    if rng.random() < (0.6 if kind.noise in ("few photons", "many photons") else 0.2):  # other units
        images = images * draw_log_uniform(rng, 0.1, 10) + (rng.random() < 0.3) * rng.uniform(-1, 3)
    intensity_range = infer_intensity_range(images[2 if kind.extra == "hot pixels" else 1])
    images = np.stack([intensity_range.normalise(image) for image in images])
    sample = sample_valid_region(images[2], is_invalid)
    if kind.extra == "strip":  # a thin image is solved with its rows reflected
        row_count, axis = int(rng.choice([1, 1, 2, 3, 5])), rng.integers(1, 3)
        sample = np.hstack(np.split(images[2, : 4 * row_count], 4))
        images = np.pad(images[:, :row_count], [(0, 0), (0, size - row_count), (0, 0), (0, 0)], mode="reflect")
        images = images.swapaxes(1, axis)
    levels = np.array(list(estimate_noise_levels(sample).values()))
    # In a large image, the levels are those of the plainest region, which may have far less noise than this example.
    if kind.noise == "uneven":
        levels /= draw_log_uniform(rng, 0.6, 6)
    elif kind.noise in ("blotches", "sensor") and rng.random() < 0.6:
        levels /= [draw_log_uniform(rng, 1, 5), draw_log_uniform(rng, 1, 3.5), draw_log_uniform(rng, 1, 30)]
    elif kind.extra in IMPULSE_KINDS:
        levels *= np.exp(rng.normal(-0.05, 0.1, 3))
    return Example(*images), levels.clip(MIN_NOISE_LEVEL).astype(np.float32)


def make_batch_sampler(
    dataset: str, impulse_factor: float, batch_size: int, window_size: int
) -> Callable[[int], tuple[Array, Array]]:
    """Return a function from a step number to that step's batch, which is grey in every third step.

    A batch is a 3×B×C×S×S array with random windows of the three images of B examples, and their B×3 noise levels.
    """
    get_example = lru_cache(3 * BUFFER_SIZE)(partial(make_training_example, split_photos(dataset)[0], impulse_factor))

    def sample_batch(step: int) -> tuple[Array, Array]:
        rng, is_grey = make_rng("map batch", step), step % 3 == 2
        windows, levels = [], []
        for index in (step // 3 if is_grey else 2 * step // 3) + rng.integers(BUFFER_SIZE, size=batch_size):
            example, example_levels = get_example(int(index), is_grey)
            top, left = rng.integers(len(example.clean) - window_size + 1, size=2)
            windows.append([image[top : top + window_size, left : left + window_size] for image in example])
            levels.append(example_levels)
        return np.ascontiguousarray(np.transpose(windows, (1, 0, 4, 2, 3))), np.stack(levels)

    return sample_batch


@cache
def split_photos(dataset: str) -> tuple[Photos, Photos]:
    """Return the training photographs and the validation photographs of a pool."""
    photos = index_dataset(dataset)
    is_validation = make_validation_mask(dataset, list(photos), VALIDATION_FRACTION)
    return list(compress(photos.values(), ~is_validation)), list(compress(photos.values(), is_validation))
