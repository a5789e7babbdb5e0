"""Training jobs: running one, and the format in which the cache holds its result."""

import json
from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from hyperdn_lib.inference.predictor import Predictor
from hyperdn_lib.predictor.dataset import LabelDataset
from hyperdn_lib.predictor.network import Network
from hyperdn_lib.predictor.trained_model import TrainedModel
from hyperdn_lib.predictor.training import TrainingConfig, train_network
from hyperdn_lib.search.labels import LabelSet
from hyperdn_lib.utils.cache import Cache, Codec
from hyperdn_lib.utils.devices import use_full_precision


class TrainingJob(NamedTuple):
    """The inputs of one training run."""

    network: Network
    label_sets: Sequence[LabelSet]
    config: TrainingConfig
    seed: int


class TrainingResult(NamedTuple):
    """The weights at the lowest validation loss, and the run's notes."""

    tensors: dict[str, torch.Tensor]
    notes: dict[str, Any]


def load_training_result(path: Path) -> TrainingResult:
    """Read a file that TRAINING_CODEC wrote."""
    with safe_open(path, "pt") as file:
        return TrainingResult(load_file(path), json.loads(file.metadata()["notes"]))


TRAINING_CODEC = Codec(
    ".safetensors",
    lambda result, path: save_file(result.tensors, path, {"notes": json.dumps(result.notes)}),
    load_training_result,
)


def build_seeded_network(build_network: Callable[[], Network], seed: int) -> Network:
    """Call `build_network` with torch's generator seeded, so that `seed` determines the initial weights."""
    torch.manual_seed(seed)
    return build_network()


def run_training_job(job: TrainingJob, cache: Cache, key: str, commit: str) -> TrainingResult:
    """Train a copy of `job.network`. An interrupted run with the same `key` resumes from its progress file."""
    network = deepcopy(job.network).to(job.network.preferred_device, torch.float32)
    datasets = [LabelDataset(labels, network, job.config.draw_count, cache) for labels in job.label_sets]
    progress_path = cache.directory / "predictors" / f"{key}.progress"
    with network.limit_threads(), network.encoder.cache_frozen_features(), use_full_precision(enable_grad=True):
        history = train_network(network, datasets, job.config, job.seed, progress_path)
    progress_path.unlink(missing_ok=True)
    tensors = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    label_counts = {labels.name: len(labels) for labels in job.label_sets}
    notes = {"key": key, "seed": job.seed, "commit": commit, "labels": label_counts, "history": history}
    return TrainingResult(tensors, notes)


def make_predictor(job: TrainingJob, result: TrainingResult) -> Predictor:
    """Return a predictor of `job.network` with the weights at the lowest validation loss."""
    sources = [labels.source for labels in job.label_sets]
    for source in sources:
        job.network.register_denoiser(source.resolved_denoiser)
    known = list(dict.fromkeys((source.resolved_denoiser.name, source.resolved_noise.key) for source in sources))
    job.network.load_state_dict(result.tensors)
    return Predictor(
        [TrainedModel(job.network.to(job.network.preferred_device, torch.float32).eval(), known, result.notes)]
    )
