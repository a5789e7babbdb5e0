"""Measures a noisy image: its valid pixels, its intensity range, its impulses and the levels of its other noise."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hyperdn_lib.blind import decisions
from hyperdn_lib.blind.classifier import classify_noise, compute_classifier_input
from hyperdn_lib.blind.impulse_levels import align_with_impulses
from hyperdn_lib.denoisers import MAPPED_TV
from hyperdn_lib.denoisers.base import Params
from hyperdn_lib.denoisers.mapped_tv import collapse_equal_channels, estimate_noise_levels
from hyperdn_lib.denoisers.mapped_tv.impulses import apply_impulse_network
from hyperdn_lib.image.conversion import Array, to_finite_float
from hyperdn_lib.image.intensity import IntensityRange, infer_intensity_range
from hyperdn_lib.image.patches import extract_blocks, make_montage, stack_vertically
from hyperdn_lib.image.regions import is_non_constant, is_thin
from hyperdn_lib.image.validity import (
    fill_invalid,
    fill_missing,
    find_constant_pixels,
    find_extreme_values,
    sample_valid_region,
)
from hyperdn_lib.noise.models import restore_noise
from hyperdn_lib.utils.devices import limit_torch_threads, use_full_precision

BLOCK_SIZE, BLOCK_COUNT = 48, 16  # of the sample that stands for a large image
SAMPLE_PIXEL_COUNT = BLOCK_COUNT * BLOCK_SIZE**2
MIN_IMPULSE_CONTRAST = 0.5  # the selector misses impulses in a sample that spans less of 0–1


@dataclass(frozen=True)
class ImageAnalysis:
    """What `analyse_image` finds. `mapped_tv_params` and `sample` are on the 0–1 scale."""

    noise: str
    intensity_range: IntensityRange
    mapped_tv_params: Params
    sample: Array  # a bounded part of the valid region
    nodata: float | None  # the value that marks missing samples


def _select_measured_channels(pixels: Array) -> Array:
    """Return an RGB image as it is. Of any other image, return the non-constant channels as one grey image."""
    channels = [channel for channel in np.moveaxis(pixels, 2, 0) if is_non_constant(channel)]
    if pixels.shape[2] == 1 or len(channels) == pixels.shape[2] == 3:
        return pixels
    return np.vstack(channels or [pixels[..., 0]])[..., None]


def _sample_image(y: Array) -> Array:
    """Return `y` if it is small, and otherwise a part of it with about `BLOCK_COUNT` blocks' pixels."""
    if y.shape[0] * y.shape[1] <= SAMPLE_PIXEL_COUNT or min(y.shape[:2]) < BLOCK_SIZE:
        max_length = SAMPLE_PIXEL_COUNT // min(y.shape[:2])
        return y[:max_length, :max_length]
    return make_montage(extract_blocks(y, BLOCK_COUNT, BLOCK_SIZE))


def _name_impulse_noise(original_statistics: Tensor, repaired_statistics: Tensor) -> str:
    """Name the noise of an image that has impulses. It is a mixture only if the repaired image is still noisy."""
    name = classify_noise(original_statistics, with_impulses=True)
    return restore_noise(name).components[0] if restore_noise(classify_noise(repaired_statistics)).is_absent else name


class ImpulseDecision(NamedTuple):
    """The selector's decision about a sample, after it has been mapped from `intensity_range` to 0–1."""

    intensity_range: IntensityRange
    sample: Array
    statistics: Tensor  # the classifier's input
    params: Params  # the parameters of `mapped-tv` that remove the impulses; empty if there are none
    is_impulse: Array


def _decide_impulses(raw_sample: Array, intensity_range: IntensityRange, noise: str) -> ImpulseDecision:
    """Run the selector. A `noise` other than "auto" decides whether there are impulses."""
    sample = intensity_range.normalise(raw_sample)
    y = collapse_equal_channels(sample)
    statistics = compute_classifier_input(y)
    if noise != "auto" and not restore_noise(noise).has_impulses:
        return ImpulseDecision(intensity_range, sample, statistics, {}, np.zeros(y.shape, bool))
    repaired, probabilities = apply_impulse_network(y)
    features = decisions.compute_impulse_features(statistics, y, repaired, probabilities)
    logits = decisions.load_decision_networks().selector(features)
    is_impulse = probabilities.round() == 1
    index = int(logits.argmax()) if noise == "auto" else 1 + int(logits[1:].argmax())
    if noise == "auto" and not is_impulse.any():
        index = 0  # the selector only chooses how to remove the marked samples
    params = decisions.make_impulse_params(decisions.IMPULSE_OPTIONS[index], statistics)
    return ImpulseDecision(intensity_range, sample, statistics, params, is_impulse)


def _align_decision(raw_sample: Array, decision: ImpulseDecision, noise: str) -> ImpulseDecision:
    """Decide again in the intensity range whose bounds are the levels of the impulses, if there are any."""
    candidate = decision
    if not decision.params and 0 < np.ptp(decision.sample) < MIN_IMPULSE_CONTRAST:
        values = to_finite_float(raw_sample)
        candidate = _decide_impulses(raw_sample, IntensityRange(float(values.min()), float(values.max())), noise)
    if not candidate.params:
        return decision
    aligned_range = align_with_impulses(raw_sample, candidate.is_impulse, candidate.intensity_range)
    return decision if aligned_range == decision.intensity_range else _decide_impulses(raw_sample, aligned_range, noise)


def _run_guard(y: Array, statistics: Tensor, levels: Params, is_noise_given: bool) -> float:
    """Smooth the sample `y`, and return the fraction of that smoothing which the guard undoes."""
    features = decisions.compute_guard_features(statistics, y, MAPPED_TV(y, lam=1.0, **levels), levels, is_noise_given)
    return float(decisions.to_restored_fraction(decisions.load_decision_networks().guard(features)))


def analyse_image(y: Array, noise: str = "auto", allow_offset: bool = True) -> ImageAnalysis:
    """Analyse one grey or RGB image. A `noise` other than "auto" is kept, and decides whether there are impulses."""
    pixels = _select_measured_channels(np.atleast_3d(y))
    nodata, hot_value = find_extreme_values(pixels)
    if nodata is not None:
        pixels = fill_missing(pixels, to_finite_float(pixels) == nodata)
    region = sample_valid_region(pixels, find_constant_pixels(pixels), BLOCK_SIZE)
    without_hot = region if hot_value is None else fill_invalid(region, to_finite_float(region) == hot_value)
    raw_sample = _sample_image(region)

    with limit_torch_threads(1), use_full_precision():
        impulses = _decide_impulses(raw_sample, infer_intensity_range(without_hot, allow_offset=allow_offset), noise)
        if allow_offset:
            impulses = _align_decision(raw_sample, impulses, noise)
        intensity_range, sample = impulses.intensity_range, impulses.sample
        repaired = MAPPED_TV.remove_impulses(collapse_equal_channels(sample), impulses.params)
        statistics = compute_classifier_input(repaired) if impulses.params else impulses.statistics
        if impulses.params or is_thin(sample):
            levels = estimate_noise_levels(repaired)
        else:  # the levels are more precise from many small patches than from the sample's few blocks
            levels = estimate_noise_levels(intensity_range.normalise(stack_vertically(extract_blocks(without_hot))))
        restored_fraction = _run_guard(repaired, statistics, levels, is_noise_given=noise != "auto")
    if noise == "auto" and impulses.params:
        noise = _name_impulse_noise(impulses.statistics, statistics)
    elif noise == "auto":
        noise = "none" if restored_fraction == 1 else classify_noise(statistics)
    params = {"lam": 1.0} | levels | impulses.params | {"restore": restored_fraction}
    return ImageAnalysis(noise, intensity_range, params, sample if y.ndim == 3 else sample[..., 0], nodata)
