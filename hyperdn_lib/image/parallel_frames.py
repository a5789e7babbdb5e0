"""Runs a function on the small frames of a stack concurrently, with the same results as a loop."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched, starmap
from typing import Any

from hyperdn_lib.image.conversion import Array

# The frame sizes that `map_frames` runs in threads. Below this range, most of the time is spent in Python, which holds
# the GIL. Above it, the solvers divide each frame among the threads themselves.
THREADED_PIXEL_COUNTS = range(56**2, 384**2 + 1)
BATCH_PIXEL_COUNT = 2**16  # the maximum number of pixels in one batch of small frames
BUFFERED_BATCH_COUNT = 32  # batches whose results the threads hold in memory at once
# A worker process takes seconds to import torch, and holds about 400 MB. That cost is amortised only over many
# frames that are too small for threads to be efficient.
MAX_PROCESS_PIXEL_COUNT, MIN_FRAMES_PER_PROCESS, MAX_PROCESS_COUNT = 100**2, 400, 8


def _count_pixels(frames: Sequence[Array]) -> int:
    """Return the number of pixels in each frame."""
    return math.prod(frames[0].shape[:2])


def _choose_batch_size(frames: Sequence[Array]) -> int:
    return max(min(BATCH_PIXEL_COUNT // _count_pixels(frames), len(frames) // BUFFERED_BATCH_COUNT), 1)


def _run_batch[T](function: Callable[..., T], batch: Sequence[tuple]) -> list[T]:
    return list(starmap(function, batch))


def _run_indexed_batch[T](function: Callable[..., T], index: int, batch: Sequence[tuple]) -> tuple[int, list[T]]:
    return index, _run_batch(function, batch)


def map_frames[T](
    function: Callable[..., T], frames: Sequence[Array], *arguments: Sequence[Any], use_threads: bool
) -> Iterator[T]:
    """Yield `function(frame, *frame_arguments)` in order. With `use_threads`, small frames run concurrently."""
    calls = zip(frames, *arguments, strict=True)
    yield function(*next(calls))  # this call loads any kernels and weights, so that the threads do not each load them
    if len(frames) <= 2 or not use_threads or _count_pixels(frames) not in THREADED_PIXEL_COUNTS:
        yield from starmap(function, calls)
        return
    from hyperdn_lib.utils.jit import iterate_in_threads  # numba is slow to import

    batches = list(batched(calls, _choose_batch_size(frames), strict=False))
    for results in iterate_in_threads(partial(_run_batch, function), batches, BUFFERED_BATCH_COUNT):
        yield from results


def choose_process_count(frames: Sequence[Array]) -> int:
    """Return the number of worker processes for `map_frames_in_processes`, or 1 if they would not save time."""
    process_count = min(len(frames) // MIN_FRAMES_PER_PROCESS, MAX_PROCESS_COUNT)
    if process_count <= 1 or _count_pixels(frames) > MAX_PROCESS_PIXEL_COUNT:
        return 1
    from hyperdn_lib.utils.jit import get_thread_count  # numba is slow to import

    return min(process_count, get_thread_count())


def map_frames_in_processes[T](
    function: Callable[[Array], T], frames: Sequence[Array], process_count: int
) -> Iterator[T]:
    """Yield `function(frame)` in order, from worker processes. `function` must be picklable."""
    from hyperdn_lib.utils.parallel import run_in_parallel

    # joblib sends a view of a memory-mapped array as a file name, which omits any changes that are only in memory.
    calls = [(frame.copy(order="K"),) for frame in frames]
    batches = batched(calls, _choose_batch_size(frames), strict=False)
    tasks = [partial(_run_indexed_batch, function, index, batch) for index, batch in enumerate(batches)]
    completed, next_index = {}, 0
    for index, results in run_in_parallel(tasks, function, process_count):
        completed[index] = results
        while next_index in completed:
            yield from completed.pop(next_index)
            next_index += 1
