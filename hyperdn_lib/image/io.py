"""Image file reader. tifffile decodes TIFF, Pillow BMP and AVIF, NumPy `.npy`, and libvips PNG, JPEG and WebP."""

import re
import struct
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import AvifImagePlugin, BmpImagePlugin
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from hyperdn_lib.image import tiff
from hyperdn_lib.image.axes import ChannelAxis, ImageStack
from hyperdn_lib.image.conversion import Array, select_colour_channels, to_uint8
from hyperdn_lib.image.exif import ORIENTATION_TAG
from hyperdn_lib.image.ifd import read_root_directory
from hyperdn_lib.image.intensity import infer_intensity_range
from hyperdn_lib.image.jpeg import read_jpeg_metadata
from hyperdn_lib.image.metadata import Kind, Metadata
from hyperdn_lib.image.png import count_png_frames, read_png_metadata
from hyperdn_lib.image.tiff_tags import read_tiff_metadata

MAX_PIXEL_COUNT = 250_000_000
FORMAT_BY_SUFFIX = {
    ".png": "PNG",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".jfif": "JPEG",
    ".tif": "TIFF",
    ".tiff": "TIFF",
    ".webp": "WebP",
    ".bmp": "BMP",
    ".npy": "NumPy",
}
SIGNATURES = {
    "PNG": rb"\x89PNG",
    "JPEG": rb"\xff\xd8",
    "TIFF": rb"II|MM",
    "WebP": rb"RIFF....WEBP",
    "BMP": rb"BM",
    "NumPy": rb"\x93NUMPY",
    "AVIF": rb"....ftypavi[fs]",
}


@dataclass(frozen=True)
class ImageFile:
    """A decoded image file. `pixels` is H×W or H×W×C, in the file's data type."""

    pixels: Array
    has_alpha: bool  # True if the last channel is alpha
    metadata: Metadata
    orientation: int = 1  # the EXIF orientation that has not been applied to `pixels`
    no_data: float | None = None  # the value of missing samples
    is_negative: bool = False  # True if the lowest value is displayed as white


def read_image(path: Path, channel_axis: ChannelAxis = "auto") -> ImageFile:
    """Read a file with one image of at most four channels, and apply its EXIF orientation.

    `channel_axis` applies to `.npy` files only. A file that cannot be read raises ValueError or OSError.
    """
    return apply_orientation(decode_file(path, channel_axis))


def read_pixels(path: Path) -> Array:
    """Read an image as H×W or H×W×C: upright, in the file's data type, and without its alpha channel."""
    try:
        image = read_image(path)
        return squeeze_grey(ImageStack(image.pixels, has_alpha=image.has_alpha).frames[0])
    except (ValueError, OSError) as error:
        raise ValueError(f"{path}: {error}") from error


def read_rgb8(path: Path, upright: bool = False) -> Array:
    """Read a photograph as H×W×3 uint8. Other data types are normalised to 0–1 first.

    `upright` applies the EXIF orientation, for display. Data sets do not: labels hold checksums of the stored order.
    """
    image = (read_image if upright else decode_file)(path)
    pixels = select_colour_channels(image.pixels)
    if pixels.dtype != np.uint8:
        pixels = to_uint8(infer_intensity_range(pixels).normalise(pixels))
    return (~pixels if image.is_negative else pixels).repeat(3 // pixels.shape[2], axis=2)


def decode_file(path: Path, channel_axis: ChannelAxis = "auto") -> ImageFile:
    """Decode a file in its stored orientation."""
    file_format = detect_format(path)
    if file_format == "NumPy":
        stack = open_npy(path, channel_axis)
        frames = stack.split_frames(stack.array)
        check_single_frame(len(frames), frames[0], ".npy")
        pixels = frames[0].astype(frames[0].dtype.newbyteorder("="), order="C", subok=False)
        return ImageFile(pixels, stack.has_alpha, Metadata("NumPy"))
    try:
        if file_format == "TIFF":
            return decode_tiff(path)
        return (decode_with_pillow if file_format in ("BMP", "AVIF") else decode_with_vips)(path, file_format)
    except (SyntaxError, RuntimeError, LookupError, struct.error, zlib.error) as error:
        raise ValueError(f"truncated or damaged ({error})") from error


def detect_format(path: Path) -> str:
    """Return the format that the file's signature names, whatever its suffix."""
    if not path.is_file():
        raise ValueError("no such file")
    with path.open("rb") as file:
        if not (header := file.read(12)):
            raise ValueError("the file is empty")
    for file_format, signature in SIGNATURES.items():
        if re.match(signature, header, re.DOTALL):
            return file_format
    raise ValueError(f"truncated, damaged or not an image in one of the formats {', '.join(SIGNATURES)}")


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXEL_COUNT:
        raise ValueError(f"{width}×{height} is over the limit of {MAX_PIXEL_COUNT // 10**6} megapixels")


def check_single_frame(frame_count: int, frame: Array, suffix: str) -> None:
    if frame_count > 1 or np.atleast_3d(frame).shape[2] > 4:
        raise ValueError(f"it has {frame_count} frames of shape {frame.shape}, which only a {suffix} output can store")


def squeeze_grey(pixels: Array) -> Array:
    """Convert H×W×1 to H×W, and leave other shapes unchanged."""
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels


def view_upright(image: ImageFile) -> Array:
    """Return a view of the pixels that is transposed and flipped as the EXIF orientation (1 to 8) specifies."""
    pixels = image.pixels.swapaxes(0, 1) if image.orientation in (5, 6, 7, 8) else image.pixels
    row_step = -1 if image.orientation in (3, 4, 7, 8) else 1
    return pixels[::row_step, :: -1 if image.orientation in (2, 3, 6, 7) else 1]


def apply_orientation(image: ImageFile) -> ImageFile:
    """Return the upright image. Its metadata is updated in place."""
    image.metadata.reset_orientation(is_transposed=image.orientation in (5, 6, 7, 8))
    return replace(image, pixels=np.ascontiguousarray(view_upright(image)), orientation=1)


def open_npy(path: Path, channel_axis: ChannelAxis) -> ImageStack:
    """Memory-map a `.npy` file."""
    try:
        pixels = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise ValueError(f"truncated, or not a plain array of numbers ({error})") from error
    stack = ImageStack(pixels, channel_axis)
    check_size(*stack.frames[0].shape[:2])
    return stack


def decode_with_pillow(path: Path, file_format: str) -> ImageFile:
    # Image.open would apply Pillow's global size limit, which is lower than MAX_PIXEL_COUNT.
    with (BmpImagePlugin.BmpImageFile if file_format == "BMP" else AvifImagePlugin.AvifImageFile)(path) as image:
        check_size(image.height, image.width)
        check_not_animated(getattr(image, "n_frames", 1))
        pixels = np.array(image.convert({"1": "L", "P": "RGB"}.get(image.mode, image.mode)))
        metadata = Metadata(file_format, {Kind.DPI: dpi} if min(dpi := image.info.get("dpi", [0])) > 0 else {})
        orientation = image.getexif().get(ORIENTATION_TAG, 1)
    if (content := path.read_bytes())[70:74] == b"DEBM" and content[14] == 124:  # a BMP with an embedded profile
        offset, size = struct.unpack_from("<II", content, 126)
        metadata.values[Kind.ICC] = content[14 + offset : 14 + offset + size]
    return ImageFile(pixels, image.mode == "RGBA", metadata, orientation)


def decode_tiff(path: Path) -> ImageFile:
    with tiff.open_tiff(path) as file:
        images, reduced_count = tiff.list_images(file)
        page, alpha_count = images[0].page, len(tiff.get_alpha_indices(images[0].page))
        colour_count = 3 if tiff.is_rgb(page) else 1
        check_size(page.imagelength * page.imagedepth, page.imagewidth)
        pixels = next(tiff.read_frames(page, 1))
        frame_count = sum(image.frame_count * image.page.imagedepth for image in images)
        check_single_frame(frame_count + sum(not sub.is_reduced for sub in images[0].subpages), pixels, ".tif")
        if pixels.shape[2] != colour_count + alpha_count or alpha_count > 1:
            raise ValueError(f"its {pixels.shape[2]} channels are not colours and alpha; use a .tif output")
        metadata, no_data = read_tiff_metadata(images[0]), tiff.get_no_data(page)
        metadata.dropped += ["thumbnails and reduced levels"] * bool(reduced_count or images[0].subpages)
        orientation = next((tag.value for tag in images[0].tags if tag.code == ORIENTATION_TAG), 1)
        is_negative = page.photometric == PHOTOMETRIC.MINISWHITE
        if no_data is None:  # a conversion would change the no-data value
            pixels = convert_tiff_samples(page, pixels)
            is_negative &= pixels.dtype.kind != "u"
    return ImageFile(squeeze_grey(pixels), alpha_count > 0, metadata, orientation, no_data, is_negative)


def convert_tiff_samples(page: Any, pixels: Array) -> Array:
    """Convert unsigned samples to the conventions of other formats: 8 or 16 bits, 0 is black, and straight alpha."""
    if pixels.dtype.kind == "b" or tiff.has_packed_samples(page):
        dtype = np.uint8 if page.bitspersample < 8 else np.uint16
        pixels = np.rint(pixels * (np.iinfo(dtype).max / (2**page.bitspersample - 1))).astype(dtype)
    if pixels.dtype.kind == "u" and EXTRASAMPLE.ASSOCALPHA in page.extrasamples:
        maximum = np.iinfo(pixels.dtype).max
        pixels[..., :-1] = np.rint(np.minimum(pixels[..., :-1] / np.maximum(pixels[..., -1:], 1), 1) * maximum)
    if pixels.dtype.kind == "u" and page.photometric == PHOTOMETRIC.MINISWHITE:
        pixels[..., 0] = ~pixels[..., 0]
    return pixels


def check_not_animated(frame_count: int) -> None:
    if frame_count > 1:
        raise ValueError(f"it has {frame_count} pages or frames; save one of them as a separate file")


def decode_with_vips(path: Path, file_format: str) -> ImageFile:
    import pyvips

    content = path.read_bytes()
    try:
        # libvips parses brackets in a file name as options, and caches by name. It does neither with a Source.
        load = getattr(pyvips.Image, f"{file_format.lower()}load_source")
        image = load(pyvips.Source.new_from_memory(content), fail_on="error", access="sequential")
        check_size(image.height, image.width)
        check_not_animated(count_png_frames(content) if file_format == "PNG" else image.get_n_pages())
        if image.interpretation == "cmyk":
            raise ValueError("its colour space is CMYK; convert it to RGB first")
        dtype = np.uint16 if image.format == "ushort" else np.uint8
        pixels = np.ndarray((image.height, image.width, image.bands), dtype, image.write_to_memory())
    except pyvips.Error as error:
        raise ValueError(f"truncated or damaged ({error.detail.strip() or error.message})") from error
    if file_format == "WebP":
        metadata = Metadata("WebP")
        for name, add_value in ("exif-data", metadata.add_exif), ("xmp-data", metadata.add_xmp):
            if image.get_typeof(name):
                add_value(image.get(name))
    else:
        metadata = (read_png_metadata if file_format == "PNG" else read_jpeg_metadata)(content)
    if image.get_typeof("icc-profile-data"):
        metadata.values[Kind.ICC] = image.get("icc-profile-data")
    orientations = (
        read_root_directory(exif).get_numbers(ORIENTATION_TAG) if (exif := metadata.values.get(Kind.EXIF)) else ()
    )
    return ImageFile(squeeze_grey(pixels), image.bands in (2, 4), metadata, (*orientations, 1)[0])
