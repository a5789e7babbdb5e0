"""The syntax in which `Denoiser` and `Noise` take the range of a parameter."""

import math
from numbers import Real
from typing import Any, NamedTuple

import numpy as np


class Range(NamedTuple):
    """`values` holds the two bounds if `scale` is "log", "linear" or "int", and all the choices if it is "named"."""

    scale: str
    values: tuple[Any, ...]

    def __str__(self) -> str:
        if self.scale == "named":
            return "|".join(map(str, self.values))
        return f"{self.values[0]:g} to {self.values[1]:g} {self.scale}".removesuffix(" log")

    def draw_value(self, rng: np.random.Generator) -> Any:
        """Draw a value uniformly on the range's scale."""
        if self.scale == "named":
            return self.values[rng.integers(len(self.values))]
        if self.scale == "int":
            return int(rng.integers(self.values[0], self.values[1], endpoint=True))
        return float(np.exp(rng.uniform(*np.log(self.values))) if self.scale == "log" else rng.uniform(*self.values))


def parse_range(name: str, spec: Any) -> Range:
    """Validate the range of the parameter `name`: `(low, high)` on a log scale, `(low, high, scale)`, or a set."""
    if isinstance(spec, set | frozenset):
        if len(spec) < 2 or not all(isinstance(choice, str | int | float | None) for choice in spec):
            raise ValueError(f"the range of {name} needs two or more names or numbers; got {spec!r}")
        return Range("named", tuple(sorted(spec, key=repr)))
    if not isinstance(spec, tuple | list) or len(spec) not in (2, 3):
        raise ValueError(
            f"the range of {name} must be (low, high), (low, high, 'linear' or 'int') or a set; got {spec!r}"
        )
    low, high, scale = spec[0], spec[1], spec[2] if len(spec) == 3 else "log"
    if scale not in ("log", "linear", "int"):
        raise ValueError(f"the scale of {name} must be 'log', 'linear' or 'int'; got {scale!r}")
    if not all(isinstance(bound, Real) for bound in (low, high)) or not -math.inf < low < high < math.inf:
        raise ValueError(f"the range of {name} needs finite bounds with low < high; got ({low}, {high})")
    if scale == "int" and (low % 1 or high % 1):
        raise ValueError(f"the range of {name} needs integer bounds; got ({low}, {high})")
    if scale == "log" and low <= 0:
        raise ValueError(f"a log-scale range must be positive; for {name}, write ({low}, {high}, 'linear')")
    return Range(scale, (low, high))
