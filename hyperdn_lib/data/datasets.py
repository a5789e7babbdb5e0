"""The data sets of clean photographs, and random crops of them."""

import csv
import os
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path

import numpy as np
import pooch
from PIL import Image

from hyperdn_lib.data.download import DataError, DatasetSpec, download_dataset
from hyperdn_lib.data.image_directory import index_directory, list_images, parse_directory_name
from hyperdn_lib.data.line_art import draw_line_art
from hyperdn_lib.image.conversion import Array, to_float32, to_uint8
from hyperdn_lib.image.io import read_rgb8
from hyperdn_lib.noise.models import add_noise
from hyperdn_lib.utils.file_reads import ignore_reads
from hyperdn_lib.utils.rng import make_rng

PhotoLoader = Callable[[], Array]  # returns one photograph as 8-bit RGB

# The photographs that scikit-image installs, each with the name of its loader in `skimage.data`.
BUNDLED_PHOTOS = {
    "bundled-train": {
        "astronaut": "astronaut",
        "coffee": "coffee",
        "hubble_deep_field": "hubble_deep_field",
        "ihc": "immunohistochemistry",
        "rocket": "rocket",
    },
    "bundled-test": {"chelsea": "cat", "motorcycle_left": "stereo_motorcycle"},
}
# The PolyU pairs in use. "shaping" scenes were used to design the synthetic camera noise, and the others are tests.
POLYU_SPLITS = {
    row["pair"]: row["split"] for row in csv.DictReader(Path(__file__).with_name("polyu_pairs.csv").read_text().split())
}
GITHUB = "https://raw.githubusercontent.com"
BSDS_ARCHIVE = "https://github.com/BIDS/BSDS500/archive/refs/heads/master.zip", "crc:3448413f", 70
BSDS_ROOT = "BSDS500-master/BSDS500/data/images"
STL_ARCHIVE = "http://ai.stanford.edu/~acoates/stl10/stl10_binary.tar.gz", "md5:91f7769df0f17e558f3565bffb0c7dfb", 2600
WED_URL = "https://ivc.uwaterloo.ca/database/WaterlooExploration/exploration_database_and_code.rar"
CBSD_URL = f"{GITHUB}/clausmichele/CBSD68-dataset/51a07a95884ac7c8bdd5d1614f9da781adc3c4a0/CBSD68/original_png"
KODAK_URL = "https://r0k.us/graphics/kodak/kodak"
URBAN_URL = f"{GITHUB}/jbhuang0604/SelfExSR/8f6dd8c1d20cb7e8792a7177b4f6fd677633f598/data/Urban100/image_SRF_4"
POLYU_URL = (
    f"{GITHUB}/csjunxu/PolyU-Real-World-Noisy-Images-Dataset/3af0f2646b267a00446fe4b7113a15e67bc80b4e/CroppedImages"
)
CBSD_FILES = tuple(f"{i:04}.png" for i in range(68))
KODAK_FILES = tuple(f"kodim{i:02}.png" for i in range(1, 25))
URBAN_FILES = tuple(f"img_{i:03}_SRF_4_HR.png" for i in range(1, 101))
POLYU_FILES = tuple(f"{pair}_{role}.JPG" for pair in POLYU_SPLITS for role in ("mean", "real"))
DATASET_SPECS = {
    "bsds500": DatasetSpec("bsds500", ("train", "test"), *BSDS_ARCHIVE, 400, BSDS_ROOT),
    "bsds500-val": DatasetSpec("bsds500", ("val",), *BSDS_ARCHIVE, 100, BSDS_ROOT),
    "stl10": DatasetSpec("stl10", ("train_X.bin",), *STL_ARCHIVE, archive_root="stl10_binary"),
    "stl10-test": DatasetSpec("stl10", ("test_X.bin",), *STL_ARCHIVE, archive_root="stl10_binary"),
    "wed": DatasetSpec("wed", ("pristine_images",), WED_URL),
    "cbsd68": DatasetSpec("cbsd68", (".",), CBSD_URL, "crc:14414a61", 20, 68, file_names=CBSD_FILES),
    "kodak24": DatasetSpec("kodak24", (".",), KODAK_URL, "crc:a643fcfd", 15, 24, file_names=KODAK_FILES),
    "urban100": DatasetSpec("urban100", (".",), URBAN_URL, "crc:6a4fbe12", 130, 100, file_names=URBAN_FILES),
    "polyu": DatasetSpec("polyu", (".",), POLYU_URL, "crc:0e9e3cc4", 2, 90, file_names=POLYU_FILES),
}
DATASET_NAMES = (*BUNDLED_PHOTOS, *DATASET_SPECS, "bsds500-rest", "drawings", "bundled-pairs")
TRAINING_DATASETS = ("bundled-train", "bsds500", "stl10", "wed")


@cache
def _load_bundled_photo(loader_name: str) -> Array:
    from skimage import data

    pixels = getattr(data, loader_name)()
    return pixels[0] if isinstance(pixels, tuple) else pixels  # the left image of a stereo pair


@lru_cache(maxsize=512)
def _read_photo(path: Path) -> Array:
    ignore_reads(path)
    try:
        return read_rgb8(path)
    except (OSError, ValueError) as error:
        raise DataError(f"{path} is damaged ({error}); replace it with a fresh copy") from error


def _locate_dataset(spec: DatasetSpec, data_directory: str | None) -> Path:
    """Return the data set's directory under `data_directory`, or else in the user's cache, downloading it if needed."""
    if data_directory and not Path(data_directory).expanduser().is_dir():
        raise DataError(f"HYPERDN_DATA is {data_directory}, which is not a directory")
    cached = Path(pooch.os_cache("hyperdn"), spec.directory)
    for directory in [Path(data_directory, spec.directory).expanduser(), cached] if data_directory else [cached]:
        if directory.is_dir():
            return directory
    reason = "it cannot be downloaded automatically"
    if spec.checksum:
        try:
            parts = [part for each in DATASET_SPECS.values() if each.directory == spec.directory for part in each.parts]
            download_dataset(spec, parts, cached)
            return cached
        except (DataError, OSError, ValueError) as error:
            reason = f"the download failed: {error}"
    instructions = _describe_installation(spec, Path(data_directory or "$HYPERDN_DATA", spec.directory))
    raise DataError(f"{spec.directory} is missing, and {reason}. {instructions}")


def _describe_installation(spec: DatasetSpec, directory: Path) -> str:
    contents = "the images" if spec.parts == (".",) else " and ".join(spec.parts)
    source = f"{spec.url}/{spec.file_names[0]} to {spec.file_names[-1]}" if spec.file_names else spec.url
    return f"Download {source} and put {contents} in {directory}."


def index_dataset(name: str) -> dict[str, PhotoLoader]:
    """Map the name of each photograph in a data set or a user's directory to a function that reads it as 8-bit RGB."""
    if name not in DATASET_NAMES and not parse_directory_name(name)[0].is_dir():
        raise ValueError(f"unknown data set {name!r}; choose a directory or one of {', '.join(DATASET_NAMES)}")
    return _build_index(name, os.environ.get("HYPERDN_DATA"))


@cache
def _build_index(name: str, data_directory: str | None) -> dict[str, PhotoLoader]:
    if name not in DATASET_NAMES:
        return index_directory(name)
    if name == "drawings":
        return {f"{i:03}": cache(partial(draw_line_art, i)) for i in range(300)}
    if name == "bundled-pairs":  # a substitute for PolyU: each photograph as "mean", and with camera noise as "real"
        clean = {photo: load()[:192, :192] for photo, load in index_dataset("bundled-test").items()}
        noisy = {photo: to_uint8(add_noise(x, "camera", photo, sigma=0.025).image) for photo, x in clean.items()}
        means = {f"{photo}_0_mean": x.copy for photo, x in clean.items()}
        return means | {f"{photo}_0_real": y.copy for photo, y in noisy.items()}
    if name == "bsds500-rest":  # the 32 of `val` outside CBSD68, which is the first 69 by name except 156065
        photos = index_dataset("bsds500-val").items()
        return {photo: load for i, (photo, load) in enumerate(photos) if i >= 69 or photo == "156065"}
    if name in BUNDLED_PHOTOS:
        return {photo: partial(_load_bundled_photo, loader) for photo, loader in BUNDLED_PHOTOS[name].items()}
    spec = DATASET_SPECS[name]
    directory = _locate_dataset(spec, data_directory)
    parts, instructions = [directory / part for part in spec.parts], _describe_installation(spec, directory)
    if missing := [part for part in parts if not part.exists()]:
        raise DataError(f"{missing[0]} is missing. {instructions}")
    if parts[0].suffix == ".bin":  # STL-10: 96×96 images, channels first and column-major
        if parts[0].stat().st_size % (3 * 96 * 96) or not parts[0].stat().st_size:
            raise DataError(f"{parts[0]} is truncated. {instructions}")
        ignore_reads(parts[0])
        images = np.memmap(parts[0], np.uint8, "r").reshape(-1, 3, 96, 96)
        return {f"{i:05}": partial(np.transpose, image) for i, image in enumerate(images)}
    paths = sorted(path for part in parts for path in list_images(part))
    if name == "polyu":  # a copy of the whole data set has further pairs
        paths = [path for path in paths if path.stem.rpartition("_")[0] in POLYU_SPLITS]
    if not paths or len(paths) != (spec.image_count or len(paths)):
        raise DataError(f"{directory} holds {len(paths)} images of {spec.image_count or 'the set'}. {instructions}")
    return {path.stem: partial(_read_photo, path) for path in paths}


@dataclass(frozen=True)
class Crop:
    """A square of `window` pixels in a photograph, resized to `size` pixels. With `size=0`, the whole photograph."""

    dataset: str
    photo: str
    top: int = 0
    left: int = 0
    window: int = 0
    size: int = 0

    def load_pixels(self) -> Array:
        """Return the crop as float32 RGB on 0–1."""
        load = index_dataset(self.dataset)[self.photo]
        return to_float32(_crop_and_resize(load, self.top, self.left, self.window, self.size) if self.size else load())


@lru_cache(maxsize=4096)
def _crop_and_resize(load_photo: PhotoLoader, top: int, left: int, window: int, size: int) -> Array:
    image = Image.fromarray(load_photo()[top : top + window, left : left + window])
    return np.asarray(image.resize((size, size), Image.Resampling.LANCZOS))


@cache
def get_photo_shape(load_photo: PhotoLoader) -> tuple[int, ...]:
    """Return the height and width."""
    return load_photo().shape[:2]


def get_short_name(dataset: str) -> str:
    """Return a name for tables and files. For a user's directory, it is the base name and a hash of the full path."""
    if dataset in DATASET_NAMES:
        return dataset
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', Path(dataset).name).strip('-')}-{zlib.crc32(os.fsencode(dataset)):08x}"


def sample_crops(dataset: str, size: int, count: int, scales: tuple[float, float] = (1, 1)) -> list[Crop]:
    """Return `count` crops that cycle through the photographs. A shorter list is a prefix of a longer one.

    Each crop has a random position. One in four has scale 1, and the others a log-uniform scale within `scales`.
    With `size=0`, the crops are whole photographs, each at most once.
    """
    loaders = index_dataset(dataset)
    photos = list(loaders)
    if not size:
        return [Crop(dataset, photo) for photo in photos[:count]]
    make_rng(dataset).shuffle(photos)
    crops = []
    for i in range(count):
        photo, rng = photos[i % len(photos)], make_rng(dataset, size, i)
        height, width = get_photo_shape(loaders[photo])
        scale = 1 if rng.random() < 0.25 else np.exp(rng.uniform(*np.log(scales)))
        window = min(round(size / scale), height, width)
        top, left = (int(rng.integers(length - window + 1)) for length in (height, width))
        crops.append(Crop(dataset, photo, top, left, window, size))
    return crops


def iterate_camera_pairs(dataset: str) -> Iterator[tuple[str, Array, Array]]:
    """Yield the scene, one exposure and the mean of many, from files named SCENE_NUMBER_real and SCENE_NUMBER_mean."""
    loaders = index_dataset(dataset)
    for name, load in loaders.items():
        if name.endswith("_real"):
            pair = name.removesuffix("_real")
            yield _get_scene(pair), load(), loaders[f"{pair}_mean"]()


def _get_scene(pair: str) -> str:
    return pair.rpartition("_")[0].rstrip("_")


def get_test_scenes(dataset: str) -> set[str]:
    """Return the scenes of `iterate_camera_pairs` that no noise model or setting was chosen on."""
    if dataset == "polyu":
        return {_get_scene(pair) for pair, split in POLYU_SPLITS.items() if split == "test"}
    return set(sorted({scene for scene, _, _ in iterate_camera_pairs(dataset)})[1:])
