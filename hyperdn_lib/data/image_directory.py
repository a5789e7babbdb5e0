"""A user's directory of clean images as a data set. `DIRECTORY#train` and `DIRECTORY#test` name its two splits."""

import hashlib
from collections.abc import Callable
from functools import cache, lru_cache, partial
from pathlib import Path

from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.io import read_rgb8
from hyperdn_lib.utils.file_reads import ignore_reads

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".webp", ".avif", ".tif", ".tiff"}
SPLITS = ("train", "test")
TEST_FRACTION = 0.25


def parse_directory_name(name: str) -> tuple[Path, str]:
    """Return the directory and the split, which is "" for all images."""
    directory, _, split = name.rpartition("#")
    return (Path(directory), split) if split in SPLITS else (Path(name), "")


def list_images(directory: Path) -> list[Path]:
    """Return the image files in `directory`, sorted by name and without hidden files."""
    return sorted(path for path in directory.glob("[!.]*") if path.suffix.lower() in IMAGE_SUFFIXES)


@lru_cache(maxsize=32)
def _read_image(path: Path) -> Array:
    ignore_reads(path)
    try:
        return read_rgb8(path)
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} is not one greyscale or colour image ({error})") from error


def hash_pixels(pixels: Array) -> str:
    return hashlib.sha256(pixels.tobytes()).hexdigest()


@cache
def _list_unique_images(directory: Path) -> list[Path]:
    """Return each distinct image once, sorted by the hash of its pixels, so names and copies do not alter the split."""
    paths = {hash_pixels(_read_image(path)): path for path in list_images(directory)}
    return [paths[pixel_hash] for pixel_hash in sorted(paths)]


def index_directory(name: str) -> dict[str, Callable[[], Array]]:
    """Map each file name in the directory or split `name` to a function that reads the file as 8-bit RGB."""
    directory, split = parse_directory_name(name)
    paths = _list_unique_images(directory)
    test_count = max(int(len(paths) * TEST_FRACTION), 2)
    selected = {"": paths, "test": paths[:test_count], "train": paths[test_count:]}[split]
    return {path.name: partial(_read_image, path) for path in sorted(selected)}
