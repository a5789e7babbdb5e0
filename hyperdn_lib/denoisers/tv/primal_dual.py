"""The driver of the TV and TGV kernels: memory layout, threading, step sizes and stopping criteria."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hyperdn_lib.denoisers.tv import kernels
from hyperdn_lib.denoisers.tv.kernels import FIELD_COUNT, PX, PY, QXX, SEGMENT_SIZE, VX, VY, U, Y
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.utils.jit import map_in_threads

RELAXATION, ACCELERATED_RELAXATION = 1.9, 1.98  # over-relaxation factors; any value below 2 converges
FUSION_DEPTH = 8  # iterations per pass over memory, which is also the number of halo rows that a band needs
V_STEP_RATIO = 0.25  # for TGV, the step size of v divided by that of u
MONITORED_SAMPLE_COUNT = 2**17  # convergence is measured on about this many samples
# Bounds on the distance to the minimiser divided by its first-order estimate, with Huber outliers and without them.
# On training crops the second ratio is below 0.4; the margin keeps PSNR within about 0.01 dB of the minimiser's.
OUTLIER_SAFETY_FACTOR, CONVEX_SAFETY_FACTOR = 1.3, 0.7
# The iterations in the first round of `run_large_steps`, and the loosest tolerance for which `solve` calls it.
LARGE_STEP_COUNT, LARGE_STEP_MAX_TOL = 48, 1e-3
FIRST_CHECKS = 8, 12  # the iteration counts at which the accelerated phase first measures the change of u
MAX_ITERATIONS = 50_000
MAX_MAGNITUDE = 1e30  # replaces infinity, which the kernels' fast arithmetic does not support
# L2-TV is strongly convex, so decreasing step sizes converge fastest from a cold start.
ACCELERATED_STEP_FACTORS = 1.1 / np.sqrt(np.arange(1, 129))
# The largest λ for those step sizes, as a fraction of the image's range. Above it the error of u oscillates or
# decreases slowly, so that adaptive step sizes are faster and their stopping criterion is more reliable.
MAX_ACCELERATED_LAM = 0.15

StoppingTest = Callable[[float], bool]  # whether an estimated RMS distance to the minimiser is small enough


class Model(NamedTuple):
    """The weights of the objective. `delta` is infinite for an L2 data term, and `gamma` is 0 for TV."""

    lam: float
    delta: float
    gamma: float


def compute_tolerance_factor(lam: float, detail: float) -> float:
    """Return the fraction of `tol` at which L2-TV stops. `detail` is the result of `Solver.measure_detail`.

    With weak smoothing or a flat image, the error against the clean image is small, and PSNR is more sensitive to the
    distance from the minimiser. The constants keep it within 0.01 dB of the minimiser's on 95% of training crops.
    """
    return 0.8 * max(min(lam / 0.065, 1) ** 1.25 * min(detail / 0.016, 1) ** 0.5, 0.1)


@lru_cache(maxsize=16)
def make_right_mask(dx: int, dy: int) -> Array:
    """Return the kernels' mask `right`, for rows of `dy` samples with `dx` channels."""
    return ((np.arange(max(dy, kernels.CHUNK_SIZE) + dx) % dy) >= dx).astype(np.float32)


class Band:
    """The solver's state for the image rows from `top` to `bottom`, with a halo of the neighbouring bands' rows."""

    def __init__(self, y: Array, top: int, bottom: int, field_count: int, monitor_stride: int) -> None:
        halo_top, halo_bottom = max(top - FUSION_DEPTH, 0), min(bottom + FUSION_DEPTH, len(y))
        self.dx, self.dy, self.monitor_stride = y.shape[2], y[0].size, monitor_stride
        self.rows, self.rows_with_halo = np.s_[top:bottom], np.s_[halo_top:halo_bottom]
        self.size = (halo_bottom - halo_top) * self.dy
        self.start, self.stop = (1 + top - halo_top) * self.dy, (1 + bottom - halo_top) * self.dy  # without the halo
        # Each field starts on a cache line, and the extra 80 samples map the fields to different cache sets.
        length = -(-(self.size + 2 * self.dy) // 1024) * 1024 + 80
        self.state = kernels.allocate_aligned(field_count, length, self.dy)
        self.right = make_right_mask(self.dx, self.dy)
        segment_starts = range(self.start, self.stop, monitor_stride)
        last_segment_size = min(SEGMENT_SIZE, self.stop - segment_starts[-1])
        self.monitored_count = (len(segment_starts) - 1) * SEGMENT_SIZE + last_segment_size
        self.snapshot = np.zeros((field_count, len(segment_starts) * SEGMENT_SIZE), np.float32)

    def load_image(self, y: Array, floor: float) -> tuple[float, float]:
        """Set u = y, clipped from below at `floor`, and zero the other fields. Return y's unclipped min and max."""
        self.state[Y, self.dy : self.dy + self.size].reshape(-1, *y.shape[1:])[:] = y[self.rows_with_halo]
        return kernels.initialise_state(self.state, self.size, self.dy, np.float32(floor))

    def store_image(self, out: Array) -> None:
        """Copy u to this band's rows of `out`."""
        np.copyto(out[self.rows], self.state[U, self.start : self.stop].reshape(out[self.rows].shape))

    def run_schedule(self, schedule: Array, shift: np.float32 | None) -> None:
        kernels.run_fused_iterations(self.state, self.size, self.dx, self.dy, self.right, schedule, shift)

    def exchange_halos(self, below: Band) -> None:
        """Refresh the halos on both sides of the border with the band `below`."""
        halo_size = FUSION_DEPTH * self.dy
        self.state[U:, self.stop : self.stop + halo_size] = below.state[U:, below.start : below.start + halo_size]
        below.state[U:, below.start - halo_size : below.start] = self.state[U:, self.stop - halo_size : self.stop]


class Solver:
    """Minimises Σ D(u − y) + λ·R(u) for one image. Each call starts from the previous call's solution.

    D is Huber's loss, which is L2 without `delta`, or the shifted Poisson negative log-likelihood if `gain` is given.
    R is TV or, if `tgv` is set, TGV with α₁ = λ and α₀ = γλ.
    """

    def __init__(self, y: Array, tgv: bool, gain: float | None = None, read_noise: float = 0.0) -> None:
        self.shape, self.gain, self.shift = y.shape, gain, None
        y, floor, self.variance = np.atleast_3d(y), -MAX_MAGNITUDE, 1.0  # λ·variance has the unit of intensity
        if gain is not None:
            self.shift = np.float32(read_noise**2 / gain)
            floor = -float(self.shift)  # photon counts are non-negative
            self.variance = gain * max(float(np.maximum(y, floor).mean() + self.shift), 1e-6)
        # The bands depend only on the image's size, so that the result is the same for any number of threads.
        band_count = 2 ** int(math.log2(max(min(len(y) // 240, y.size // 2**16, 16), 1)))
        edges = [len(y) * index // band_count for index in range(band_count + 1)]
        monitor_stride = SEGMENT_SIZE * (y.size // MONITORED_SAMPLE_COUNT | 1)
        self.bands = [
            Band(y, top, bottom, FIELD_COUNT if tgv else PY + 1, monitor_stride) for top, bottom in pairwise(edges)
        ]
        lows, highs = zip(*map_in_threads(lambda band: band.load_image(y, floor), self.bands), strict=True)
        self.value_range = max(highs) - min(lows) or 1.0
        self.rounding_error = 1e-6 * self.value_range  # float32 iterates come no closer to the minimiser
        self.last_step_size: float | None = None
        self.iteration_count = 0

    def solve_warm_start(self, lam: float, delta: float = math.inf, gamma: float = 0.0, *, tol: float) -> Array:
        """Iterate until the estimated RMS distance to the minimiser is below `tol`. Searches use this method."""
        model = Model(lam, delta, gamma)
        step_size = self.estimate_step_size(model)
        if self.has_outliers(model) and delta < 0.006 * self.value_range:  # nearly L1: see `run_large_steps`
            self.run_iterations(int(min(tol**-0.5, 4 * LARGE_STEP_COUNT)), self.value_range / 2, model)
            self.last_step_size = step_size
        self.iterate_to_tolerance(
            math.sqrt(step_size * (self.last_step_size or step_size)), model, lambda distance: distance < tol
        )
        return self.get_image()

    def solve(
        self,
        lam: float,
        delta: float = math.inf,
        gamma: float = 0.0,
        *,
        tol: float = 1e-3,
        iterations: int | None = None,
        out: Array | None = None,
    ) -> Array:
        """Solve to `tol`, tightened so that PSNR is within 0.01 dB of the minimiser's, or for exactly `iterations`."""
        if not gamma and self.gain is None:  # above this λ, TV's minimiser is the same constant but converges slower
            lam = min(lam, min(delta, self.value_range) * max(self.shape[:2]))
        model = Model(lam, delta, gamma)
        step_size, has_outliers = self.estimate_step_size(model), self.has_outliers(model)
        if gamma:  # v must move a distance that depends on the noise level, even if λ is small
            step_size = max(step_size, 0.02 * self.value_range)
        is_accelerated = not (gamma or has_outliers or self.gain) and lam < MAX_ACCELERATED_LAM * self.value_range
        step_factors = ACCELERATED_STEP_FACTORS[: iterations if is_accelerated else 0]

        def is_converged(distance: float) -> bool:
            if distance >= tol:  # avoids `measure_detail` in most checks
                return False
            # With weak smoothing or a flat image, the error against the clean image is small, and PSNR is more
            # sensitive to the distance from the minimiser.
            smoothing = 1 if has_outliers else lam * self.variance / 0.04
            return distance < tol * max(min(smoothing, self.measure_detail() / 0.012, 1), 0.1)

        if completed := len(step_factors):
            if iterations:
                self.run_iterations(completed, step_size * step_factors, model, ACCELERATED_RELAXATION)
            elif self.run_accelerated_phase(step_size * step_factors, model, tol):
                return self.get_image(out)
            step_size = float(step_size * step_factors[-1])
        if iterations is not None:
            large_step_count = iterations // 2 if has_outliers and iterations > 1000 else 0
            self.run_iterations(large_step_count, self.value_range, model)
            self.iterate_to_tolerance(step_size, model, None, iterations - large_step_count, completed)
            return self.get_image(out)
        safety_factor = OUTLIER_SAFETY_FACTOR if has_outliers else CONVEX_SAFETY_FACTOR
        self.iterate_to_tolerance(step_size, model, is_converged, completed=completed, safety_factor=safety_factor)
        if has_outliers and tol <= LARGE_STEP_MAX_TOL:
            self.run_large_steps(step_size, model, is_converged, tol)
        return self.get_image(out)

    def run_accelerated_phase(self, step_sizes: Array, model: Model, tol: float) -> bool:
        """Run one iteration for each of `step_sizes`. Stop early and return True if the tolerance is reached.

        After n iterations the distance to the minimiser is about proportional to 1/n². That law gives the distance
        from the change of u between two checks, and then the iteration count of the next check.
        """
        completed, next_check = FIRST_CHECKS
        self.run_iterations(completed, step_sizes[:completed], model, ACCELERATED_RELAXATION)
        self.measure_change(U + 1)
        while completed < next_check:
            self.run_iterations(next_check - completed, step_sizes[completed:next_check], model, ACCELERATED_RELAXATION)
            distance = self.measure_change(U + 1)[0] / ((next_check / completed) ** 2 - 1)
            completed = next_check
            max_distance = max(tol * compute_tolerance_factor(model.lam, self.measure_detail()), self.rounding_error)
            if distance < max_distance:
                return True
            # The exponent is below the law's 1/2, so that the count is underestimated rather than overestimated.
            predicted_count = completed * min(distance / max_distance, 4) ** 0.45
            next_check = min(max(math.ceil(predicted_count), completed + 2), len(step_sizes))
        return False

    def run_large_steps(self, step_size: float, model: Model, is_converged: StoppingTest, tol: float) -> None:
        """Alternate rounds of large primal steps and adaptive steps, until a round changes u by less than `tol`/2 RMS.

        An outlier whose removal lowers the objective only slightly moves too slowly for `iterate_to_tolerance` to
        detect.
        """
        u, count = self.get_image(), LARGE_STEP_COUNT
        while count < MAX_ITERATIONS:
            self.run_iterations(count, self.value_range, model)
            self.iterate_to_tolerance(step_size, model, is_converged)
            difference, u = u, self.get_image()
            difference -= u
            if np.sqrt(np.square(difference, out=difference).mean()) < max(tol / 2, self.rounding_error):
                break
            count *= 3

    def has_outliers(self, model: Model) -> bool:
        """Return whether a residual can exceed δ. Since |u − y| ≤ (2 + √2)·λ, Huber's loss otherwise equals L2."""
        return model.delta < min(3.5 * model.lam, self.value_range)

    def estimate_step_size(self, model: Model) -> float:
        """Return an initial primal step size from the distance that u must move: about λ, or far for an outlier."""
        distance = math.inf if self.has_outliers(model) else model.lam * self.variance / 2
        return min(max(distance, 1e-9 * self.value_range), 0.1 * self.value_range)

    def measure_detail(self) -> float:
        """Return the mean absolute horizontal difference of u, over about 2,048 samples of the middle band."""
        band = self.bands[len(self.bands) // 2]
        u, stride = band.state[U, band.start : band.stop + band.dx], (band.stop - band.start) // 2048 | 1
        return kernels.compute_mean_difference(u, band.dx, stride)

    def iterate_to_tolerance(
        self,
        step_size: float,
        model: Model,
        is_converged: StoppingTest | None,
        max_iterations: int = MAX_ITERATIONS,
        completed: int = 0,
        safety_factor: float = OUTLIER_SAFETY_FACTOR,
    ) -> None:
        """Iterate in growing blocks with an adaptive step size, until the tolerance or `max_iterations` is reached.

        `completed` is the number of iterations that have already run.
        """
        min_step_size = 1e-3 * step_size
        self.measure_change()
        while completed < max_iterations:
            block_size = min(max(FUSION_DEPTH, completed // 6), max_iterations - completed)
            self.run_iterations(block_size, step_size, model)
            completed += block_size
            u_change, primal_change, dual_change = self.measure_change()
            # If the error decreases as 1/n or faster, the remaining distance is at most u_change·n/block_size.
            distance = safety_factor * u_change * completed / block_size
            if is_converged and completed > FUSION_DEPTH and (distance < self.rounding_error or is_converged(distance)):
                break
            # Balance the step sizes by how far the primal and the dual variables moved (Applegate et al. 2021).
            if primal_change > 0 and dual_change > 0:
                step_size *= ((0.3 if model.gamma else 0.4) * primal_change / dual_change / step_size) ** 0.6
                step_size = min(max(step_size, min_step_size), self.value_range)
        self.last_step_size = step_size

    def run_iterations(
        self,
        count: int,
        step_size: float | Array,
        model: Model,
        relaxation: float = RELAXATION,
        v_step_ratio: float = V_STEP_RATIO,
    ) -> None:
        """Run `count` iterations with one primal step size, or one for each, and the largest stable dual step size."""
        step_sizes = step_size if isinstance(step_size, np.ndarray) else np.full(count, step_size, float)
        weights = model.lam, min(model.delta, MAX_MAGNITUDE), model.gamma, self.gain or 1
        schedule = kernels.make_schedule(step_sizes, *map(float, (*weights, relaxation, v_step_ratio)))
        self.iteration_count += count
        depth = FUSION_DEPTH if len(self.bands) > 1 else 2 * FUSION_DEPTH
        for start in range(0, count, depth):
            map_in_threads(partial(Band.run_schedule, schedule=schedule[start:][:depth], shift=self.shift), self.bands)
            for above, below in pairwise(self.bands):
                above.exchange_halos(below)

    def measure_change(self, field_count: int = FIELD_COUNT) -> tuple[float, float, float]:
        """Return the RMS change since the previous call: of u, of all primal fields, and of all dual fields.

        Only the first `field_count` fields are measured.
        """
        totals, sample_count = np.zeros(field_count), 0
        for band in self.bands:
            kernels.accumulate_change(band.state, band.snapshot, band.start, band.stop, band.monitor_stride, totals)
            sample_count += band.monitored_count
        means = (totals / sample_count).tolist() + [0.0] * (FIELD_COUNT - field_count)
        primal = means[U] + (means[VX] + means[VY]) / V_STEP_RATIO
        dual = means[PX] + means[PY] + sum(means[QXX:]) * V_STEP_RATIO
        return math.sqrt(means[U]), math.sqrt(primal), math.sqrt(dual)

    def get_image(self, out: Array | None = None) -> Array:
        """Return a copy of the current u, in `out` if that is given."""
        u = np.empty(self.shape, np.float32) if out is None else out
        map_in_threads(partial(Band.store_image, out=u), self.bands)
        return u
