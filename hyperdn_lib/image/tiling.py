"""Splits an image into overlapping tiles, so that a network or a solver runs in bounded memory."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple


class Span(NamedTuple):
    """The indices of one tile: `output[target] = process(image[source])[inner]`.

    Each field is a slice along one axis, or a tuple with a slice for each axis.
    """

    source: Any  # the tile with its margins, in the image
    target: Any  # the tile without its margins, in the image
    inner: Any  # the tile without its margins, in `image[source]`


def split_axis(length: int, tile_size: int, margin: int, multiple: int = 1, *, balanced: bool = False) -> list[Span]:
    """Partition `range(length)` into tiles of `tile_size` pixels, each with `margin` pixels of context on both sides.

    By default the last tile holds the remainder, and an axis that fits one tile with its margins is not split.
    With `balanced`, the tiles have nearly equal sizes, which suits parallel threads, and an axis up to
    1.5·`tile_size` is not split. Tiles start at multiples of `multiple`.

    >>> [(span.target.start, span.target.stop) for span in split_axis(250, 100, 10)]
    [(0, 100), (100, 200), (200, 250)]
    """
    if balanced:
        tile_count = 1 if length <= 1.5 * tile_size else math.ceil((length - 2 * margin) / tile_size)
        starts = [length * index // tile_count for index in range(tile_count)]
    else:
        starts = [0] if length <= tile_size + 2 * margin else list(range(0, length, tile_size))
    spans = []
    for start, stop in pairwise([start // multiple * multiple for start in starts] + [length]):
        offset = max(start - margin, 0)
        spans.append(Span(slice(offset, stop + margin), slice(start, stop), slice(start - offset, stop - offset)))
    return spans


def iterate_tiles(
    shape: Sequence[int], tile_size: int, margin: int, multiple: int = 1, *, balanced: bool = False
) -> Iterator[Span]:
    """Yield the tiles of an array with this `shape`, in row-major order. The arguments are those of `split_axis`."""
    for spans in product(*(split_axis(length, tile_size, margin, multiple, balanced=balanced) for length in shape)):
        yield Span(*zip(*spans, strict=True))
