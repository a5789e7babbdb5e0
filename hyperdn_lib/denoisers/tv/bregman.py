"""The paper's L2-TV solver: a faster implementation of scikit-image's `denoise_tv_bregman`, with the same result.

That function is split Bregman (Goldstein and Osher 2009) with one Gauss–Seidel sweep per iteration, a smooth
shrinkage, a fixed border and an early stop, so it does not minimise the TV objective.

The sweep computes u[j] = v[j] + (2/9)·u[j − 1] along each row, which does not vectorise. The same values come from
the filter u[j] = Σ (2/9)ᵏ·v[j − k], whose terms after the first `TAP_COUNT` are below float32's rounding error.
Each field of `state` is one flat vector, which holds the plane and a border of one pixel.
"""

import numpy as np
from numba import uint64
from numpy import float32 as f32

from hyperdn_lib.image.conversion import Array
from hyperdn_lib.utils.jit import jit_compile, jit_kernel

Y, U, BX, BY, EX, EY, RHS = range(7)  # row indices of `state`; b is the Bregman variable, and e = d − b
MAX_ITERATIONS, TOLERANCE = 100, 1e-3  # scikit-image's defaults
NEIGHBOUR_WEIGHT, TAP_COUNT = f32(2 / 9), 11
CHUNK_SIZE = 1024  # `update_bregman_variables` processes as many whole rows as fit in this many samples


@jit_kernel
def update_bregman_variables(state: Array, start: int, stop: int, row_stride: int, lam: f32) -> None:
    """Update b and e from `start` to `stop`, and store the terms of u's update that use the previous iterate."""
    y, u, bx, by, ex, ey, rhs = state[Y], state[U], state[BX], state[BY], state[EX], state[EY], state[RHS]
    dx, dy = uint64(1), uint64(row_stride)
    for i in range(uint64(start), uint64(stop)):
        right, below = u[i + dx], u[i + dy]
        rhs[i] = y[i] / f32(2) + right + below - ex[i] - ey[i]
        gx, gy = right - u[i] + bx[i], below - u[i] + by[i]
        scale = lam / (lam + np.sqrt(gx * gx + gy * gy))
        bx[i], by[i] = scale * gx, scale * gy
        ex[i], ey[i] = gx - f32(2) * scale * gx, gy - f32(2) * scale * gy


@jit_kernel
def update_row(state: Array, row_start: int, row_stride: int, v: Array) -> f32:
    """Update u on one row, and return its squared change. `v` is a buffer that starts with `TAP_COUNT` zeros."""
    u, ex, ey, rhs = state[U], state[EX], state[EY], state[RHS]
    dx, dy, first, width = uint64(1), uint64(row_stride), uint64(row_start + 1), uint64(row_stride - 2)
    offset = uint64(TAP_COUNT + 1)  # the index in `v` of the row's first pixel
    v[TAP_COUNT], ex[row_start] = u[row_start], 0  # the left border is fixed
    for j in range(width):
        i = first + j
        v[offset + j] = NEIGHBOUR_WEIGHT * (rhs[i] + ex[i - dx] + ey[i - dy] + u[i - dy])
    squared_change = f32(0)
    for j in range(width):
        new, weight = f32(0), f32(1)
        for k in range(uint64(TAP_COUNT)):
            new += weight * v[offset + j - k]
            weight *= NEIGHBOUR_WEIGHT
        squared_change += (new - u[first + j]) ** 2
        u[first + j] = new
    return squared_change


@jit_compile
def run_bregman(state: Array, height: int, width: int, lam: f32) -> None:
    """Iterate in place, until an iteration changes u by at most `TOLERANCE` RMS."""
    row_stride, v = width + 2, np.zeros(TAP_COUNT + 1 + width, f32)
    chunk_size, end = max(CHUNK_SIZE // row_stride, 1) * row_stride, (height + 1) * row_stride
    for _ in range(MAX_ITERATIONS):
        squared_change = 0.0
        for start in range(row_stride, end, chunk_size):
            stop = min(start + chunk_size, end)
            update_bregman_variables(state, start, stop, row_stride, lam)
            for row_start in range(start, stop, row_stride):
                squared_change += update_row(state, row_start, row_stride, v)
        if squared_change <= TOLERANCE**2 * height * width:
            break


def solve_l2_tv_bregman(y: Array, lam: float) -> Array:
    """Return `denoise_tv_bregman(y, weight=1 / (2 * lam))`, with the channels on the last axis."""
    planes = np.atleast_3d(y)
    height, width, channel_count = planes.shape
    state, u = np.zeros((7, (height + 2) * (width + 2)), f32), np.empty(planes.shape, f32)
    padded = state[Y].reshape(height + 2, width + 2)
    for channel in range(channel_count):
        # scikit-image, and hence the paper, initialises b and d with the previous channel's result instead of zero.
        state[BX], state[BY], state[EX:] = state[U], state[U], 0
        padded[1:-1, 1:-1] = planes[..., channel]
        # The top and the left border reflect the image. The bottom and the right border repeat its edge.
        padded[0], padded[-1] = padded[min(2, height)], padded[height]
        padded[:, 0], padded[:, -1] = padded[:, min(2, width)], padded[:, width]
        state[U] = state[Y]
        run_bregman(state, height, width, f32(min(max(lam, 1e-15), 1e15)))
        u[..., channel] = state[U].reshape(padded.shape)[1:-1, 1:-1]
    return u.reshape(y.shape)
