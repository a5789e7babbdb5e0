"""The axes of a user's array: which index frames, which holds the channels, and which channel is alpha."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from hyperdn_lib.image.conversion import Array, get_full_scale, is_tensor, to_finite_float, to_numeric_array
from hyperdn_lib.image.regions import is_noise_free
from hyperdn_lib.image.validity import fill_missing

ChannelAxis = int | None | Literal["auto"]


def resolve_channel_axis(shape: tuple[int, ...], channel_axis: ChannelAxis) -> int | None:
    """Validate `channel_axis` against `shape`. Infer it for "auto", and raise if the shape is ambiguous."""
    if channel_axis == "auto":
        if len(shape) > 3 or (len(shape) == 3 and shape[2] > 4):
            raise ValueError(
                f"shape {shape} is ambiguous: it may be a stack, channels-first, or have many channels. "
                "Pass channel_axis=None for greyscale frames, or the index of the channel axis"
            )
        channel_axis = -1 if len(shape) == 3 else None
    if channel_axis is not None and channel_axis not in range(-len(shape), len(shape)):
        raise ValueError(f"channel_axis must be None or an axis of shape {shape}; got {channel_axis!r}")
    if len(shape) < (2 if channel_axis is None else 3) or 0 in shape:
        raise ValueError(f"an image must be H×W or H×W×C with at least one pixel; got shape {shape}")
    return channel_axis


class ImageStack:
    """An array or tensor as a list of `frames`: H×W or H×W×C views without the alpha channel.

    With `channel_axis="auto"`, a tensor's channel axis is -3. With `has_alpha=None`, the last of two or four
    channels is alpha if it is free of noise. The frames of a masked array have their masked samples filled in.
    """

    infer_range: Callable[[Array], Any] | None = None  # replaces `infer_intensity_range` for each frame

    def __init__(self, y: ArrayLike, channel_axis: ChannelAxis = "auto", has_alpha: bool | None = None) -> None:
        self.array = to_numeric_array(y)
        self.device = getattr(y, "device", None) if is_tensor(y) else None
        if is_tensor(y) and channel_axis == "auto" and self.array.ndim > 2:
            channel_axis = -3
        self.channel_axis = axis = resolve_channel_axis(self.array.shape, channel_axis)
        self.leading_shape = tuple(np.delete(self.array.shape, [] if axis is None else axis).tolist()[:-2])
        self.masked_array = y if isinstance(y, np.ma.MaskedArray) else None
        if self.masked_array is not None:
            self.array = self.array.copy()
            masks = self.split_frames(np.ma.getmaskarray(self.masked_array))
            for frame, mask in zip(self.split_frames(self.array), masks, strict=True):
                frame[:] = fill_missing(frame, mask)
        if has_alpha is None:
            frames = self.split_frames(self.array)
            has_alpha = frames[0].shape[2:] in ((2,), (4,)) and all(is_noise_free(frame[..., -1]) for frame in frames)
        self.has_alpha = has_alpha
        self.frames = self.split_matching(self.array)

    def split_frames(self, array: Array) -> list[Array]:
        """Return views of the frames of an array with this stack's axes, including alpha."""
        array = array if self.channel_axis is None else np.moveaxis(array, self.channel_axis, -1)
        return [array[index] for index in np.ndindex(array.shape[: len(self.leading_shape)])]

    def split_matching(self, other: ArrayLike) -> list[Array]:
        """Return views of the frames of an array with this stack's shape, excluding alpha."""
        if (array := to_numeric_array(other)).shape != self.array.shape:
            raise ValueError(f"the two images differ in shape: {self.array.shape} and {array.shape}")
        return [frame[..., : -1 if self.has_alpha else None] for frame in self.split_frames(array)]

    def assemble(self, frames: Iterable[Array]) -> Any:
        """Join one result for each frame into an array or tensor with the input's axes, alpha channel and mask."""
        output = self._join_frames(frames)
        if self.masked_array is None:
            return self.convert_like_input(output)
        mask = np.ma.getmaskarray(self.masked_array).copy()
        with np.errstate(over="ignore"):
            output[mask] = self.masked_array.data[mask] / get_full_scale(self.array)
        return np.ma.MaskedArray(output, mask)

    def _join_frames(self, frames: Iterable[Array]) -> Array:
        if not self.leading_shape and not self.has_alpha:
            (frame,) = frames
            axis = self.channel_axis
            return frame if axis is None else np.moveaxis(frame, -1, axis)
        if self.has_alpha:  # the alpha channel is copied from the input, since `frames` lack it
            output = to_finite_float(self.array).astype(np.float32)
        else:
            output = np.zeros(self.array.shape, np.float32)
        output_frames = self.split_matching(output)
        for i, frame in enumerate(frames):
            if frame.itemsize > output.itemsize:
                output = output.astype(frame.dtype)
                output_frames = self.split_matching(output)
            output_frames[i][:] = frame
        return output

    def convert_like_input(self, array: Array) -> Any:
        """Return `array`, as a tensor on the input's device if the input was a tensor."""
        if self.device is None:
            return array
        import torch

        return torch.from_numpy(np.ascontiguousarray(array)).to(self.device)

    def gather_params(self, frame_params: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Merge the frames' parameters into one dictionary, whose values are lists if the input has leading axes."""
        return stack_params(frame_params) if self.leading_shape else frame_params[0]

    def scatter_params(self, params: dict[str, Any]) -> list[Any]:
        """Return each frame's parameters: the inverse of `gather_params`."""
        return unstack_params(params, len(self.frames)) if self.leading_shape else [params]


def get_channel_groups(channel_count: int, has_colour: bool | None = None) -> list[slice]:
    """Return the slices of channels that are processed together: RGB first if `has_colour`, then single channels.

    By default, an image with three or four channels has colour.

    >>> [(group.start, group.stop) for group in get_channel_groups(4)]
    [(0, 3), (3, 4)]
    """
    colour_groups = [slice(0, 3)] if (channel_count in (3, 4) if has_colour is None else has_colour) else []
    return colour_groups + [slice(i, i + 1) for i in range(3 * len(colour_groups), channel_count)]


def stack_params(param_sets: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Convert a list of dictionaries to a dictionary of lists, with None for a missing key."""
    names = [name for params in param_sets for name in params]
    return {name: [params.get(name) for params in param_sets] for name in dict.fromkeys(names)}


def unstack_params(params: dict[str, Any], count: int) -> list[dict[str, Any]]:
    """Return `count` dictionaries: the inverse of `stack_params`. A value that is not a list is broadcast."""
    columns = {name: value if isinstance(value, list) else [value] * count for name, value in params.items()}
    if invalid_names := [name for name, column in columns.items() if len(column) != count]:
        raise ValueError(f"{invalid_names[0]} must be one value, or a list of {count}: one for each frame or channel")
    return [{name: column[i] for name, column in columns.items() if column[i] is not None} for i in range(count)]
