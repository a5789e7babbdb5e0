"""Frozen image features: computing them, and the file that stores them for the committed labels."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file
from torch import Tensor

from hyperdn_lib.data.datasets import DataError, get_short_name
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.predictor.encoders import BUNDLED_BACKBONE, ConvNeXt, Encoder, extract_stage_features
from hyperdn_lib.search import labelling
from hyperdn_lib.search.labels import LabelSet, Source
from hyperdn_lib.search.surfaces import SplineSurfaces
from hyperdn_lib.utils.files import write_atomically

FEATURES_PATH = Path("features", "convnext-atto.safetensors")  # within a results directory
FORMAT = "1"
STAGE_COLUMNS = {0: range(80), 1: range(80, 240)}  # two features for each of the stages' 40 and 80 channels
REBUILD_ADVICE = "Restore it from the repository, or rebuild it with `python -m tools.lab_features`."


class FrozenFeatures(Encoder):
    """Passes on the stored features of the backbone's `stages`. It has no weights, and never reads an image."""

    uses_precomputed_features = True

    def __init__(self, stages: Sequence[int] = (0, 1)) -> None:
        super().__init__(stages=list(stages))
        if not stages or not set(stages) <= set(STAGE_COLUMNS):
            raise ValueError(f"frozen features exist for stages 0 and 1; got stages={stages!r}")
        self.columns = torch.tensor([column for stage in stages for column in STAGE_COLUMNS[stage]])
        self.width = len(self.columns)

    def forward(self, batch: Tensor) -> Tensor:
        return batch.index_select(1, self.columns)


@dataclass(frozen=True, eq=False)
class FeatureSet:
    """Labels, with one row of `features` for each."""

    labels: LabelSet
    features: Array

    def __getitem__(self, rows: Any) -> FeatureSet:
        return FeatureSet(self.labels[rows], self.features[rows])

    @cached_property
    def surfaces(self) -> SplineSurfaces:
        """The labels' splines, which take too long to fit again for each seed."""
        return SplineSurfaces(self.labels)


@torch.no_grad()
def compute_features(labels: LabelSet) -> Array:
    """Return, for each label's noisy image, the mean and the log standard deviation of each channel of stages 0–1."""
    encoder, rows = ConvNeXt(BUNDLED_BACKBONE, tuple(STAGE_COLUMNS), pretrained=True).eval(), []
    for indices in batched(range(len(labels)), 8, strict=False):
        images = np.stack([encoder.prepare(labels.make_sample(index)[1].image) for index in indices])
        stages = extract_stage_features(encoder, torch.tensor(images))
        rows.append(torch.cat([part for maps in stages for part in (maps.mean((2, 3)), maps.std((2, 3)).log())], 1))
    return torch.cat(rows).numpy()


def get_images_name(source: Source) -> str:
    """Name the source's noisy images. Sources that differ only in the denoiser share them."""
    return f"{source.noise_id}_{get_short_name(source.dataset)}_{source.size}"


def write_features(directory: Path, label_sets: Sequence[LabelSet]) -> None:
    """Store the features of `label_sets`, whose label files must be in `directory`/labels.

    Each feature is standardised over the first source's data set, so that float16 keeps its variation.
    """
    largest = {get_images_name(labels.source): labels for labels in sorted(label_sets, key=len)}
    features = {name: compute_features(labels) for name, labels in largest.items()}
    pool = [features[name] for name, labels in largest.items() if labels.source.dataset == label_sets[0].source.dataset]
    tensors = {"mean": np.concatenate(pool).mean(axis=0), "std": np.concatenate(pool).std(axis=0)}
    for name, labels in largest.items():
        tensors[f"{name}/features"] = ((features[name] - tensors["mean"]) / tensors["std"]).astype(np.float16)
        tensors[f"{name}/check"] = labels.table["check"].to_numpy(np.float32)
    sources = [{"source": asdict(labels.source), "count": len(labels)} for labels in label_sets]
    with write_atomically(directory / FEATURES_PATH) as temporary_path:
        save_file(tensors, temporary_path, {"format": FORMAT, "sources": json.dumps(sources)})


def read_features(directory: Path) -> list[FeatureSet]:
    """Return each stored source's labels with their features. No image is read."""
    path = directory / FEATURES_PATH
    try:
        with safe_open(path, "np") as file:
            metadata, tensors = file.metadata() or {}, load_file(path)
    except (OSError, SafetensorError) as error:
        raise DataError(f"{path} is missing or damaged ({error}). {REBUILD_ADVICE}") from error
    if metadata.get("format") != FORMAT:
        raise DataError(f"{path} is not in feature format {FORMAT}. {REBUILD_ADVICE}")
    feature_sets = []
    for entry in json.loads(metadata["sources"]):
        source, count = Source(**entry["source"] | {"scales": tuple(entry["source"]["scales"])}), entry["count"]
        labels = LabelSet(source, labelling.read(directory / "labels" / f"{source.name}.parquet")[0])[:count]
        features, checksums = (tensors[f"{get_images_name(source)}/{kind}"][:count] for kind in ("features", "check"))
        if len(labels) < count or np.abs(labels.table["check"] - checksums).max() > labelling.CHECKSUM_TOLERANCE:
            raise DataError(
                f"{path} holds the features of other images than the labels {source.name}. {REBUILD_ADVICE}"
            )
        feature_sets.append(FeatureSet(labels, features.astype(np.float32)))
    return feature_sets
