"""Hyperparameter ranges, and the conversion between parameter values and search coordinates."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from hyperdn_lib.image.conversion import Array
from hyperdn_lib.utils.ranges import parse_range

Params = dict[str, Any]
MAX_SEARCH_CALLS = 300  # denoiser calls for a search over a space that is too large for a full grid


@dataclass(frozen=True)
class Hyperparameter:
    """One named parameter of a denoiser, and the grid on which the search for it starts.

    Searches move in *coordinates*: the value itself on a linear scale, and its log₁₀ on a log scale.

    Attributes
    ----------
    name : str
        The keyword by which the denoiser receives the value.
    grid : tuple of float
        The increasing values that a search evaluates first. The first and the last are the bounds.
    scale : {"log", "linear", "int", "named"}
        "int" is an integer parameter. "named" is a categorical one, whose grid holds the indices of `choices`.
    role : str
        Parameters with the same role share an output slot of the predictor.
    relative_to : str, optional
        Another parameter's name. The grid and the coordinate then hold the ratio to that parameter.
    noise_exponent : float, optional
        If the parameter is by definition proportional to a power of the noise level, that power.
    tie_break_penalty : float
        The oracle subtracts this many dB per unit of the coordinate, which selects one point on a flat ridge.
    choices : tuple
        The values of a categorical parameter.
    """

    name: str
    grid: tuple[float, ...]
    scale: str = "log"
    role: str = "lam"
    relative_to: str | None = None
    noise_exponent: float | None = None
    tie_break_penalty: float = 0.0
    choices: tuple[Any, ...] = ()

    @classmethod
    def from_bounds(cls, name: str, low: float, high: float, scale: str = "log", points: int = 9) -> Hyperparameter:
        """Create a parameter whose grid has `points` evenly spaced coordinates from `low` to `high`."""
        if scale == "int":
            grid = np.linspace(low, high, int(min(high - low, MAX_SEARCH_CALLS)) + 1).round()
        else:
            grid = (np.geomspace if scale == "log" else np.linspace)(low, high, points)
        return cls(name, tuple(grid.tolist()), scale)

    @classmethod
    def from_spec(cls, name: str, spec: Any, points: int) -> Hyperparameter:
        """Create a parameter from a keyword of `Denoiser`: `(low, high)`, `(low, high, scale)` or a set."""
        scale, values = parse_range(name, spec)
        if scale == "named":
            return cls(name, tuple(map(float, range(len(values)))), scale, choices=values)
        return cls.from_bounds(name, values[0], values[1], scale, points)

    @property
    def is_continuous(self) -> bool:
        return self.scale in ("log", "linear")

    def encode(self, value: Any) -> Any:
        """Convert a value, or an array of values, to coordinates."""
        if self.choices:
            return np.vectorize(self.choices.index, [float])(np.asarray(value, object))
        return np.log10(value) if self.scale == "log" else np.asarray(value, float)

    def decode(self, coordinate: Any) -> Any:
        """Convert one coordinate to a value."""
        if not self.is_continuous:
            return self.choices[round(coordinate)] if self.choices else round(coordinate)
        return 10**coordinate if self.scale == "log" else coordinate

    def validate(self, value: Any) -> None:
        """Raise ValueError unless `value` has this parameter's type and sign. It may lie outside the bounds."""
        if self.choices and value not in self.choices:
            raise ValueError(f"{self.name} must be one of {', '.join(map(repr, self.choices))}; got {value!r}")
        if self.scale == "int" and (isinstance(value, bool) or not isinstance(value, Integral)):
            raise ValueError(f"{self.name} must be an integer; got {value!r}")
        if self.is_continuous:
            validate_number(self.name, value, positive=self.scale == "log" or self.role == "gamma")


class SearchSpace:
    """The hyperparameters of one denoiser, in order. A *point* holds one coordinate for each of them.

    `axes` holds each parameter's grid in coordinates, and `lower` and `upper` are the corners of the space.

    >>> space = SearchSpace([Hyperparameter("lam", (0.01, 0.1, 1.0))])
    >>> space.decode_point(space.lower)
    {'lam': 0.01}
    """

    def __init__(self, hyperparameters: Iterable[Hyperparameter]) -> None:
        self.hyperparameters = tuple(hyperparameters)
        self.names = tuple(parameter.name for parameter in self.hyperparameters)
        self.has_known_noise_scaling = all(parameter.noise_exponent is not None for parameter in self.hyperparameters)
        self.axes = [parameter.encode(parameter.choices or parameter.grid) for parameter in self.hyperparameters]
        self.continuous_mask = np.array([parameter.is_continuous for parameter in self.hyperparameters])
        self.continuous_axes = [self.axes[index] for index in np.flatnonzero(self.continuous_mask)]
        self.lower, self.upper = (np.array([axis[index] for axis in self.axes]) for index in (0, -1))

    def decode_point(self, point: Any) -> Params:
        """Convert a point to parameter values: floats for an array, and tensors for a tensor."""
        coordinates = point.tolist() if isinstance(point, np.ndarray) else point
        values = {
            parameter.name: parameter.decode(coordinate)
            for parameter, coordinate in zip(self.hyperparameters, coordinates, strict=True)
        }
        return values | {
            parameter.name: values[parameter.name] * values[parameter.relative_to]
            for parameter in self.hyperparameters
            if parameter.relative_to
        }

    def encode_params(self, params: Params) -> Array:
        """Convert parameter values to a point. This is the inverse of `decode_point`."""
        values = params | {
            parameter.name: params[parameter.name] / params[parameter.relative_to]
            for parameter in self.hyperparameters
            if parameter.relative_to
        }
        return np.array([parameter.encode(values[parameter.name]) for parameter in self.hyperparameters])

    def find_active_bounds(self, point: Array) -> Array:
        """Return, for each coordinate, −1 within 1% of its lower bound, 1 within 1% of its upper bound, or else 0."""
        margin = 0.01 * (self.upper - self.lower) * [not parameter.choices for parameter in self.hyperparameters]
        return (point > self.upper - margin).astype(int) - (point < self.lower + margin)

    def describe_ranges(self) -> dict[str, Any]:
        """Return the ranges as JSON-compatible data, as a predictor's file stores them."""
        return {
            parameter.name: {"choices": parameter.choices}
            if parameter.choices
            else [parameter.grid[0], parameter.grid[-1], parameter.scale]
            for parameter in self.hyperparameters
        }

    def expand_range(self, index: int, direction: int) -> SearchSpace:
        """Return a copy in which parameter `index` reaches 30 times higher (`direction` 1) or lower (−1)."""
        hyperparameters, grid = list(self.hyperparameters), self.hyperparameters[index].grid
        grid = (*grid, 5 * grid[-1], 30 * grid[-1]) if direction > 0 else (grid[0] / 30, grid[0] / 5, *grid)
        hyperparameters[index] = replace(hyperparameters[index], grid=grid)
        return SearchSpace(hyperparameters)


def validate_number(name: str, value: Any, positive: bool = True) -> None:
    """Raise ValueError unless `value` is a finite real number and, if `positive` is set, greater than zero."""
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value) or (positive and value <= 0):
        raise ValueError(f"{name} must be a {'positive, finite' if positive else 'finite'} number; got {value!r}")
