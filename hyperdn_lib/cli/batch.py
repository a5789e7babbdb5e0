"""`hyperdn denoise`: mapping inputs to outputs, and denoising each file."""

import gc
import os
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from hyperdn_lib.image import io, tiff_copy, writing
from hyperdn_lib.image.axes import ChannelAxis, ImageStack
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.no_data import ImageFilter, filter_valid_samples
from hyperdn_lib.utils.files import write_atomically

# One image above this size already uses every core, and a second one would double the peak memory.
LARGE_SAMPLE_COUNT = 2**22
LARGE_IMAGE_LOCK = threading.Lock()


def list_images(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the image files directly in `directory`, and its other entries."""
    entries = sorted(directory.iterdir())
    visible_files = [path for path in entries if not path.name.startswith(".") and not path.is_dir()]
    if not (images := [path for path in visible_files if path.suffix.lower() in io.FORMAT_BY_SUFFIX]):
        raise ValueError(f"{directory}: the directory has no image file ({' '.join(io.FORMAT_BY_SUFFIX)})")
    return images, sorted(set(entries) - set(images))


def assign_outputs(
    inputs: Sequence[Path], output: Path, is_output_directory: bool
) -> tuple[list[tuple[Path, Path]], list[Path]]:
    """Return the (input file, output file) pairs, and the skipped entries of the input directories."""
    paths, skipped = [], []
    for path in inputs:
        images, others = list_images(path) if path.is_dir() else ([path], [])
        paths += images
        skipped += others
    if len(inputs) == 1 and not (inputs[0].is_dir() or output.is_dir() or is_output_directory):
        return [(paths[0], output)], skipped
    if output.is_file() or (output.suffix.lower() in io.FORMAT_BY_SUFFIX and not output.is_dir()):
        raise ValueError(f"{output}: with several files or a directory as input, the output must be a directory")
    paths = list({path.absolute(): path for path in paths}.values())
    if duplicates := [name for name, count in Counter(path.name for path in paths).items() if count > 1]:
        raise ValueError(f"two inputs are named {duplicates[0]}, and would get the same output")
    return [(path, output / path.name) for path in paths], skipped


@cache
def import_denoising() -> Any:
    """Import `blind.denoising` when the first valid file needs it. Garbage collection would slow the import."""
    gc.disable()
    try:
        import numba  # noqa: F401

        from hyperdn_lib.blind import denoising
    finally:
        gc.freeze()
        gc.enable()
    return denoising


def filter_npy(input_path: Path, output: BinaryIO, image_filter: ImageFilter, channel_axis: ChannelAxis) -> None:
    """Write a filtered copy of a `.npy` array, frame by frame."""
    stack = io.open_npy(input_path, channel_axis)
    np.save(output, stack.array)
    output.flush()
    array = np.load(output.name, mmap_mode="r+")
    for frame, output_frame in zip(stack.frames, stack.split_matching(array), strict=True):
        output_frame[:] = image_filter(frame)
    array.flush()


def filter_single_image(
    input_path: Path,
    output: BinaryIO,
    output_path: Path,
    image_filter: ImageFilter,
    channel_axis: ChannelAxis,
    strip: bool,
) -> list[str]:
    """Write the filtered image in `output_path`'s format, and return warnings for the user."""
    image = io.decode_file(input_path, channel_axis)
    output_format = writing.select_output_format(output_path, image)
    (frame,) = ImageStack(io.view_upright(image), has_alpha=image.has_alpha).frames
    filtered = filter_valid_samples(frame, image.no_data, image_filter)
    # Encoding unchanged pixels again would degrade a JPEG.
    is_copy = output_format == image.metadata.file_format and np.array_equal(filtered, frame)
    if is_copy and not strip:
        with input_path.open("rb") as file:
            shutil.copyfileobj(file, output)
        return []
    frame[:] = filtered
    jpeg_stream = input_path.read_bytes() if is_copy and output_format == "JPEG" else None
    content, dropped = writing.encode_image(image, output_format, strip, jpeg_stream)
    output.write(content)
    return [f"the output lacks its {', '.join(dropped)}"] if dropped else []


def denoise_file(
    input_path: Path, output_path: Path, overwrite: bool, channel_axis: ChannelAxis, strip: bool, **options: Any
) -> tuple[dict[str, Any], list[str]]:
    """Denoise one file, and return its report and warnings. `options` are passed to `denoise_frame`."""
    formats = io.detect_format(input_path), io.FORMAT_BY_SUFFIX.get(output_path.suffix.lower())
    if formats[0] == "AVIF":
        raise ValueError("AVIF is not supported, because it is decoded to 8 bits only; convert it to PNG first")
    if not overwrite and (output_path.exists() or output_path.is_symlink()):
        raise ValueError(f"{output_path} exists; pass --overwrite to replace it")
    choices, warnings = [], []

    def denoise_pixels(pixels: Array) -> Array:
        with LARGE_IMAGE_LOCK if pixels.size > LARGE_SAMPLE_COUNT else nullcontext():
            result = import_denoising().denoise_frame(io.squeeze_grey(pixels), **options)
            choices.append({"denoiser": result.denoiser, "noise": result.noise, "params": result.params})
            if result.denoiser == "none":  # exact for every data type
                return pixels
            return writing.restore_dtype(result.image.reshape(pixels.shape), pixels)

    # Mode "r+b" does not create the file again after a signal handler has deleted it.
    with write_atomically(output_path, overwrite, input_path) as temporary_path, temporary_path.open("r+b") as output:
        if formats == ("TIFF", "TIFF"):
            warnings = tiff_copy.write_filtered_copy(input_path, output, output_path, denoise_pixels, strip)
        elif formats == ("NumPy", "NumPy"):
            filter_npy(input_path, output, denoise_pixels, channel_axis)
        else:
            warnings = filter_single_image(input_path, output, output_path, denoise_pixels, channel_axis, strip)
    choices = choices or [{"denoiser": "none", "noise": "none", "params": {}}]  # a file without valid samples
    choice = choices[0] if len(choices) == 1 else import_denoising().merge_choices(choices)
    report = {"input": str(input_path), "output": str(output_path)}
    return report | {key: choice[key] for key in ("denoiser", "noise", "params")}, list(dict.fromkeys(warnings))


def process_files(function: Callable[..., Any], pairs: Sequence[tuple[Path, Path]], parallel: bool) -> Iterator[Any]:
    """Yield `function`'s result or exception for each pair, in order. `parallel` uses one thread per core."""

    def process_pair(pair: tuple[Path, Path]) -> Any:
        try:
            return function(*pair)
        except (ValueError, OSError, MemoryError) as error:
            return error.with_traceback(None)

    if not parallel or len(pairs) == 1:
        yield from map(process_pair, pairs)
        return
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        yield from pool.map(process_pair, pairs)
