"""The paper's TGV solvers: exactly 120 primal–dual iterations without over-relaxation, then clipping to 0–1.

The primal step size is 1/√12 = 0.289, and the dual step size is the largest that is then stable, 0.305.
An iteration with relaxation α is about equivalent to α unrelaxed ones, so 65 iterations approximate the paper's 120.
"""

import math

import numpy as np

from hyperdn_lib.denoisers.tv.primal_dual import Model, Solver
from hyperdn_lib.image.conversion import Array

ITERATION_COUNT, PRIMAL_STEP_SIZE = 120, 12**-0.5
# (iterations, relaxation) of each phase. The paper's iteration starts with the dual update. `Solver` starts with the
# primal update, which changes nothing in the first iteration, so it needs one more.
EXACT_SCHEDULE = ((ITERATION_COUNT + 1, 1.0),)
APPROXIMATE_SCHEDULE = (63, 1.9), (2, 1.0)  # the last two damp the oscillation that over-relaxation causes


def solve_tgv_120(
    y: Array,
    lam: float,
    gamma: float,
    delta: float = math.inf,
    gain: float | None = None,
    read_noise: float = 0.0,
    approximate: bool = False,
) -> Array:
    """Denoise `y`. A Poisson likelihood is scaled by the mean noise variance, so that L2's step sizes suit it."""
    solver = Solver(y, True, gain, read_noise)
    step_size = PRIMAL_STEP_SIZE * max(lam * solver.variance, 1e-15)  # `Solver` divides the objective by λ
    for count, relaxation in APPROXIMATE_SCHEDULE if approximate else EXACT_SCHEDULE:
        solver.run_iterations(count, step_size, Model(lam, delta, gamma), relaxation, v_step_ratio=1)
    return np.clip(solver.get_image(), 0, 1)
