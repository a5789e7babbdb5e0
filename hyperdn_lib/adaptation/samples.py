"""An adapter's training samples: synthesising noisy images, and labelling an image with or without ground truth."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from skimage.transform import resize

from hyperdn_lib.adaptation.regression import LocalOptimum, fit_diagonal_hessian, fit_spline_hessian
from hyperdn_lib.blind.denoising import estimate_clean_if_correlated
from hyperdn_lib.data.datasets import sample_crops
from hyperdn_lib.denoisers.base import Denoiser
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.metrics import Metric, compute_mse, convert_mse_to_psnr
from hyperdn_lib.image.regions import extract_noisy_region
from hyperdn_lib.noise.base import Noise
from hyperdn_lib.noise.estimation import estimate_sigma_precisely
from hyperdn_lib.noise.models import GAUSSIAN
from hyperdn_lib.search.grid import Score
from hyperdn_lib.search.maximise import Calibration, ToDecibels, estimate_decibel_scale, iterate_sections, maximise
from hyperdn_lib.search.tuning import SOLVER_TOL, make_objective
from hyperdn_lib.utils.rng import make_rng

SYNTHETIC_SIGMA_RANGE = 4 / 255, 60 / 255
SYNTHETIC_CROP_SIZE = 64
MAX_BUNDLED_CROP_SIZE = 256
LABEL_PRECISION_DB = 0.02


@dataclass(frozen=True)
class ImageLabel:
    """What a search found on one image, for each combination of the integer and categorical parameters."""

    optima: list[LocalOptimum]
    regrets: Array  # each optimum's gap to the best one, in dB
    compute_gap: Score  # a point's gap to the best optimum, in the metric's units
    is_flat: bool  # no parameter changes the score

    @property
    def best(self) -> LocalOptimum:
        return self.optima[int(self.regrets.argmin())]


def _estimate_sigma(y: Array, denoiser: Denoiser) -> float:
    if denoiser.operator:
        return max(denoiser.operator.estimate_sigma(y, denoiser.find_image_shape(y)), 1e-4)
    return estimate_sigma_precisely(y)


def select_sigma_range(pairs: Sequence[tuple[Array, Array | None]], denoiser: Denoiser) -> tuple[float, float]:
    """Return the range of Gaussian noise levels for synthetic samples.

    An operator changes which levels are realistic, so the range then extends the levels of `pairs` by a factor of two.
    """
    if not denoiser.operator:
        return SYNTHETIC_SIGMA_RANGE
    sigmas = [_estimate_sigma(y, denoiser) if x is None else float(np.std(y - denoiser.operator(x))) for y, x in pairs]
    return max(min(sigmas) / 2, 1e-4), max(2 * max(sigmas), 4e-4)


def generate_synthetic_samples(
    pairs: Sequence[tuple[Array, Array | None]], denoiser: Denoiser, noise: Noise, count: int, use_whole_images: bool
) -> Iterator[tuple[int | None, Array, Array]]:
    """Yield (index in `pairs` or None, noisy measurements, clean image), with `noise` at many levels.

    Every fourth sample is a crop of a clean image in `pairs`, and the others are crops of bundled photographs. With
    `use_whole_images`, each sample is an uncropped clean image. An operator is often defined for one size only, so
    its bundled crops are then kept, and resized to that size.
    """
    available = [(index, x) for index, (_, x) in enumerate(pairs) if x is not None]
    image_shape, (low, high) = denoiser.find_image_shape(pairs[0][0]), select_sigma_range(pairs, denoiser)
    crop_size = max(image_shape[:2]) if use_whole_images else SYNTHETIC_CROP_SIZE
    bundled_crops = sample_crops("bundled-train", min(crop_size, MAX_BUNDLED_CROP_SIZE), count, (0.3, 1))
    for i in range(count):
        image_index: int | None = None
        if use_whole_images and not denoiser.operator:
            if not available:
                return
            image_index, x = available[i % len(available)]
        elif available and i % 4 == 0:
            image_index, x = available[i // 4 % len(available)]
            x = x if use_whole_images else _select_textured_crop(x, make_rng("made up", i))
        else:
            x = bundled_crops[i].load_pixels()
            x = resize(x, (crop_size, crop_size))[: image_shape[0], : image_shape[1]] if use_whole_images else x
            x = x.mean(axis=2) if len(image_shape) == 2 else x[..., np.arange(image_shape[2]) % 3]
        sigma = low * (high / low) ** (i * 0.6180339887 % 1)  # the golden-ratio sequence is even for any count
        levels = {"sigma": sigma} if noise.is_white_gaussian else {}  # a user's noise draws from its own ranges
        yield image_index, noise.add_to_frame(denoiser.measure(x), f"made up {i}", fixed_levels=levels).image, x


def _select_textured_crop(x: Array, rng: np.random.Generator) -> Array:
    """Draw eight crops, and prefer the first one that contains no constant region."""
    size = SYNTHETIC_CROP_SIZE
    corners = rng.integers(0, np.maximum(np.subtract(x.shape[:2], size), 0) + 1, (8, 2))
    crops = [x[top : top + size, left : left + size] for top, left in corners]
    return next((crop for crop in crops if extract_noisy_region(crop) is crop and np.ptp(crop)), crops[0])


def _calibrate_risk(lowest_mse: float, scores: Array) -> ToDecibels:
    """Convert negative risks to PSNR, assuming that the best of `scores` has the error `lowest_mse`."""
    return lambda score: float(convert_mse_to_psnr(max(scores.max() - score + lowest_mse, lowest_mse / 10)))


def _calibrate_metric(scores: Array) -> ToDecibels:
    return lambda score: score * estimate_decibel_scale(scores)


def _make_score(
    y: Array, x: Array | None, denoiser: Denoiser, noise: Noise, metric_function: Metric | None
) -> tuple[Score, Calibration]:
    """Score by the metric if the clean image `x` is known or can be estimated, and by SURE or R2R otherwise."""
    if x is None and not denoiser.operator and (noise.is_white_gaussian or noise.is_correlated):
        x, noise = estimate_clean_if_correlated(y), GAUSSIAN
    if x is None:
        sigma = _estimate_sigma(y, denoiser)
        objective = make_objective(y, denoiser, "sure" if noise.is_white_gaussian else "r2r", noise, sigma)
        return lambda point: -objective(point), partial(_calibrate_risk, 0.2 * sigma**2)  # a typical lowest error
    solver = denoiser.bind(y)

    def compute_score(point: Array) -> float:
        u = solver(denoiser.space.decode_point(point), SOLVER_TOL)
        return metric_function(u, x) if metric_function else float(convert_mse_to_psnr(compute_mse(u, x)))

    return compute_score, _calibrate_metric if metric_function else lambda scores: float


def label_image(
    y: Array, x: Array | None, denoiser: Denoiser, noise: Noise, metric_function: Metric | None, weight: float = 1
) -> ImageLabel:
    """Search for the best parameters of one image. `weight` scales the curvatures, and so the label's influence."""
    space, (score, calibration) = denoiser.space, _make_score(y, x, denoiser, noise, metric_function)
    result = maximise(score, space, precision=LABEL_PRECISION_DB, calibration=calibration)
    if result.history:
        optima = [LocalOptimum(y, result.best.point, weight * fit_diagonal_hessian(result.history, space))]
    else:
        optima, mask = [], space.continuous_mask
        for (point, _), (_, section) in zip(result.optima, iterate_sections(space, result.surface), strict=True):
            curvature = np.eye(len(point))
            if mask.any():
                curvature[np.ix_(mask, mask)] = fit_spline_hessian(section, space.continuous_axes, point[mask])
            optima.append(LocalOptimum(y, point, weight * curvature))
    decibels_per_unit = result.to_decibels(1) if metric_function else 1
    return ImageLabel(
        optima,
        regrets=result.best.score - np.array([optimum.score for optimum in result.optima]),
        compute_gap=lambda point: max(result.best.score - result.to_decibels(score(point)), 0) / decibels_per_unit,
        is_flat=bool(np.ptp(list(result.history.values()) or result.surface) < LABEL_PRECISION_DB),
    )


def find_range_problems(labels: Sequence[ImageLabel], denoiser: Denoiser) -> dict[str, bool]:
    """Report parameters that have no effect within their ranges, and optima that lie on a bound.

    Each message maps to whether better parameters may lie outside the range. For a built-in denoiser that holds only
    for the strength: its other ranges are part of its definition.
    """
    parameters, problems = denoiser.space.hyperparameters, {}
    if all(label.is_flat for label in labels):
        ranges = ", ".join(
            f"{each.name} in {each.grid[0]:g}–{each.grid[-1]:g}" for each in parameters if not each.choices
        )
        return {f"{denoiser.name} gives the same result over its whole range ({ranges}). Widen it.": True}
    points = np.array([label.best.point for label in labels])
    for j, (parameter, axis) in enumerate(zip(parameters, denoiser.space.axes, strict=True)):
        for index, side in () if parameter.choices else ((0, "lower"), (-1, "upper")):
            if hit_count := int((np.abs(points[:, j] - axis[index]) < 0.005 * np.ptp(axis)).sum()):
                bound = f"{side} bound, {parameter.grid[index]:g}, for {hit_count} of {len(labels)} images"
                message = f"the best {parameter.name} is on its {bound}. Widen its range."
                problems[message] = denoiser.strength_index in (None, j)
    return problems
