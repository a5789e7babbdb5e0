"""Image quality metrics."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from hyperdn_lib.image.axes import ChannelAxis
from hyperdn_lib.image.conversion import Array, get_full_scale, to_finite_float, to_numeric_array
from hyperdn_lib.image.intensity import UNIT_RANGE, IntensityRange, infer_clean_range

MSE_FLOOR = 1e-10  # a perfect estimate scores 100 dB
Metric = Callable[[Array, Array], float]  # (estimate, clean) → a score; higher is better


class MetricError(ValueError):
    """A metric function raised an exception or returned a non-finite value."""


def _clip_estimate(estimate: Array, clean: Array) -> Array:
    """Clip to 0–1, extended to include the values of `clean`."""
    return np.clip(estimate, min(clean.min(), 0), max(clean.max(), 1))


def compute_mse(estimate: Array, clean: Array) -> float:
    """Return the mean squared error of the clipped estimate."""
    error = _clip_estimate(estimate, clean)
    error -= clean
    return float(np.square(error, out=error).mean())


def convert_mse_to_psnr(mse: ArrayLike) -> Array:
    """Convert mean squared errors on 0–1 to PSNR in dB."""
    return -10 * np.log10(np.maximum(mse, MSE_FLOOR))


def _normalise_pair(estimate: ArrayLike, clean: ArrayLike, data_range: float | None = None) -> tuple[Array, Array]:
    """Return both images as float32, with the range of `clean` mapped to 0–1."""
    u, x = to_numeric_array(estimate), to_numeric_array(clean)
    if u.shape != x.shape or not x.size:
        raise ValueError(f"the two images are empty or differ in shape: {u.shape} and {x.shape}")
    if data_range is None:
        intensity_range = UNIT_RANGE if x.dtype.kind == "u" else infer_clean_range(to_finite_float(x))
    elif 0 < data_range < np.inf:
        span, values = data_range / get_full_scale(x), to_finite_float(x)
        black = 0.0 if values.min() >= 0 and values.max() <= span else float(values.min())
        intensity_range = IntensityRange(black, black + span)
    else:
        raise ValueError(f"data_range must be a positive, finite number; got {data_range!r}")
    u, x = (intensity_range.normalise(image.reshape(1, -1)).reshape(image.shape) for image in (u, x))
    return u, x


def psnr(
    estimate: ArrayLike, clean: ArrayLike, data_range: float | None = None, channel_axis: ChannelAxis = "auto"
) -> float:
    """Compute the peak signal-to-noise ratio. The estimate is clipped to the range, and no border is cropped.

    Parameters
    ----------
    estimate, clean : array_like
        Images of equal shape.
    data_range : float, optional
        White minus black, in the units of `clean`. The default is the maximum of an unsigned dtype. For other dtypes
        it is 1 or an 8- to 16-bit maximum if one fits `clean`, and otherwise the range of `clean`.
    channel_axis : int, None or "auto"
        Accepted for consistency with the other functions. It has no effect, since all samples have equal weight.

    Returns
    -------
    float
        The PSNR in dB, at most 100.

    Examples
    --------
    >>> round(psnr([[0.6]], [[0.5]])), round(psnr([[310.0]], [[300.0]], data_range=1000))
    (20, 40)
    """
    return float(convert_mse_to_psnr(compute_mse(*_normalise_pair(estimate, clean, data_range))))


def compute_ssim(estimate: Array, clean: Array) -> float:
    """Return scikit-image's structural similarity of one frame, with the range and the clipping of `psnr`."""
    from skimage.metrics import structural_similarity

    u, x = (np.atleast_3d(image) for image in _normalise_pair(estimate, clean))
    return float(structural_similarity(_clip_estimate(u, x), x, data_range=1, channel_axis=-1))


def get_metric_name(metric: str | Metric) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__)


def resolve_metric(metric: str | Metric) -> Metric | None:
    """Return a metric function that validates its results, or None for "psnr", which the searches compute directly."""
    if not callable(metric) and metric not in ("psnr", "ssim"):
        raise ValueError(f"metric must be 'psnr', 'ssim' or a function f(estimate, clean); got {metric!r}")
    function, name = metric if callable(metric) else compute_ssim, get_metric_name(metric)

    def evaluate_metric(estimate: Array, clean: Array) -> float:
        try:
            score = float(function(estimate.copy(), clean.copy()))
        except Exception as error:
            raise MetricError(f"the metric {name} raised {type(error).__name__}: {error}") from error
        if not np.isfinite(score):
            raise MetricError(f"the metric {name} returned {score}")
        return score

    return None if metric == "psnr" else evaluate_metric
