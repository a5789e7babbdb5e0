"""Scores on a grid of search coordinates: evaluation, spline interpolation and hierarchical refinement."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.interpolate import CubicSpline

from hyperdn_lib.image.conversion import Array

Score = Callable[[Array], float]  # maps a point in search coordinates to a value; higher is better


class Optimum(NamedTuple):
    point: Array
    score: float


def iterate_serpentine(shape: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Yield every index of a grid. Consecutive indices are adjacent, which lets a solver warm-start."""
    if not shape:
        yield ()
        return
    inner_indices = list(iterate_serpentine(shape[1:]))
    for i in range(shape[0]):
        yield from ((i, *inner) for inner in (inner_indices[::-1] if i % 2 else inner_indices))


def get_grid_point(axes: Sequence[Array], index: Sequence[int]) -> Array:
    return np.array([axis[i] for axis, i in zip(axes, index, strict=True)])


def evaluate_grid(score: Score, axes: Sequence[Array]) -> Array:
    """Return the score at every point of the grid that `axes` span."""
    values = np.empty([len(axis) for axis in axes])
    for index in iterate_serpentine(values.shape):
        values[index] = score(get_grid_point(axes, index))
    return values


def refine_grid(score: Score, axes: Sequence[Array], values: Array, level_count: int = 4) -> Optimum:
    """The paper's hierarchical grid search: repeatedly evaluate a finer grid on the cells around the best point."""
    best = Optimum(np.empty(0), -np.inf)
    for level in range(level_count + 1):
        index = [int(i) for i in np.unravel_index(values.argmax(), values.shape)]
        if values.max() > best.score:
            best = Optimum(get_grid_point(axes, index), float(values.max()))
        if level < level_count:
            axes = [
                np.linspace(axis[max(i - 1, 0)], axis[min(i + 1, len(axis) - 1)], 5)
                for axis, i in zip(axes, index, strict=True)
            ]
            values = evaluate_grid(score, axes)
    return best


def make_spline_basis(axis: Array) -> CubicSpline:
    """Return a function from a coordinate to the weights of the grid values in their natural cubic spline."""
    return CubicSpline(axis, np.eye(len(axis)), bc_type="natural")


def compute_axis_profiles(surfaces: Array, axis: int) -> Array:
    """Return each surface's values along `axis`, maximised over its other axes."""
    return surfaces.max(axis=tuple(j for j in range(1, surfaces.ndim) if j != axis + 1))


def find_spline_peaks(surfaces: Array, axes: Sequence[Array]) -> Array:
    """Return the maximiser of each surface's spline within one cell of its best grid point, to a tenth of a cell."""
    fine_axes = [np.interp(np.arange(10 * len(axis) - 9) / 10, np.arange(len(axis)), axis) for axis in axes]
    bases = [make_spline_basis(axis)(fine_axis) for axis, fine_axis in zip(axes, fine_axes, strict=True)]
    peaks = []
    for values in surfaces:
        windows = [slice(max(10 * i - 10, 0), 10 * i + 11) for i in np.unravel_index(values.argmax(), values.shape)]
        for basis, window in zip(bases, windows, strict=True):
            values = np.tensordot(values, basis[window], axes=(0, 1))
        index = np.unravel_index(values.argmax(), values.shape)
        peaks.append([axis[window][i] for axis, window, i in zip(fine_axes, windows, index, strict=True)])
    return np.array(peaks)
