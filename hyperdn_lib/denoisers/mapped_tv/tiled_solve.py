"""Runs the two networks and the solver on an image of any size, one tile at a time."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from hyperdn_lib.denoisers.mapped_tv import solver
from hyperdn_lib.denoisers.mapped_tv.impulses import apply_impulse_network, load_impulse_network
from hyperdn_lib.denoisers.mapped_tv.network import load_map_network
from hyperdn_lib.denoisers.mapped_tv.unet import SIZE_MULTIPLE, pad_to_multiple
from hyperdn_lib.image.conversion import OPPONENT, Array
from hyperdn_lib.image.tiling import Span, iterate_tiles
from hyperdn_lib.utils.devices import limit_torch_threads, use_full_precision
from hyperdn_lib.utils.jit import map_in_threads
from hyperdn_lib.utils.memo import memoise_in_block

TILE_SIZE, TILE_MARGIN = 384, 24  # larger tiles do not fit the CPU cache


def _process_tiles(process_tile: Callable[[Span], None], shape: tuple[int, ...]) -> None:
    with limit_torch_threads(1):  # one thread per tile is faster than several threads within a tile
        map_in_threads(
            process_tile, list(iterate_tiles(shape[:2], TILE_SIZE, TILE_MARGIN, SIZE_MULTIPLE, balanced=True))
        )


def remove_impulses_tiled(y: Array) -> Array:
    """Return an H×W×1 or H×W×3 image with the samples replaced that the impulse network marks."""
    repaired = np.empty_like(y)

    @use_full_precision()
    def repair_tile(tile: Span) -> None:
        repaired[tile.target] = apply_impulse_network(y[tile.source])[0][tile.inner]

    load_impulse_network()  # before the threads start, so that it loads once
    _process_tiles(repair_tile, y.shape)
    return repaired


def build_problems(planes: Array, strength: float, levels: list[float]) -> Iterator[tuple[Array, Array, Array]]:
    """For each of C×H×W `planes`, yield the solver's data, quadratic weights and Huber thresholds.

    All three have the layout of `solver.split_columns`, with H and W padded to multiples of `SIZE_MULTIPLE`.
    """
    (_, height, width), network, padded = planes.shape, load_map_network(), pad_to_multiple(planes)
    features, thresholds = network(torch.from_numpy(padded)[None], torch.tensor([levels], dtype=torch.float32))
    for index, plane in enumerate(padded):  # one plane's weights fit the CPU cache better than three
        weights = network.predict_quadratic_weights(features, slice(index, index + 1), strength).numpy()
        solver.zero_outside_terms(weights, height, width)
        yield solver.split_columns(plane[:, None]), weights, thresholds.numpy()


def solve_problem(y: Array, weights: Array, thresholds: Array, tol: float) -> Array:
    """Return the H×W minimiser of one problem from `build_problems`."""
    flat_y, flat_weights, flat_thresholds = map(solver.pad_and_flatten, (y, weights, thresholds))
    u = solver.minimise_objective(flat_y, flat_weights, flat_thresholds, solver.get_block_size(y), tol)
    return solver.merge_columns(solver.view_unpadded(u, y.shape))[:, 0]


@memoise_in_block
@use_full_precision()
def solve_tile(y: Array, strength: float, levels: tuple[float, ...], tol: float) -> tuple[Array, Array]:
    """Return the denoised H×W×1 or H×W×3 tile `y`, and its H×W luminance weights."""
    basis = np.eye(1, dtype=np.float32) if y.shape[2] == 1 else OPPONENT
    # Unlike matmul, einsum does not call BLAS, whose idle threads would spin and compete with the tiles' threads.
    planes, unpadded = np.einsum("ic,hwc->ihw", basis, y), np.s_[: y.shape[0], : y.shape[1]]
    # A strip of a few rows is solved with reflected copies of them, as in the network's training examples.
    padding = [(0, 0), *((0, 2 * SIZE_MULTIPLE - side if side < SIZE_MULTIPLE else 0) for side in y.shape[:2])]
    solutions, padded = [], np.pad(planes, padding, mode="reflect")
    for index, (plane, weights, thresholds) in enumerate(build_problems(padded, strength, list(levels))):
        if index == 0:  # halved to compare with plain TV, which has two terms per pixel
            weight_map = solver.merge_columns(weights.sum(axis=0) * thresholds / 2)[:, 0][unpadded]
        unpadded_fraction = padded[0].size / plane.size  # padding has zero error, and would dilute the RMS
        u = solve_problem(plane, weights, thresholds, tol * unpadded_fraction**0.5)[unpadded]
        # The minimiser has the mean of the data. Restoring it removes the error that the sweeps reduce most slowly.
        solutions.append(u + (planes[index] - u).mean())
    return np.einsum("ihw,ic->hwc", solutions, basis), weight_map


def solve_tiled(
    y: Array, strength: float, levels: list[float], tol: float, out: Array, weight_map: Array | None
) -> None:
    """Denoise an H×W×1 or H×W×3 image into `out`. If `weight_map` is given, add the luminance weights to it."""
    tol = max(tol * min(max(levels) / 0.05, 1), 2e-6 * strength)  # weaker noise needs a tighter tolerance

    def store_tile(tile: Span) -> None:
        u, weights = solve_tile(y[tile.source], strength, tuple(levels), tol)
        out[tile.target] = u[tile.inner]
        if weight_map is not None:
            weight_map[tile.target] += weights[tile.inner]

    load_map_network()
    _process_tiles(store_tile, y.shape)
