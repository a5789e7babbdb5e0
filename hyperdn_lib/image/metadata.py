"""An image file's metadata, in a form that is independent of the file format."""

import re
import struct
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from hyperdn_lib.image.exif import EXIF_HEADER, get_dpi, reset_orientation
from hyperdn_lib.image.ifd import read_root_directory

IPTC_RESOURCE, THUMBNAIL_RESOURCES = 0x0404, (0x0409, 0x040C)  # identifiers of Photoshop's image resources
XMP_THUMBNAILS = re.compile(rb"<(\w+:Thumbnails)\b[^>]*(?<!/)>.*?</\1>", re.DOTALL)
XMP_ORIENTATION = re.compile(rb"""(tiff:Orientation(?:=["']|>))\d""")


class Kind(StrEnum):
    """The kinds of metadata that several formats can store. Messages use the values as names."""

    ICC = "colour profile"
    DPI = "resolution"
    EXIF = "EXIF data"
    XMP = "XMP data"
    IPTC = "IPTC data"
    PHOTOSHOP = "Photoshop resources"


class NativeBlock(NamedTuple):
    """A JPEG segment or PNG chunk that only its own format can store."""

    name: str
    content: bytes
    affects_display: bool = False


@dataclass
class Metadata:
    """`values` holds bytes, except for `Kind.DPI`, which is a (horizontal, vertical) pair."""

    file_format: str
    values: dict[Kind, Any] = field(default_factory=dict)
    native_blocks: list[NativeBlock] = field(default_factory=list)
    trailer: bytes = b""  # the data after the image, such as secondary images and video
    dropped: list[str] = field(default_factory=list)  # the names of the input's parts that the output lacks

    def add_exif(self, exif: bytes) -> None:
        exif = exif.removeprefix(EXIF_HEADER)
        try:
            dpi = get_dpi(read_root_directory(exif))
        except KeyError, struct.error:
            self.dropped.append(f"damaged {Kind.EXIF}")
        else:
            self.values |= {Kind.EXIF: exif} | ({Kind.DPI: dpi} if dpi and Kind.DPI not in self.values else {})

    def add_xmp(self, xmp: bytes) -> None:
        self.values[Kind.XMP], thumbnail_count = XMP_THUMBNAILS.subn(b"", xmp)
        self.dropped += ["XMP thumbnail"] * thumbnail_count

    def add_photoshop_resources(self, content: bytes) -> None:
        """Split Photoshop's image resources into IPTC data, thumbnails, which are dropped, and the rest."""
        start, resources = 0, b""
        while content[start : start + 4] == b"8BIM" and start + 12 <= len(content):
            identifier, name_length = struct.unpack_from(">HB", content, start + 4)
            data_start = start + 6 + (name_length + 2) // 2 * 2 + 4
            size = int.from_bytes(content[data_start - 4 : data_start])
            end = data_start + size + size % 2
            if identifier == IPTC_RESOURCE:
                self.values[Kind.IPTC] = content[data_start : data_start + size]
            elif identifier in THUMBNAIL_RESOURCES:
                self.dropped.append("Photoshop thumbnail")
            else:
                resources += content[start:end] + bytes(end > len(content))
            start = end
        if resources := resources + content[start:].rstrip(b"\0"):
            self.values[Kind.PHOTOSHOP] = resources

    def pack_photoshop_resources(self) -> bytes:
        """The inverse of `add_photoshop_resources`."""
        iptc = self.values.get(Kind.IPTC, b"")
        header = struct.pack(">4sHHI", b"8BIM", IPTC_RESOURCE, 0, len(iptc)) if iptc else b""
        return header + iptc + bytes(len(iptc) % 2) + self.values.get(Kind.PHOTOSHOP, b"")

    def reset_orientation(self, is_transposed: bool) -> None:
        """Record that the orientation has been applied to the pixels."""
        if Kind.EXIF in self.values:
            self.values[Kind.EXIF] = reset_orientation(self.values[Kind.EXIF], is_transposed)
        if Kind.XMP in self.values:
            self.values[Kind.XMP] = XMP_ORIENTATION.sub(rb"\g<1>1", self.values[Kind.XMP])
        if Kind.DPI in self.values and is_transposed:
            self.values[Kind.DPI] = self.values[Kind.DPI][::-1]

    def drop(self, kind: Kind) -> None:
        if self.values.pop(kind, None) is not None:
            self.dropped.append(kind)

    def strip(self) -> Metadata:
        """Return only the metadata that affects how the image is displayed."""
        values = {kind: self.values[kind] for kind in self.values.keys() & {Kind.ICC, Kind.DPI}}
        return Metadata(self.file_format, values, [block for block in self.native_blocks if block.affects_display])
