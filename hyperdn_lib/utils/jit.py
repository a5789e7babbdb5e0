"""numba decorators, and the thread pool that runs compiled functions."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numba

THREAD_NAME_PREFIX = "hyperdn"


def jit_compile(function: Any, nogil: bool = True, **options: Any) -> Any:
    """Compile `function` with numba. The machine code is cached on disk if numba finds a writable directory."""
    options |= {"nogil": nogil, "fastmath": True, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:
        return numba.njit(**options)(function)


# For functions that allocate nothing, and so need no reference counting. Inlining makes results reproducible: a call
# would link to either the freshly compiled or the cached copy of the function, and the two round differently.
jit_kernel = partial(jit_compile, _nrt=False, forceinline=True)
# For functions that take microseconds. A thread that releases the GIL waits longer than that to acquire it again.
jit_holding_gil = partial(jit_compile, nogil=False)


@cache
def _get_thread_pool(thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """Return a persistent pool, since new threads are slow to spread over the cores.

    `process_id` is part of the memoisation key, because a forked process inherits no threads.
    """
    return ThreadPoolExecutor(thread_count, THREAD_NAME_PREFIX)


def get_thread_count() -> int:
    """Return NUMBA_NUM_THREADS, which is the number of cores by default."""
    return numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]


def iterate_in_threads(
    function: Callable[[Any], Any], items: Sequence[Any], buffer_size: int | None = None
) -> Iterator[Any]:
    """Yield `function(item)` in order, from up to NUMBA_NUM_THREADS threads that run `buffer_size` items ahead."""
    thread_count = get_thread_count()
    # A nested call runs in its own thread: a pool whose threads all wait for the same pool would deadlock.
    if thread_count == 1 or len(items) <= 1 or threading.current_thread().name.startswith(THREAD_NAME_PREFIX):
        return map(function, items)
    return _get_thread_pool(thread_count, os.getpid()).map(function, items, buffersize=buffer_size)


def map_in_threads(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Return all the results of `iterate_in_threads`."""
    return list(iterate_in_threads(function, items))
