"""The clean images on which the networks of `mapped-tv` train. Each function returns S×S×3 values, mostly on 0–1."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy.ndimage import gaussian_filter
from skimage.restoration import denoise_tv_chambolle

from hyperdn_lib.data.line_art import draw_line_art
from hyperdn_lib.image.conversion import Array, to_float32, to_uint8
from hyperdn_lib.noise.models import compress_jpeg

Photos = Sequence[Callable[[], Array]]  # each function loads one photograph as 8-bit RGB
_get_line_art = cache(draw_line_art)


def draw_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def resize_image(image: Array, size: int, method: Image.Resampling = Image.Resampling.LANCZOS) -> Array:
    channels = np.moveaxis(image.astype(np.float32), 2, 0)
    return np.dstack([np.asarray(Image.fromarray(channel).resize((size, size), method)) for channel in channels])


def _draw_smooth_field(size: int, grid_size: int | np.integer, rng: Generator) -> Array:
    """Return S×S×1 values, interpolated bicubically from a square grid of uniform random numbers."""
    return resize_image(rng.random((grid_size, grid_size, 1)), size, Image.Resampling.BICUBIC)


def _crop_window(photos: Photos, window_size: float, rng: Generator) -> Array:
    photo = photos[int(rng.integers(len(photos)))]()
    side = min(round(window_size), *photo.shape[:2])
    top, left = (rng.integers(length - side + 1) for length in photo.shape[:2])
    return photo[top : top + side, left : left + side]


def _adjust_exposure(x: Array, rng: Generator) -> Array:
    """Dim one image in four, or clip its shadows and highlights."""
    if rng.random() < 0.75:
        return x
    return np.clip((x - rng.uniform(0, 0.2) * (rng.random() < 0.6)) * 2 ** rng.uniform(-1.5, 1.3), 0, 1)


def make_photo(photos: Photos, size: int, rng: Generator) -> Array:
    """Crop a photograph. Most crops are reduced, which removes its JPEG artefacts and makes its textures finer."""
    window = _crop_window(photos, size / min(draw_log_uniform(rng, 0.42, 1.5), 1), rng)
    x = to_float32(np.asarray(Image.fromarray(window).resize((size, size), Image.Resampling.LANCZOS)))
    return _adjust_exposure(x, rng)


def make_partly_black_photo(photos: Photos, size: int, rng: Generator) -> Array:
    """Return a photograph with an irregular black background, as a specimen under a microscope has."""
    field = _draw_smooth_field(size, rng.integers(2, 6), rng)
    mask = (field - np.quantile(field, rng.uniform(0.1, 0.6))) * draw_log_uniform(rng, 3, 100)
    return make_photo(photos, size, rng) * mask.clip(rng.choice([0, 0, 0.01]), 1)


def make_enlarged_photo(photos: Photos, size: int, rng: Generator) -> Array:
    """Imitate a camera file, which has more pixels than detail. TV first removes the grain of the photograph."""
    window = to_float32(_crop_window(photos, size / draw_log_uniform(rng, 1.2, 6), rng))
    window = denoise_tv_chambolle(window, draw_log_uniform(rng, 0.005, 0.03), max_num_iter=8, channel_axis=-1)
    return _adjust_exposure(resize_image(window, size).clip(0, 1), rng)


def make_finished_photo(photos: Photos, size: int, rng: Generator) -> Array:
    """Return a photograph that counts as clean: it may be sharpened or compressed, or have grain under 2/255."""
    x = (make_photo if rng.random() < 0.85 else make_enlarged_photo)(photos, size, rng)
    if rng.random() < 0.3:
        x = x + rng.uniform(0.3, 1.5) * (x - gaussian_filter(x, rng.uniform(0.6, 1.5), axes=(0, 1)))
    if rng.random() < 0.5:
        grain = rng.standard_normal((size, size, 1)) + rng.random() * rng.standard_normal(x.shape)
        grain = gaussian_filter(grain, rng.uniform(0.1, 0.7), axes=(0, 1))
        x = x + rng.uniform(0.3, 1.8) / 255 * grain / grain.std()
    return compress_jpeg(x, rng) if rng.random() < 0.25 else to_float32(to_uint8(x))


def make_ink(photos: Photos, size: int, rng: Generator) -> Array:
    """Return text and line art, or a dithered photograph. Some have lower contrast or are blurred, as scans are."""
    if rng.random() < 0.15:
        dithered = Image.fromarray(to_uint8(make_photo(photos, size, rng))).convert("1").convert("RGB")
        return to_float32(np.asarray(dithered))
    drawing = to_float32(_get_line_art(int(rng.integers(300))))
    top, left = rng.integers(len(drawing) - size + 1, size=2)
    x = drawing[top : top + size, left : left + size]
    if rng.random() < 0.3:
        x = rng.uniform(0, 0.3) + rng.uniform(0.3, 0.7) * gaussian_filter(x, rng.uniform(0, 0.9), axes=(0, 1))
    return x


def make_silhouette(photos: Photos, size: int, rng: Generator) -> Array:
    """Return large black and white regions, as in a segmentation mask or a logo."""
    field = _draw_smooth_field(size, rng.integers(2, 12), rng)
    return (field > np.quantile(field, rng.uniform(0.1, 0.9))).repeat(3, axis=2).astype(np.float32)


def make_grating(photos: Photos, size: int, rng: Generator) -> Array:
    """Return sine or square waves of any frequency, some chirped or crossed, on a plain or photographic background."""
    x = 0.5 + (rng.random() < 0.4) * rng.random() * (make_photo(photos, size, rng) - 0.5)
    for _ in range(rng.choice([1, 1, 2])):
        rows, columns = np.indices((size, size)) - rng.uniform(0, size, (2, 1, 1))
        angle = rng.uniform(0, np.pi) if rng.random() < 0.7 else np.pi / 4 * rng.integers(4)
        frequency = rng.uniform(0.2, 3.3) if rng.random() < 0.85 else np.pi
        phase = frequency * (np.cos(angle) * rows + np.sin(angle) * columns)
        if rng.random() < 0.4:
            phase = phase + (rows**2 + rng.choice([-1, 0, 1, 1]) * columns**2) / draw_log_uniform(rng, 50, 600)
        wave = np.cos(phase) if rng.random() < 0.8 else np.sign(np.cos(phase))
        colour = rng.uniform(0.3, 1, 3) if rng.random() < 0.3 else 1
        x = x + draw_log_uniform(rng, 0.03, 0.48) * colour * wave[..., None]
    return x.clip(0, 1)


def make_tiles(photos: Photos, size: int, rng: Generator) -> Array:
    """Return a small random pattern of sharp squares, repeated as in a test chart or a woven fabric."""
    pattern = np.eye(2)[..., None] if rng.random() < 0.4 else rng.integers(2, size=(*rng.integers(2, 5, 2), 1))
    rows, columns = np.indices((size, size)) // rng.integers(1, 7)
    return rng.uniform(0, 0.3) + rng.uniform(0.2, 0.7) * pattern[
        rows % len(pattern), columns % pattern.shape[1]
    ].repeat(3, 2)


def make_mosaic(photos: Photos, size: int, rng: Generator) -> Array:
    """Return the raw data of a sensor with a 2×2 colour filter array."""
    x = gaussian_filter(make_photo(photos, size, rng), rng.uniform(0, 1.2), axes=(0, 1))
    x = x * rng.uniform(0.4, 1, 3) ** rng.integers(2)
    rows, columns = np.indices((size, size))
    channels = (rows + rng.integers(2)) % 2 + (columns + rng.integers(2)) % 2
    return np.dstack([x[rows, columns, channels]] * 3)


def make_point_sources(photos: Photos, size: int, rng: Generator) -> Array:
    """Return stars or fluorescent beads, from single pixels to discs, on a smooth background."""
    points, point_count = np.zeros((size, size, 3)), round(size**2 * draw_log_uniform(rng, 5e-4, 0.04))
    brightness = rng.uniform(
        rng.choice([0.02, 0.3, 0.3, 1 if point_count < 0.01 * size**2 else 0.3]), 1, (point_count, 1)
    )
    colours = rng.uniform(0.6, 1, (point_count, 3)) ** rng.integers(2)
    points[tuple(rng.integers(size, size=(2, point_count)))] = brightness * colours
    if rng.random() < 0.65:
        points = gaussian_filter(points, draw_log_uniform(rng, 0.4, 2), axes=(0, 1))
        points *= draw_log_uniform(rng, 0.2, 1.5) / points.max()
    background = _draw_smooth_field(size, rng.integers(1, 5), rng)
    return points + (rng.random() < 0.7) * rng.uniform(0, 0.25) * background.clip(0, 1)


def make_radiance_map(photos: Photos, size: int, rng: Generator) -> Array:
    """Return linear radiances that span two to six decades. All but the brightest 0.2% are under 1."""
    x = 10 ** (rng.uniform(2, 6) * make_photo(photos, size, rng))
    return x / np.quantile(x, rng.uniform(0.998, 1))


def make_shapes(photos: Photos, size: int, rng: Generator) -> Array:
    """Return overlapping discs of constant colours, some densely packed and shaded."""
    x = np.full((size, size, 3), rng.random() * rng.integers(2))
    rows, columns = np.ogrid[:size, :size]
    disc_count = round(draw_log_uniform(rng, 2, 150))
    for _ in range(disc_count):
        row, column, radius = *rng.uniform(0, size, 2), draw_log_uniform(rng, 2, size / disc_count**0.35)
        x[(rows - row) ** 2 + (columns - column) ** 2 < radius**2] = rng.random(3)
    return gaussian_filter(x, rng.integers(2) * rng.uniform(0.4, 2), axes=(0, 1))


IMAGE_KINDS = {
    "photo": make_photo,
    "partly black photo": make_partly_black_photo,
    "enlarged photo": make_enlarged_photo,
    "finished photo": make_finished_photo,
    "ink": make_ink,
    "silhouette": make_silhouette,
    "grating": make_grating,
    "tiles": make_tiles,
    "mosaic": make_mosaic,
    "point sources": make_point_sources,
    "radiance map": make_radiance_map,
    "shapes": make_shapes,
}
