"""A user's image directories in a profile: the parameters that default to them, and their validation."""

from pathlib import Path
from typing import Any

from hyperdn_lib.data import datasets, image_directory

POOL_KEYS = ("pool", "large_pool")
TEST_KEYS = ("main_test_set", "unseen_set", "mixed_test_set", "shot_test_set", "tuning_test_set")
MIN_IMAGE_COUNTS = {"training": 4, "testing": 2}


def is_image_directory(name: Any) -> bool:
    """Return whether a data set parameter names a directory, not a built-in data set."""
    is_path = isinstance(name, str) and name not in datasets.DATASET_NAMES
    return is_path and image_directory.parse_directory_name(name)[0].expanduser().is_dir()


def resolve_directories(names: list[Any]) -> set[str]:
    """Return the absolute paths of those `names` that are directories."""
    return {str(Path(name).expanduser().resolve()) for name in names if is_image_directory(name)}


def qualify_directory(name: Any, split: str, shared_directories: set[str]) -> Any:
    """Return a directory's absolute path, with `#split` appended if it is in `shared_directories`."""
    if not is_image_directory(name):
        return name
    (path,) = resolve_directories([name])
    return f"{path}#{split}" if path in shared_directories else path


def complete_directories(values: dict[str, Any]) -> dict[str, Any]:
    """Use a directory given as `pool` or `main_test_set` as the default of the other pools or test sets.

    Paths become absolute. A directory used for both training and testing is split by image.
    """
    values = dict(values)
    for main_key, *other_keys in (POOL_KEYS, TEST_KEYS):
        if is_image_directory(values.get(main_key)):
            values = dict.fromkeys(other_keys, values[main_key]) | values
    if is_image_directory(values.get("main_test_set")):
        values.setdefault("test_sets", [values["main_test_set"]])
    test_sets = values["test_sets"] if isinstance(values.get("test_sets"), list) else []
    shared = resolve_directories([*map(values.get, POOL_KEYS)]) & resolve_directories(
        [*map(values.get, TEST_KEYS), *test_sets]
    )
    for keys, split in ((POOL_KEYS, "train"), (TEST_KEYS, "test")):
        values |= {key: qualify_directory(values[key], split, shared) for key in keys if key in values}
    return values | (
        {"test_sets": [qualify_directory(name, "test", shared) for name in test_sets]} if test_sets else {}
    )


def validate_directory(name: str, purpose: str, min_side: int) -> None:
    """Raise ValueError if the directory has too few images for `purpose`, or one with a side under `min_side`."""
    images = image_directory.index_directory(name)
    if len(images) < MIN_IMAGE_COUNTS[purpose]:
        raise ValueError(f"{name} has {len(images)} distinct images; {purpose} needs {MIN_IMAGE_COUNTS[purpose]}")
    for image_name, load_pixels in images.items():
        if min(load_pixels().shape[:2]) < min_side:
            raise ValueError(
                f"{image_name} in {name} is under {min_side} pixels on a side: "
                "remove it, or lower size, large_size, test_size and test_crop_size"
            )


def hash_images(dataset_names: set[str]) -> dict[str, str]:
    """Map the pixel hash of each image of these data sets to a description of that image."""
    return {
        image_directory.hash_pixels(load_pixels()): f"{image_name} in {name}"
        for name in dataset_names
        for image_name, load_pixels in datasets.index_dataset(name).items()
    }


def validate_directories(config: Any) -> None:
    """Raise ValueError if the study cannot run on the profile's directories, or if they leak test images."""
    pools, tests = {config.pool, config.large_pool}, {*config.test_sets, *(getattr(config, key) for key in TEST_KEYS)}
    for name in filter(is_image_directory, pools):
        validate_directory(name, "training", max(config.size, config.large_size))
    for name in filter(is_image_directory, tests):
        validate_directory(name, "testing", max(config.size, config.test_size, config.test_crop_size))
    if any(map(is_image_directory, pools | tests)):
        training_images = hash_images(pools)
        for pixel_hash, test_image in hash_images(tests).items():
            if pixel_hash in training_images:
                raise ValueError(f"training image {training_images[pixel_hash]} equals test image {test_image}")
