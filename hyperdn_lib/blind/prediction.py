"""The parts of `hd.predict` that go beyond the pretrained predictors: colour denoisers, and very weak noise."""

from collections.abc import Callable

from hyperdn_lib.blind.classifier import compute_classifier_input, predict_colour_params, sample_noisy_patches
from hyperdn_lib.blind.denoising import choose_denoiser
from hyperdn_lib.denoisers.base import Denoiser, Params
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.intensity import infer_intensity_range
from hyperdn_lib.image.regions import is_thin
from hyperdn_lib.noise.estimation import estimate_sigma
from hyperdn_lib.noise.models import get_noise

MAX_WEAK_SIGMA = 4 / 255  # under the lowest level of the paper's range
MAX_BOUND_DISTANCE = 0.1  # in decades, from a weight that counts as clipped to the lower bound of its range


def extend_to_weak_noise(y: Array, denoiser: Denoiser, params: Params, predict: Callable[[Array], Params]) -> Params:
    """Return `params`, or lower ones if the weight of a TV or TGV denoiser was clipped to its range's lower bound.

    That weight is proportional to the intensities, so `predict` is given `y` on 0–1 with its contrast amplified.
    Amplified texture may pass for noise, so the lowest weight is used.
    """
    index, space = denoiser.strength_index, denoiser.space
    if index is None or denoiser.needs_gain or not denoiser.prior.endswith(("tv", "tgv")):
        return params
    normalised, intensity_range = denoiser.normalise_params(params)
    if space.encode_params(normalised)[index] > space.lower[index] + MAX_BOUND_DISTANCE:
        return params
    patches = intensity_range.normalise(sample_noisy_patches(y))
    if estimate_sigma(patches) > MAX_WEAK_SIGMA:
        return params
    details = patches - patches.mean()
    candidates = [denoiser.scale_strength(predict(0.5 + gain * details), 1 / gain) for gain in (2, 4, 8)]
    lowest = min(normalised, *candidates, key=lambda candidate: candidate[space.names[index]])
    return denoiser.denormalise_params(lowest, intensity_range)


def predict_colour_denoiser(y: Array, denoiser: Denoiser, noise: str) -> Params:
    """Predict the parameters of a denoiser with a chroma weight, for one frame.

    The classifier's network predicts them for white noise. In all other cases they are those of `hd.denoise`.
    """
    is_white = not (get_noise(noise).is_correlated or get_noise(noise).has_impulses)
    if not is_white or denoiser.removes_impulses or denoiser.has_weight_maps or is_thin(y):
        return choose_denoiser(y, denoiser, noise)["params"]

    def predict(patches: Array) -> Params:
        return predict_colour_params(compute_classifier_input(patches), denoiser, noise)

    intensity_range = infer_intensity_range(y)
    params = predict(intensity_range.normalise(sample_noisy_patches(y)))
    return extend_to_weak_noise(y, denoiser, denoiser.denormalise_params(params, intensity_range), predict)
