"""The network that classifies an image's noise and predicts parameters for it."""

from functools import cache

import numpy as np
from torch import Tensor, nn

from hyperdn_lib.denoisers.base import Denoiser, Params
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.intensity import compute_robust_range
from hyperdn_lib.image.patches import extract_blocks, stack_vertically
from hyperdn_lib.image.regions import extract_noisy_region
from hyperdn_lib.inference.predictor import Predictor
from hyperdn_lib.noise.models import restore_noise
from hyperdn_lib.predictor_plus.encoders import StatisticsEncoder
from hyperdn_lib.predictor_plus.network import PlusNetwork
from hyperdn_lib.utils.devices import PrivateGenerator, use_full_precision
from hyperdn_lib.utils.files import WEIGHTS_DIRECTORY

BLIND_WEIGHTS_PATH = WEIGHTS_DIRECTORY / "blind.safetensors"
# The classifier's outputs, in order.
NOISE_CLASSES = (
    "none",
    "camera",
    "gaussian",
    "poisson",
    "poisson-gaussian",
    "bw-impulse",
    "rgb-impulse",
    "bw-impulse+gaussian",
    "rgb-impulse+gaussian",
    "bw-impulse+poisson",
)


class BlindNetwork(PlusNetwork):
    """`hyperdn+` with a second head that classifies the noise. The first head is conditioned on that class."""

    def __init__(self) -> None:
        super().__init__(StatisticsEncoder(), hidden=192)
        self.recogniser = nn.Sequential(nn.Linear(self.encoder.width, 96), nn.GELU(), nn.Linear(96, len(NOISE_CLASSES)))

    def classify_noise(self, batch: Tensor) -> Tensor:
        """Return the logits of `NOISE_CLASSES`."""
        return self.recogniser(self.encoder(batch))


@cache
def load_blind_predictor() -> Predictor:
    with PrivateGenerator():
        return Predictor.load(BLIND_WEIGHTS_PATH, BlindNetwork())


def sample_noisy_patches(y: Array) -> Array:
    """Return a column of patches from the noisy region of `y`, whose size does not grow with that of `y`."""
    return stack_vertically(extract_blocks(extract_noisy_region(y)))


def compute_classifier_input(y: Array) -> Tensor:
    """Return the 1×N statistics of a grey or RGB image on 0–1."""
    bounds = np.add(compute_robust_range(y), (-1, 1)).tolist()  # a hot pixel would dominate the statistics
    return load_blind_predictor().models[0].prepare_input(np.clip(y, *bounds))


def compute_noise_probabilities(statistics: Tensor) -> dict[str, float]:
    """Return the probability of each of `NOISE_CLASSES`."""
    network = load_blind_predictor().network
    with use_full_precision(), network.limit_threads():
        logits = network.classify_noise(statistics)[0]  # type: ignore[operator]
    return dict(zip(NOISE_CLASSES, logits.softmax(0).tolist(), strict=True))


def classify_noise(statistics: Tensor, with_impulses: bool = False) -> str:
    """Return the most probable class among those with impulses, or among those without."""
    probabilities = compute_noise_probabilities(statistics)
    return max(
        (noise for noise in NOISE_CLASSES if restore_noise(noise).has_impulses == with_impulses),
        key=probabilities.__getitem__,
    )


def predict_colour_params(statistics: Tensor, denoiser: Denoiser, noise: str) -> Params:
    """Predict a colour denoiser's parameters on the 0–1 scale."""
    return denoiser.space.decode_point(load_blind_predictor().models[0].predict_point(statistics, denoiser, noise, {}))
