"""The PNG container: the ancillary chunks that hold metadata."""

import struct
import zlib
from collections.abc import Iterator

import imagecodecs
import numpy as np

from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.metadata import Kind, Metadata, NativeBlock

HEADER_SIZE = 33  # the signature and the IHDR chunk
METRES_PER_INCH = 0.0254
XMP_KEYWORD = b"XML:com.adobe.xmp\0"
COLOUR_CHUNKS = (b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI")
# The decoder reads these, or they describe the input's compression.
DECODED_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND", b"tRNS", b"hIST", b"iCCP", b"iDOT", b"acTL", b"fcTL")
# These stay valid after denoising, although their names lack the lower-case last letter that marks "safe to copy".
VALID_CHUNKS = (*COLOUR_CHUNKS, b"tIME", b"sCAL", b"pCAL", b"sTER", b"sPLT")


def iterate_chunks(content: bytes) -> Iterator[tuple[bytes, slice]]:
    """Yield the type and extent of each chunk. The extent includes the length, the type and the checksum."""
    start, chunk_type = 8, b""
    while chunk_type != b"IEND" and start + 12 <= len(content):
        size, chunk_type = struct.unpack_from(">I4s", content, start)
        yield chunk_type, slice(start, start := start + 12 + size)


def pack_chunk(chunk_type: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + chunk_type + data + zlib.crc32(chunk_type + data).to_bytes(4)


def count_png_frames(content: bytes) -> int:
    """Return the number of frames of an animated PNG, which libvips does not report, and else 1."""
    chunk_types = [chunk_type for chunk_type, _ in iterate_chunks(content) if chunk_type in (b"IDAT", b"fcTL")]
    return chunk_types.count(b"fcTL") + (chunk_types[:1] == [b"IDAT"])  # the default image may be a frame of its own


def read_png_metadata(content: bytes) -> Metadata:
    """Read all metadata except the colour profile, which libvips provides."""
    metadata = Metadata("PNG")
    chunks = list(iterate_chunks(content))
    bit_depth, colour_type = content[24:26]
    # The decoder expands fewer than 8 bits, a palette and a transparent colour, which invalidates bKGD and sBIT.
    is_expanded = bit_depth < 8 or colour_type == 3 or b"tRNS" in dict(chunks)
    valid_types = VALID_CHUNKS if is_expanded else (*VALID_CHUNKS, b"bKGD", b"sBIT")
    for chunk_type, extent in chunks:
        if chunk_type in DECODED_CHUNKS:
            continue
        chunk, name = content[extent], f"{chunk_type.decode('latin-1')} chunk"
        if len(chunk) < extent.stop - extent.start or chunk != pack_chunk(chunk_type, data := chunk[8:-4]):
            metadata.dropped.append(f"damaged {name}")
        elif chunk_type == b"eXIf":
            metadata.add_exif(data)
        elif chunk_type == b"iTXt" and data.startswith(XMP_KEYWORD):
            is_compressed, text = data[len(XMP_KEYWORD)], data[len(XMP_KEYWORD) + 2 :].split(b"\0", 2)[-1]
            metadata.add_xmp(zlib.decompress(text) if is_compressed else text)
        elif chunk_type == b"pHYs" and data[8:] == b"\1":
            metadata.values[Kind.DPI] = tuple(METRES_PER_INCH * value for value in struct.unpack(">IIx", data))
        elif chunk_type in (b"tEXt", b"zTXt", b"iTXt"):
            metadata.native_blocks.append(NativeBlock(f"text ({data.partition(b'\0')[0].decode('latin-1')})", chunk))
        elif chunk_type[3:].islower() or chunk_type in valid_types:
            metadata.native_blocks.append(NativeBlock(name, chunk, chunk_type in (*COLOUR_CHUNKS, b"pHYs")))
        else:
            metadata.dropped.append(name)
    metadata.trailer = content[chunks[-1][1].stop :]
    return metadata


def encode_png(pixels: Array, metadata: Metadata) -> bytes:
    chunks, values = [block.content for block in metadata.native_blocks], metadata.values
    if Kind.ICC in values:
        chunks.append(pack_chunk(b"iCCP", b"ICC profile\0\0" + zlib.compress(values[Kind.ICC])))
    if Kind.DPI in values and not any(chunk[4:8] == b"pHYs" for chunk in chunks):
        per_metre = (min(round(dpi / METRES_PER_INCH), 2**31 - 1) for dpi in values[Kind.DPI])
        chunks.append(pack_chunk(b"pHYs", struct.pack(">IIB", *per_metre, 1)))
    if Kind.EXIF in values:
        chunks.append(pack_chunk(b"eXIf", values[Kind.EXIF]))
    if Kind.XMP in values:
        chunks.append(pack_chunk(b"iTXt", XMP_KEYWORD + bytes(4) + values[Kind.XMP]))
    if Kind.IPTC in values:  # ImageMagick's convention, which ExifTool and GIMP also read
        profile = f"\niptc\n{len(values[Kind.IPTC]):8}\n{values[Kind.IPTC].hex()}\n"
        chunks.append(pack_chunk(b"tEXt", b"Raw profile type iptc\0" + profile.encode()))
    content = bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels), level=3))
    return b"".join([content[:HEADER_SIZE], *chunks, content[HEADER_SIZE:], metadata.trailer])
