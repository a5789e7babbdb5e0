"""Training one seed of one variant, and measuring its gap to the oracle on each test crop."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hyperdn_lib.image.conversion import Array
from hyperdn_lib.predictor.conditioning import SLOT_COUNT
from hyperdn_lib.predictor.dataset import LabelDataset
from hyperdn_lib.predictor.network import Network
from hyperdn_lib.predictor.training import TrainingConfig, train_network
from hyperdn_lib.search.surfaces import SplineSurfaces
from hyperdn_lib.study.lab.features import FeatureSet, FrozenFeatures
from hyperdn_lib.study.lab.task import MIXTURE, Task, load_task
from hyperdn_lib.study.lab.variants import Settings
from hyperdn_lib.study.training_jobs import build_seeded_network
from hyperdn_lib.utils.cache import Cache

MAX_TRIAL_SIZE = 16  # images in a trial batch on pixels; the time of a larger batch is extrapolated


class LabDataset(LabelDataset):
    """A `LabelDataset` with the variant's noise code. For `FrozenFeatures`, its inputs are the stored features."""

    def __init__(self, part: FeatureSet, network: Network, settings: Settings, cache: Cache | None = None) -> None:
        super().__init__(part.labels, network, cache=cache)
        noise_code = self.condition.noise.new_tensor(settings.noise_code(part.labels.source.resolved_noise))
        self.part, self.condition = part, self.condition._replace(noise=noise_code.expand(len(part.labels), -1))

    @cached_property
    def surfaces(self) -> SplineSurfaces:
        return self.part.surfaces

    def load_inputs(self, draw: int) -> Array:
        return self.part.features if isinstance(self.network.encoder, FrozenFeatures) else super().load_inputs(draw)


class Cost(NamedTuple):
    """What a variant needs, as estimated before it runs. Times are CPU seconds."""

    seconds_per_seed: float
    image_count: int = 0  # noisy images that it regenerates from the data sets; 0 on frozen features
    preparation_seconds: float = 0  # to regenerate and prepare them, once for all seeds
    cache_bytes: int = 0  # for the prepared images
    device: str = "cpu"


def select_training_sets(task: Task, settings: Settings) -> list[FeatureSet]:
    """Return the labels on which a variant trains."""
    names = task.single_noise_sources if settings.sources is None else settings.sources
    if isinstance(names, str) or not names or not set(names) <= set(task.sources):
        raise ValueError(f"sources must be a list of names from {', '.join(task.sources)}; got {names!r}")
    parts = [task.sources[name] for name in dict.fromkeys(names)]
    return [part[: settings.labels_per_source] if settings.labels_per_source else part for part in parts]


def make_training_config(settings: Settings, parts: Sequence[FeatureSet]) -> TrainingConfig:
    """Fix the number of steps, not of epochs, so that a variant with fewer labels does not also train for less time."""
    steps_per_epoch = sum(math.ceil(len(part.labels) / settings.batch_size) for part in parts)
    return TrainingConfig(
        loss=settings.loss,
        epochs=settings.step_count / steps_per_epoch,
        batch_size=settings.batch_size,
        learning_rate=settings.learning_rate,
        weight_decay=settings.weight_decay,
        validation_fraction=0,
        validation_count=1,
    )


def make_trial_set(part: FeatureSet, count: int) -> FeatureSet:
    """Return the first `count` labels, moved to a bundled photograph so that a trial run needs no download."""
    table = part.labels.table[:count].assign(dataset="bundled-train", photo="astronaut", top=0, left=0)
    return FeatureSet(replace(part.labels, table=table), part.features[:count])


def initialise_network(task: Task, settings: Settings, seed: int) -> Network:
    """Build the variant's network, and run it once, which initialises lazy modules and checks the output's shape."""
    network = build_seeded_network(settings.build_network, seed)
    batch = LabDataset(make_trial_set(task.tests[MIXTURE][0], 2), network, settings).make_batch(torch.arange(2))
    with torch.no_grad():
        outputs = network.eval()(batch.inputs, batch.condition)
    if outputs.shape != (2, SLOT_COUNT):
        raise ValueError(f"for 2 images, the head must return the shape (2, {SLOT_COUNT}); got {tuple(outputs.shape)}")
    return network.to(network.preferred_device)


@torch.no_grad()
def measure_gaps(dataset: LabDataset, batch_size: int) -> list[float]:
    """Return the gap to the oracle in dB on each of the dataset's crops, interpolated from its stored PSNR surface."""
    network, gaps = dataset.network.eval(), []
    for batch in map(dataset.make_batch, torch.arange(len(dataset.labels)).split(batch_size)):
        points = network.decode_outputs(network(batch.inputs, batch.condition), batch.denoiser)
        gaps += batch.compute_regret(points.clamp(*map(points.new_tensor, network.get_bounds(batch.denoiser)))).tolist()
    return gaps


def run_seed(directory: Path, settings: Settings, seed: int, cache: Cache) -> dict[str, Any]:
    """Train one seed on the task in `directory`. Return its "gaps" by test set, and its CPU time in "seconds"."""
    task, start_time = load_task(directory), time.process_time()
    network, parts = initialise_network(task, settings, seed), select_training_sets(task, settings)
    with network.limit_threads():
        datasets = [LabDataset(part, network, settings, cache) for part in parts]
        train_network(network, datasets, make_training_config(settings, parts), seed)
        gaps: dict[str, list[float]] = {test_set: [] for test_set in task.tests}
        for test_set, test_parts in task.tests.items():
            for part in test_parts:
                gaps[test_set] += measure_gaps(LabDataset(part, network, settings, cache), settings.batch_size)
    return {"gaps": gaps, "seconds": time.process_time() - start_time}


def run_trial(task: Task, settings: Settings) -> Cost:
    """Train for a few steps, which raises a variant's errors before the long run, and extrapolate the cost."""
    network, parts = initialise_network(task, settings, seed=0), select_training_sets(task, settings)
    config, step_count = make_training_config(settings, parts), settings.step_count
    is_small = network.encoder.uses_precomputed_features  # its time follows the steps, and otherwise the pixels
    sample = make_trial_set(parts[0], settings.batch_size if is_small else min(settings.batch_size, MAX_TRIAL_SIZE))
    trial_step_count, test_parts = 10 if is_small else 1, [part for group in task.tests.values() for part in group]
    with network.limit_threads():
        dataset, start_time = LabDataset(sample, network, settings), time.process_time()
        input_bytes, preparation_seconds = dataset.inputs[0].nbytes, time.process_time() - start_time
        train_network(network, [dataset], replace(config, epochs=1))  # a warm-up
        start_time = time.process_time()
        train_network(network, [dataset], replace(config, epochs=trial_step_count))
        step_seconds = (time.process_time() - start_time) / trial_step_count
    if isinstance(network.encoder, FrozenFeatures):
        return Cost(step_seconds * step_count)
    # Sizes are in units of the trial's batch. A forward pass takes about a third of the time of a training step.
    training_size, test_size = (count_pixels(group) / count_pixels([sample]) for group in (parts, test_parts))
    return Cost(
        seconds_per_seed=step_seconds * (step_count if is_small else config.epochs * training_size + test_size / 3),
        image_count=sum(len(part.labels) for part in parts + test_parts),
        preparation_seconds=preparation_seconds * (training_size + test_size),
        cache_bytes=round(input_bytes * (training_size + test_size)),
        device=network.preferred_device,
    )


def count_pixels(parts: Sequence[FeatureSet]) -> int:
    """Return the total number of pixels in the labels' images."""
    return sum(len(part.labels) * part.labels.source.size**2 for part in parts)
