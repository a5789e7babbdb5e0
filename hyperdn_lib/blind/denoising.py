"""Blind denoising of one frame: choose the denoiser and its parameters, then solve."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hyperdn_lib.blind.analysis import SAMPLE_PIXEL_COUNT, ImageAnalysis, analyse_image
from hyperdn_lib.blind.classifier import (
    NOISE_CLASSES,
    compute_classifier_input,
    compute_noise_probabilities,
    sample_noisy_patches,
)
from hyperdn_lib.denoisers import DENOISERS, L2_TV, MAPPED_TV, get_denoiser, solve_frame
from hyperdn_lib.denoisers.base import Denoiser, Params
from hyperdn_lib.image.axes import get_channel_groups, stack_params
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.patches import sample_patches
from hyperdn_lib.image.regions import is_thin
from hyperdn_lib.inference.predictor import Predictor, load_pretrained, resolve_camera_levels
from hyperdn_lib.noise.base import Noise
from hyperdn_lib.noise.estimation import estimate_coarse_noise, estimate_sigma
from hyperdn_lib.noise.models import get_nearest_source_noise, restore_noise
from hyperdn_lib.search.oracle import search_oracle
from hyperdn_lib.search.tuning import tune_normalised
from hyperdn_lib.utils.memo import reuse_results

# `estimate_clean_if_correlated` uses these three thresholds.
MIN_COARSE_NOISE_RATIO = 2.5  # of the noise level at a four-pixel scale to the white noise level
MIN_CHROMA_NOISE_LEVEL = 0.03  # above that of any clean photograph's plainest patches
MIN_CAMERA_PROBABILITY = 0.3
Choice = dict[str, Any]  # with the keys "noise", "denoiser" and "params"


@dataclass(frozen=True)
class DenoiseResult:
    """The result of `hd.denoise`. `image` equals `solve(y, denoiser, **params)`.

    `denoiser`, `noise` and the values of `params` are lists if they differ between frames or channels.
    `weights` is the smoothing weight of each pixel, H×W for each frame. It is constant for every denoiser except
    `mapped-tv`: `lam` for a built-in denoiser, and 1 for any other.
    """

    image: Array
    denoiser: Any
    noise: Any
    params: dict[str, Any]
    weights: Array


def fit_params_to_mapped_tv(analysis: ImageAnalysis, denoiser: Denoiser) -> Params:
    """Return the parameters on 0–1 with which `denoiser` comes closest to `mapped-tv`, on a sample of the image."""
    if denoiser is MAPPED_TV:
        return analysis.mapped_tv_params
    if restore_noise(analysis.noise).has_impulses and denoiser.data_term in ("l2", "nll"):
        raise ValueError(
            f"{denoiser.name} cannot remove {analysis.noise} noise; despeckled-tv and the Huber denoisers can"
        )
    y, trained_noise = analysis.sample, get_nearest_source_noise(restore_noise(analysis.noise), denoiser.needs_gain)
    observed = resolve_camera_levels(y, trained_noise, None, None) if denoiser.needs_gain else {}
    target = MAPPED_TV(y, **analysis.mapped_tv_params)
    return search_oracle(y, target, denoiser, tol=2e-3, precision=0.02, observed=observed, expand_bounds=True).params


def infer_predictor_denoiser(predictor: Predictor, noise: str) -> Denoiser:
    """Return the denoiser that a user's predictor was last adapted to, or else its first one for `noise`."""
    adapted = [key for key, adapter in predictor.adapters.items() if adapter != load_pretrained().adapters.get(key)]
    configurations = predictor.configurations
    names = [adapted[-1].split("(")[0]] if adapted else [name for name, kind in configurations if kind == noise]
    names = names or [
        name for name, kind in configurations if restore_noise(kind).has_impulses == restore_noise(noise).has_impulses
    ]
    if not names or names[0] not in DENOISERS:
        raise ValueError(f"specify which denoiser= to use; the predictor supports {', '.join(adapted or names)}")
    return get_denoiser(names[0])


def select_predictor_noise(predictor: Predictor, denoiser: Denoiser, noise: Noise) -> str | Noise:
    """Return the noise for which to ask `predictor`, given the one that the user named or the classifier found."""
    if not noise.is_built_in:
        return noise
    nearest = get_nearest_source_noise(noise, denoiser.needs_gain)
    adapted = [kind for kind in (noise, nearest, *NOISE_CLASSES) if predictor.find_adapter(denoiser, kind)]
    # The classifier cannot find a user's noise, so a predictor that was extended to one is assumed to be meant for it.
    custom = [kind for kind in predictor.noises.values() if not kind.is_built_in and predictor.supports(denoiser, kind)]
    candidates: list[Any] = [*adapted, *custom, nearest]
    return candidates[0]


def choose_denoiser(y: Array, denoiser: Denoiser | None, noise: str, predictor: Predictor | None = None) -> Choice:
    """Choose the noise, denoiser and parameters for one grey or RGB image. `None` and "auto" leave a choice open."""
    if restore_noise(noise).is_absent:
        return {"noise": "none", "denoiser": "none", "params": {}}
    analysis = analyse_image(y, noise, allow_offset=not (denoiser and denoiser.needs_gain))
    noise = analysis.noise
    is_default = not (denoiser or predictor or restore_noise(noise).has_impulses)
    if is_thin(y) and is_default:  # too few rows for the map network
        params = tune_normalised(analysis.sample, L2_TV, "sure", expand_bounds=True).params
        return {"noise": noise, "denoiser": L2_TV, "params": L2_TV.denormalise_params(params, analysis.intensity_range)}
    if is_default and analysis.mapped_tv_params["restore"] == 1:
        return {"noise": noise, "denoiser": "none", "params": {}}  # the result of `mapped-tv`, without its rounding
    if predictor:
        denoiser = denoiser or infer_predictor_denoiser(predictor, noise)
        params = predictor.predict(y, denoiser, select_predictor_noise(predictor, denoiser, restore_noise(noise)))
    else:
        denoiser = denoiser or MAPPED_TV
        params = denoiser.denormalise_params(fit_params_to_mapped_tv(analysis, denoiser), analysis.intensity_range)
    nodata = {} if analysis.nodata is None else {"nodata": analysis.nodata}
    return {"noise": noise, "denoiser": denoiser, "params": params | nodata}


def merge_choices(choices: list[Choice]) -> Choice:
    """Merge the choices of several frames or channels into lists. A name that all of them share stays one name."""
    merged: Choice = {}
    for key in ("noise", "denoiser"):
        names = [choice[key] for choice in choices]
        merged[key] = names[0] if names == [names[0]] * len(names) and not isinstance(names[0], list) else names
    return merged | {"params": stack_params([choice["params"] for choice in choices])}


def solve_with_weights(y: Array, denoiser: Any, params: Params) -> tuple[Array, Array]:
    """Return the denoised image and its H×W smoothing weights. `denoiser` is a `Denoiser` or "none"."""
    if denoiser == "none" or not denoiser.has_weight_maps:
        weight = 0 if denoiser == "none" else params.get("lam", 1) if denoiser.is_built_in else 1
        return solve_frame(y, denoiser, params), np.full(y.shape[:2], weight, np.float32)
    weights = np.zeros(y.shape[:2], np.float32)
    u = solve_frame(y, denoiser, params | {"weights": weights})
    weights *= denoiser.normalise_params(params)[1].span
    return u, weights


def denoise_frame(
    y: Array, denoiser: Denoiser | None, noise: str, predictor: Predictor | None = None, strength: float = 1
) -> DenoiseResult:
    """Denoise one H×W or H×W×C frame without an alpha channel. Each channel group gets its own parameters."""
    if not 0 <= strength < np.inf:
        raise ValueError(f"strength is 0 or more, and 1 by default; got {strength!r}")
    choices, images, weight_sum = [], [], np.zeros((), np.float32)
    for group in [y] if y.ndim == 2 else [y[..., channels] for channels in get_channel_groups(y.shape[2])]:
        # A small image is its own sample, so the analysis has already solved it.
        with reuse_results(y.shape[0] * y.shape[1] <= SAMPLE_PIXEL_COUNT):
            choice = choose_denoiser(group, denoiser, noise if strength else "none", predictor)
            if (chosen := choice["denoiser"]) != "none" and strength != 1:
                choice["params"] = chosen.scale_strength(choice["params"], strength)
            image, weights = solve_with_weights(group, chosen, choice["params"])
        choices.append(choice | ({"denoiser": chosen.name} if chosen in DENOISERS.values() else {}))
        images.append(image)
        weight_sum = np.add(weights, weight_sum, out=weights)
    if len(images) == 1:
        return DenoiseResult(images[0], **choices[0], weights=weight_sum)
    return DenoiseResult(np.dstack(images), **merge_choices(choices), weights=weight_sum / len(images))


def estimate_clean_if_correlated(y: Array) -> Array | None:
    """Return an estimate of the clean frame if `y`'s noise is correlated, which biases SURE and R2R, and else None."""
    coarse_level = estimate_coarse_noise(y)
    if is_thin(y) or coarse_level < MIN_COARSE_NOISE_RATIO * estimate_sigma(y):
        return None
    has_chroma_noise = len(sample_patches(y, 16)) == 3 and coarse_level > MIN_CHROMA_NOISE_LEVEL
    probabilities = compute_noise_probabilities(compute_classifier_input(sample_noisy_patches(y)))
    if has_chroma_noise or probabilities["camera"] > MIN_CAMERA_PROBABILITY:
        return denoise_frame(y, None, "camera").image
    return None
