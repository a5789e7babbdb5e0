"""Denoisers for photographs: TV and TGV in a luminance–chrominance basis, with optional impulse removal."""

from typing import Any

import numpy as np

from hyperdn_lib.denoisers.base import BoundSolver
from hyperdn_lib.denoisers.search_space import Hyperparameter, Params
from hyperdn_lib.denoisers.tv.variational import VariationalDenoiser
from hyperdn_lib.image.conversion import OPPONENT, Array
from hyperdn_lib.image.filters import get_neighbours, is_saturated, measure_neighbour_excess
from hyperdn_lib.image.regions import is_non_constant


def has_colour_channels(y: Array) -> bool:
    """Return whether the first three channels of an H×W×C image are treated as RGB."""
    return y.shape[2] in (3, 4) and all(is_non_constant(y[..., channel]) for channel in range(3))


def make_colour_basis(y: Array) -> Array:
    """Return an orthonormal C×C matrix whose rows are the opponent basis for RGB, and the identity otherwise."""
    basis = np.eye(y.shape[2], dtype=np.float32)
    if has_colour_channels(y):
        basis[:3, :3] = OPPONENT
    return basis


def _select_plane_params(params: Params, basis_vector: Array) -> Params:
    """Use `chroma` as the weight of a chrominance plane, whose basis vector has a negative entry, and else `lam`."""
    plane_params = {key: value for key, value in params.items() if key != "chroma"}
    return plane_params | {"lam": params["chroma"]} if basis_vector.min() < 0 else plane_params


class ColourDenoiser(VariationalDenoiser):
    """L2-TV or L2-TGV in the opponent basis, with the weight `lam` for luminance and `chroma` for chrominance."""

    has_chroma_weight = True

    def __init__(self, prior: str, *hyperparameters: Hyperparameter, name: str) -> None:
        super().__init__("l2", f"colour-{prior}", *hyperparameters, name=name)

    def bind(self, y: Array, **observed: float) -> BoundSolver:
        pixels = np.atleast_3d(y)
        basis = make_colour_basis(pixels)
        solvers = [self.make_solver(np.einsum("hwc,c->hw", pixels, basis_vector)) for basis_vector in basis]
        cached: dict[int, tuple[Params, float, Array]] = {}  # each plane's latest parameters, tolerance and solution

        def solve_planes(params: Params, tol: float) -> Array:
            for index, solver in enumerate(solvers):
                plane_params = _select_plane_params(params, basis[index])
                if index not in cached or cached[index][0] != plane_params or cached[index][1] > 2 * tol:
                    cached[index] = plane_params, tol, solver.solve_warm_start(**plane_params, tol=tol)
            return (np.stack([plane for *_, plane in cached.values()], axis=-1) @ basis).reshape(y.shape)

        return solve_planes

    def preprocess(self, image: Array, params: Params) -> None:
        """Modify an H×W×C image in place before it is smoothed. Subclasses remove impulses here."""

    def minimise(self, y: Array, params: Params, observed: Params, **stopping: Any) -> Array:
        u = np.atleast_3d(y).copy()
        self.preprocess(u, params)
        # The basis is orthonormal, so each plane can be updated in place, which needs memory for only one plane.
        for basis_vector in make_colour_basis(np.atleast_3d(y)):
            change = self.make_solver(np.einsum("hwc,c->hw", u, basis_vector)).solve(
                **_select_plane_params(params, basis_vector), **stopping
            )
            change -= np.einsum("hwc,c->hw", u, basis_vector)
            for channel, coefficient in enumerate(basis_vector):
                u[..., channel] += coefficient * change
            del change
        return u.reshape(y.shape)


class DespeckleDenoiser(ColourDenoiser):
    """Replaces impulses with a Huber-TV estimate, then smooths (the two-phase method of Chan, Ho and Nikolova 2005).

    An impulse is a sample within `EXTREME_MARGIN`·λ of 0 or 1 that differs from the estimate by more than
    `OUTLIER_THRESHOLD`·λ. Other samples at exactly 0 or 1 were clipped, and are moved outward by `CLIPPING_OFFSET`·λ.
    """

    EXTREME_MARGIN, OUTLIER_THRESHOLD, CLIPPING_OFFSET = 4.0, 2.3, 0.7

    def __init__(self, prior: str, *hyperparameters: Hyperparameter, name: str) -> None:
        super().__init__(prior, *hyperparameters, name=name)
        self.data_term, self.removes_impulses = "huber", True

    def estimate_clean_plane(self, plane: Array) -> Array:
        return self.make_solver(plane).solve_warm_start(lam=0.0155, delta=0.02, tol=0.005)

    def replace_impulses(self, plane: Array, estimate: Array, lam: float) -> Array:
        is_extreme = (plane < self.EXTREME_MARGIN * lam) | (plane > 1 - self.EXTREME_MARGIN * lam)
        unclipped = plane + np.float32(self.CLIPPING_OFFSET * lam) * ((plane == 1).astype(np.float32) - (plane == 0))
        return np.where(is_extreme & (np.abs(plane - estimate) > self.OUTLIER_THRESHOLD * lam), estimate, unclipped)

    def bind(self, y: Array, **observed: float) -> BoundSolver:
        planes = np.moveaxis(np.atleast_3d(y), 2, 0)
        estimates = [self.estimate_clean_plane(plane) for plane in planes]
        cached: dict[float, BoundSolver] = {}  # the solver for the latest λ, on which the impulse mask depends

        def solve_repaired(params: Params, tol: float) -> Array:
            if (lam := params["lam"]) not in cached:
                cached.clear()
                repaired = [self.replace_impulses(*pair, lam) for pair in zip(planes, estimates, strict=True)]
                cached[lam] = ColourDenoiser.bind(self, np.dstack(repaired))
            return cached[lam](params, tol).reshape(y.shape)

        return solve_repaired

    def preprocess(self, image: Array, params: Params) -> None:
        for plane in np.moveaxis(image, 2, 0):
            plane[:] = self.replace_impulses(plane, self.estimate_clean_plane(plane), params["lam"])


class DespikeDenoiser(DespeckleDenoiser):
    """For sparse impulses and line art: replaces only samples that lie outside the range of their eight neighbours."""

    def estimate_clean_plane(self, plane: Array) -> Array:
        neighbours = get_neighbours(np.pad(plane, 1, mode="reflect"))
        return (neighbours[1] + neighbours[3] + neighbours[4] + neighbours[6]) / 4  # the four nearest

    def replace_impulses(self, plane: Array, estimate: Array, lam: float) -> Array:
        excess, spread = measure_neighbour_excess(plane, get_neighbours(np.pad(plane, 1, mode="reflect")))
        return np.where(
            excess > 2 * lam + np.where(is_saturated(plane), 0.04, np.maximum(spread, 0.1)), estimate, plane
        )
