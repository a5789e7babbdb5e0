"""Minimises  ½‖u − y‖² + Σₖ Σₚ wₖ(p)·ρ(Dₖu(p)),  where ρ is |·| made quadratic below the Huber threshold δ(p).

Dₖ is a first or a second difference along one offset. The solver takes the *quadratic weight* c = w/δ, with which
a term's derivative is c·clip(Dₖu, ±δ). The method is successive over-relaxation, on the even and then the odd
columns of each row. Each step is shorter than twice the inverse curvature, so the objective decreases.

`split_columns` therefore stores N planes as H×2×N×W/2, and `pad_and_flatten` makes that one vector for the kernels.
A *block* is the even or the odd columns of one row in all planes, and is updated at once. A term that would reach
outside its plane has c = 0.
"""

import numpy as np
from numba import uint64
from numpy import float32 as f32

from hyperdn_lib.image.conversion import Array
from hyperdn_lib.utils.jit import jit_compile, jit_kernel

NEAR_OFFSETS = [(0, 1), (1, 0), (1, 1), (1, -1)]
OFFSETS = [*NEAR_OFFSETS, (0, 2), (2, 0), (1, 2), (2, 1), (2, -1), (1, -2), (2, 2), (2, -2)]
# One row for each term: its row offset, its column offset, and the order of its difference.
TERMS = np.array([(*offset, 1) for offset in OFFSETS] + [(*offset, 2) for offset in NEAR_OFFSETS])
FIRST_ORDER_COUNT = len(OFFSETS)
PADDING_ROWS = 3  # rows of zeros above and below the image, so that no difference reads out of bounds
MAX_SWEEPS = 2000


def split_columns(planes: Array) -> Array:
    """Convert H×N×W to H×2×N×W/2, where axis 1 separates the even columns from the odd ones."""
    return np.stack([planes[..., ::2], planes[..., 1::2]], axis=1)


def merge_columns(split: Array) -> Array:
    """Invert `split_columns`."""
    return np.moveaxis(split, 1, -1).reshape(len(split), split.shape[2], -1)


def pad_and_flatten(split: Array) -> Array:
    """Flatten the last four axes of …×H×2×N×W/2, with `PADDING_ROWS`, and one padding column after each plane."""
    padded = np.zeros(
        (*split.shape[:-4], split.shape[-4] + 2 * PADDING_ROWS, *split.shape[-3:-1], split.shape[-1] + 1), f32
    )
    padded[..., PADDING_ROWS:-PADDING_ROWS, :, :, :-1] = split
    return padded.reshape(*split.shape[:-4], -1)


def view_unpadded(flat: Array, shape: tuple[int, ...]) -> Array:
    """Invert `pad_and_flatten` for an array of this `shape`, without a copy."""
    return flat.reshape(*shape[:-4], -1, 2, shape[-2], shape[-1] + 1)[..., PADDING_ROWS:-PADDING_ROWS, :, :, :-1]


def get_block_size(split: Array) -> int:
    """Return the number of samples in one block after `pad_and_flatten`."""
    return split.shape[-2] * (split.shape[-1] + 1)


def zero_outside_terms(weights: Array, height: int, width: int) -> None:
    """In K×H×2×N×W/2 `weights`, zero every term that reaches outside the first `height` rows and `width` columns."""
    for term_weights, (row_offset, column_offset, order) in zip(weights, TERMS.tolist(), strict=True):
        top, left = (row_offset, abs(column_offset)) if order == 2 else (0, max(-column_offset, 0))
        right = max(width - (abs(column_offset) if order == 2 else max(column_offset, 0)), 0)
        term_weights[:top] = term_weights[max(height - row_offset, 0) :] = 0
        for parity in (0, 1):
            columns = term_weights[:, parity]
            columns[..., : (left + 1 - parity) // 2] = columns[..., (right + 1 - parity) // 2 :] = 0


def compute_flat_offsets(block_size: int) -> Array:
    """Return the flat offsets from pixel p to p + d, p − d, p + 2d and p − 2d, for each column parity and term d."""
    rows, columns = (np.outer(TERMS[:, axis], (1, -1, 2, -2)) for axis in (0, 1))
    offsets = [(2 * rows + (parity + columns) % 2 - parity) * block_size + (parity + columns) // 2 for parity in (0, 1)]
    return np.array(offsets).astype(np.uint64)  # negative offsets wrap around, and modular addition undoes that


@jit_kernel
def compute_huber_gradient(weights: Array, thresholds: Array, i: int, difference: f32) -> f32:
    return weights[i] * min(max(difference, -thresholds[i]), thresholds[i])


@jit_compile
def compute_step_sizes(weights: Array, offsets: Array, block_size: int) -> Array:
    """Return each sample's relaxation factor divided by a bound on its curvature.

    Neighbours in the same block are updated at the same time, so they count twice in the bound.
    """
    curvature = np.ones(weights.shape[1], f32)
    for block in range(2 * PADDING_ROWS, weights.shape[1] // block_size - 2 * PADDING_ROWS):
        for k in range(len(TERMS)):
            forward, backward, is_horizontal = offsets[block % 2, k, 0], offsets[block % 2, k, 1], TERMS[k, 0] == 0
            if k < FIRST_ORDER_COUNT:
                centre = before = f32(2 if is_horizontal and TERMS[k, 1] == 2 else 1)
                after = f32(0)
            else:
                centre, before, after = f32(4), f32(2 if is_horizontal else 1), f32(2 if is_horizontal else 1)
            for j in range(uint64(block_size)):
                i = uint64(block * block_size) + j
                curvature[i] += (
                    centre * weights[k, i] + before * weights[k, i + backward] + after * weights[k, i + forward]
                )
    return f32(2) / (f32(1) + np.sqrt(f32(2) / (curvature + f32(1)))) / curvature


@jit_compile
def run_sweep(
    u: Array, y: Array, weights: Array, thresholds: Array, step_sizes: Array, offsets: Array, block_size: int
) -> float:
    """Take one gradient step on each block of `u` in turn, in place. Return the gradient's squared norm."""
    descent, squared_norm, count, two = np.empty(block_size, f32), 0.0, uint64(block_size), f32(2)
    for block in range(2 * PADDING_ROWS, len(u) // block_size - 2 * PADDING_ROWS):
        start, block_offsets = uint64(block * block_size), offsets[block % 2]
        for j in range(count):
            descent[j] = y[start + j] - u[start + j]
        for k in range(FIRST_ORDER_COUNT):
            c, forward, backward = weights[k], block_offsets[k, 0], block_offsets[k, 1]
            for j in range(count):
                i = start + j
                after, before = i + forward, i + backward
                descent[j] += compute_huber_gradient(c, thresholds, i, u[after] - u[i]) + compute_huber_gradient(
                    c, thresholds, before, u[before] - u[i]
                )
        for k in range(FIRST_ORDER_COUNT, len(TERMS)):
            c, forward, backward = weights[k], block_offsets[k, 0], block_offsets[k, 1]
            far_forward, far_backward = block_offsets[k, 2], block_offsets[k, 3]
            for j in range(count):
                i = start + j
                after, before = i + forward, i + backward
                sides = compute_huber_gradient(c, thresholds, after, u[i + far_forward] + u[i] - two * u[after])
                sides += compute_huber_gradient(c, thresholds, before, u[i + far_backward] + u[i] - two * u[before])
                descent[j] += two * compute_huber_gradient(c, thresholds, i, u[after] + u[before] - two * u[i]) - sides
        block_squared_norm = f32(0)
        for j in range(count):
            u[start + j] += step_sizes[start + j] * descent[j]
            block_squared_norm += descent[j] * descent[j]
        squared_norm += float(block_squared_norm)
    return squared_norm


def minimise_objective(y: Array, weights: Array, thresholds: Array, block_size: int, tol: float) -> Array:
    """Sweep flat arrays until the gradient's RMS is below `tol`, which bounds the RMS distance to the minimiser."""
    offsets = compute_flat_offsets(block_size)
    u, step_sizes = y.copy(), compute_step_sizes(weights, offsets, block_size)
    for _ in range(MAX_SWEEPS):
        if run_sweep(u, y, weights, thresholds, step_sizes, offsets, block_size) <= tol**2 * (
            len(y) - 4 * PADDING_ROWS * block_size
        ):
            break
    return u
