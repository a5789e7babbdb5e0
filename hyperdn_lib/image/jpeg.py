"""The JPEG container: metadata segments, and the secondary images and video that follow the primary image."""

import io
import re
import struct
from collections.abc import Iterator

import numpy as np
from PIL import Image

from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.exif import EXIF_HEADER, render_preview
from hyperdn_lib.image.ifd import read_root_directory
from hyperdn_lib.image.metadata import Kind, Metadata, NativeBlock

APP0, APP1, APP2, APP13, APP14, COMMENT, END_OF_IMAGE = 0xE0, 0xE1, 0xE2, 0xED, 0xEE, 0xFE, 0xD9
MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # the excluded codes have no payload
MAX_PAYLOAD_SIZE = 65533
JFIF_SIZE = 14  # of the payload, without a thumbnail
XMP_HEADER, PHOTOSHOP_HEADER, MPF_HEADER = b"http://ns.adobe.com/xap/1.0/\0", b"Photoshop 3.0\0", b"MPF\0"
SECONDARY_IMAGES, EXTENDED_XMP = "secondary images", "extended XMP data"
MPF_DATA_START = 8  # in a multi-picture format (MPF) segment; the offsets of its images are relative to this position
MPF_PREVIEW_CLASS = 0x01


def iterate_segments(content: bytes) -> Iterator[tuple[int, bytes, slice]]:
    """Yield the marker, payload and extent of each segment of the primary image."""
    end = 2
    while match := MARKER.search(content, end):
        start, marker = match.start(), match[0][1]
        end = start + 2 + (0 if marker == END_OF_IMAGE else int.from_bytes(content[start + 2 : start + 4]))
        yield marker, content[start + 4 : end], slice(start, end)
        if marker == END_OF_IMAGE:
            return


def pack_segment(marker: int, payload: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload


def is_metadata(marker: int, payload: bytes) -> bool:
    """Return True if a segment is not needed to decode the image's colours."""
    is_colour_segment = (marker, payload[:5]) in ((APP0, b"JFIF\0"), (APP2, b"ICC_P"), (APP14, b"Adobe"))
    return (APP0 <= marker <= APP0 + 15 or marker == COMMENT) and not is_colour_segment


def view_mpf_entries(segment: bytearray) -> Array:
    """Return a writable view of an MPF segment's index: a row (attributes, size, offset, dependents) per image."""
    directory = read_root_directory(segment[MPF_DATA_START:])
    entry = directory.entries[0xB002]
    dtype, start = directory.layout.byteorder + "u4", MPF_DATA_START + entry.value_position
    return np.frombuffer(segment, dtype, len(entry.value) // 16 * 4, start).reshape(-1, 4)


def read_jpeg_metadata(content: bytes) -> Metadata:
    """Read all metadata except the colour profile, which libvips provides."""
    metadata, resources = Metadata("JPEG"), b""
    segments = list(iterate_segments(content))
    primary_size = segments[-1][2].stop if segments[-1][0] == END_OF_IMAGE else len(content)
    for marker, payload, extent in segments:
        if marker == APP0 and payload.startswith((b"JFIF\0", b"JFXX\0")):
            unit, x, y = struct.unpack_from(">BHH", payload.ljust(JFIF_SIZE), 7)
            if payload.startswith(b"JFIF") and unit in (1, 2) and x and y:
                metadata.values[Kind.DPI] = (x, y) if unit == 1 else (2.54 * x, 2.54 * y)
            metadata.dropped += ["JFIF thumbnail"] * any(payload[JFIF_SIZE - 2 : JFIF_SIZE + 8])
        elif marker == APP1 and payload.startswith(EXIF_HEADER) and Kind.EXIF not in metadata.values:
            metadata.add_exif(payload)
        elif marker == APP1 and payload.startswith(XMP_HEADER) and Kind.XMP not in metadata.values:
            metadata.add_xmp(payload.removeprefix(XMP_HEADER))
        elif marker == APP13 and payload.startswith(PHOTOSHOP_HEADER):
            resources += payload.removeprefix(PHOTOSHOP_HEADER)
        elif marker == APP2 and payload.startswith(MPF_HEADER):
            add_mpf_segment(metadata, content[extent], primary_size - extent.start, len(content) - primary_size)
        elif is_metadata(marker, payload):
            name = "comment" if marker == COMMENT else f"APP{marker - APP0} segment"
            is_xmp = payload.startswith(b"http://ns.adobe.com/xmp/extension/")
            metadata.native_blocks.append(NativeBlock(EXTENDED_XMP if is_xmp else name, content[extent]))
    metadata.add_photoshop_resources(resources)
    metadata.trailer = content[primary_size:] if content[primary_size:].strip(b"\0\xff") else b""
    return metadata


def add_mpf_segment(metadata: Metadata, segment: bytes, trailer_distance: int, trailer_size: int) -> None:
    """Store an MPF segment with offsets relative to the trailer, which starts `trailer_distance` bytes after it."""
    try:
        entries = view_mpf_entries(relative := bytearray(segment))[1:]
        starts = entries[:, 2].astype(int) + MPF_DATA_START - trailer_distance
        is_valid = (starts >= 0).all() and (starts < trailer_size).all()
    except KeyError, struct.error:
        is_valid = False
    if not is_valid:
        metadata.dropped.append("damaged index of secondary images")
    elif len(entries):
        entries[:, 2] = starts
        metadata.native_blocks.append(NativeBlock(SECONDARY_IMAGES, bytes(relative)))


def has_secondary_data(metadata: Metadata) -> bool:
    """Return True if a JPEG file may hold a gain map, a depth map or other data in the stored orientation."""
    return bool(metadata.trailer) or any(block.name == EXTENDED_XMP for block in metadata.native_blocks)


def encode_jpeg(pixels: Array, metadata: Metadata, stream: bytes | None = None) -> bytes:
    """Return a JPEG file. If `stream` is given, its compressed data is reused and `pixels` are not encoded."""
    if stream is None:
        dpi = [min(value, 65535) for value in metadata.values.get(Kind.DPI, (0, 0))]
        options = {"quality": 95, "subsampling": 0, "icc_profile": metadata.values.get(Kind.ICC), "dpi": dpi}
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", **options)
        stream = file.getvalue()
    head, body, end = stream[:2], b"", 2
    for marker, payload, extent in iterate_segments(stream):
        body += stream[end : extent.start]  # entropy-coded data
        end = extent.stop
        if marker == APP0 and not is_metadata(marker, payload):  # JFIF must come first. Its thumbnail is omitted.
            head += pack_segment(APP0, payload[: JFIF_SIZE - 2] + bytes(2))
        elif not is_metadata(marker, payload):
            body += stream[extent]
    body += b"" if marker == END_OF_IMAGE else stream[end:]
    head += pack_metadata_segments(metadata)
    trailer = bytearray(metadata.trailer)
    for segment in [bytearray(block.content) for block in metadata.native_blocks if block.name == SECONDARY_IMAGES]:
        entries = view_mpf_entries(segment)
        for attributes, size, start, _ in entries[1:].tolist():
            if attributes >> 16 & 0xFF == MPF_PREVIEW_CLASS:
                old_preview = metadata.trailer[start : start + size]
                preview = render_preview(old_preview, pixels)
                trailer[start : start + size] = preview or bytes(len(old_preview))
                metadata.dropped += [] if preview else ["preview image"]
        entries[0, 1] = len(head) + len(segment) + len(body)
        entries[1:, 2] += len(segment) + len(body) - MPF_DATA_START
        head += segment
    return head + body + trailer


def pack_metadata_segments(metadata: Metadata) -> bytes:
    """Return every metadata segment except MPF. EXIF and XMP data that exceed one segment are dropped."""
    segments = b""
    for kind, header in (Kind.EXIF, EXIF_HEADER), (Kind.XMP, XMP_HEADER):
        if len(header) + len(metadata.values.get(kind, b"")) > MAX_PAYLOAD_SIZE:
            metadata.drop(kind)
        if kind in metadata.values:
            segments += pack_segment(APP1, header + metadata.values[kind])
    resources, step = metadata.pack_photoshop_resources(), MAX_PAYLOAD_SIZE - len(PHOTOSHOP_HEADER)
    for start in range(0, len(resources), step):
        segments += pack_segment(APP13, PHOTOSHOP_HEADER + resources[start : start + step])
    return segments + b"".join(block.content for block in metadata.native_blocks if block.name != SECONDARY_IMAGES)
