"""The torch device, and contexts that separate the library's use of torch from the caller's settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.overrides import TorchFunctionMode

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RANDOM_FUNCTIONS = ("uniform_", "normal_", "kaiming_uniform_", "rand", "randn")  # all that weight initialisers call


def supports_bfloat16(device: str | torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Emulated bfloat16 is slower than float32."""
    if torch.device(device).type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.device(device).type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)


@contextmanager
def use_full_precision(enable_grad: bool = False) -> Iterator[None]:
    """Override the caller's autocast and gradient modes, which are local to a thread. It is also a decorator."""
    with (
        torch.autocast("cpu", enabled=False),
        torch.autocast(DEVICE, enabled=False),
        torch.inference_mode(False),
        torch.set_grad_enabled(enable_grad),
    ):
        yield


class PrivateGenerator(TorchFunctionMode):
    """A context in which this thread initialises weights without advancing torch's global generator.

    `torch.random.fork_rng` would not do: it restores a global state, which other threads may have changed meanwhile.
    """

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = {"generator": self.generator} if getattr(function, "__name__", "") in RANDOM_FUNCTIONS else {}
        return function(*args, **(kwargs or {}) | options)


@contextmanager
def limit_torch_threads(thread_count: int) -> Iterator[None]:
    """Set torch's intra-op thread count for the duration of the block."""
    previous_count = torch.get_num_threads()
    if previous_count == thread_count:  # also keeps a concurrent block from restoring this count as the global default
        yield
        return
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def get_constant(values: ArrayLike, like: torch.Tensor) -> torch.Tensor:
    """Return `values` with the dtype and device of `like`. It is cached, since each copy to a GPU waits for it."""
    array = np.asarray(values)
    return _make_constant(tuple(array.ravel().tolist()), array.shape, like.dtype, like.device)


@cache
def _make_constant(values: tuple, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):  # a later call may need it in a gradient
        return torch.tensor(values, dtype=dtype, device=device).reshape(shape)
