"""Memoisation of functions of an image, which lasts only for one block of code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

import numpy as np

_results: ContextVar[dict[tuple, Any] | None] = ContextVar("results", default=None)


@contextmanager
def reuse_results(is_enabled: bool = True) -> Iterator[None]:
    """Within the block, a `memoise_in_block` function runs once for equal arguments in this thread."""
    token = _results.set({} if is_enabled else None)
    try:
        yield
    finally:
        _results.reset(token)


def memoise_in_block[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Decorate a pure function of an array and hashable arguments. Callers must not modify its result."""

    @wraps(function)
    def call_once(image: np.ndarray, *arguments: Any) -> Result:
        if (results := _results.get()) is None:
            return function(image, *arguments)
        key = function, image.shape, image.dtype, image.tobytes(), arguments
        if key not in results:
            results[key] = function(image, *arguments)
        return results[key]

    return call_once
