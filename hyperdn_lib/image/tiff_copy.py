"""Copying a TIFF file with filtered pixels, frame by frame, with its tags and pyramid levels."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL import Image
from tifffile import PHOTOMETRIC, PLANARCONFIG

from hyperdn_lib.image import tiff, tiff_tags
from hyperdn_lib.image.axes import get_channel_groups
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.ifd import POINTER_TAGS, Directory
from hyperdn_lib.image.io import check_size
from hyperdn_lib.image.no_data import ImageFilter, filter_valid_samples

MAX_CLASSIC_SIZE = 2**32 - 2**25  # bytes of pixel data; a larger file needs BigTIFF's 64-bit offsets


def write_filtered_copy(
    input_path: Path, output: BinaryIO, output_path: Path, image_filter: ImageFilter, strip: bool
) -> list[str]:
    """Write the filtered file to `output`, which will be named `output_path`. Return warnings for the user."""
    with tiff.open_tiff(input_path) as file:
        images, thumbnail_count = tiff.list_images(file)
        pages = [(page, image.frame_count) for image in images for page in (image.page, *image.subpages)]
        for page, _ in pages:
            check_size(page.imagelength * page.imagedepth, page.imagewidth)
        size = sum(page.nbytes * count * (3 if tiff.is_indexed(page) else 1) for page, count in pages)
        is_bigtiff = file.is_bigtiff or size > MAX_CLASSIC_SIZE
        with tifffile.TiffWriter(
            output, bigtiff=is_bigtiff, byteorder=file.byteorder, ome=False, shaped=False
        ) as writer:
            copier = PageCopier(writer, output_path, image_filter, strip)
            for image in images:
                copier.copy_image(image)
    if copier.pending_directories:
        tiff_tags.append_directories(output, copier.pending_directories)
    thumbnail_warning = f"the output lacks its thumbnail or overview pages ({thumbnail_count})"
    return copier.warnings + [thumbnail_warning] * (thumbnail_count > 0 and not strip)


@dataclass
class PageCopier:
    """Writes filtered pages. Only one frame is in memory at a time."""

    writer: tifffile.TiffWriter
    output_path: Path
    image_filter: ImageFilter
    strip: bool
    warnings: list[str] = field(default_factory=list)
    pending_directories: list[dict[int, Directory]] = field(default_factory=list)

    def copy_image(self, image: tiff.TiffImage) -> None:
        """Write a page and its SubIFDs. Pyramid levels are computed again from the filtered page."""
        page = image.page
        frames: Any = (self.filter_frame(page, pixels) for pixels in tiff.read_frames(page, image.frame_count))
        if not image.subpages:
            return self.write_page(image, frames)
        if image.frame_count * page.imagedepth > 1:
            raise ValueError("it has SubIFDs in a volume or in a stack with one page; save it as separate pages first")
        subpages = [sub for sub in image.subpages if not sub.is_reduced or is_pyramid_level(sub, page)]
        if len(subpages) < len(image.subpages) and not self.strip:
            self.warnings.append("the output lacks the thumbnails in its SubIFDs")
        (filtered,) = frames
        self.write_page(image._replace(subpages=subpages), iter([filtered]))
        for subpage in subpages:
            subimage = tiff.TiffImage(subpage, 1, [], list(subpage.tags))
            if subpage.is_reduced:
                self.write_page(subimage, iter([resize_to_level(filtered, subpage, tiff.get_no_data(page))]))
            else:
                self.copy_image(subimage)

    def filter_frame(self, page: Any, pixels: Array) -> Array:
        """Filter the RGB channels together and every other channel separately. Alpha and masks are copied."""
        output, no_data = pixels.copy(), tiff.get_no_data(page)
        maximum = 2**page.bitspersample - 1 if tiff.has_packed_samples(page) else None

        def filter_and_clip(samples: Array) -> Array:
            filtered = self.image_filter(samples)
            return filtered if maximum is None else np.minimum(filtered, maximum)

        for channels in get_channel_groups(pixels.shape[2], tiff.is_rgb(page)):
            if not page.is_mask and channels.start not in tiff.get_alpha_indices(page):
                output[..., channels] = filter_valid_samples(pixels[..., channels], no_data, filter_and_clip)
        return output

    def write_page(self, image: tiff.TiffImage, frames: Any) -> None:
        """Write an iterator of H×W×C frames with the layout and tags of `image`."""
        page, frame_count = image.page, image.frame_count * image.page.imagedepth
        channel_count, dtype = (3, np.uint8) if tiff.is_indexed(page) else (page.samplesperpixel, page.dtype)
        is_planar = channel_count > 1 and page.planarconfig == PLANARCONFIG.SEPARATE
        size = page.imagelength, page.imagewidth
        shape = (channel_count, *size) if is_planar else (*size, channel_count) if channel_count > 1 else size
        arranged = ((np.moveaxis(frame, -1, 0) if is_planar else frame).reshape(shape) for frame in frames)
        is_packed = tiff.has_packed_samples(page)
        # ImageJ needs contiguous data, and tifffile does not compress packed samples.
        is_compressed = frame_count == 1 and not page.parent.is_imagej and not is_packed
        is_tiled = is_compressed and page.is_tiled and not page.tilelength % 16 and not page.tilewidth % 16
        tags = tiff_tags.copy_tags(image, self.output_path, self.strip, self.warnings)
        if not self.strip and any(tag.code in POINTER_TAGS for tag in image.tags):
            children = tiff_tags.read_tags(image).children
            tags += tiff_tags.make_pointer_tags(children, self.writer.tiff)
            self.pending_directories += [children] if children else []
        self.writer.write(
            arranged if frame_count > 1 else next(arranged),
            shape=shape if frame_count == 1 else (frame_count, *shape),
            dtype=dtype if frame_count > 1 else None,
            photometric="rgb" if tiff.is_rgb(page) else page.photometric,
            planarconfig=page.planarconfig if channel_count > 1 else None,
            extrasamples=page.extrasamples or None,
            bitspersample=page.bitspersample if is_packed else None,
            colormap=page.colormap if page.photometric == PHOTOMETRIC.PALETTE and not tiff.is_rgb(page) else None,
            compression="zlib" if is_compressed else None,
            tile=(page.tilelength, page.tilewidth) if is_tiled else None,
            subifds=len(image.subpages) or None,
            resolution=(page.tags.valueof(282, 1), page.tags.valueof(283, 1)),
            resolutionunit=page.resolutionunit if 282 in page.tags else "none",
            software=False,
            metadata=None,
            extratags=tags,
        )


def is_pyramid_level(subpage: Any, page: Any) -> bool:
    """Return True if `subpage` differs from `page` only in its size."""
    names = "dtype", "samplesperpixel", "bitspersample", "photometric", "imagedepth"
    return all(getattr(subpage, name) == getattr(page, name) for name in names)


def resize_to_level(pixels: Array, level: Any, no_data: float | None) -> Array:
    """Reduce H×W×C `pixels` to the size of the page `level`, by averaging. Averages must not include `no_data`."""
    if no_data is not None or pixels.dtype.kind == "b":
        rows = np.arange(level.imagelength) * pixels.shape[0] // level.imagelength
        return pixels[np.ix_(rows, np.arange(level.imagewidth) * pixels.shape[1] // level.imagewidth)]
    planes = (Image.fromarray(plane.astype(np.float32)) for plane in np.moveaxis(pixels, 2, 0))
    size = level.imagewidth, level.imagelength
    resized = np.dstack([np.asarray(plane.resize(size, Image.Resampling.BOX)) for plane in planes]).astype(float)
    return (
        (resized if pixels.dtype.kind == "f" else np.rint(resized))
        .clip(pixels.min(), pixels.max())
        .astype(pixels.dtype)
    )
