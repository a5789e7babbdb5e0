"""The training and validation labels of each source, and the constant that a trained network must beat on them."""

from collections.abc import Sequence

import numpy as np
import torch

from hyperdn_lib.data.splits import make_validation_mask
from hyperdn_lib.search.labels import LabelSet
from hyperdn_lib.search.surfaces import SplineSurfaces
from hyperdn_lib.study import baselines
from hyperdn_lib.study.evaluation import ParameterSelector

Split = tuple[LabelSet, LabelSet]  # one source's training labels and validation labels


def split_label_sets(label_sets: Sequence[LabelSet], validation_fraction: float) -> list[Split]:
    """Split each source's labels as training does. Sources with an empty split are omitted."""
    splits = []
    for labels in label_sets:
        mask = make_validation_mask(labels.source.dataset, labels.table["photo"], validation_fraction)
        if mask.any() and not mask.all():
            splits.append((labels[~mask], labels[mask]))
    if not splits:
        raise ValueError(
            f"with validation={validation_fraction}, no source has both training and validation labels: "
            "raise `labels` or change `validation`"
        )
    return splits


def make_mean_point_selector(training: LabelSet) -> ParameterSelector:
    """Select the mean label in search coordinates, which minimises the training loss among all constants."""
    params = training.source.resolved_denoiser.space.decode_point(training.points.mean(axis=0))
    return baselines.make_constant_selector("constant", {name: float(value) for name, value in params.items()})


def compute_constant_gap(splits: Sequence[Split]) -> float:
    """Return that constant's validation gap in dB, read from the error surfaces as a learning curve's gap is."""
    gaps = []
    for training, validation in splits:
        points = torch.tensor(training.points.mean(axis=0)).float().expand(len(validation), -1)
        gaps.append(float(SplineSurfaces(validation).compute_regret(torch.arange(len(validation)), points).mean()))
    return float(np.mean(gaps))
