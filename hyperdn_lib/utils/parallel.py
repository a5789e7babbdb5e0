"""Run tasks in worker processes, after checking that the workers hold the same code as the calling process."""

import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any

import psutil
from joblib import Parallel, delayed, effective_n_jobs, parallel_config

from hyperdn_lib.utils.cache_keys import compute_cache_key

Task = Callable[[], Any]


def _exit_with_parent(parent_id: int) -> None:
    """Make a local worker exit when its parent does. A parent that is killed cannot stop its workers."""

    def watch_parent() -> None:
        with suppress(psutil.NoSuchProcess):  # `os.getppid` would not do: on Windows it never changes
            parent = psutil.Process(parent_id)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()


@cache
def _get_verified_keys() -> set[str]:
    """Return the cache keys that this worker has reproduced. As a global, the set would itself alter cache keys."""
    return set()


def _run_if_code_matches(index: int, task: Task, code: Any, expected_key: str) -> tuple[int, bool, Any]:
    """In a worker, return `index`, whether the task was run, and its result."""
    if expected_key not in _get_verified_keys() and compute_cache_key(code) != expected_key:
        return index, False, None
    _get_verified_keys().add(expected_key)
    return index, True, task()


def run_in_parallel(tasks: Sequence[Task], code: Any, jobs: int, scheduler: str | None = None) -> Iterator[Any]:
    """Yield the tasks' results in order of completion, from `jobs` local processes or a Dask `scheduler`.

    `code` holds the functions and objects that the tasks run. A worker imports the library again, so it misses a
    patch made in a notebook cell, and loads an edit that the calling process has not loaded. If a worker's cache key
    for `code` differs from the caller's, its tasks run in the calling process.
    """
    if not tasks or (not scheduler and min(effective_n_jobs(jobs), len(tasks)) <= 1):
        yield from (task() for task in tasks)
        return
    key, rejected_tasks, pre_dispatch = compute_cache_key(code), [], "2*n_jobs"
    with ExitStack() as contexts:
        # joblib restarts a worker whose memory has grown by 300 MB, as it does in training. No result is lost.
        contexts.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "A worker stopped while some jobs", UserWarning)
        if scheduler:
            from distributed import Client

            client = contexts.enter_context(Client(scheduler, set_as_default=False))
            contexts.enter_context(parallel_config("dask", client=client, wait_for_workers_timeout=0))
            jobs, pre_dispatch = 2**10, "all"  # a cluster may gain workers, so all tasks are submitted at once
        else:
            contexts.enter_context(parallel_config("loky", initializer=_exit_with_parent, initargs=(os.getpid(),)))
        parallel = Parallel(jobs, return_as="generator_unordered", batch_size=1, pre_dispatch=pre_dispatch)
        # `partial` binds the arguments: Dask scatters separate arguments to one worker, and loses them if it exits.
        calls = (delayed(partial(_run_if_code_matches, i, task, code, key))() for i, task in enumerate(tasks))
        for index, was_run, result in parallel(calls):
            if was_run:
                yield result
            else:
                rejected_tasks.append(tasks[index])
    if rejected_tasks:
        warnings.warn("the workers loaded other code than this process, so their tasks run here instead", stacklevel=2)
    yield from (task() for task in rejected_tasks)
