"""A readable description of the constants that a user's function has bound."""

import inspect
import zlib
from functools import partial
from numbers import Real
from types import FunctionType
from typing import Any

import numpy as np


def describe_bound_values(function: Any) -> str:
    """Describe the constants inside a partial, a closure or an object, which distinguish it from its namesakes.

    Predictor files store this text in their adapter and noise keys, so its format must not change.
    """
    if isinstance(function, partial):
        keywords = [f"{name}={_format_value(value)}" for name, value in sorted(function.keywords.items())]
        parts = _format_value(function.func), describe_bound_values(function.func), *map(_format_value, function.args)
        return ", ".join(filter(None, (*parts, *keywords)))
    owner = getattr(function, "__self__", getattr(function, "module", function))
    if hasattr(owner, "solve_to_tolerance"):  # a `Denoiser`, whose attributes are not the function's constants
        return ""
    values: dict[Any, Any] = dict(getattr(owner, "__dict__", {}))
    if isinstance(function, FunctionType):
        values |= dict(inspect.getclosurevars(function).nonlocals) | dict(enumerate(function.__defaults__ or ()))
    constants = {
        str(name): _format_value(value)
        for name, value in values.items()
        if isinstance(value, Real | str | tuple | FunctionType) and not str(name).startswith(("_", "training"))
    }
    return ", ".join(f"{name}={text}" for name, text in sorted(constants.items()))


def _format_value(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_format_value, value))})"
    if isinstance(value, np.ndarray):
        return f"array {zlib.crc32(value.tobytes()):08x}"
    return str(value) if isinstance(value, Real | str | None) else getattr(value, "__name__", type(value).__name__)
