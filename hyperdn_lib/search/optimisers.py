"""The optimisers that `maximise` chooses from. Each maximises a score over a box of search coordinates."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from scipy.optimize import differential_evolution, minimize, minimize_scalar

from hyperdn_lib.denoisers.search_space import MAX_SEARCH_CALLS, SearchSpace
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.search.grid import Optimum, Score

History = dict[tuple[float, ...], float]  # the score of each evaluated point
ScoreAndGradient = Callable[[Array], tuple[float, Array]]


class _BudgetExhaustedError(Exception):
    """Stops a SciPy optimiser when the call budget is used up."""


def get_best_evaluation(history: History) -> Optimum:
    point = max(history, key=history.__getitem__)
    return Optimum(np.array(point), history[point])


def replace_continuous_coordinates(space: SearchSpace, point: Array, coordinates: Array) -> Array:
    point = point.copy()
    point[space.continuous_mask] = coordinates
    return point


def make_quadratic_features(points: Array) -> Array:
    """Return the linear and quadratic monomials of each point."""
    j, k = np.triu_indices(points.shape[1])
    return np.hstack([points, points[:, j] * points[:, k]])


def _make_probe_steps(lower: Array, upper: Array) -> list[Array]:
    """Return two steps along each axis, both inward at a bound, and then one for each pair of axes."""
    steps = [
        direction * length
        for direction, low, high in zip(np.eye(len(lower)), lower, upper, strict=True)
        for length in ((1, 2) if low > -0.3 else (-1, -2) if high < 0.3 else (max(low, -1), min(high, 1)))
    ]
    return steps + [steps[2 * j] + steps[2 * k] for j, k in itertools.combinations(range(len(lower)), 2)]


def maximise_trust_region(score: Score, start: Array, axes: Sequence[Array], precision: float) -> Optimum:
    """Take trust-region Newton steps from `start`, until a fitted quadratic predicts the score within `precision`."""
    lower, upper = (np.array([axis[end] for axis in axes]) for end in (0, -1))
    cell_widths = [
        np.diff(axis)[np.clip(np.searchsorted(axis, coordinate) - 1, 0, len(axis) - 2)]
        for axis, coordinate in zip(axes, start, strict=True)
    ]
    radius, free_axes = np.array(cell_widths) / 5, list(range(len(axes)))
    history: History = {}

    def evaluate_point(point: Array) -> float:
        key = tuple(np.clip(point, lower, upper).round(9))
        if key not in history:
            history[key] = score(np.clip(point, lower, upper))
        return history[key]

    centre = np.clip(start, lower, upper)
    for _ in range(12):
        # Steps and their bounds are in units of `radius`, along the free axes.
        step_basis, centre_score = np.diag(radius)[free_axes], evaluate_point(centre)
        step_lower, step_upper = ((lower - centre) / radius)[free_axes], ((upper - centre) / radius)[free_axes]
        probes = _make_probe_steps(step_lower, step_upper)
        gains = np.array([evaluate_point(centre + probe @ step_basis) - centre_score for probe in probes])
        coefficients = np.linalg.lstsq(make_quadratic_features(np.array(probes)), gains, rcond=None)[0]

        step_axes = [
            np.linspace(max(low, -2), min(high, 2), 41 if len(free_axes) < 3 else 13)
            for low, high in zip(step_lower, step_upper, strict=True)
        ]
        candidates = np.stack(np.meshgrid(*step_axes), axis=-1).reshape(-1, len(free_axes))
        predicted_gains = make_quadratic_features(candidates) @ coefficients
        step = candidates[predicted_gains.argmax()]
        gain = evaluate_point(centre + step @ step_basis) - centre_score
        centre = get_best_evaluation(history).point
        if np.abs(step).max() == 2 and gain > precision:  # a successful step to the edge of the trust region
            radius = np.minimum(1.5 * radius, (upper - lower) / 4)
            continue

        # Freeze an axis if the score is flat along it, or decreases steadily away from an active bound.
        axis_gains = gains[: 2 * len(free_axes)].reshape(-1, 2)
        is_on_bound = np.isclose(centre, lower) | np.isclose(centre, upper)
        free_axes = [
            j
            for j, (near, far) in zip(free_axes, axis_gains, strict=True)
            if max(abs(near), abs(far)) > precision and not (is_on_bound[j] and 0 > near > far > 3 * near)
        ]
        if not free_axes or (abs(gain - predicted_gains.max()) < precision and -gains.min() < 30 * precision):
            break
        radius /= 2.5
    return Optimum(centre, evaluate_point(centre))


def maximise_with_scipy(score: Score, space: SearchSpace, start: Array | None) -> Optimum:
    """Use Brent's method over the whole range of a single parameter, and COBYQA otherwise. `start` makes it local."""
    lower, width = space.lower, space.upper - space.lower

    def compute_loss(fractions: Array) -> float:
        return -score(lower + fractions * width)

    if start is None and len(lower) == 1:
        result = minimize_scalar(compute_loss, bounds=(0, 1), options={"xatol": 0.004})
    else:
        initial = np.full(len(lower), 0.5) if start is None else (start - lower) / width
        radii = (0.2, 0.004) if start is None else (0.04, 0.04)
        options = {"initial_tr_radius": radii[0], "final_tr_radius": radii[1]}
        result = minimize(compute_loss, initial, method="COBYQA", bounds=[(0, 1)] * len(lower), options=options)
    return Optimum(lower + result.x * width, -result.fun)


def maximise_with_rprop(score_and_gradient: ScoreAndGradient, space: SearchSpace, start: Array | None) -> Optimum:
    """Gradient ascent with a step size for each parameter, which grows until the gradient changes sign (Rprop)."""
    point, width = (space.lower + space.upper) / 2 if start is None else start, space.upper - space.lower
    step_sizes, previous_signs = np.full(len(point), 0.1 if start is None else 0.03), np.zeros(len(point))
    history: History = {}
    for _ in range(40):
        history[tuple(point)], gradient = score_and_gradient(point)
        signs = np.sign(gradient)
        factors = np.select([signs * previous_signs < 0, signs * previous_signs > 0], [0.4, 1.2], 1)
        step_sizes = np.minimum(step_sizes * factors, 0.2)
        next_point = np.clip(point + signs * step_sizes * width, space.lower, space.upper)
        if (np.abs(next_point - point) < 0.002 * width).all():
            break
        point, previous_signs = next_point, signs
    return get_best_evaluation(history)


def search_within_budget(score: Score, space: SearchSpace, start: Array | None = None) -> History:
    """Search any space in at most `MAX_SEARCH_CALLS` calls, and return every evaluation.

    Differential evolution finds a region, unless `start` is given. COBYQA on the continuous parameters then alternates
    with a coordinate search on the integer and categorical ones.
    """
    history: History = {}
    lower, width, is_continuous = space.lower, space.upper - space.lower, space.continuous_mask

    def compute_loss(point: Array) -> float:
        key = tuple(np.where(is_continuous, point, np.rint(point)).clip(lower, space.upper).tolist())
        if key not in history:
            if len(history) >= MAX_SEARCH_CALLS - 2:  # two calls are reserved for the caller
                raise _BudgetExhaustedError
            history[key] = score(np.array(key))
        return -history[key]

    def compute_continuous_loss(point: Array, fractions: Array) -> float:
        coordinates = lower[is_continuous] + fractions * width[is_continuous]
        return compute_loss(replace_continuous_coordinates(space, point, coordinates))

    with suppress(_BudgetExhaustedError):
        if start is None:
            latin_hypercube = np.random.default_rng(0).random((20, len(lower))).argsort(axis=0) / 20 + 0.025
            differential_evolution(
                compute_loss,
                list(zip(lower, space.upper, strict=True)),
                maxiter=5,
                tol=0,
                seed=0,
                polish=False,
                init=lower + width * latin_hypercube,
                integrality=~is_continuous,
            )
        else:
            compute_loss(start)
        for radius in (0.15, 0.1, 0.05, 0.05):
            point, previous_score = get_best_evaluation(history)
            if is_continuous.any():
                minimize(
                    partial(compute_continuous_loss, point),
                    ((point - lower) / width)[is_continuous],
                    method="COBYQA",
                    bounds=[(0, 1)] * is_continuous.sum(),
                    options={"initial_tr_radius": radius, "final_tr_radius": 0.004, "maxfev": 20 * is_continuous.sum()},
                )
            for i in np.flatnonzero(~is_continuous):
                point, steps = get_best_evaluation(history).point, 2 ** np.arange(math.log2(width[i] + 1))
                for value in space.axes[i] if space.hyperparameters[i].choices else point[i] + np.r_[steps, -steps]:
                    compute_loss(np.where(np.arange(len(lower)) == i, value, point))
            if get_best_evaluation(history).score <= previous_score:
                break
    return history
