"""The frames of an inverse problem's measurements, which need not have the shape of the image."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hyperdn_lib.image.axes import ChannelAxis, ImageStack
from hyperdn_lib.image.conversion import Array, to_numeric_array
from hyperdn_lib.image.intensity import IntensityRange


class MeasurementStack(ImageStack):
    """An `ImageStack` without alpha, whose reference images and results may have another frame shape.

    A vector is one frame. `infer_range(frame)` returns the intensity range of the image behind a frame.
    """

    def __init__(self, y: ArrayLike, channel_axis: ChannelAxis, infer_range: Callable[[Array], IntensityRange]) -> None:
        self.infer_range, self.given_channel_axis = infer_range, channel_axis
        array: Any = y if hasattr(y, "ndim") else to_numeric_array(y)
        if array.ndim == 1:
            super().__init__(array[None], None, has_alpha=False)
            self.frames = [self.array[0]]
        else:
            super().__init__(array, channel_axis, has_alpha=False)

    def split_matching(self, other: ArrayLike) -> list[Array]:
        """Return the frames of clean images, or of further measurements, with this stack's leading axes."""
        array = to_numeric_array(other)
        if array.ndim == self.array.ndim:
            frames = self.split_frames(array)
        else:
            frames = [array] if array.ndim == 1 else ImageStack(other, self.given_channel_axis, has_alpha=False).frames
        if len(frames) != np.prod(self.leading_shape):
            raise ValueError(f"shapes {self.array.shape} and {array.shape} differ in their number of frames")
        return frames

    def assemble(self, frames: Iterable[Array]) -> Any:
        """Join one image for each frame into an array or tensor with the input's leading axes and channel axis."""
        images = np.stack(list(frames))
        has_channels, images = images.ndim == 4, images.reshape(*self.leading_shape, *images.shape[1:])
        if has_channels and self.channel_axis is not None:
            images = np.moveaxis(images, -1, self.channel_axis)
        return self.convert_like_input(images)
