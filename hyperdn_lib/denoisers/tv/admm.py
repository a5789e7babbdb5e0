"""The paper's Huber-TV solver: exactly 100 ADMM iterations on each channel.

ADMM introduces d = ∇u and w = u − y, with the scaled multipliers b and c, and clips u to 0–1 after every linear
solve. The border is periodic: each plane is one flat vector with a one-pixel halo that repeats the opposite edge.
Rows are padded to whole cache lines.

An iteration with relaxation α is about equivalent to α unrelaxed ones, so 55 iterations approximate the paper's 100.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64
from numpy import float32 as f32

from hyperdn_lib.denoisers.tv.kernels import CACHE_LINE_SIZE, allocate_aligned
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.utils.jit import jit_compile, jit_kernel

RHO_TV, RHO_DATA, ITERATION_COUNT = f32(2), f32(5), 100
# The u-update solves (ρ_data − ρ_TV·Δ)u = rhs. Its eigenvalues lie in 5–21, so Chebyshev iteration from an
# extrapolated start reaches the FFT's solution, up to float32 rounding, several times faster than an FFT.
CHEBYSHEV_STEPS = (1 / (RHO_DATA + 4 * RHO_TV * (1 + np.cos(np.pi * np.array([3, 7, 1, 5]) / 8)))).astype(f32)
ROUNDING_TOL = f32(4e-6)
# Row indices of `state`. E is d − b, and R is w + c.
Y, U, SOLUTION, PREVIOUS, SCRATCH, RHS, BX, BY, EX, EY, R = range(11)


class Schedule(NamedTuple):
    """The iteration settings of `run_admm`."""

    relaxations: Array  # the relaxation factor of each iteration
    extrapolation: f32  # a linear solve starts this fraction of the previous change beyond the previous solution
    max_rounds: int  # the maximum number of passes over `CHEBYSHEV_STEPS` in one linear solve


EXACT_SCHEDULE = Schedule(np.ones(ITERATION_COUNT, f32), f32(0.9), 6)
# These relaxations sum to `ITERATION_COUNT`. The last ones damp the oscillation that over-relaxation causes.
APPROXIMATE_SCHEDULE = Schedule(np.array([1] + 50 * [1.9] + 4 * [1], f32), f32(0.6), 1)


@jit_kernel
def update_halo(field: Array, row_stride: int, width: int) -> None:
    """Copy each edge of `field` to the halo on the opposite side."""
    for start in range(row_stride, len(field) - row_stride, row_stride):
        field[uint64(start)] = field[uint64(start + width)]
        field[uint64(start + width + 1)] = field[uint64(start + 1)]
    last_row = uint64(len(field) - row_stride)
    for i in range(uint64(row_stride)):
        field[i] = field[last_row - uint64(row_stride) + i]
        field[last_row + i] = field[uint64(row_stride) + i]


@jit_kernel
def run_chebyshev_step(old: Array, new: Array, rhs: Array, row_stride: int, width: int, step_size: f32) -> None:
    """Set `new` to `old` plus `step_size` times its residual."""
    dx, dy = uint64(1), uint64(row_stride)
    for i in range(dy, uint64(len(old) - row_stride)):
        neighbour_sum = old[i - dx] + old[i + dx] + old[i - dy] + old[i + dy]
        new[i] = old[i] + step_size * (rhs[i] - (RHO_DATA + f32(4) * RHO_TV) * old[i] + RHO_TV * neighbour_sum)
    update_halo(new, row_stride, width)


@jit_kernel
def solve_linear_system(u: Array, scratch: Array, rhs: Array, row_stride: int, width: int, max_rounds: int) -> None:
    """Repeat the four `CHEBYSHEV_STEPS` until the last one changes `u` by less than `ROUNDING_TOL` RMS."""
    for round_index in range(max_rounds):
        for k in (0, 2):
            run_chebyshev_step(u, scratch, rhs, row_stride, width, CHEBYSHEV_STEPS[k])
            run_chebyshev_step(scratch, u, rhs, row_stride, width, CHEBYSHEV_STEPS[k + 1])
        if round_index == max_rounds - 1:
            break
        squared_change = f32(0)
        for i in range(uint64(len(u))):
            squared_change += (u[i] - scratch[i]) ** 2
        if squared_change < len(u) * ROUNDING_TOL**2:
            break


@jit_kernel
def compute_data_multiplier(r: f32, radius: f32) -> f32:
    """Return the part c of r = w + c that the prox of Huber's loss removes."""
    return min(max(r / (f32(1) + RHO_DATA), -radius), radius)


@jit_compile
def run_admm(state: Array, row_stride: int, width: int, lam: f32, delta: f32, schedule: Schedule) -> None:
    """Run the iterations of `schedule` on one plane's `state`, in place."""
    dx, dy, stop = uint64(1), uint64(row_stride), uint64(state.shape[1] - row_stride)
    y, u, solution, previous, rhs, r = state[Y], state[U], state[SOLUTION], state[PREVIOUS], state[RHS], state[R]
    bx, by, ex, ey = state[BX], state[BY], state[EX], state[EY]
    b_radius, c_radius = lam / RHO_TV, delta / RHO_DATA
    for relaxation in schedule.relaxations:
        solve_linear_system(solution, state[SCRATCH], rhs, row_stride, width, schedule.max_rounds)
        for i in range(uint64(len(u))):
            value = solution[i]
            u[i] = min(max(value, f32(0)), f32(1))
            solution[i], previous[i] = value + schedule.extrapolation * (value - previous[i]), value
        # By Moreau's decomposition, a multiplier is the part that its prox removes: d = g − b, and w = r − c.
        for i in range(dy, stop):
            gx = bx[i] + relaxation * (u[i + dx] - u[i]) + (f32(1) - relaxation) * (ex[i] + bx[i])
            gy = by[i] + relaxation * (u[i + dy] - u[i]) + (f32(1) - relaxation) * (ey[i] + by[i])
            scale = b_radius / np.sqrt(max(gx * gx + gy * gy, b_radius * b_radius))
            bx[i], by[i] = scale * gx, scale * gy
            ex[i], ey[i] = gx - f32(2) * scale * gx, gy - f32(2) * scale * gy
        update_halo(ex, row_stride, width)
        update_halo(ey, row_stride, width)
        for i in range(dy, stop):
            w = r[i] - compute_data_multiplier(r[i], c_radius)
            new_r = r[i] + relaxation * (u[i] - y[i] - w)
            divergence = ex[i] - ex[i - dx] + ey[i] - ey[i - dy]
            r[i] = new_r
            rhs[i] = RHO_DATA * (y[i] + new_r - f32(2) * compute_data_multiplier(new_r, c_radius)) - RHO_TV * divergence


def solve_huber_tv_admm(y: Array, delta: float, lam: float, approximate: bool = False) -> Array:
    """Denoise each channel of `y`, with the Huber threshold `delta` and the TV weight `lam`."""
    schedule = APPROXIMATE_SCHEDULE if approximate else EXACT_SCHEDULE
    planes = np.atleast_3d(y)
    u = np.empty_like(planes)
    height, width, channel_count = planes.shape
    row_stride = -(-(width + 2) // CACHE_LINE_SIZE) * CACHE_LINE_SIZE
    for channel in range(channel_count):
        state = allocate_aligned(11, (height + 2) * row_stride)
        state[Y] = np.pad(planes[..., channel], [(1, 1), (1, row_stride - width - 1)], mode="wrap").ravel()
        state[[SOLUTION, PREVIOUS]], state[RHS], state[SCRATCH], state[BX:] = state[Y], RHO_DATA * state[Y], 0, 0
        run_admm(state, row_stride, width, *np.clip([lam, delta], 1e-15, 1e15).astype(f32), schedule)
        u[..., channel] = state[U].reshape(-1, row_stride)[1:-1, 1 : width + 1]
    return u.reshape(y.shape)
