"""The search driver of `oracle`, `tune` and `adapt`: it chooses an optimiser for a search space, and runs it."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from hyperdn_lib.denoisers.base import Denoiser
from hyperdn_lib.denoisers.search_space import MAX_SEARCH_CALLS, SearchSpace
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.search.grid import Optimum, Score, evaluate_grid, find_spline_peaks, get_grid_point, refine_grid
from hyperdn_lib.search.optimisers import (
    History,
    ScoreAndGradient,
    get_best_evaluation,
    maximise_trust_region,
    maximise_with_rprop,
    maximise_with_scipy,
    replace_continuous_coordinates,
    search_within_budget,
)

ToDecibels = Callable[[float], float]
Calibration = Callable[[Array], ToDecibels]  # maps the scores of the global search to a conversion of scores to dB


@dataclass(frozen=True)
class SearchResult:
    """The outcome of `maximise`. With a calibration, all scores are in dB."""

    optima: list[Optimum]  # after a grid search, it starts with the optimum of each of `iterate_sections`
    surface: Array = field(default_factory=lambda: np.empty(0))  # the grid's scores, if it was evaluated
    history: History = field(default_factory=dict)  # every evaluation, if the search was limited by the call budget
    to_decibels: ToDecibels = float

    @property
    def best(self) -> Optimum:
        return max(self.optima, key=lambda optimum: optimum.score)


def is_grid_affordable(space: SearchSpace) -> bool:
    """Whether evaluating and refining the grid fits the call budget."""
    is_small = math.prod(map(len, space.axes)) <= MAX_SEARCH_CALLS
    return is_small and (len(space.axes) <= 3 or not space.continuous_mask.any())


def estimate_decibel_scale(scores: Array) -> float:
    """Return the factor that gives `scores` the spread of a typical PSNR surface, which the optimisers assume."""
    return 3 / max(float(scores.max() - np.median(scores)) or float(np.ptp(scores)), 1e-30)


def iterate_sections(space: SearchSpace, surface: Array) -> Iterator[tuple[Array, Array]]:
    """For each combination of discrete values, yield a point with those values and its slice of `surface`."""
    for index in np.ndindex(*np.where(space.continuous_mask, 1, surface.shape)):
        pairs = zip(space.continuous_mask, index, strict=True)
        yield get_grid_point(space.axes, index), surface[tuple(slice(None) if is_free else i for is_free, i in pairs)]


def maximise(
    score: Score,
    space: SearchSpace,
    *,
    method: str = "newton",
    precision: float = 0.003,
    start: Array | None = None,
    ignore_budget: bool = False,
    evaluate_surface: Callable[[], Array] | None = None,
    calibration: Calibration | None = None,
    score_and_gradient: ScoreAndGradient | None = None,
) -> SearchResult:
    """Maximise `score` over `space`.

    Parameters
    ----------
    method
        "newton" and "grid" evaluate the grid, and refine the continuous parameters of each section with a trust region
        or with finer grids. "scipy" skips the grid if all parameters are continuous, and is "newton" otherwise.
        A space that is too large for the call budget is searched by `search_within_budget`, whatever the method.
    precision
        The trust region's stopping tolerance, in dB.
    start
        A point that makes the search local. The grid is then not evaluated.
    ignore_budget
        Whether to apply `method` to a continuous space of any size.
    evaluate_surface
        Returns the grid's scores, if there is a cheaper way than calling `score` at each point.
    calibration
        Converts the score to dB. Without it, the score may have any scale and need not be smooth.
    score_and_gradient
        If given, gradient ascent on this function replaces `method`.
    """
    is_continuous = bool(space.continuous_mask.all())
    is_affordable = is_grid_affordable(space) or (ignore_budget and is_continuous)
    if score_and_gradient:
        return SearchResult([maximise_with_rprop(score_and_gradient, space, start)])
    if method == "scipy" and is_continuous and is_affordable:
        return SearchResult([maximise_with_scipy(score, space, start)])
    if start is not None or not is_affordable:
        history = search_within_budget(score, space, start)
        to_decibels = calibration(np.array(list(history.values()))) if calibration else float
        history = {point: to_decibels(value) for point, value in history.items()}
        return SearchResult([get_best_evaluation(history)], history=history, to_decibels=to_decibels)

    surface = evaluate_surface() if evaluate_surface else evaluate_grid(score, space.axes)
    to_decibels = calibration(surface) if calibration else float
    surface = np.vectorize(to_decibels)(surface)
    precision /= 1 if calibration else estimate_decibel_scale(surface)

    def score_section(point: Array, coordinates: Array) -> float:
        return to_decibels(score(replace_continuous_coordinates(space, point, coordinates)))

    axes, optima = space.continuous_axes, []
    for point, section in iterate_sections(space, surface):
        if not axes:
            optima.append(Optimum(point, float(section)))
            continue
        if method == "grid":
            best = refine_grid(partial(score_section, point), axes, section)
        else:
            peak = find_spline_peaks(section[None], axes)[0]
            best = maximise_trust_region(partial(score_section, point), peak, axes, precision)
        optima.append(Optimum(replace_continuous_coordinates(space, point, best.point), best.score))

    if not calibration and len(axes) == 1:  # thresholds make a score jagged, and a dense search on one axis is cheap
        for point, _ in sorted(optima, key=lambda optimum: -optimum.score)[:2]:
            offsets = (axes[0][1] - axes[0][0]) * np.linspace(-1, 1, 17)
            dense_axes = [np.clip(point[space.continuous_mask] + offsets, axes[0][0], axes[0][-1])]
            line_score = partial(score_section, point)
            best = refine_grid(line_score, dense_axes, evaluate_grid(line_score, dense_axes), level_count=3)
            optima.append(Optimum(replace_continuous_coordinates(space, point, best.point), best.score))
    return SearchResult(optima, surface, to_decibels=to_decibels)


def search_beyond_bounds(
    denoiser: Denoiser, best: Optimum, search_again: Callable[[SearchSpace, Optimum], Optimum | None]
) -> Optimum:
    """Handle an optimum on a bound of the search space.

    A user's range is kept, with a warning. A built-in denoiser's range of strength is expanded up to three times.
    `search_again(space, best)` searches each expanded space, and returns None if it does not improve on `best`.
    """
    space, index = denoiser.space, denoiser.strength_index
    for parameter, direction in zip(space.hyperparameters, space.find_active_bounds(best.point), strict=True):
        if direction and not denoiser.is_built_in:
            bound = f"{'upper' if direction > 0 else 'lower'} bound, {parameter.grid[-1 if direction > 0 else 0]:g}"
            warnings.warn(f"the best {parameter.name} is on its {bound}. Widen its range.", stacklevel=5)
    for _ in range(3):
        if index is None or not (direction := space.find_active_bounds(best.point)[index]):
            break
        space = space.expand_range(index, direction)
        if (improved := search_again(space, best)) is None:
            break
        best = improved
    return best
