"""TIFF tags: copying them to another TIFF file, and converting them to and from `Metadata`."""

import json
import struct
from pathlib import Path
from typing import Any, BinaryIO
from xml.dom import minidom
from xml.parsers.expat import ExpatError

import numpy as np
import tifffile
from tifffile import DATATYPE, PHOTOMETRIC, TIFF, TiffFormat

from hyperdn_lib.image.exif import ORIENTATION_TAG, get_dpi, read_thumbnail_directory
from hyperdn_lib.image.ifd import (
    POINTER_TAGS,
    Directory,
    get_pointer_dtype,
    pack_directory,
    pack_root_directory,
    read_directory,
    read_root_directory,
)
from hyperdn_lib.image.metadata import Kind, Metadata
from hyperdn_lib.image.tiff import COLOUR_MAP_TAG, DESCRIPTION_TAG, NO_DATA_TAG, TiffImage, is_indexed

ExtraTag = tuple[Any, ...]  # an element of tifffile's `extratags`
TAG_BY_KIND = {Kind.XMP: 700, Kind.IPTC: 33723, Kind.PHOTOSHOP: 34377, Kind.ICC: 34675}
LAYERS_TAG = 37724
# Tags that tifffile writes itself, and those that describe the input's compression or free space.
REGENERATED_TAGS = {*TIFF.TAG_FILTERED, 282, 283, 288, 289, 292, 293, 296, 347, *range(512, 533)}
# Tags that `--strip-metadata` keeps, because the pixels cannot be interpreted or displayed without them.
DISPLAY_TAGS = {254, 255, ORIENTATION_TAG, 280, 281, 297, 301, 318, 319, COLOUR_MAP_TAG, 340, 341, 34675, NO_DATA_TAG}
# Tags that have the same meaning in EXIF data: description, camera, software, date, artist, rating, copyright.
EXIF_ROOT_TAGS = {269, DESCRIPTION_TAG, 271, 272, 305, 306, 315, 316, 18246, 18249, 33432, *range(40091, 40096)}
# The parts of a description that `--strip-metadata` keeps: axes, calibration and display range.
IMAGEJ_KEYS = b"ImageJ images channels slices frames hyperstack mode unit spacing finterval cf c0 c1 min max".split()
OME_ATTRIBUTES = {"OME": ("xmlns", "UUID"), "Image": ("ID",), "Channel": ("ID", "SamplesPerPixel", "Color")}
OME_ELEMENTS = (*OME_ATTRIBUTES, "Pixels", "TiffData", "UUID", "BinaryOnly")


def read_tags(image: TiffImage) -> Directory:
    """Return the raw values of the image's tags, and its nested directories."""
    file = image.page.parent
    merged, positions = Directory(file.tiff), {tag.offset for tag in image.tags}
    for offset in file.pages.first.offset, image.page.offset:  # the first page may be a thumbnail that shares its tags
        directory = read_directory(file.filehandle, offset, file.tiff)
        merged.entries |= {code: entry for code, entry in directory.entries.items() if entry.position in positions}
        merged.children |= {
            tag.code: directory.children[tag.code] for tag in image.tags if tag.code in directory.children
        }
    return merged


def read_tiff_metadata(image: TiffImage) -> Metadata:
    """Convert the image's tags for another file format. Tags that only TIFF can store are recorded as dropped."""
    metadata, directory, page = Metadata("TIFF"), read_tags(image), image.page
    values = {kind: directory.entries[code].value for kind, code in TAG_BY_KIND.items() if code in directory.entries}
    metadata.add_photoshop_resources(values.pop(Kind.PHOTOSHOP, b""))
    if Kind.XMP in values:
        metadata.add_xmp(values.pop(Kind.XMP))
    metadata.values |= values | ({Kind.DPI: dpi} if (dpi := get_dpi(directory)) else {})
    if page.is_imagej or page.is_ome or page.is_shaped:  # the description is a structure, not a caption
        directory.entries.pop(DESCRIPTION_TAG, None)
        if not page.is_shaped or page.shaped_description.count(":") > 1:
            metadata.dropped.append("axes and calibration")
    converted = REGENERATED_TAGS | EXIF_ROOT_TAGS | {*TAG_BY_KIND.values(), 254, 255, 297, ORIENTATION_TAG}
    converted |= {COLOUR_MAP_TAG} if is_indexed(page) else set()
    metadata.dropped += [f"tag {TIFF.TAGS.get(code, str(code))}" for code in directory.entries if code not in converted]
    directory.entries = {code: entry for code, entry in directory.entries.items() if code in EXIF_ROOT_TAGS}
    if directory.entries or directory.children:
        metadata.values[Kind.EXIF] = pack_root_directory(directory)
    return metadata


def make_extratag(code: int, dtype: int, value: bytes, byteorder: str) -> ExtraTag:
    """Convert a tag's raw value for tifffile, which would count a rational's bytes as two values."""
    if dtype in (DATATYPE.RATIONAL, DATATYPE.SRATIONAL):
        terms = np.frombuffer(value, byteorder + TIFF.DATA_FORMATS[dtype][1])
        return code, dtype, len(terms) // 2, terms.tolist(), True
    return code, dtype, None, value, True


def convert_to_tags(metadata: Metadata) -> tuple[list[ExtraTag], Directory]:
    """Return the tags for metadata from another format, and the EXIF directory, which sets the file's byte order."""
    directory = Directory(TIFF.CLASSIC_LE)
    if exif := metadata.values.get(Kind.EXIF):
        directory = read_root_directory(exif)
        metadata.dropped += ["EXIF thumbnail"] * bool(read_thumbnail_directory(exif).entries.keys() & {273, 513})
    excluded = REGENERATED_TAGS | DISPLAY_TAGS | set(TAG_BY_KIND.values())
    tags = [
        make_extratag(code, entry.dtype, entry.value, directory.layout.byteorder)
        for code, entry in directory.entries.items()
        if code not in excluded
    ]
    for kind in sorted(metadata.values.keys() & TAG_BY_KIND):
        dtype = DATATYPE.BYTE if kind in (Kind.XMP, Kind.PHOTOSHOP) else DATATYPE.UNDEFINED
        tags.append((TAG_BY_KIND[kind], dtype, None, metadata.values[kind], True))
    return tags, directory


def copy_tags(image: TiffImage, output_path: Path, strip: bool, warnings: list[str]) -> list[ExtraTag]:
    """Return the image's tags for a denoised TIFF file, without pointers. Append to `warnings` what is not copied."""
    tags, page, metadata = [], image.page, Metadata("TIFF")
    for tag in image.tags:
        if tag.code in REGENERATED_TAGS or (tag.code == COLOUR_MAP_TAG and page.photometric == PHOTOMETRIC.PALETTE):
            continue
        if strip and tag.code not in (*DISPLAY_TAGS, DESCRIPTION_TAG):
            continue
        page.parent.filehandle.seek(tag.valueoffset)
        value = page.parent.filehandle.read(tag.valuebytecount)
        if tag.dtype in (DATATYPE.IFD, DATATYPE.IFD8):
            metadata.dropped.append(f"directory {tag.name}")
            continue
        if tag.code == DESCRIPTION_TAG:
            value = add_channel_axis(value) if is_indexed(page) and value.startswith(b'{"shape":') else value
            value = update_description(value, page.parent.filename, output_path.name, strip, warnings)
        elif tag.code == TAG_BY_KIND[Kind.XMP]:
            metadata.add_xmp(value)
            value = metadata.values[Kind.XMP]
        elif tag.code == TAG_BY_KIND[Kind.PHOTOSHOP]:
            metadata.add_photoshop_resources(value)
            value = metadata.pack_photoshop_resources()
        elif tag.code == LAYERS_TAG:
            warnings.append("its Photoshop layers are copied without denoising")
        if value:
            tags.append(make_extratag(tag.code, tag.dtype, value, page.parent.byteorder))
    warnings += [f"the output lacks its {name}" for name in metadata.dropped]
    return tags


def add_channel_axis(description: bytes) -> bytes:
    """Update tifffile's JSON description for palette indices that become RGB."""
    fields = json.loads(description.rstrip(b"\0"))
    axes = {"axes": fields["axes"] + "S"} if "axes" in fields else {}
    return json.dumps(fields | {"shape": [*fields["shape"], 3]} | axes).encode()


def update_description(
    description: bytes, input_name: str, output_name: str, strip: bool, warnings: list[str]
) -> bytes:
    """Return the ImageDescription for the output. With `strip`, only the structure of a stack remains."""
    text = description.rstrip(b"\0 \r\n")
    if text.endswith(b"OME>") and (strip or b"FileName" in text or b"BinaryOnly" in text):
        return update_ome_xml(text, input_name, output_name, strip, warnings)
    if text.startswith(b"{") and b'"shape":' in text:  # tifffile's JSON
        if strip:
            return json.dumps(
                {key: value for key, value in json.loads(text).items() if key in ("shape", "axes")}
            ).encode()
        return description.replace(b'"truncated": true', b'"truncated": false')
    if strip and text.startswith(b"ImageJ="):
        return b"".join(line + b"\n" for line in text.splitlines() if line.partition(b"=")[0] in IMAGEJ_KEYS)
    return b"" if strip else description


def update_ome_xml(xml: bytes, input_name: str, output_name: str, strip: bool, warnings: list[str]) -> bytes:
    """Make OME-XML refer to the output file. A member of a multi-file data set must keep its name."""
    try:
        document = minidom.parseString(xml)
    except ExpatError as error:
        raise ValueError(f"its OME-XML is damaged ({error})") from error
    references = [node for node in document.getElementsByTagNameNS("*", "UUID") if node.hasAttribute("FileName")]
    names = {node.getAttribute("FileName") for node in references}
    if len(names) > 1 or document.getElementsByTagNameNS("*", "BinaryOnly"):
        if output_name != input_name:
            raise ValueError("it is part of a multi-file OME data set, whose names must not change; pass -o DIRECTORY/")
        warnings.append("it is part of a multi-file OME data set; the output needs the other files in its directory")
    else:
        for node in references:
            node.setAttribute("FileName", output_name)
    if strip:
        strip_ome_node(document)
    return document.toxml("UTF-8")


def strip_ome_node(node: Any) -> None:
    """Remove every descendant and attribute that does not describe the pixels' layout or calibration."""
    for child in list(node.childNodes):
        if child.localName in OME_ELEMENTS:
            strip_ome_node(child)
        elif node.localName != "UUID":
            node.removeChild(child)
    for name in list(node.attributes.keys()) if node.localName in OME_ATTRIBUTES else ():
        if name.partition(":")[0] not in OME_ATTRIBUTES[node.localName]:
            node.removeAttribute(name)


def make_pointer_tags(children: dict[int, Directory], layout: TiffFormat) -> list[ExtraTag]:
    """Return placeholders that `append_directories` fills. tifffile accepts these tags by name only."""
    return [(TIFF.TAGS[code], get_pointer_dtype(layout), 1, 8, True) for code in children]


def append_directories(output: BinaryIO, pending: list[dict[int, Directory]]) -> None:
    """Append nested directories to a TIFF file. `pending` has one element for each page that has placeholders."""
    output.seek(0)
    with tifffile.TiffFile(output) as file:
        pages: list[Any] = [each for page in file.pages for each in (page, *(page.pages or ()))]
        positions = [{tag.code: tag.offset for tag in page.tags if tag.code in POINTER_TAGS} for page in pages]
        layout = file.tiff
    for children, tag_positions in zip(pending, filter(None, positions), strict=True):
        for code, directory in children.items():
            output.write(bytes(output.seek(0, 2) % 2))
            offset = output.tell()
            output.write(pack_directory(directory, offset, layout))
            output.seek(tag_positions[code] + 4 + layout.offsetsize)
            output.write(struct.pack(layout.offsetformat, offset))
