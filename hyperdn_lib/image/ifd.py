"""Image file directories (IFDs): the tag structure of TIFF, EXIF and multi-picture JPEG.

Values stay raw bytes. Pillow changes data types and replaces non-ASCII text, and tifffile writes no nested IFD.
"""

import io
import struct
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tifffile import DATATYPE, TIFF, TiffFormat

POINTER_TAGS = (400, 34665, 34853, 40965)  # the global parameters, EXIF, GPS and interoperability directories
NON_INTEGER_DTYPES = DATATYPE.ASCII, DATATYPE.FLOAT, DATATYPE.DOUBLE
MAX_DEPTH = 3  # of nested directories; it ends the recursion in a file with circular pointers


class Entry(NamedTuple):
    """One tag. The positions are those of the entry and of its value in the file that it was read from."""

    dtype: int
    value_count: int
    value: bytes
    position: int = 0
    value_position: int = 0


@dataclass
class Directory:
    """An IFD, with the directories that its `POINTER_TAGS` refer to."""

    layout: TiffFormat
    entries: dict[int, Entry] = field(default_factory=dict)
    children: dict[int, Directory] = field(default_factory=dict)
    next_offset: int = 0
    next_offset_position: int = 0

    def get_numbers(self, code: int) -> tuple[Any, ...]:
        """Return a tag's integers, or () if it has none. Each rational gives its numerator and its denominator."""
        if (entry := self.entries.get(code)) is None or entry.dtype in NON_INTEGER_DTYPES:
            return ()
        values = struct.iter_unpack(self.layout.byteorder + TIFF.DATA_FORMATS[entry.dtype][1], entry.value)
        return tuple(value for (value,) in values)


def read_directory(file: Any, offset: int, layout: TiffFormat, depth: int = 0) -> Directory:
    """Read the IFD at `offset`. Entries of an unknown type, or with a value outside the file, are skipped."""
    file_size = file.seek(0, io.SEEK_END)
    file.seek(offset)
    (entry_count,) = struct.unpack(layout.tagnoformat, file.read(layout.tagnosize))
    table = file.read(min(entry_count * layout.tagsize, file_size))
    directory = Directory(layout, next_offset_position=file.tell())
    (directory.next_offset,) = struct.unpack(
        layout.offsetformat, file.read(layout.offsetsize).ljust(layout.offsetsize, b"\0")
    )
    for index, (code, dtype, count, inline) in enumerate(struct.iter_unpack(layout.tagheaderformat, table)):
        position = offset + layout.tagnosize + index * layout.tagsize
        size = count * struct.calcsize("<" + TIFF.DATA_FORMATS.get(dtype, "0s"))
        is_inline = size <= layout.offsetsize
        start = position + 4 + layout.offsetsize if is_inline else struct.unpack(layout.offsetformat, inline)[0]
        if size and start + size <= file_size:
            file.seek(start)
            directory.entries[code] = Entry(dtype, count, file.read(size), position, start)
    for code in POINTER_TAGS:
        if depth < MAX_DEPTH and (pointers := directory.get_numbers(code)) and 8 <= pointers[0] < file_size:
            with suppress(struct.error):  # a damaged child does not invalidate its parent
                directory.children[code] = read_directory(file, pointers[0], layout, depth + 1)
        directory.entries.pop(code, None)
    return directory


def read_root_directory(content: bytes | bytearray) -> Directory:
    """Read the first IFD of EXIF data, or of any other data with a classic TIFF header."""
    layout = {b"II": TIFF.CLASSIC_LE, b"MM": TIFF.CLASSIC_BE}[bytes(content[:2])]
    return read_directory(io.BytesIO(content), struct.unpack_from(layout.offsetformat, content, 4)[0], layout)


def get_pointer_dtype(layout: TiffFormat) -> int:
    return DATATYPE.LONG8 if layout.is_bigtiff else DATATYPE.LONG


def pack_directory(directory: Directory, offset: int, layout: TiffFormat) -> bytes:
    """Serialise `directory`, its values and its children for the even file position `offset`.

    `layout` must have the directory's byte order.
    """
    codes = sorted([*directory.entries, *directory.children])
    data_offset = offset + layout.tagnosize + len(codes) * layout.tagsize + layout.offsetsize
    table, data = struct.pack(layout.tagnoformat, len(codes)), b""
    for code in codes:
        pointer = struct.pack(layout.offsetformat, data_offset + len(data))
        if code in directory.children:
            table += struct.pack(layout.tagheaderformat, code, get_pointer_dtype(layout), 1, pointer)
            data += pack_directory(directory.children[code], data_offset + len(data), layout)
            continue
        dtype, count, value = directory.entries[code][:3]
        is_inline = len(value) <= layout.offsetsize
        table += struct.pack(layout.tagheaderformat, code, dtype, count, value if is_inline else pointer)
        data += b"" if is_inline else value + bytes(len(value) % 2)
    return table + bytes(layout.offsetsize) + data


def pack_root_directory(directory: Directory) -> bytes:
    """Serialise `directory` with a classic TIFF header, as EXIF data."""
    is_little_endian = directory.layout.byteorder == "<"
    header, layout = (b"II*\0", TIFF.CLASSIC_LE) if is_little_endian else (b"MM\0*", TIFF.CLASSIC_BE)
    return header + struct.pack(layout.offsetformat, 8) + pack_directory(directory, 8, layout)
