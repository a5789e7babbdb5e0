"""`hd.make_labels`, `hd.fine_tune` and `hd.evaluate`: the study's labelling, training and scoring on a new source."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch

from hyperdn_lib.data.datasets import DATASET_NAMES
from hyperdn_lib.denoisers import get_denoiser
from hyperdn_lib.denoisers.base import Denoiser
from hyperdn_lib.denoisers.search_space import validate_number
from hyperdn_lib.image.metrics import Metric
from hyperdn_lib.inference.noise_limits import compute_noise_limits, measure_noise_level
from hyperdn_lib.inference.predictor import ANY_NOISE, Predictor, load_pretrained, make_adapter_key
from hyperdn_lib.noise.base import Noise
from hyperdn_lib.predictor.dataset import LabelDataset
from hyperdn_lib.predictor.encoders import ConvNeXt
from hyperdn_lib.predictor.network import Network
from hyperdn_lib.predictor.training import TrainingConfig
from hyperdn_lib.search.labels import LabelSet, Source
from hyperdn_lib.study.evaluation import evaluate_selectors, make_selectors, separate_namesake_noises, summarise_scores
from hyperdn_lib.study.study import Study
from hyperdn_lib.study.training_jobs import TrainingJob
from hyperdn_lib.utils.cache import Cache
from hyperdn_lib.utils.devices import use_full_precision

BATCH_SIZE, MIN_STEP_COUNT, MIN_EPOCHS = 8, 200, 10


def make_labels(
    denoiser: str | Denoiser,
    noise: str | Noise = "gaussian",
    *,
    dataset: str | Path = "bsds500",
    label_count: int = 100,
    size: int = 96,
    metric: str | Metric = "psnr",
    jobs: int = -1,
    cache_directory: str | Path | None = None,
) -> LabelSet:
    """Add noise to crops of clean photographs, and find the oracle's parameters for each.

    Parameters
    ----------
    denoiser : str or Denoiser
        The name of a built-in denoiser, or a `Denoiser`.
    noise : str or Noise
        The name of a built-in noise, or a `Noise`.
    dataset : str or Path
        A data set's name, such as "bsds500" for training or "kodak24" for testing, or a directory of images.
        "DIRECTORY#train" and "DIRECTORY#test" are two disjoint parts of a directory.
    label_count : int
        The number of crops. The same arguments give the same labels, and a smaller count gives the first of them.
    size : int
        The side of a crop in pixels. 0 selects whole photographs, each at most once.
    metric : "psnr", "ssim" or callable
        As in `oracle`.
    jobs : int
        The number of processes. -1 is one for each core.
    cache_directory : str or Path, optional
        Where to store the results, so that a repeated or interrupted call reuses them. By default none are stored.

    Returns
    -------
    LabelSet
        Its `table` has one row for each label, with the noise levels, the `best_*` parameters and their `psnr`.
        Index it with a slice to select a subset.

    Examples
    --------
    >>> import hyperdn_lib as hd
    >>> labels = hd.make_labels("l2-tv", "gaussian", dataset="bundled-train", label_count=3, size=32, jobs=1)
    >>> labels.table[["sigma", "best_lam", "psnr"]].shape
    (3, 3)
    """
    _validate_integer("label_count", label_count, minimum=1)
    _validate_integer("size", size, minimum=16 if size else 0)
    dataset = str(dataset if dataset in DATASET_NAMES else Path(dataset).expanduser().resolve())
    source = Source(get_denoiser(denoiser), noise, dataset, size, metric=metric)
    with _open_study(jobs, cache_directory) as study:
        return study.get_labels({source: label_count})[0]


def fine_tune(
    labels: LabelSet | Sequence[LabelSet],
    model: str | Predictor = "hyperdn",
    *,
    epochs: int | None = None,
    learning_rate: float = 1e-3,
    freeze_backbone: bool = False,
    seed: int = 0,
    cache_directory: str | Path | None = None,
) -> Predictor:
    """Fine-tune a copy of a pretrained network on the labels of a new denoiser or noise.

    Parameters
    ----------
    labels : LabelSet or list of LabelSet
        From `make_labels`. A denoiser may have up to three real parameters; `adapt` supports any others.
    model : str or Predictor
        A model name, as in `predict`, or a predictor to extend.
    epochs : int, optional
        The default is 10, or as many as 200 steps need, with 8 labels in each step.
    learning_rate : float
        The peak of a schedule with a linear warm-up and a cosine decay.
    freeze_backbone : bool
        Whether to train only the layers above the backbone, which is faster but adapts less to a new noise.
    seed : int
        The seed of the batches, their augmentation and dropout.
    cache_directory : str or Path, optional
        As in `make_labels`.

    Returns
    -------
    Predictor
        It uses the fine-tuned network for the denoiser and noise of `labels`, and the unchanged networks of `model`
        for everything else. The fine-tuned one is its last entry in `models`, whose `notes` hold the learning curve.

    Examples
    --------
    >>> import hyperdn_lib as hd
    >>> labels = hd.make_labels("nlm", dataset="bundled-train", label_count=4, size=32, jobs=1)
    >>> predictor = hd.fine_tune(labels, epochs=2)
    >>> list(predictor.predict(labels.make_sample(0)[1].image, "nlm"))
    ['h']
    """
    label_sets, base = _to_label_sets(labels), model if isinstance(model, Predictor) else load_pretrained(model)
    if epochs is None:
        steps_per_epoch = sum(math.ceil(len(label_set) / BATCH_SIZE) for label_set in label_sets)
        epochs = max(MIN_EPOCHS, math.ceil(MIN_STEP_COUNT / steps_per_epoch))
    _validate_integer("epochs", epochs, minimum=1)
    validate_number("learning_rate", learning_rate)
    config = TrainingConfig(
        epochs=epochs,
        batch_size=BATCH_SIZE,
        learning_rate=learning_rate,
        validation_fraction=0,
        validation_count=min(epochs, 10),
        mixed_precision=False,
    )
    with _open_study(1, cache_directory) as study, torch.random.fork_rng([]), use_full_precision(enable_grad=True):
        network = prepare_network(base, label_sets, freeze_backbone)
        (tuned,) = study.run_training_jobs([TrainingJob(network, label_sets, config, seed)])[0].models
    tuned = replace(tuned, notes=tuned.notes | describe_training_data(label_sets))
    adapters = {key: adapter for key, adapter in base.adapters.items() if key not in tuned.notes["fine_tuned_for"]}
    return Predictor([*base.models, tuned], adapters)


def evaluate(
    predictor: str | Predictor | Sequence[Predictor] | Mapping[str, Any],
    labels: LabelSet | Sequence[LabelSet],
    *,
    jobs: int = -1,
    cache_directory: str | Path | None = None,
) -> pd.DataFrame:
    """Denoise the images of test labels with predicted parameters, and tabulate the gaps to the oracle.

    Parameters
    ----------
    predictor : str, Predictor, list of Predictor, or dict
        A model name, as in `predict`, or a predictor. A list holds one predictor for each seed of one method. A
        dictionary maps the names of several methods to any of these.
    labels : LabelSet or list of LabelSet
        From `make_labels`, on photographs that the predictor was not trained on.
    jobs, cache_directory
        As in `make_labels`.

    Returns
    -------
    pandas.DataFrame
        For each label set, one row for each `method` and one for the oracle: the mean `psnr`, the mean `gap_db` to the
        oracle, its `std` over the `seeds`, and the number of `images`. These are the columns of the study's Table 3.

    Examples
    --------
    >>> import hyperdn_lib as hd
    >>> labels = hd.make_labels("l2-tv", dataset="bundled-test", label_count=3, size=64, jobs=1)
    >>> hd.evaluate("hyperdn+", labels)[["method", "images"]].to_numpy().tolist()
    [['hyperdn+', 3], ['oracle', 3]]
    """
    label_sets, selectors = _to_label_sets(labels), []
    if not isinstance(predictor, Mapping):
        predictor = {predictor if isinstance(predictor, str) else "predictor": predictor}
    for method, models in predictor.items():
        models = [models] if isinstance(models, str | Predictor) else models
        predictors = [model if isinstance(model, Predictor) else load_pretrained(model) for model in models]
        _warn_of_training_photographs(predictors, label_sets)
        selectors += make_selectors(method, predictors)
    with _open_study(jobs, cache_directory) as study:
        scores = [evaluate_selectors(study, tests, selectors) for tests in label_sets]
    by_label_set = separate_namesake_noises(pd.concat(dict(enumerate(scores)))).groupby(level=0)
    return pd.concat(
        [summarise_scores(rows.dropna(axis=1, how="all"), "3") for _, rows in by_label_set], ignore_index=True
    )


def prepare_network(base: Predictor, label_sets: Sequence[LabelSet], freeze_backbone: bool) -> Network:
    """Return a copy of a pretrained network in which the labels' denoisers are registered and calibrated."""
    denoisers = {labels.source.resolved_denoiser.name: labels.source.resolved_denoiser for labels in label_sets}
    network = deepcopy(base.model_table.get((next(iter(denoisers)), ANY_NOISE), base.models)[0].network).eval()
    for name, denoiser in denoisers.items():
        same_name = [labels for labels in label_sets if labels.source.resolved_denoiser.name == name]
        if len({make_adapter_key(labels.source.resolved_denoiser, ANY_NOISE) for labels in same_name}) > 1:
            raise ValueError(f"two different denoisers in labels are both named {name!r}; give each its own name=")
        if not denoiser.space.continuous_mask.all():
            raise ValueError(f"{name} has an integer or categorical parameter, which only hd.adapt supports")
        if not denoiser.is_built_in and name in network.vocabulary.ranges:  # a user's denoiser with a known name
            del network.vocabulary.terms[name], network.vocabulary.ranges[name]
        calibrate_outputs(network, same_name)
    if isinstance(network.encoder, ConvNeXt):
        network.encoder.backbone.requires_grad_(not freeze_backbone)
    return network


@torch.no_grad()
def calibrate_outputs(network: Network, label_sets: Sequence[LabelSet]) -> None:
    """Set the output scales and offsets of one denoiser, so that the initial predictions have the labels' mean.

    A few hundred small steps cannot move an output by several decades, or resolve a linear range such as 0 to 0.01.
    """
    denoiser = label_sets[0].source.resolved_denoiser
    space = denoiser.space
    scales = np.where([item.scale == "linear" for item in space.hyperparameters], space.upper - space.lower, 1).tolist()
    network.vocabulary.calibrations[denoiser.name] = [scales, [0.0] * len(scales)]
    errors = []
    for labels in (labels[:32] for labels in label_sets):
        batch = LabelDataset(labels, network).make_batch(torch.arange(len(labels)))
        errors.append(batch.best_points - network.decode_outputs(network(batch.inputs, batch.condition), denoiser))
    network.vocabulary.calibrations[denoiser.name] = [scales, torch.cat(errors).mean(0).tolist()]


def describe_training_data(label_sets: Sequence[LabelSet]) -> dict[str, Any]:
    """Return the notes of a fine-tuned model: its configurations, their noise limits, and its photographs."""
    levels: dict[str, list[float]] = {}
    for labels in label_sets:
        noise = labels.source.resolved_noise
        images = (labels.make_sample(index)[1].image for index in range(len(labels)))
        levels.setdefault(noise.key, []).extend(measure_noise_level(y, noise) for y in images)
    sources = [labels.source for labels in label_sets]
    return {
        "fine_tuned_for": [make_adapter_key(source.resolved_denoiser, source.noise) for source in sources],
        "noise_limits": {key: compute_noise_limits(values) for key, values in levels.items()},
        "photographs": sorted(_list_photographs(label_sets)),
    }


@contextmanager
def _open_study(jobs: int, cache_directory: str | Path | None) -> Iterator[Study]:
    with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        study = Study("quick", {"jobs": jobs, "committed": []}, directory)
        study.cache = Cache(cache_directory or directory)
        yield study


def _validate_integer(name: str, value: Any, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}; got {value!r}")


def _to_label_sets(labels: Any) -> list[LabelSet]:
    label_sets = list(labels) if isinstance(labels, list | tuple) else [labels]
    if not label_sets or not all(isinstance(item, LabelSet) and len(item) for item in label_sets):
        raise TypeError(f"labels must be a non-empty result of hd.make_labels, or a list of them; got {labels!r:.80}")
    return label_sets


def _list_photographs(label_sets: Sequence[LabelSet]) -> set[str]:
    """Return "data set/photograph" for each label, without the split's suffix or a directory's parent path."""
    return {
        f"{Path(labels.source.dataset.split('#')[0]).name}/{photo}"
        for labels in label_sets
        for photo in labels.table["photo"]
    }


def _warn_of_training_photographs(predictors: Sequence[Predictor], label_sets: Sequence[LabelSet]) -> None:
    notes = [model.notes for predictor in predictors for model in predictor.models]
    if shared := _list_photographs(label_sets) & {photo for entry in notes for photo in entry.get("photographs", [])}:
        warnings.warn(
            f"the predictor was fine-tuned on {len(shared)} of the test photographs, such as {min(shared)}, so its gap "
            'is optimistic. Use another data set, or split a directory with "DIRECTORY#train" and "DIRECTORY#test".',
            stacklevel=3,
        )
