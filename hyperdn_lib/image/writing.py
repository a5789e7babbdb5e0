"""Image file writer: the formats' limits, and encoding with the input's metadata."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from hyperdn_lib.image.conversion import Array, get_full_scale
from hyperdn_lib.image.exif import get_dpi, make_orientation_exif, replace_thumbnail
from hyperdn_lib.image.ifd import read_root_directory
from hyperdn_lib.image.io import FORMAT_BY_SUFFIX, ImageFile, apply_orientation, squeeze_grey
from hyperdn_lib.image.jpeg import SECONDARY_IMAGES, encode_jpeg, has_secondary_data
from hyperdn_lib.image.metadata import Kind, Metadata
from hyperdn_lib.image.png import encode_png
from hyperdn_lib.image.tiff_tags import append_directories, convert_to_tags, make_pointer_tags

UNSUPPORTED_METADATA: dict[str, list[Kind]] = {
    "PNG": [Kind.PHOTOSHOP],
    "WebP": [Kind.DPI, Kind.IPTC, Kind.PHOTOSHOP],
    "BMP": [kind for kind in Kind if kind != Kind.DPI],
    "NumPy": list(Kind),
}


def select_output_format(path: Path, image: ImageFile) -> str:
    """Return the format of `path`'s suffix. Raise ValueError if that format cannot store `image`."""
    if (name := FORMAT_BY_SUFFIX.get(path.suffix.lower())) is None:
        raise ValueError(f"the output's extension must be one of {' '.join(FORMAT_BY_SUFFIX)}; got {path.name!r}")
    pixels = image.pixels
    if name in ("NumPy", "TIFF"):
        return name
    if image.is_negative:
        raise ValueError(f"{name} cannot store min-is-white pixels of this type; use .tif")
    if pixels.dtype.name not in (("uint8", "uint16") if name == "PNG" else ("uint8",)):
        raise ValueError(f"{name} cannot store {pixels.dtype.name} pixels; use .tif or .npy")
    if pixels.shape[2:] in ((2,), (4,)) and not image.has_alpha:
        raise ValueError(f"{name} would store the last channel as alpha; use .tif or .npy")
    if name in ("JPEG", "BMP") and image.has_alpha:
        raise ValueError(f"{name} cannot store the alpha channel; use .png")
    if max(pixels.shape[:2]) > {"WebP": 16383, "JPEG": 65500}.get(name, np.inf):
        raise ValueError(f"{name} cannot store a side of {max(pixels.shape[:2])} pixels; use .png")
    return name


def restore_dtype(denoised: Array, original: Array) -> Array:
    """Convert `denoised` to the data type and scale of `original`. `denoised` may be overwritten."""
    if original.dtype.kind == "f":
        return denoised.astype(original.dtype, copy=False)
    if original.dtype.kind == "b":
        return denoised > 0.5
    limits = np.iinfo(original.dtype)
    values = denoised.astype(float) if original.itemsize > 2 else denoised
    values *= get_full_scale(original)
    maximum = limits.max if original.itemsize <= 4 else np.nextafter(limits.max, 0)  # float64 rounds 2**64 - 1 up
    return np.clip(np.rint(values, out=values), limits.min, maximum, out=values).astype(original.dtype)


def encode_image(
    image: ImageFile, file_format: str, strip: bool = False, jpeg_stream: bytes | None = None
) -> tuple[bytes, list[str]]:
    """Return the content of a file in `file_format`, and the names of the input's parts that it lacks.

    `strip` omits the metadata that does not affect the display. `jpeg_stream` is a JPEG file with the same pixels,
    whose compressed data a JPEG output reuses. `image.metadata` is modified.
    """
    image = replace(image, metadata=image.metadata.strip()) if strip else image
    metadata = image.metadata
    if not (file_format == metadata.file_format == "JPEG" and (jpeg_stream or has_secondary_data(metadata))):
        image = apply_orientation(image)
    elif strip and image.orientation in range(2, 9):
        metadata.values[Kind.EXIF] = make_orientation_exif(image.orientation)
    drop_unsupported_metadata(image, file_format)
    pixels, values, file = squeeze_grey(image.pixels), metadata.values, io.BytesIO()
    if Kind.EXIF in values and file_format != "TIFF":
        values[Kind.EXIF], is_erased = replace_thumbnail(values[Kind.EXIF], pixels)
        metadata.dropped += ["EXIF thumbnail"] * is_erased
    match file_format:
        case "PNG":
            file.write(encode_png(pixels, metadata))
        case "JPEG":
            file.write(encode_jpeg(pixels, metadata, jpeg_stream))
        case "TIFF":
            write_tiff(file, pixels, image.has_alpha, metadata)
        case "WebP":
            blocks = {"icc_profile": Kind.ICC, "exif": Kind.EXIF, "xmp": Kind.XMP}
            options = {name: values[kind] for name, kind in blocks.items() if kind in values}
            Image.fromarray(pixels).save(file, "WebP", lossless=True, exact=True, method=1, quality=25, **options)
        case "BMP":
            Image.fromarray(pixels).save(file, "BMP", dpi=values.get(Kind.DPI, (0, 0)))
        case "NumPy":
            np.save(file, image.pixels)
    return file.getvalue(), list(dict.fromkeys(metadata.dropped))


def drop_unsupported_metadata(image: ImageFile, file_format: str) -> None:
    """Remove the metadata that `file_format` cannot store, and record its names in `image.metadata.dropped`."""
    metadata = image.metadata
    if file_format == "WebP" and (exif := metadata.values.get(Kind.EXIF)) and get_dpi(read_root_directory(exif)):
        metadata.values.pop(Kind.DPI, None)  # the EXIF data holds it
    if file_format == "WebP" and np.atleast_3d(image.pixels).shape[2] < 3:  # grey is stored as RGB
        metadata.drop(Kind.ICC)
    for kind in UNSUPPORTED_METADATA.get(file_format, []):
        metadata.drop(kind)
    if file_format != metadata.file_format:
        names = [block.name for block in metadata.native_blocks]
        if b"ftyp" in metadata.trailer:  # the first box of an MP4 or QuickTime file
            names.append("video")
        elif metadata.trailer and SECONDARY_IMAGES not in names:
            names.append("data after the image")
        metadata.dropped += names
        metadata.native_blocks, metadata.trailer = [], b""


def write_tiff(file: io.BytesIO, pixels: Array, has_alpha: bool, metadata: Metadata) -> None:
    channel_count = np.atleast_3d(pixels).shape[2]
    tags, exif = convert_to_tags(metadata)
    dpi = get_dpi(exif) or metadata.values.get(Kind.DPI)
    tifffile.imwrite(
        file,
        pixels,
        byteorder=exif.layout.byteorder,
        photometric="rgb" if channel_count >= 3 else "minisblack",
        planarconfig="contig" if channel_count > 1 else None,
        extrasamples=["unassalpha" if has_alpha else "unspecified"] if channel_count in (2, 4) else None,
        compression="zlib",
        resolution=dpi,
        resolutionunit="inch" if dpi else None,
        software=False,
        metadata=None,
        extratags=tags + make_pointer_tags(exif.children, exif.layout),
    )
    if exif.children:
        append_directories(file, [exif.children])
