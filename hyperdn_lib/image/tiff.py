"""TIFF files through tifffile: their structure, and their pixels frame by frame."""

import logging
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.ifd import read_directory

GREY_PHOTOMETRICS = PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE
DESCRIPTION_TAG, COLOUR_MAP_TAG, NO_DATA_TAG = 270, 320, 42113
THUMBNAIL_TAGS = {254, 255, 280, 281, 282, 283, 296, COLOUR_MAP_TAG, 340, 341, NO_DATA_TAG}  # not valid for other pages


class TiffImage(NamedTuple):
    """A page of a TIFF file, with the pages in its SubIFDs and the tags that describe it."""

    page: Any
    frame_count: int
    subpages: list[Any]
    tags: list[Any]


@contextmanager
def open_tiff(path: Path) -> Iterator[Any]:
    """Open a TIFF file. tifffile only logs an error for a truncated file; this raises ValueError for it."""
    handler, logger = BufferingHandler(2**30), tifffile.logger()
    handler.setLevel(logging.ERROR)
    thread_id = threading.get_ident()
    handler.addFilter(lambda record: record.thread == thread_id)  # other threads log errors about other files
    logger.addHandler(handler)
    try:
        with tifffile.TiffFile(path) as file:
            if file.is_lsm or file.is_stk or file.is_ndpi:
                raise ValueError("its vendor-specific calibration cannot be copied; convert it to OME-TIFF first")
            yield file
        if handler.buffer:
            raise tifffile.TiffFileError(handler.buffer[0].getMessage())
    except (tifffile.TiffFileError, RuntimeError, struct.error, LookupError) as error:
        raise ValueError(f"truncated, damaged or not an image ({error})") from error
    finally:
        logger.removeHandler(handler)


def list_images(file: Any) -> tuple[list[TiffImage], int]:
    """Return the file's images, and the count of the top-level thumbnails and reduced levels that are left out."""
    images, thumbnails = [], []
    for page, frame_count in iterate_pages(file):
        subpages = get_subpages(page)
        # OME-XML refers to pages by index, so none of its pages can be left out.
        if not page.is_reduced or file.is_ome or (len(file.pages) == 1 and all(sub.is_reduced for sub in subpages)):
            images.append(TiffImage(page, frame_count, subpages, list(page.tags)))
        else:
            thumbnails += [page, *(sub for sub in subpages if sub.is_reduced)]
            images += [TiffImage(sub, 1, [], list(sub.tags)) for sub in subpages if not sub.is_reduced]
    if not images or sum(image.frame_count for image in images) < (file.imagej_metadata or {}).get("images", 0):
        raise tifffile.TiffFileError("frames are missing")
    if thumbnails and thumbnails[0].index == 0:  # as in TIFF/EP, where the thumbnail's tags describe the main image
        excluded = THUMBNAIL_TAGS | ({DESCRIPTION_TAG} if thumbnails[0].is_shaped else set())
        images[0].tags.extend(
            t for t in thumbnails[0].tags if t.code not in excluded and t.code not in images[0].page.tags
        )
    return images, len(thumbnails)


def iterate_pages(file: Any) -> Iterator[tuple[Any, int]]:
    """Yield each top-level page with its frame count. One ImageJ page may describe a whole stack."""
    stacks = {}
    if file.is_imagej or file.is_shaped:
        contiguous = [s for s in file.series if s.dataoffset is not None and (s.is_truncated or file.is_imagej)]
        stacks = {s.keyframe.index: (s.size // s.keyframe.size, len(s.pages)) for s in contiguous}
    index = 0
    while index < len(file.pages):
        page, (frame_count, page_count) = file.pages.get(index), stacks.get(index, (1, 1))
        check_data_extent(page, frame_count)
        yield page, frame_count
        index += page_count


def check_data_extent(page: Any, frame_count: int) -> None:
    if np.add(page.dataoffsets, np.multiply(page.databytecounts, frame_count)).max() > page.parent.filehandle.size:
        raise tifffile.TiffFileError("the pixel data extend past the end of the file")


def get_subpages(page: Any) -> list[Any]:
    """Return the pages in `page`'s SubIFDs. Raise ValueError for structures that tifffile would read only in part."""
    subpages = [page.pages.get(index) for index in range(len(page.pages))] if page.subifds else []
    for subpage in subpages:
        check_data_extent(subpage, 1)
        next_offset = read_directory(page.parent.filehandle, subpage.offset, page.parent.tiff).next_offset
        if subpage.subifds or next_offset not in (0, *page.subifds):
            raise ValueError("it has nested or chained SubIFDs; save its images as ordinary pages first")
    return subpages


def get_no_data(page: Any) -> float | None:
    """Return the value that GDAL's tag declares for missing samples, or None."""
    return float(page.tags[NO_DATA_TAG].value) if NO_DATA_TAG in page.tags else None


def has_packed_samples(page: Any) -> bool:
    """Return True if the samples are unsigned integers with fewer bits than their data type, such as 12."""
    # tifffile scales unequal depths, such as (5, 6, 5), to the data type.
    is_uniform = isinstance(page.bitspersample, int)
    return (
        page.dtype.kind == "u" and is_uniform and page.bitspersample != 8 * page.dtype.itemsize and not is_indexed(page)
    )


def is_indexed(page: Any) -> bool:
    """Return True for palette indices. ImageJ's and OME's are measurements, with a display palette."""
    return page.photometric == PHOTOMETRIC.PALETTE and not (page.parent.is_imagej or page.parent.is_ome)


def is_rgb(page: Any) -> bool:
    """Return True if `read_frames` gives RGB. Raise ValueError for an unsupported colour space."""
    is_jpeg = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
    if not is_jpeg and page.photometric not in (
        *GREY_PHOTOMETRICS,
        PHOTOMETRIC.RGB,
        PHOTOMETRIC.PALETTE,
        PHOTOMETRIC.MASK,
    ):
        name = getattr(page.photometric, "name", "unknown").replace("SEPARATED", "CMYK")
        raise ValueError(f"its colour space is {name}; convert it to RGB first")
    return page.photometric == PHOTOMETRIC.RGB or is_jpeg or is_indexed(page)


def get_alpha_indices(page: Any) -> list[int]:
    """Return the indices of the channels that the file declares as alpha."""
    first_extra = page.samplesperpixel - len(page.extrasamples)
    return [first_extra + i for i, kind in enumerate(page.extrasamples) if kind != EXTRASAMPLE.UNSPECIFIED]


def read_frames(page: Any, frame_count: int) -> Iterator[Array]:
    """Yield each frame as H×W×C in native byte order. Palette indices become RGB."""
    for index in range(frame_count):
        if frame_count == 1:
            pixels = page.asarray(maxworkers=1)  # in this thread, so that open_tiff receives the logged errors
        else:
            page.parent.filehandle.seek(page.dataoffsets[0] + index * page.nbytes)
            pixels = page.parent.filehandle.read_array(page.parent.byteorder + page.dtype.char, page.size)
        for frame in np.moveaxis(pixels.reshape(page.shaped), 0, -1):
            frame = frame.reshape(*frame.shape[:2], -1)
            if is_indexed(page):
                palette = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
                frame = palette.astype(np.uint8)[frame[..., 0].astype(int)]
            yield frame.astype(frame.dtype.newbyteorder("="), copy=False)
