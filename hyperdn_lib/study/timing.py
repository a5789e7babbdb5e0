"""The hardware description, the time of a label, and the time and memory of a predictor's forward pass."""

import os
import time
import tracemalloc
from collections.abc import Callable
from functools import cache

import numpy as np
import pandas as pd
import torch
from cpuinfo import get_cpu_info
from joblib import cpu_count

from hyperdn_lib import api, denoisers
from hyperdn_lib.denoisers.base import Denoiser
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.inference.predictor import Predictor
from hyperdn_lib.search.labels import LabelSet
from hyperdn_lib.utils.devices import DEVICE


@cache
def describe_hardware() -> str:
    """Return the CPU model, the core count and the GPU model."""
    gpu = f", {torch.cuda.get_device_name()}" if DEVICE == "cuda" else ", no GPU"
    return f"{get_cpu_info().get('brand_raw', 'CPU')}, {cpu_count()} cores{gpu}"


def measure_peak_bytes(function: Callable[[], object], on_gpu: bool) -> int:
    """Return the peak memory of a call. On a CPU, tracemalloc measures NumPy's, and the profiler measures torch's."""
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # silences the profiler's messages on stderr
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        tracemalloc.start()
        function()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    allocations = sorted(
        (event.start_ns(), event.nbytes()) for event in profiler.kineto_results.events() if event.name() == "[memory]"
    )
    return peak + np.cumsum([0, *(size for _, size in allocations)]).max()


def measure_throughput(predictor: Predictor, shape: tuple[int, int], batch_size: int) -> dict[str, float | str]:
    """Return a row of Table 6: the time and memory of preparing a float32 batch and running the network on it.

    On a GPU, the prepared images are already in device memory, as in the paper.
    """
    network, device = predictor.network.eval(), predictor.network.device
    images = np.random.default_rng(0).random((batch_size, *shape, 3), np.float32)
    condition = network.make_condition(denoisers.L2_TV, "gaussian", [{}] * batch_size)

    def prepare_batch() -> torch.Tensor:
        return torch.tensor(np.stack([network.encoder.prepare(y) for y in images]), device=device)

    gpu_batch = prepare_batch() if device.type == "cuda" else None

    @torch.no_grad()
    def time_forward_pass() -> float:
        start = time.perf_counter()
        with network.limit_threads():
            network(prepare_batch() if gpu_batch is None else gpu_batch, condition).cpu()
        return 1000 * (time.perf_counter() - start)

    durations_ms = pd.Series([time_forward_pass() for _ in range(4)][1:])
    peak = measure_peak_bytes(time_forward_pass, gpu_batch is not None) + (0 if gpu_batch is None else gpu_batch.nbytes)
    return {
        "shape": "×".join(map(str, shape)),
        "batch": batch_size,
        "batch_ms": durations_ms.mean(),
        "batch_ms_std": durations_ms.std(),
        "ms": durations_ms.mean() / batch_size,
        "images_per_s": 1000 * batch_size / durations_ms.mean(),
        "mb_per_image": peak / batch_size / 1e6,
        "device": device.type,
        "hardware": describe_hardware(),
    }


def time_oracles(labels: LabelSet) -> pd.DataFrame:
    """Repeat each label's search, and return its `pixels`, its denoiser `calls` and their `core_seconds`."""
    denoiser, durations, rows = labels.source.resolved_denoiser, [], []

    def solve_and_time(y: Array, **params: float) -> Array:
        start = time.process_time()
        u = denoiser(y, **params)
        durations.append(time.process_time() - start)
        return u

    timed_denoiser = Denoiser(solve_and_time, *denoiser.space.hyperparameters)
    for index in (0, *range(len(labels))):  # the first search also loads the compiled code
        x, sample = labels.make_sample(index)
        durations.clear()
        api.oracle(sample.image, x, timed_denoiser)
        rows.append({"pixels": x.shape[0] * x.shape[1], "calls": len(durations), "core_seconds": sum(durations)})
    return pd.DataFrame(rows[1:])
