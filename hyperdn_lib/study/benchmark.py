"""The timers, test images and competing solvers of the speed benchmark."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import numba
import numpy as np
import torch
from skimage.restoration import denoise_tv_chambolle

from hyperdn_lib.data import datasets
from hyperdn_lib.denoisers.tv.primal_dual import Model, Solver
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.noise.models import add_noise
from hyperdn_lib.utils.devices import limit_torch_threads

SIGMA, LAM, GAMMA = 0.1, 0.07, 1.5
Timer = Callable[[Callable[[], object]], float]  # returns the seconds that one call of a function takes


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Use `thread_count` threads in both our solvers and torch."""
    with limit_torch_threads(thread_count), patch.object(numba.config, "NUMBA_NUM_THREADS", thread_count):
        yield


def measure_seconds(
    function: Callable[[], object], min_duration_seconds: float = 0.4, clock: Callable[[], float] = time.perf_counter
) -> float:
    """Call `function` until `min_duration_seconds` have passed, and return the duration of the fastest call.

    For any other clock than the default, return the mean: on Windows, `process_time` advances in steps of 16 ms.
    """
    durations: list[float] = []
    while sum(durations) < min_duration_seconds:
        start = clock()
        function()
        durations.append(clock() - start)
    return min(durations) if clock is time.perf_counter else sum(durations) / len(durations)


def measure_interleaved(timers: Mapping[Any, Callable[[], float]], round_count: int) -> dict[Any, float]:
    """Return each timer's minimum over `round_count` rounds. A timer that takes over 30 seconds runs only once.

    The timers are interleaved, so that a temporary slowdown of the machine affects all of them.
    """
    minima, active = dict.fromkeys(timers, np.inf), dict(timers)
    for _ in range(round_count):
        for name, timer in list(active.items()):
            start = time.perf_counter()
            minima[name] = min(timer(), minima[name])
            if time.perf_counter() - start > 30:
                del active[name]
    return minima


def make_noisy_image(dataset: str, shape: list[int]) -> Array:
    """Return the centre of the data set's first photograph, padded by reflection if needed, with Gaussian noise."""
    x = datasets.sample_crops(dataset, 0, 1)[0].load_pixels()
    padding = [(max(side - actual + 1, 0) // 2,) * 2 for side, actual in zip(shape, x.shape, strict=False)]
    x = np.pad(x, [*padding, (0, 0)], mode="symmetric")
    top, left = ((actual - side) // 2 for side, actual in zip(shape, x.shape, strict=False))
    return add_noise(x[top : top + shape[0], left : left + shape[1]], "gaussian", 0, sigma=SIGMA).image


def compute_rms_difference(first: Array, second: Array) -> float:
    """Return the root-mean-square difference of two images."""
    return float(np.sqrt(np.square(first - second).mean()))


def find_min_iterations(solve: Callable[[Array, int], Array], y: Array, max_error: float) -> int:
    """Return the fewest iterations after which `solve` is within an RMS of `max_error` of TV's minimiser.

    The search is by bisection, on the central 256×384 pixels of `y`.
    """
    y = np.ascontiguousarray(y[(max(len(y) - 256, 0) // 2) :][:256, (max(y.shape[1] - 384, 0) // 2) :][:, :384])
    minimiser, low, high = Solver(y, tgv=False).solve(LAM, tol=2e-5), 0, 16
    while compute_rms_difference(solve(y, high), minimiser) > max_error:
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if compute_rms_difference(solve(y, middle), minimiser) > max_error else (low, middle)
    return high


def solve_chambolle(y: Array, iterations: int) -> Array:
    """Run scikit-image's TV in its fastest configuration: float32, contiguous channels and no stopping criterion."""
    channels = map(np.ascontiguousarray, np.moveaxis(y, -1, 0))
    return np.stack([denoise_tv_chambolle(channel, LAM, 0, iterations) for channel in channels], axis=-1)


def time_solver_iteration(y: Array, tgv: bool, measure: Timer = measure_seconds) -> float:
    """Return the seconds of one iteration of our TV or TGV solver, excluding its set-up."""
    solver, model = Solver(y, tgv), Model(LAM, np.inf, GAMMA * tgv)
    solver.run_iterations(16, 0.01, model)
    return measure(lambda: solver.run_iterations(16, 0.01, model)) / 16


def time_deepinv_iteration(y: Array, measure: Timer = measure_seconds) -> float:
    """Return the seconds of one float32 iteration of deepinv's TGV, excluding its set-up; NaN without deepinv."""
    if not find_spec("deepinv"):
        return np.nan
    from deepinv.models import TGVDenoiser

    batch, iteration_count = torch.tensor(np.moveaxis(y, -1, 0)[None].copy()), 2 if y.size > 2**22 else 12

    @torch.no_grad()
    def time_run(iterations: int) -> float:
        return measure(lambda: TGVDenoiser(n_it_max=iterations, crit=0)(batch, ths=LAM))

    return (time_run(1 + iteration_count) - time_run(1)) / iteration_count
