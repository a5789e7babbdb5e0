"""The oracle: the parameters that maximise PSNR, or another metric, against the clean image."""

from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from hyperdn_lib.denoisers.base import Denoiser, Params
from hyperdn_lib.denoisers.search_space import SearchSpace
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.metrics import Metric, compute_mse, convert_mse_to_psnr
from hyperdn_lib.image.parallel_frames import map_frames
from hyperdn_lib.search.grid import Optimum, evaluate_grid
from hyperdn_lib.search.maximise import estimate_decibel_scale, maximise, search_beyond_bounds
from hyperdn_lib.search.optimisers import maximise_trust_region

# Solver tolerances during a search are relative to the RMS error that is being measured.
SURFACE_RELATIVE_TOL = 0.5  # on the grid
REFINEMENT_TOL_FACTOR = 25  # near the optimum, the relative tolerance is this factor times `tol`
APPROXIMATE_PRECISION = 0.003  # in dB; a search with a smaller `precision` does not use a solver's approximation


@dataclass(frozen=True)
class OracleResult:
    """The best parameters and their PSNR, with the surface that the search started from."""

    params: dict[str, Any]
    psnr: float
    surface: Array  # the score at each grid point, for each frame of a stack; empty if the grid was not evaluated
    grid: dict[str, Array]  # the axes of `surface`; a key such as "delta/lam" is a ratio of two parameters
    score: float  # the value of `metric`
    metric: str = "psnr"


def search_oracle(
    y: Array,
    x: Array,
    denoiser: Denoiser,
    *,
    method: str = "newton",
    tol: float = 1e-3,
    precision: float = 0.003,
    observed: Params | None = None,
    expand_bounds: bool = False,
    metric_function: Metric | None = None,
) -> OracleResult:
    """Find the oracle of one frame on 0–1. The arguments are those of `hd.oracle`.

    The search stays within the denoiser's ranges unless `expand_bounds` is set. `metric_function=None` means PSNR.
    """
    observed, space = observed or {}, denoiser.space
    if method not in ("newton", "grid"):
        raise ValueError(f"method must be 'newton' or 'grid'; got {method!r}")
    if unknown := set(observed) - ({"gain", "read_noise"} if denoiser.needs_gain else set()):
        raise TypeError(f"the oracle of {denoiser.name} takes no {', '.join(sorted(unknown))}")
    denoiser.validate_pair(y, x)
    is_approximate = (
        denoiser.has_approximation and method == "newton" and not metric_function and precision >= APPROXIMATE_PRECISION
    )
    solver = denoiser.bind(y, **observed, approximate=True) if is_approximate else denoiser.bind(y, **observed)
    last_mse = 1.0 if denoiser.operator else compute_mse(y, x)
    penalties = np.array([0 if metric_function else each.tie_break_penalty for each in space.hyperparameters])
    surface = np.empty(0)

    def compute_score(point: Array, relative_tol: float) -> float:
        nonlocal last_mse
        u = solver(space.decode_point(point), relative_tol * min(max(last_mse, 1e-5) ** 0.5, 0.1))
        last_mse = compute_mse(u, x)
        return metric_function(u, x) if metric_function else float(convert_mse_to_psnr(last_mse))

    def compute_penalised_score(point: Array) -> float:
        return compute_score(point, REFINEMENT_TOL_FACTOR * tol) - float(penalties @ point)

    def compute_errors(candidates: list[Params]) -> list[float]:
        """Return each candidate's MSE, for a denoiser whose solves do not depend on each other."""
        if denoiser.solve_batch:
            return [compute_mse(u, x) for u in denoiser.solve_batch(y, candidates)]

        def compute_error(clean: Array, params: Params) -> float:
            return compute_mse(solver(params, tol), clean)

        return list(map_frames(compute_error, [x] * len(candidates), candidates, use_threads=True))

    def evaluate_penalised_surface() -> Array:
        """Evaluate PSNR on the grid: in one batch, in threads, or in sequence with a loose tolerance."""
        nonlocal last_mse, surface
        if denoiser.solve_batch or (denoiser.is_thread_safe and not denoiser.has_warm_start):
            candidates = [space.decode_point(np.array(point)) for point in product(*space.axes)]
            surface = convert_mse_to_psnr(compute_errors(candidates)).reshape(*map(len, space.axes))
        else:
            relative_tol = REFINEMENT_TOL_FACTOR * tol if method == "grid" else SURFACE_RELATIVE_TOL
            surface = evaluate_grid(partial(compute_score, relative_tol=relative_tol), space.axes)
        if method == "newton":  # the next solve is near the peak
            last_mse = 10 ** (-surface.max() / 10)
        return surface - np.stack(np.meshgrid(*space.axes, indexing="ij"), axis=-1) @ penalties

    def search_again(expanded_space: SearchSpace, previous: Optimum) -> Optimum | None:
        optimum = maximise_trust_region(compute_penalised_score, previous.point, expanded_space.axes, precision)
        return optimum if optimum.score > previous.score + precision else None

    if is_smooth := space.continuous_mask.all() and not metric_function:
        result = maximise(
            compute_penalised_score,
            space,
            method=method,
            precision=precision,
            ignore_budget=denoiser.is_built_in or not expand_bounds,
            evaluate_surface=evaluate_penalised_surface,
            calibration=lambda scores: float,  # PSNR is in dB already
        )
    else:
        result = maximise(compute_penalised_score, space, precision=precision)
        surface = result.surface
        precision /= estimate_decibel_scale(surface) if surface.size else 1
    best = result.best
    if result.history or not is_smooth:  # a warm-started solver's score depends on the order of the evaluations
        best = Optimum(best.point, compute_penalised_score(best.point))
    if expand_bounds:
        best = search_beyond_bounds(denoiser, best, search_again)

    params = space.decode_point(best.point) | observed
    psnr = score = best.score + float(penalties @ best.point)
    if denoiser.has_warm_start or is_approximate or metric_function:  # report the result that `hd.solve` gives
        u = denoiser.solve_to_tolerance(y, params, tol)
        psnr = float(convert_mse_to_psnr(compute_mse(u, x)))
        score = metric_function(u, x) if metric_function else psnr
    grid = {
        f"{each.name}/{each.relative_to}" if each.relative_to else each.name: np.array(each.choices or each.grid)
        for each in space.hyperparameters
    }
    return OracleResult(params, psnr, surface, grid, score)
