"""Evenly spread samples of an image's patches, whose cost does not grow with the image.

"Patches" are C×S×S×N arrays. "Blocks" are the same data as S×S×C×N, so that the first two axes are spatial.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from hyperdn_lib.image.conversion import Array, select_colour_channels, to_float32, to_frame_array

PATCH_SIZE, MAX_PATCH_COUNT = 16, 384
ENERGY_FLOOR = 1e-7  # keeps the logarithm of a zero energy finite


def extract_patches(image: Array, max_count: int, size: int = PATCH_SIZE, margin: int = 0) -> Array:
    """Return up to `max_count` patches of an H×W×C image, in its own dtype. Their side is `size + 2 * margin`."""
    side = size + 2 * margin
    if min(image.shape[:2]) < side:
        image = np.pad(image, [(0, max(side - length, 0)) for length in image.shape[:2]] + [(0, 0)], mode="wrap")
    row_count, column_count = image.shape[0] // size, image.shape[1] // size
    if row_count * column_count <= max_count and not margin:  # all patches: a reshape is several times faster
        grid = image[: row_count * size, : column_count * size].reshape(row_count, size, column_count, size, -1)
        return np.array(grid.transpose(4, 1, 3, 0, 2), order="C").reshape(-1, size, size, row_count * column_count)
    if row_count * column_count <= max_count:
        rows, columns = np.divmod(np.arange(row_count * column_count), column_count)
    else:  # a golden-ratio lattice is uniform, and does not alias with periodic textures
        i = np.arange(max_count) + 0.5
        rows, columns = (i / max_count * row_count).astype(int), (i * 0.6180339887 % 1 * column_count).astype(int)
    windows = sliding_window_view(image, (side, side), axis=(0, 1))
    tops = np.clip(rows * size - margin, 0, windows.shape[0] - 1)
    lefts = np.clip(columns * size - margin, 0, windows.shape[1] - 1)
    return np.ascontiguousarray(np.moveaxis(windows[tops, lefts], 0, -1))


def sample_patches(y: ArrayLike, max_count: int = MAX_PATCH_COUNT) -> Array:
    """Return up to `max_count` float32 patches as C×16×16×N. C is 3 for colour, and 1 for grey or equal channels."""
    patches = extract_patches(select_colour_channels(to_frame_array(y)), max_count)
    patches = to_float32(patches.reshape(-1, patches.shape[-1])).reshape(patches.shape)
    return patches[:1] if (patches == patches[0]).all() else patches


def extract_blocks(y: Array, max_count: int = MAX_PATCH_COUNT, size: int = PATCH_SIZE, margin: int = 0) -> Array:
    """Return the result of `extract_patches` as S×S×C×N."""
    return np.moveaxis(extract_patches(np.atleast_3d(y), max_count, size, margin), 0, 2)


def stack_vertically(blocks: Array) -> Array:
    """Join S×S×C×N blocks into one (N·S)×S×C image."""
    return np.moveaxis(blocks, 3, 0).reshape(-1, *blocks.shape[1:3])


def make_montage(blocks: Array) -> Array:
    """Join S×S×C×N blocks into a nearly square image. Blocks that do not fill a row are dropped."""
    column_count = math.isqrt(blocks.shape[3])
    used_count = blocks.shape[3] // column_count * column_count
    return np.hstack(np.split(stack_vertically(blocks[..., :used_count]), column_count))
