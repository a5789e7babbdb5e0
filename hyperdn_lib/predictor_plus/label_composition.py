"""Labels for a noise mixture, composed from the error surfaces of its components.

Errors from independent noises are approximately additive. Three surfaces of one crop (with impulses, with the other
noise, and noise-free) therefore approximate the mixture's surface, without running the denoiser on the mixture.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.metrics import MSE_FLOOR, convert_mse_to_psnr
from hyperdn_lib.noise.models import mix_noises
from hyperdn_lib.search.grid import find_spline_peaks, make_spline_basis
from hyperdn_lib.search.labels import LabelSet, compute_image_checksum, pack_surface

SHIFT_PER_SIGMA = 0.25  # decades of δ/λ for each unit of σ; fitted on 100 crops with bw impulse + Gaussian noise


@dataclass(frozen=True)
class ComponentErrors:
    """One crop's mean squared errors on the denoiser's grid, under each noise component and without noise."""

    impulse: Array
    other: Array
    clean: Array
    amount: float  # the fraction of samples that impulses replace
    sigma: float  # the RMS of the other noise
    ratios: Array  # the grid's first axis, log₁₀ δ/λ


CompositionRule = Callable[[ComponentErrors], Array]


def sum_errors(errors: ComponentErrors) -> Array:
    """The sum of both errors, minus the smoothing bias that each of them includes."""
    return errors.impulse + errors.other - errors.clean


def sum_spared_errors(errors: ComponentErrors) -> Array:
    """Like `sum_errors`, with the other noise's error weighted by the fraction of samples without an impulse."""
    return errors.impulse + (1 - errors.amount) * (errors.other - errors.clean)


def sum_and_shift_errors(errors: ComponentErrors) -> Array:
    """`sum_errors`, shifted toward smaller δ/λ: removing an impulse among noisy neighbours needs a stronger prior."""
    shifted_ratios = np.minimum(errors.ratios + SHIFT_PER_SIGMA * errors.sigma, errors.ratios[-1])
    log_errors = np.log(np.maximum(sum_errors(errors), MSE_FLOOR))
    return np.exp(np.tensordot(make_spline_basis(errors.ratios)(shifted_ratios), log_errors, axes=1))


# The keys appear in result tables.
COMPOSITION_RULES = {"summed": sum_errors, "spared": sum_spared_errors, "shifted": sum_and_shift_errors}


def compose_labels(
    impulse: LabelSet, other: LabelSet, clean: LabelSet, rule: CompositionRule = sum_and_shift_errors
) -> LabelSet:
    """Labels for the images that contain both the impulses of `impulse` and the noise of `other`."""
    source, seeds = (
        replace(impulse.source, noise=mix_noises(impulse.source.noise, other.source.noise).key),
        impulse.table["seed"],
    )
    for labels in (other, clean):
        if replace(labels.source, noise=source.noise) != source or not labels.table["seed"].equals(seeds):
            raise ValueError(f"{labels.name} and {impulse.name} must share their denoiser and their crops")
    space, mixture = source.resolved_denoiser.space, LabelSet(source, impulse.table)
    errors = [10 ** (-labels.surfaces / 10) for labels in (impulse, other, clean)]
    rows, surfaces = [], []
    for index, (impulse_error, other_error, clean_error) in enumerate(zip(*errors, strict=True)):
        x, noisy = mixture.make_sample(index)
        levels = noisy.levels
        sigma = levels["sigma"] if "sigma" in levels else (levels["gain"] * float(x.mean())) ** 0.5
        components = ComponentErrors(impulse_error, other_error, clean_error, levels["amount"], sigma, space.axes[0])
        surfaces.append(surface := convert_mse_to_psnr(rule(components)))
        columns = {
            "check": compute_image_checksum(noisy.image),
            "psnr": surface.max(),
            "surface": pack_surface(surface),
        }
        rows.append(impulse.rows[index] | levels | columns | {"seconds": 0.0})
    for row, peak in zip(rows, find_spline_peaks(np.array(surfaces), space.axes), strict=True):
        row.update({f"best_{name}": value for name, value in space.decode_point(peak).items()})
    return LabelSet(source, pd.DataFrame(rows), is_composed=True)
