"""The split of a training pool's photographs into training and validation."""

from collections.abc import Sequence

import numpy as np

from hyperdn_lib.data import datasets
from hyperdn_lib.utils.rng import make_rng


def make_validation_mask(dataset: str, photos: Sequence[str], fraction: float) -> np.ndarray:
    """Return whether each of `photos` is held out. A photograph is in the same split for every source.

    A user's directory may be small, so at least one of its photographs is held out if `fraction` is positive.
    """
    if dataset in datasets.DATASET_NAMES:
        held_out = {photo for photo in set(photos) if make_rng("validation", dataset, photo).random() < fraction}
    else:
        names = list(datasets.index_dataset(dataset))
        make_rng(dataset).shuffle(names)  # the order of `sample_crops`, so that even a few crops cover both splits
        held_out = set(names[1 :: max(round(1 / fraction), 2)]) if fraction else set()
    return np.array([photo in held_out for photo in photos])
