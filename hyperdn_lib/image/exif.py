"""Edits of EXIF data. They are made in place, because maker notes contain absolute offsets."""

import io
import struct
from contextlib import suppress

import numpy as np
from PIL import Image, JpegImagePlugin
from tifffile import DATATYPE, TIFF

from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.ifd import Directory, Entry, pack_root_directory, read_directory, read_root_directory

EXIF_HEADER = b"Exif\0\0"
ORIENTATION_TAG = 274
AXIS_TAG_PAIRS = (256, 257), (282, 283), (40962, 40963)  # (width, height) and (x resolution, y resolution)


def get_dpi(directory: Directory) -> tuple[float, float] | None:
    """Return the horizontal and vertical resolution in dots per inch, or None if there is no physical resolution."""
    units_per_inch = {(): 1, (2,): 1, (3,): 2.54}.get(directory.get_numbers(296))
    terms = directory.get_numbers(282) + directory.get_numbers(283)
    if not units_per_inch or len(terms) != 4 or min(terms) <= 0:
        return None
    return units_per_inch * terms[0] / terms[1], units_per_inch * terms[2] / terms[3]


def make_orientation_exif(orientation: int) -> bytes:
    """Return EXIF data that holds only `orientation`."""
    entry = Entry(DATATYPE.SHORT, 1, struct.pack("<H", orientation))
    return pack_root_directory(Directory(TIFF.CLASSIC_LE, {ORIENTATION_TAG: entry}))


def read_thumbnail_directory(exif: bytes | bytearray) -> Directory:
    """Return the second IFD, which describes the thumbnail. It is empty if there is none."""
    root = read_root_directory(exif)
    with suppress(struct.error):
        if root.next_offset:
            return read_directory(io.BytesIO(exif), root.next_offset, root.layout)
    return Directory(root.layout)


def reset_orientation(exif: bytes, is_transposed: bool) -> bytes:
    """Set the orientation to 1. If `is_transposed`, also swap the tags for width and height."""
    output, root = bytearray(exif), read_root_directory(exif)
    for directory in (root, read_thumbnail_directory(exif), *root.children.values()):
        if entry := directory.entries.get(ORIENTATION_TAG):
            upright = struct.pack(root.layout.byteorder + "HIH2x", DATATYPE.SHORT, 1, 1)
            output[entry.position + 2 : entry.position + 12] = upright
        for codes in AXIS_TAG_PAIRS if is_transposed else ():
            if set(codes) <= directory.entries.keys():
                starts = [directory.entries[code].position + 2 for code in codes]  # everything but the tag's code
                x, y = (slice(start, start + 10) for start in starts)
                output[x], output[y] = exif[y], exif[x]
    return bytes(output)


def render_preview(old_preview: bytes, pixels: Array) -> bytes | None:
    """Encode `pixels` as a JPEG that replaces `old_preview`: of its length, and at most its dimensions.

    Return None if `old_preview` is not a JPEG, or is too short for any replacement.
    """
    try:
        size = max(JpegImagePlugin.JpegImageFile(io.BytesIO(old_preview)).size)
    except SyntaxError, OSError:
        return None
    step = max(max(pixels.shape[:2]) // (4 * size), 1)
    sample = np.atleast_3d(pixels)[::step, ::step] >> (8 * pixels.itemsize - 8)
    image = Image.fromarray((sample[..., :3] if sample.shape[2] > 2 else sample[..., 0]).astype(np.uint8))
    for scale, quality in (1, 85), (1, 60), (1, 30), (2, 30), (4, 30):
        image.thumbnail((max(size // scale, 1),) * 2)
        image.save(file := io.BytesIO(), "JPEG", quality=quality, optimize=True)
        if file.tell() <= len(old_preview):
            return file.getvalue().ljust(len(old_preview), b"\0")
    return None


def replace_thumbnail(exif: bytes, pixels: Array) -> tuple[bytes, bool]:
    """Render the thumbnail again from `pixels`. If that fails, erase it, and return True as the second value."""
    output, directory, is_erased = bytearray(exif), read_thumbnail_directory(exif), False
    starts = directory.get_numbers(513) + directory.get_numbers(273)  # a JPEG stream, or uncompressed strips
    for start, length in zip(starts, directory.get_numbers(514) + directory.get_numbers(279), strict=False):
        old_preview = exif[start : start + length]
        preview = render_preview(old_preview, pixels)
        output[start : start + length] = preview or bytes(len(old_preview))
        is_erased |= preview is None
    if is_erased:
        position = read_root_directory(exif).next_offset_position
        output[position : position + 4] = bytes(4)
    return bytes(output), is_erased
