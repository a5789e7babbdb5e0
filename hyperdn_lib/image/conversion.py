"""Validation of image arrays, and conversion to the library's working format: H×W or H×W×C, as float32."""

from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
# The opponent colour basis: luminance, red − blue and green − magenta. It is orthonormal, so white noise stays white.
OPPONENT = (np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])).astype(np.float32)


def is_tensor(image: Any) -> bool:
    """Return whether `image` is a torch tensor, without importing torch."""
    return hasattr(image, "detach")


def to_numeric_array(image: Any) -> Array:
    """Return `image` as a NumPy array of its own dtype, or raise if it does not hold real numbers."""
    if isinstance(image, str | bytes | PathLike):
        raise TypeError(
            f"an image must be an array, not a file name; got {image!r:.80}. "
            "Pass skimage.io.imread(name), or run `hyperdn denoise` on the file"
        )
    if is_tensor(image):
        image = image.detach().cpu()
        image = image.float() if image.is_floating_point() and image.element_size() < 4 else image
    array = np.asarray(image)
    if array.dtype.kind not in "fuib":
        raise ValueError(f"an image must hold floats or integers; got dtype {array.dtype}")
    return array


def to_frame_array(image: ArrayLike) -> Array:
    """Return `to_numeric_array(image)`, or raise if it is not a single frame."""
    array = to_numeric_array(image)
    if array.ndim not in (2, 3) or array.size == 0:
        raise ValueError(f"an image must be H×W or H×W×C with at least one pixel; got shape {array.shape}")
    return array


def get_full_scale(array: Array) -> int:
    """Return the divisor of the array's values: the maximum of an unsigned dtype, and 1 for any other."""
    return np.iinfo(array.dtype).max if array.dtype.kind == "u" else 1


def to_finite_float(array: Array, max_magnitude: float = np.inf) -> Array:
    """Convert to a float dtype that loses no precision. Raise on NaN, and on values that reach `max_magnitude`."""
    if array.dtype.kind == "u":
        return np.divide(array, get_full_scale(array), dtype=np.float32 if array.itemsize <= 2 else float)
    array = array.astype(np.result_type(array, np.float32), copy=False)
    if not (-max_magnitude < array.min() and array.max() < max_magnitude):
        raise ValueError(
            "the image contains NaN, infinite or huge values; if they mark missing data, replace them with a constant"
        )
    return array


def to_float32(image: ArrayLike) -> Array:
    """Convert one frame to float32. Unsigned integers are divided by their dtype's maximum."""
    array = to_frame_array(image)
    with np.errstate(over="ignore"):
        array = to_finite_float(array if array.dtype.kind == "u" else array.astype(np.float32, copy=False), 1e15)
    return array.astype(np.float32, copy=False)


def to_float32_pair(first: ArrayLike, second: ArrayLike) -> tuple[Array, Array]:
    """Convert two frames of equal shape to float32."""
    first_image, second_image = to_float32(first), to_float32(second)
    if first_image.shape != second_image.shape:
        raise ValueError(f"the two images differ in shape: {first_image.shape} and {second_image.shape}")
    return first_image, second_image


def select_colour_channels(image: Array) -> Array:
    """Return the first three channels as H×W×3 or, if there are fewer, the first as H×W×1."""
    image = np.atleast_3d(image)
    return image[..., : 3 if image.shape[2] >= 3 else 1]


def to_uint8(image: Array) -> Array:
    """Clip to 0–1 and round to 8 bits."""
    return np.rint(np.clip(image, 0, 1) * 255).astype(np.uint8)
