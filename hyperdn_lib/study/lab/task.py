"""The lab's task: which labels train, and which test.

It is the paper's zero-shot task. A predictor for one denoiser trains on two single noises, and is tested on held-out
photographs with those noises, and on their mixture.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hyperdn_lib.data.splits import make_validation_mask
from hyperdn_lib.study.lab.features import FeatureSet, read_features
from hyperdn_lib.utils.cache_keys import compute_cache_key

HELD_OUT_FRACTION = 0.1  # of the training pool's photographs, on which no variant trains
SINGLE_NOISES, MIXTURE = "single-noises", "mixture"  # the values of the column `test_set`


class Task(NamedTuple):
    """The training labels by source name, the test labels by test set, and a key of all their values."""

    sources: dict[str, FeatureSet]
    tests: dict[str, list[FeatureSet]]
    key: str

    @property
    def single_noise_sources(self) -> list[str]:
        """The names of the sources of the mixture's two noises, for the tested denoiser."""
        return [part.labels.name for part in self.tests[SINGLE_NOISES]]

    @property
    def zero_shot_sources(self) -> list[str]:
        """The names of all sources without mixed noise."""
        return [name for name, part in self.sources.items() if not part.labels.source.resolved_noise.is_mixture]

    def get_test_photos(self, test_set: str) -> np.ndarray:
        """Return the photograph from which each crop of `test_set` comes."""
        return np.concatenate([part.labels.table["photo"].to_numpy() for part in self.tests[test_set]])


@cache
def load_task(directory: Path) -> Task:
    """Read the task from the results `directory`. The last source of its feature file is the mixture's test set."""
    *pool, mixture = feature_sets = read_features(directory)
    tested = mixture.labels.source
    sources, held_out = {}, []
    for part in pool:
        source = part.labels.source
        is_held_out = make_validation_mask(source.dataset, part.labels.table["photo"], HELD_OUT_FRACTION)
        sources[source.name] = part[~is_held_out]
        if source.denoiser == tested.denoiser and source.noise in tested.resolved_noise.components:
            held_out.append(part[is_held_out])
    key = compute_cache_key([(part.features, part.labels.points, part.labels.surfaces) for part in feature_sets])
    return Task(sources, {SINGLE_NOISES: held_out, MIXTURE: [mixture]}, key)
