"""Filtering of images in which one value marks missing samples, as GDAL's no-data tag declares."""

from collections.abc import Callable

import numpy as np

from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.validity import fill_missing

ImageFilter = Callable[[Array], Array]  # maps a grey or RGB image to one of the same shape and data type


def filter_valid_samples(pixels: Array, no_data: float | None, image_filter: ImageFilter) -> Array:
    """Filter `pixels`. Samples that equal `no_data` or are NaN stay exact, and no other sample becomes `no_data`."""
    if no_data is None:
        return image_filter(pixels)
    if (mask := (pixels == no_data) | np.isnan(pixels)).all():
        return pixels
    filtered = image_filter(fill_missing(pixels, mask))
    # An integer result that equals `no_data` moves one step towards its input. A float reverts to its input.
    replacement = np.where(pixels > no_data, filtered + 1, filtered - 1) if pixels.dtype.kind in "iu" else pixels
    return np.where(mask, pixels, np.where(filtered == no_data, replacement, filtered))
