"""Fused float32 iterations for  min Σ D(u − y) + λ·R(u),  where R is TV or TGV.

The method is the over-relaxed primal–dual algorithm (Chambolle and Pock 2011; Condat 2013) on the objective
divided by λ, so that the dual variable p lies in the unit ball for every λ. TGV adds the primal vector field v
and its dual variable q.

An H×W×C image is one flat vector: the right neighbour of sample i is i + dx (dx = C), and the one below is i + dy
(dy = W·C). `state` holds one such vector for each field, with dy zeros on either side. Differences are forward
and vanish at the far border (Neumann): the masks `right` and `below` are 0 there and 1 elsewhere. The inner loops
have no branches, so that they vectorise. Kernels that call each other stay in this file, because numba's cache
does not detect edits to another file.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import uint64
from numpy import float32 as f32

from hyperdn_lib.image.conversion import Array
from hyperdn_lib.utils.jit import jit_holding_gil, jit_kernel

# Row indices of `state`. TV uses the first five. A "bar" field is the extrapolated iterate.
FIELD_COUNT = 12
Y, U, UBAR, PX, PY, VX, VY, VXBAR, VYBAR, QXX, QYY, QXY = range(FIELD_COUNT)
CHUNK_SIZE = 2048  # an inner loop processes as many whole rows as fit in this many samples, and at least one
CACHE_LINE_SIZE = 16  # in float32 samples
SEGMENT_SIZE = 256  # consecutive samples in each segment that `accumulate_change` monitors
ZERO, HALF, ONE, TWO, FOUR = (f32(value) for value in (0, 0.5, 1, 2, 4))


def allocate_aligned(field_count: int, length: int, aligned_index: int = 0) -> Array:
    """Return an uninitialised float32 array in which element [0, `aligned_index`] starts a cache line."""
    buffer = np.empty(field_count * length + CACHE_LINE_SIZE, f32)
    start = -(buffer.ctypes.data // 4 + aligned_index) % CACHE_LINE_SIZE
    return buffer[start : start + field_count * length].reshape(field_count, length)


class Constants(NamedTuple):
    """The constants of one iteration, all float32."""

    u_step: Any
    v_step: Any
    p_step: Any
    q_step: Any
    data_weight: Any  # the weight of the data term in its prox
    max_move: Any  # `data_weight`·δ: the largest change that Huber's prox makes to a sample
    gamma: Any  # 0 for TV


@jit_kernel
def apply_huber_prox(v: Any, y: Any, t: Any, max_move: Any) -> Any:
    """Return the argmin over u of (u − v)²/2 + t·Huber(u − y), with δ = `max_move`/t. A very large δ gives L2."""
    return v - min(max((v - y) * (t / (ONE + t)), -max_move), max_move)


@jit_kernel
def apply_poisson_prox(v: Any, y: Any, t: Any, shift: Any) -> Any:
    """Return the argmin over u of (u − v)²/2 + t·(u − (y + shift)·log(u + shift)), avoiding cancellation."""
    counts, a = y + shift, v + shift - t
    b = counts + t - (v - y)
    root = np.sqrt(a * a + FOUR * t * counts)
    return y + (TWO * (v - y) * counts if b > ZERO else root - b) / (b + root if b > ZERO else TWO)


@jit_kernel
def update_primal(
    state: Array,
    start: int,
    stop: int,
    dx: int,
    dy: int,
    right: Array,
    below: Any,
    constants: Constants,
    shift: Any,
    relaxation: Any,
) -> None:
    """Move u along div p and apply the data term's prox. For TGV, also move v along p + div q."""
    x, y, first, count = uint64(dx), uint64(dy), uint64(start), uint64(stop - start)
    for k in range(count):
        i = first + k
        u = state[U, i]
        moved = u + constants.u_step * (
            right[k + x] * state[PX, i] - right[k] * state[PX, i - x] + below * state[PY, i] - state[PY, i - y]
        )
        new = (
            apply_huber_prox(moved, state[Y, i], constants.data_weight, constants.max_move)
            if shift is None
            else apply_poisson_prox(moved, state[Y, i], constants.data_weight, shift)
        )
        state[UBAR, i] = new + (new - u)
        state[U, i] = u + relaxation * (new - u)
    if constants.gamma > ZERO:
        for v, v_bar, p, qx, qy in ((VX, VXBAR, PX, QXX, QXY), (VY, VYBAR, PY, QXY, QYY)):
            for k in range(count):
                i = first + k
                divergence = (
                    right[k + x] * state[qx, i] - right[k] * state[qx, i - x] + below * state[qy, i] - state[qy, i - y]
                )
                change = constants.v_step * (state[p, i] + divergence)
                state[v_bar, i] = state[v, i] + TWO * change
                state[v, i] += relaxation * change


@jit_kernel
def update_p(state: Array, i: int, gradient_x: Any, gradient_y: Any, step_size: Any, relaxation: Any) -> None:
    """Take an ascent step on p at sample `i`, and project it onto the unit ball."""
    px, py = state[PX, i], state[PY, i]
    new_x, new_y = px + step_size * gradient_x, py + step_size * gradient_y
    scale = relaxation / np.sqrt(max(new_x * new_x + new_y * new_y, ONE))
    state[PX, i] = (ONE - relaxation) * px + scale * new_x
    state[PY, i] = (ONE - relaxation) * py + scale * new_y


@jit_kernel
def update_dual(
    state: Array,
    start: int,
    stop: int,
    dx: int,
    dy: int,
    right: Array,
    below: Any,
    constants: Constants,
    relaxation: Any,
) -> None:
    """Move p along ∇u − v within the unit ball and, for TGV, q along v's symmetrised gradient within radius γ."""
    x, y, first, count = uint64(dx), uint64(dy), uint64(start), uint64(stop - start)
    if constants.gamma == ZERO:
        for k in range(count):
            i = first + k
            ux, uy = right[k + x] * (state[UBAR, i + x] - state[UBAR, i]), below * (state[UBAR, i + y] - state[UBAR, i])
            update_p(state, i, ux, uy, constants.p_step, relaxation)
        return
    for k in range(count):
        i = first + k
        ux, uy = right[k + x] * (state[UBAR, i + x] - state[UBAR, i]), below * (state[UBAR, i + y] - state[UBAR, i])
        update_p(state, i, ux - state[VXBAR, i], uy - state[VYBAR, i], constants.p_step, relaxation)
    for k in range(count):
        i = first + k
        vx, vy, x_step, y_step = (
            state[VXBAR, i],
            state[VYBAR, i],
            constants.q_step * right[k + x],
            constants.q_step * below,
        )
        qxx, qyy, qxy = state[QXX, i], state[QYY, i], state[QXY, i]
        new_xx, new_yy = qxx + x_step * (state[VXBAR, i + x] - vx), qyy + y_step * (state[VYBAR, i + y] - vy)
        new_xy = qxy + HALF * (y_step * (state[VXBAR, i + y] - vx) + x_step * (state[VYBAR, i + x] - vy))
        squared_norm = new_xx * new_xx + new_yy * new_yy + TWO * new_xy * new_xy
        scale = relaxation * constants.gamma / np.sqrt(max(squared_norm, constants.gamma * constants.gamma))
        state[QXX, i] = (ONE - relaxation) * qxx + scale * new_xx
        state[QYY, i] = (ONE - relaxation) * qyy + scale * new_yy
        state[QXY, i] = (ONE - relaxation) * qxy + scale * new_xy


@jit_kernel
def run_fused_iterations(state: Array, size: int, dx: int, dy: int, right: Array, schedule: Array, shift: Any) -> None:
    """Run one iteration for each row of `schedule` (its `Constants`, then its relaxation), in one pass over memory.

    Each iteration lags the previous one by one image row, so that the rows it reads are still in the CPU cache.
    """
    chunk_size = max(CHUNK_SIZE // dy, 1) * dy
    for wavefront in range(0, size + len(schedule) * dy, chunk_size):
        for half_step in range(2 * len(schedule)):
            chunk_start, row = wavefront - (half_step + 1) // 2 * dy, schedule[half_step // 2]
            constants, relaxation = Constants(row[0], row[1], row[2], row[3], row[4], row[5], row[6]), row[7]
            for start, stop, below in (
                (max(chunk_start, 0), min(chunk_start + chunk_size, size - dy), ONE),
                (max(chunk_start, size - dy), min(chunk_start + chunk_size, size), ZERO),  # the image's last row
            ):
                if start < stop and half_step % 2 == 0:
                    update_primal(state, start + dy, stop + dy, dx, dy, right, below, constants, shift, relaxation)
                elif start < stop:
                    update_dual(state, start + dy, stop + dy, dx, dy, right, below, constants, relaxation)


@jit_holding_gil
def make_schedule(
    step_sizes: Array, lam: float, delta: float, gamma: float, gain: float, relaxation: float, v_step_ratio: float
) -> Array:
    """Return the `schedule` of `run_fused_iterations` for these primal steps, with the largest stable dual steps."""
    # An upper bound on the linear operator's squared norm.
    norm = 8 + v_step_ratio / 2 + np.sqrt(8 * v_step_ratio + v_step_ratio**2 / 4) if gamma else 8.0
    schedule = np.empty((len(step_sizes), 8), f32)
    for index, step_size in enumerate(step_sizes):
        constants = Constants(
            u_step=step_size,
            v_step=step_size * v_step_ratio,
            p_step=1 / (norm * step_size),
            q_step=1 / (norm * step_size * v_step_ratio),
            data_weight=min(step_size / lam / gain, 1e15),
            max_move=min(step_size * (delta / lam), 1e30),
            gamma=min(max(gamma, 1e-15), 1e15) if gamma else 0.0,
        )
        for column, value in enumerate(constants):
            schedule[index, column] = value
        # Without over-relaxation, the last iterate is feasible and oscillates less.
        schedule[index, 7] = relaxation if index < len(step_sizes) - 1 else 1
    return schedule


@jit_kernel
def initialise_state(state: Array, size: int, dy: int, floor: Any) -> tuple[float, float]:
    """Clip row Y from below at `floor`, set u to it, and zero the rest. Return its unclipped min and max."""
    length: int = state.shape[1]
    for field in range(len(state)):
        for i in range(uint64(length if field > U else dy)):
            state[field, i] = ZERO
    for i in range(uint64(dy + size), uint64(length)):
        state[Y, i] = state[U, i] = ZERO
    low = high = state[Y, dy]
    for i in range(uint64(dy), uint64(dy + size)):
        low, high = min(low, state[Y, i]), max(high, state[Y, i])
        state[Y, i] = state[U, i] = max(state[Y, i], floor)
    return low, high


@jit_holding_gil
def compute_mean_difference(u: Array, dx: int, stride: int) -> float:
    """Return the mean absolute difference between every `stride`-th sample of `u` and its right neighbour."""
    total, indices = 0.0, range(0, len(u) - dx, stride)
    for i in indices:
        total += abs(u[i + dx] - u[i])
    return total / len(indices)


@jit_holding_gil
def accumulate_change(state: Array, snapshot: Array, start: int, stop: int, stride: int, squared_change: Array) -> None:
    """Add the squared change since `snapshot` of the first fields to `squared_change`, and update `snapshot`.

    The length of `squared_change` limits the fields. Only one segment in every `stride` samples is monitored.
    """
    for field in range(min(len(state), len(squared_change))):
        if field in (Y, UBAR, VXBAR, VYBAR):
            continue
        for segment, segment_start in enumerate(range(start, stop, stride)):
            total = ZERO
            for k in range(uint64(min(SEGMENT_SIZE, stop - segment_start))):
                value, j = state[field, uint64(segment_start) + k], uint64(segment * SEGMENT_SIZE) + k
                total += (value - snapshot[field, j]) ** 2
                snapshot[field, j] = value
            squared_change[field] += total
