"""Iteration over the frames of a stack, each with its own intensity range."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any

from numpy.typing import ArrayLike

from hyperdn_lib.image.axes import ImageStack
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.intensity import IntensityRange, infer_intensity_range
from hyperdn_lib.image.regions import NoiseTraits, extract_noisy_region


@dataclass(frozen=True, eq=False)
class Frame:
    """A view of one noisy frame, and the matching frame of a reference image or None."""

    pixels: Array
    reference: Any
    noise: NoiseTraits | None
    allow_offset: bool
    infer_range: Callable[[Array], IntensityRange] | None  # replaces `infer_intensity_range`

    @cached_property
    def noisy_region(self) -> Array:
        return extract_noisy_region(self.pixels, self.noise)

    @cached_property
    def intensity_range(self) -> IntensityRange:
        if self.infer_range:
            return self.infer_range(self.pixels)
        return infer_intensity_range(self.pixels, self.noise, self.allow_offset, self.noisy_region)

    @cached_property
    def normalised(self) -> Array:
        """`pixels` on 0–1, as float32."""
        return self.intensity_range.normalise(self.pixels)

    @cached_property
    def normalised_reference(self) -> Any:
        """`reference`, normalised by the noisy frame's range, or None."""
        return None if self.reference is None else self.intensity_range.normalise(self.reference)


def iterate_frames(
    stack: ImageStack,
    *,
    noise: NoiseTraits | None = None,
    allow_offset: bool = True,
    reference: ArrayLike | None = None,
) -> Iterator[Frame]:
    """Yield the frames of `stack`.

    `reference` is a clean image or a second exposure with the stack's shape. `noise` and `allow_offset` are passed
    to `infer_intensity_range`.
    """
    references = [] if reference is None else stack.split_matching(reference)
    return (Frame(*pair, noise, allow_offset, stack.infer_range) for pair in zip_longest(stack.frames, references))
