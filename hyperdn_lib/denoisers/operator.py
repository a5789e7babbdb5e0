"""`Operator`: the linear map from an image to its measurements, in an inverse problem y = A·x + noise."""

import copy
import inspect
import zlib
from types import FunctionType
from typing import Any

import numpy as np

from hyperdn_lib.image.conversion import Array, to_numeric_array
from hyperdn_lib.image.intensity import UNIT_RANGE, IntensityRange, infer_clean_range
from hyperdn_lib.noise.estimation import compute_periodogram, estimate_sigma, estimate_sigma_from_spectrum
from hyperdn_lib.utils.bound_values import describe_bound_values
from hyperdn_lib.utils.rng import make_rng

Shape = tuple[int, ...]
MIN_IMAGE_CORRELATION = 0.25  # between a smooth image and its measurements, if those are an image
MAX_STOPBAND_GAIN = 0.03  # of the power at the weakest frequencies, for an operator that counts as a blur


class OperatorError(ValueError):
    """An operator raised an exception, is not linear, or does not match the measurements."""


class Operator:
    """Wraps a linear function of one H×W or H×W×C image, or a deepinv `Physics`, which takes a batch.

    `takes_tensors` says that the function is written in torch.
    """

    def __init__(self, function: Any, takes_tensors: bool = False) -> None:
        if not callable(function):
            raise TypeError(f"operator must be a linear function of an image, or a deepinv Physics; got {function!r}")
        self.is_physics = hasattr(function, "A") and hasattr(function, "state_dict")  # `isinstance` would import torch
        self.function = copy.deepcopy(function) if self.is_physics else function
        self.takes_tensors = takes_tensors or self.is_physics
        self.name = getattr(function, "__name__", type(function).__name__)

    def describe(self) -> str:
        """Return the name and the constants, such as a blur kernel's checksum, that tell it from its namesakes."""
        if self.is_physics:
            arrays = [tensor.cpu().numpy() for tensor in self.function.state_dict().values()]
        else:
            is_function = isinstance(self.function, FunctionType)
            values = inspect.getclosurevars(self.function).nonlocals if is_function else {}
            arrays = [value for value in values.values() if isinstance(value, np.ndarray)]
        checksums = [f"array {zlib.crc32(array.tobytes()):08x}" for array in arrays]
        return ", ".join(filter(None, [self.name, describe_bound_values(self.function), *checksums]))

    def apply_to_tensor(self, x: Any) -> Any:
        """Return the measurements of the tensor `x`, with their channels last and their gradient."""
        if not self.is_physics:
            return self.function(x)
        batch = (x[None] if x.ndim == 2 else x.permute(2, 0, 1))[None].contiguous()
        y = self.function.A(batch.to(next(self.function.buffers(), batch).device))[0].cpu()  # `A` adds no noise
        return y[0] if x.ndim == 2 and len(y) == 1 else y.movedim(0, -1)

    def __call__(self, x: Array) -> Array:
        """Return the measurements of `x` as float32."""
        try:
            if self.takes_tensors:
                import torch

                y = to_numeric_array(self.apply_to_tensor(torch.tensor(x.astype(np.float32))))
            else:
                y = to_numeric_array(self.function(x.astype(np.float32)))
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            raise OperatorError(f"the operator {self.name} failed on an image of shape {x.shape}. {problem}") from error
        if not np.isfinite(y).all():
            raise OperatorError(f"the operator {self.name} returned NaN or infinite values")
        return y.astype(np.float32)

    def validate(self, image_shape: Shape, measurement_shape: Shape) -> None:
        """Raise OperatorError unless this is a linear map between arrays of these shapes."""
        first, second = make_rng("operator").random((2, *image_shape), np.float32)
        combined = self(0.2 * first + 0.5 * second)
        if combined.shape != measurement_shape:
            raise OperatorError(
                f"the operator {self.name} maps an image of shape {image_shape} to shape {combined.shape}, "
                f"but y has shape {measurement_shape}"
            )
        if np.linalg.norm(combined - 0.2 * self(first) - 0.5 * self(second)) >= 1e-3 * np.linalg.norm(combined):
            raise OperatorError(
                f"the operator {self.name} must be linear and non-zero: it may not add noise or an offset, or clip"
            )

    def infer_intensity_range(self, y: Array, image_shape: Shape) -> IntensityRange:
        """Infer the range of the image behind the measurements `y`. Black is 0, as only scaling commutes with A."""
        reference = np.abs(self(make_rng("operator").random(image_shape, np.float32)))  # of an image with mean 0.5
        if 0.002 < 0.5 * np.abs(y).mean() / reference.mean() < 1.3:
            return UNIT_RANGE
        return infer_clean_range(np.array([0, np.abs(y).max() / reference.max()]))

    def returns_images(self, image_shape: Shape) -> bool:
        """Whether the measurements show the scene, as after blurring, masking or downsampling, unlike a sinogram."""
        from skimage.transform import resize

        correlations = []
        for coarse in make_rng("smooth probes").standard_normal((8, 8, 8, *image_shape[2:])):
            probe = resize(coarse, image_shape[:2], anti_aliasing=False)
            if (y := self(probe)).ndim not in (2, 3):
                return False
            grey_probe, grey_y = np.atleast_3d(probe).mean(axis=2), np.atleast_3d(y).mean(axis=2)
            correlations.append(np.corrcoef(resize(grey_probe, grey_y.shape).ravel(), grey_y.ravel())[0, 1])
        return bool(np.mean(correlations) > MIN_IMAGE_CORRELATION)

    def require_images(self, image_shape: Shape) -> None:
        """Raise ValueError unless the measurements are images, which is all that a predictor can read."""
        if not self.returns_images(image_shape):
            raise ValueError(
                f"the measurements of the operator {self.name} are not an image, and a predictor reads only images. "
                "Use hd.tune or hd.oracle instead."
            )

    def estimate_sigma(self, y: Array, image_shape: Shape) -> float:
        """Estimate the level of white noise in measurements that are an image.

        Tuning an inverse problem is sensitive to errors of a few percent. Behind a blur, the frequencies that it
        suppresses give that precision. Otherwise this is the estimator for denoising.
        """
        rows, columns = np.meshgrid(np.fft.fftfreq(image_shape[0]), np.fft.rfftfreq(image_shape[1]), indexing="ij")
        amplitude = 1 / (np.hypot(rows, columns)[..., None] + 1 / max(image_shape))  # that of a typical photograph
        input_power, output_power = np.zeros(()), np.zeros(())
        for index in range(8):
            white = np.atleast_3d(make_rng("spectrum probe", index).standard_normal(image_shape))
            probe = np.fft.irfft2(amplitude * np.fft.rfft2(white, axes=(0, 1)), image_shape[:2], axes=(0, 1))
            input_power = input_power + compute_periodogram(probe)
            output_power = output_power + compute_periodogram(self(probe.reshape(image_shape)))
        (input_low, input_high), (low, high) = (np.quantile(each, [0.15, 0.99]) for each in (input_power, output_power))
        is_blur = low / high < MAX_STOPBAND_GAIN * input_low / input_high
        return estimate_sigma_from_spectrum(y, output_power) if is_blur else estimate_sigma(y)

    def require_estimable_noise(self, image_shape: Shape, remedy: str) -> None:
        """Raise ValueError, ending in `remedy`, if the noise level cannot be estimated from the measurements."""
        if not self.returns_images(image_shape):
            reason = "its measurements are not an image"
        elif estimate_sigma(y := self(np.ones(image_shape))) > 0.01 * np.abs(y).mean():
            reason = "it adds a pattern, such as a random mask, that looks like noise"
        else:
            return
        raise ValueError(f"the noise level cannot be estimated behind the operator {self.name}: {reason}. {remedy}")
