"""`Denoiser`: the one interface through which searches and predictors call a denoiser."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hyperdn_lib.denoisers.operator import Operator, Shape
from hyperdn_lib.denoisers.search_space import Hyperparameter, Params, SearchSpace, validate_number
from hyperdn_lib.image.axes import ChannelAxis, ImageStack
from hyperdn_lib.image.conversion import Array, to_finite_float, to_float32
from hyperdn_lib.image.intensity import UNIT_RANGE, IntensityRange
from hyperdn_lib.image.measurements import MeasurementStack
from hyperdn_lib.utils.bound_values import describe_bound_values
from hyperdn_lib.utils.file_reads import record_reads

BoundSolver = Callable[[Params, float], Array]  # (params, tol) → the denoised image


class DenoiserError(ValueError):
    """A denoiser raised an exception, or did not return a finite image with its input's shape."""


class Denoiser:
    """A function `f(y, **params)` that returns a denoised image, with a search range for each parameter.

    Parameters
    ----------
    function : callable or torch.nn.Module
        Takes the image as float32, and returns an image of the same shape. A module takes and returns a batch.
    *hyperparameters : Hyperparameter
        Parameters that are specified in full, as an alternative to `ranges`.
    name : str, optional
        The name by which predictors identify the denoiser. The default is the function's name.
    differentiable : bool
        Whether the function takes and returns torch tensors.
    terms : (str, str)
        Names for the data term and the prior. A predictor shares its embeddings between equal names.
    needs_gain : bool
        Whether the function also takes the camera's `gain=` and `read_noise=`.
    settings : dict, optional
        Any other values that distinguish this denoiser from another with the same name. Label files record them.
    operator : callable or deepinv.physics.Physics, optional
        For an inverse problem, the linear map A in y = A·x + noise. `function` then takes the measurements y, of any
        shape, and returns an estimate of x. Both are written in torch if `differentiable` is set.
    **ranges
        For each parameter: `(low, high)` on a log scale, `(low, high, "linear")`, `(low, high, "int")`, or a set
        of names or numbers.

    Attributes
    ----------
    space : SearchSpace
        The hyperparameters and their ranges.
    has_warm_start : bool
        Whether `bind` starts each solve from the previous solution.
    has_approximation : bool
        Whether `bind` takes `approximate=True`, for a faster solver whose PSNR is within hundredths of a dB.
    has_chroma_weight : bool
        Whether luminance and chrominance have separate weights.
    has_weight_maps : bool
        Whether it has per-pixel weights, which it adds to an array that is passed as `weights=`.
    is_built_in : bool
        A search may expand the ranges of a built-in denoiser, but never those of a user's.
    is_thread_safe : bool
        Whether several frames may be denoised at once, in threads.

    Examples
    --------
    >>> from scipy.ndimage import gaussian_filter
    >>> blur = Denoiser(lambda y, width: gaussian_filter(y, width, axes=(0, 1)), width=(0.2, 5))
    >>> blur(np.ones((4, 4), np.float32), width=1.0).shape
    (4, 4)
    """

    solve_batch: Callable[[Array, Sequence[Params]], Iterable[Array]] | None = None  # solves many candidates at once
    operator: Operator | None = None
    device = "cpu"  # "cuda" keeps the denoiser in one process
    has_warm_start = has_approximation = has_chroma_weight = has_weight_maps = is_built_in = False
    is_thread_safe = False

    def __init__(
        self,
        function: Callable[..., Any],
        /,
        *hyperparameters: Hyperparameter,
        name: str | None = None,
        differentiable: bool = False,
        terms: tuple[str, str] = ("other", "other"),
        needs_gain: bool = False,
        settings: dict[str, Any] | None = None,
        operator: Any = None,
        **ranges: Any,
    ) -> None:
        if not callable(function):
            raise TypeError(f"a denoiser is a function f(y, **parameters); got {function!r}")
        if isinstance(operator, tuple | list | set | frozenset):  # the range of a parameter that is named "operator"
            ranges, operator = ranges | {"operator": operator}, None
        if hasattr(function, "forward") and hasattr(function, "state_dict"):  # `isinstance` would import torch
            from hyperdn_lib.denoisers.torch_module import SingleImageModule

            function = SingleImageModule(function)
            self.device = function.get_reference_tensor().device.type
        continuous_count = sum(Hyperparameter.from_spec(key, spec, 2).is_continuous for key, spec in ranges.items())
        for key, spec in ranges.items():
            parameter = Hyperparameter.from_spec(key, spec, points={1: 11, 2: 6}.get(continuous_count, 4))
            # The first parameter keeps the default role of the regularisation weight.
            hyperparameters += (replace(parameter, role=f"own {key}") if hyperparameters else parameter,)
        if not hyperparameters:
            raise ValueError("name at least one parameter and its range, such as h=(0.003, 0.5)")
        self.function, self.differentiable, self.space = function, differentiable, SearchSpace(hyperparameters)
        self.name: str = name or str(getattr(function, "__name__", "denoiser"))
        self.data_term, self.prior = terms
        self.needs_gain, self.settings, self.bound_values = needs_gain, settings or {}, describe_bound_values(function)
        self.removes_impulses = self.data_term == "huber"
        if operator is not None:
            self.operator = Operator(operator, takes_tensors=differentiable)
            description = self.operator.describe()
            self.bound_values = ", ".join(filter(None, [self.bound_values, f"operator={description}"]))
            self.settings = self.settings | {"operator": description}

    def __repr__(self) -> str:
        return f"Denoiser({self.name!r}: {', '.join(self.space.names)})"

    def __call__(self, y: Array, **params: Any) -> Array:
        camera_params = self.pop_camera_params(params)
        self.validate_params(params)
        return self.apply(y, params | camera_params)

    @cached_property
    def _image_shapes(self) -> dict[Shape, Shape]:
        return {}

    def find_image_shape(self, y: Array) -> Shape:
        """Return the shape of the result for `y`. With an operator, the first `y` of each shape costs one solve."""
        if self.operator and y.shape not in self._image_shapes:
            params = self.space.decode_point((self.space.lower + self.space.upper) / 2)
            observed = {"gain": 0.01, "read_noise": 0.0} if self.needs_gain else {}
            image_shape = self.apply(UNIT_RANGE.normalise(y), params | observed).shape
            self.operator.validate(image_shape, y.shape)
            self._image_shapes[y.shape] = image_shape
        return self._image_shapes.get(y.shape, y.shape)

    def validate_pair(self, y: Array, x: Array) -> None:
        """Raise ValueError unless the result for `y` has the shape of the clean image `x`."""
        if (image_shape := self.find_image_shape(y)) != x.shape:
            raise ValueError(f"the result of {self.name} and x differ in shape: {image_shape} and {x.shape}")

    def make_stack(self, y: ArrayLike, channel_axis: ChannelAxis = "auto") -> ImageStack:
        """Split a user's input into frames: of an image or, with an operator, of measurements."""
        if self.operator:
            return MeasurementStack(y, channel_axis, partial(self._infer_measurement_range, self.operator))
        return ImageStack(y, channel_axis)

    def _infer_measurement_range(self, operator: Operator, y: Array) -> IntensityRange:
        return operator.infer_intensity_range(to_finite_float(y), self.find_image_shape(y))

    def measure(self, x: Array) -> Array:
        """Return the noise-free measurements of the image `x`, which are `x` itself without an operator."""
        return self.operator(x) if self.operator else x

    def bind(self, y: Array, **observed: float) -> BoundSolver:
        """Return a solver for the image `y`, which a search calls many times. `observed` holds the noise levels."""
        return lambda params, tol: self.apply(y, params | observed)

    def solve_to_tolerance(self, y: Array, params: Params, tol: float) -> Array:
        """Denoise from a cold start. Denoisers without a stopping criterion ignore `tol`."""
        return self(y, **params)

    def apply(self, y: Array, params: Params) -> Array:
        """Call the function without validating `params`, and validate the image that it returns."""
        arguments = ", ".join(
            f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}" for key, value in params.items()
        )
        try:
            # Both arrays are copied: the function may modify its input, and may reuse its output buffer.
            with nullcontext() if self.is_built_in else record_reads(f"denoiser {self.name}"):
                result = (self._apply_to_tensors if self.differentiable else self.function)(y.copy(), **params)
            result = np.asarray(result).copy()
        except Exception as error:
            raise DenoiserError(f"{self.name}({arguments}) raised {type(error).__name__}: {error}") from error
        if self.operator and result.ndim not in (2, 3):
            raise DenoiserError(f"{self.name}({arguments}) must return an H×W or H×W×C image; got shape {result.shape}")
        if not self.operator and result.shape != y.shape:
            raise DenoiserError(
                f"{self.name}({arguments}) changed the shape from {y.shape} to {result.shape}. "
                "For an inverse problem, pass operator= to hd.Denoiser."
            )
        if result.dtype.kind not in "fu":
            raise DenoiserError(
                f"{self.name}({arguments}) returned {result.dtype}, not floats on the 0–1 scale or unsigned integers"
            )
        if not np.isfinite(result).all():
            raise DenoiserError(f"{self.name}({arguments}) returned NaN or infinite values")
        return to_float32(result)

    def _apply_to_tensors(self, y: Array, /, **params: Any) -> Array:
        import torch

        from hyperdn_lib.utils.devices import use_full_precision

        discrete = [parameter.name for parameter in self.space.hyperparameters if not parameter.is_continuous]
        tensors = {key: torch.tensor(params[key], dtype=torch.float32) for key in params if key not in discrete}
        with use_full_precision():
            return self.function(torch.tensor(y), **params | tensors).cpu().numpy()

    def validate_params(self, params: Params) -> None:
        if set(params) != set(self.space.names):
            raise TypeError(
                f"{self.name} takes {', '.join(self.space.names)}; got {', '.join(params) or 'no parameter'}"
            )
        for parameter in self.space.hyperparameters:
            parameter.validate(params[parameter.name])

    def pop_camera_params(self, params: Params) -> Params:
        """If the denoiser needs `gain` and `read_noise`, remove them from `params`, validate them and return them."""
        if not self.needs_gain:
            return {}
        if "gain" not in params:
            raise TypeError(f"{self.name} needs gain= (and read_noise=, if there is any); hd.predict estimates both")
        gain, read_noise = params.pop("gain"), params.pop("read_noise", 0.0)
        validate_camera(gain, read_noise)
        return {"gain": float(gain), "read_noise": float(read_noise)}

    @property
    def strength_index(self) -> int | None:
        """The index of the regularisation weight, or None if it is unknown, as it is for a user's denoiser."""
        indices = [index for index, parameter in enumerate(self.space.hyperparameters) if parameter.role == "lam"]
        return indices[0] if self.is_built_in and len(indices) == 1 else None

    def scale_strength(self, params: Params, factor: float) -> Params:
        """Multiply the regularisation weight, and the parameters that are relative to it, by `factor`.

        If the weight is unknown, set `blend=factor` instead, with which `solve_frame` scales the change to the image.
        """
        if self.strength_index is None:
            if "blend" in self.space.names:
                raise ValueError(f"strength= needs another name for {self.name}'s parameter blend")
            return params | {"blend": factor}
        return params | {
            parameter.name: float(factor * params[parameter.name])
            for parameter in self.space.hyperparameters
            if self.space.names[self.strength_index] in (parameter.name, parameter.relative_to)
        }

    def get_intensity_exponents(self) -> dict[str, int]:
        """Return, for each parameter that has a unit, the power of intensity that is its unit."""
        return {"gain": 1, "read_noise": 1} if self.needs_gain else {}

    def rescale_params(self, params: Params, factor: float) -> Params:
        """Return the equivalent parameters for an image whose values are multiplied by `factor`."""
        exponents = self.get_intensity_exponents()
        return params | {name: value * factor ** exponents[name] for name, value in params.items() if name in exponents}

    def denormalise_params(self, params: Params, intensity_range: IntensityRange) -> Params:
        """Convert parameters for the 0–1 scale to those that `hd.solve` needs for an image in `intensity_range`."""
        if intensity_range == UNIT_RANGE:
            return params
        if conflicts := {"black", "white"} & set(self.space.names):
            raise ValueError(f"{self.name} needs an image on 0–1, or another name for its parameter {conflicts.pop()}")
        bounds = {"black": intensity_range.black, "white": intensity_range.white}
        return self.rescale_params(params, intensity_range.span) | bounds

    def normalise_params(self, params: Params) -> tuple[Params, IntensityRange]:
        """Invert `denormalise_params`: return the parameters for the 0–1 scale, and the intensity range."""
        bounds = {name: params[name] for name in ("black", "white") if name in params and name not in self.space.names}
        for name, value in bounds.items():
            validate_number(name, value, positive=False)
        intensity_range = IntensityRange(**{name: float(value) for name, value in bounds.items()})
        validate_number("white − black", intensity_range.span)
        params = {name: value for name, value in params.items() if name not in bounds}
        return params if intensity_range == UNIT_RANGE else self.rescale_params(
            params, 1 / intensity_range.span
        ), intensity_range


def validate_camera(gain: Any, read_noise: Any) -> None:
    """Raise ValueError unless `gain` is positive and `read_noise` is non-negative."""
    validate_number("gain", gain)
    if read_noise != 0:
        validate_number("read_noise", read_noise)
