"""TV and TGV denoisers: the primal–dual solver behind the `Denoiser` interface."""

from numbers import Integral
from typing import Any

import numpy as np

from hyperdn_lib.denoisers.base import BoundSolver, Denoiser
from hyperdn_lib.denoisers.search_space import Hyperparameter, Params, validate_number
from hyperdn_lib.image.conversion import Array

MAX_JOINT_SIZE = 2**23  # images with this many samples are solved one channel at a time, to save memory


class VariationalDenoiser(Denoiser):
    """Minimises Σ D(u − y) + λ·R(u) for each channel, where D is `data_term` and R is `prior`."""

    has_warm_start = True

    def __init__(self, data_term: str, prior: str, *hyperparameters: Hyperparameter, name: str | None = None) -> None:
        name, terms = name or f"{data_term}-{prior}", (data_term, prior)
        super().__init__(self.__call__, *hyperparameters, name=name, terms=terms, needs_gain=data_term == "nll")

    def make_solver(self, y: Array, **observed: Any) -> Any:
        from hyperdn_lib.denoisers.tv.primal_dual import Solver  # numba is slow to import

        return Solver(y, self.prior.endswith("tgv"), **self.pop_camera_params(observed))

    def bind(self, y: Array, **observed: float) -> BoundSolver:
        solver = self.make_solver(y, **observed)
        return lambda params, tol: solver.solve_warm_start(**params, tol=tol)

    def solve_to_tolerance(self, y: Array, params: Params, tol: float) -> Array:
        return self(y, tol, None, **params)

    def get_intensity_exponents(self) -> dict[str, int]:
        return super().get_intensity_exponents() | {
            "lam": -1 if self.needs_gain else 1,
            "delta": 1,
            "chroma": 1,
            "tol": 1,
        }

    def __call__(self, y: Array, tol: float = 1e-3, iterations: int | None = None, **params: Any) -> Array:
        observed = self.pop_camera_params(params)
        self.validate_params(params)
        validate_number("tol", tol)
        if iterations is not None and (not isinstance(iterations, Integral) or iterations < 1):
            raise ValueError(f"iterations must be a positive integer; got {iterations!r}")
        return self.minimise(
            y, {key: float(value) for key, value in params.items()}, observed, tol=tol, iterations=iterations
        )

    def minimise(self, y: Array, params: Params, observed: Params, **stopping: Any) -> Array:
        """Solve from a cold start with validated parameters. `stopping` holds `tol` and `iterations`."""
        if y.ndim == 2 or y.size < MAX_JOINT_SIZE:
            return self.make_solver(y, **observed).solve(**params, **stopping)
        u = np.empty_like(y)
        for channel in range(y.shape[2]):
            self.make_solver(y[..., channel], **observed).solve(**params, **stopping, out=u[..., channel])
        return u
