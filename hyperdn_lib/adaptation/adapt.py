"""The steps of `hd.adapt`: label the user's images, add synthetic samples, fit an adapter, and cross-validate it."""

import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from hyperdn_lib.adaptation.cross_validation import MAX_FOLD_COUNT, TrainingSample, cross_validate, fit_adapter
from hyperdn_lib.adaptation.samples import find_range_problems, generate_synthetic_samples, label_image
from hyperdn_lib.blind.denoising import estimate_clean_if_correlated
from hyperdn_lib.denoisers.base import Denoiser, DenoiserError
from hyperdn_lib.denoisers.operator import Operator, OperatorError
from hyperdn_lib.denoisers.search_space import MAX_SEARCH_CALLS, SearchSpace
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.metrics import Metric, MetricError, get_metric_name, resolve_metric
from hyperdn_lib.inference.adapter import refine_features
from hyperdn_lib.inference.predictor import Predictor, make_adapter_key
from hyperdn_lib.noise.base import Noise, NoiseError
from hyperdn_lib.noise.models import GAUSSIAN
from hyperdn_lib.search.maximise import is_grid_affordable
from hyperdn_lib.utils.progress import make_progress_bar

DEFAULT_SYNTHETIC_COUNT = 60
MAX_SYNTHETIC_CALLS = 1500  # denoiser calls for all synthetic samples together
MAX_SYNTHETIC_PIXELS = 60 * 128**2  # for all whole synthetic images of an operator together
SYNTHETIC_WEIGHT = 0.5  # of a synthetic sample, relative to one of the user's images


def _count_synthetic_samples(space: SearchSpace, widen: bool | int) -> int:
    calls_per_label = (
        np.prod([len(axis) for axis in space.axes]) * 1.5 if is_grid_affordable(space) else MAX_SEARCH_CALLS
    )
    return min(DEFAULT_SYNTHETIC_COUNT if widen is True else max(widen, 0), int(MAX_SYNTHETIC_CALLS // calls_per_label))


def _validate_measurements(
    pairs: Sequence[tuple[Array, Array | None]], denoiser: Denoiser, operator: Operator, noise: Noise
) -> None:
    """Raise ValueError unless a predictor can read the measurements, and labels can be computed for them."""
    image_shape = denoiser.find_image_shape(pairs[0][0])
    operator.require_images(image_shape)
    for y, x in pairs:
        if x is not None:
            denoiser.validate_pair(y, x)
    if pairs[0][1] is None and noise.is_built_in:
        operator.require_estimable_noise(image_shape, "Pass clean=.")


def _assess_trust(
    samples: Sequence[TrainingSample], denoiser: Denoiser, pairs: Sequence[tuple[Array, Array | None]], unit: str
) -> dict[str, Any] | None:
    """Warn about the ranges. Return and print the leave-one-out gaps, or the reason why the oracle is unknown."""
    problems = find_range_problems([sample.label for sample in samples[: len(pairs) or None]], denoiser)
    for message in problems:
        warnings.warn(message, stacklevel=4)
    if len(pairs) < 2:
        return None
    reasons = [message for message, may_hide_optimum in problems.items() if may_hide_optimum]
    if pairs[0][1] is None:
        reasons.insert(0, "there are no clean images to measure it on.")
    if reasons:
        tqdm.write(f"{denoiser.name}: the gap to the oracle is unknown, because {reasons[0]}", sys.stderr)
        return {"reason": reasons[0]}
    trust = cross_validate(samples, denoiser, len(pairs))
    gaps = f"{trust['gap']:.3g} ({unit}); with constant parameters, {trust['constant_gap']:.3g}"
    tqdm.write(f"{denoiser.name}: leave-one-out gap on {len(pairs)} images {gaps}", sys.stderr)
    return trust


def adapt_predictor(
    predictor: Predictor,
    denoiser: Denoiser,
    pairs: Sequence[tuple[Array, Array | None]],
    noise: Noise = GAUSSIAN,
    metric: str | Metric = "psnr",
    widen: bool | int = True,
) -> Predictor:
    """Return a copy of `predictor` with an adapter for `denoiser`.

    `pairs` holds noisy frames on 0–1, each with its clean frame or None. The other arguments are those of `hd.adapt`.
    """
    metric_function, metric_name = resolve_metric(metric), get_metric_name(metric)
    has_clean_images = pairs[0][1] is not None
    if metric_function and not has_clean_images:
        raise ValueError(f"metric={metric_name!r} needs clean images. Only PSNR can be estimated without them.")
    if denoiser.operator:
        _validate_measurements(pairs, denoiser, denoiser.operator, noise)
    can_synthesise = noise.is_white_gaussian or not noise.is_built_in
    synthetic_count = _count_synthetic_samples(denoiser.space, widen) if can_synthesise else 0
    # Whole images are dearer than crops, so fewer of them fit the same number of pixels.
    pixel_count = int(np.prod(denoiser.find_image_shape(pairs[0][0])[:2]))
    max_whole_count = max(MAX_SYNTHETIC_PIXELS // pixel_count, 6) if denoiser.operator else 6
    generate_samples = partial(generate_synthetic_samples, pairs, denoiser, noise)
    if not has_clean_images and not noise.is_built_in:  # no risk estimator is valid for an arbitrary noise
        if not synthetic_count:
            raise ValueError(f"noise={noise!r} needs clean images, or synthetic samples; got widen={widen!r}")
        pairs = []
    samples: list[TrainingSample] = []
    with make_progress_bar(
        total=len(pairs) + synthetic_count, desc=f"adapting to {denoiser.name}", unit="label"
    ) as bar:

        def add_sample(image_index: int | None, y: Array, x: Array | None, weight: float = 1) -> None:
            label = label_image(y, x, denoiser, noise, metric_function, weight)
            # Estimated labels are too noisy to fit an offset between the user's images and the bundled ones.
            is_user_image = image_index is not None or not has_clean_images
            features = refine_features(predictor.compute_adapter_features(y, noise), y, noise, is_user_image)
            samples.append(TrainingSample(label, features, image_index))
            bar.update()

        for image_index, pair in enumerate(pairs):
            add_sample(image_index, *pair)
        estimates = (estimate_clean_if_correlated(y) for y, _ in pairs[:MAX_FOLD_COUNT])
        if noise.is_white_gaussian and not denoiser.operator and any(estimate is not None for estimate in estimates):
            synthetic_count = 0  # white noise does not represent correlated noise
        try:
            for sample in generate_samples(synthetic_count, use_whole_images=False):
                add_sample(*sample, SYNTHETIC_WEIGHT)
        except DenoiserError, MetricError, NoiseError, OperatorError:  # a user's function may require the images' size
            if not pairs and not denoiser.operator:
                raise
            for sample in generate_samples(min(synthetic_count, max_whole_count), use_whole_images=True):
                add_sample(*sample, SYNTHETIC_WEIGHT)

    trust = _assess_trust(samples, denoiser, pairs, metric_name if metric_function else "dB")
    adapter = replace(
        fit_adapter(samples, denoiser), metric=metric_name, ranges=denoiser.space.describe_ranges(), trust=trust
    )
    # The new adapter goes last even if it replaces one, because `Predictor.trust` reads the last.
    key = make_adapter_key(denoiser, noise)
    others = {other_key: other for other_key, other in predictor.adapters.items() if other_key != key}
    return replace(predictor, adapters=others | {key: adapter})
