"""Two small networks that decide for a whole image: how to remove impulses, and how much of the smoothing to undo.

Each was trained on synthetic examples, on the dB that it loses to the best decision (`tools.decision_training`).
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from hyperdn_lib.blind.classifier import classify_noise, predict_colour_params
from hyperdn_lib.denoisers import DESPECKLED_TV
from hyperdn_lib.denoisers.base import Params
from hyperdn_lib.denoisers.mapped_tv.unet import load_pretrained_network
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.patches import extract_patches
from hyperdn_lib.noise.estimation import compute_power_spectrum
from hyperdn_lib.predictor_plus.features import compute_bin_means

WEIGHTS_FILE_NAME = "decisions.safetensors"
IMPULSE_OPTIONS = None, "impulses", "despeckle"  # no removal, or the parameter of `mapped-tv` that selects a method
STATISTIC_COUNT = 370  # the length of the classifier's input
MEMBER_COUNT = 4  # perceptrons in each ensemble


def make_impulse_params(option: str | None, statistics: Tensor) -> Params:
    """Return the parameters of `mapped-tv` for one of `IMPULSE_OPTIONS`."""
    if option == "despeckle":
        noise = classify_noise(statistics, with_impulses=True)
        return {option: predict_colour_params(statistics, DESPECKLED_TV, noise)["lam"]}
    return {option: True} if option else {}


def _join_features(statistics: Tensor, energies: list[Array], others: list[float]) -> Tensor:
    logs = np.log10(np.concatenate(energies) + 1e-9)
    return torch.cat([statistics[0], torch.tensor([*logs, *others], dtype=torch.float32)])


def compute_impulse_features(statistics: Tensor, y: Array, repaired: Array, probabilities: Array) -> Tensor:
    """Join the `statistics` of `y` with a summary of what the impulse network would change in it."""
    change, is_marked = repaired - y, probabilities > 0.5
    histogram = np.bincount((8 * probabilities).astype(int).ravel().clip(max=7), minlength=8)
    masks = is_marked & (change > 0), is_marked & (change < 0), is_marked & ((y == 0) | (y == 1)), is_marked.all(axis=2)
    fractions = np.array([*histogram / y.size, *(mask.mean() for mask in masks)]) + 1e-5
    marked = [np.append(values[is_marked], np.float32(0)) for values in (change**2, repaired**2)]
    energies = [fractions, np.array([np.mean(change**2), 1.0001 - probabilities.max()])]
    return _join_features(statistics, [*energies, *(compute_bin_means(values) + 1e-5 for values in marked)], [])


def compute_guard_features(statistics: Tensor, y: Array, u: Array, levels: Params, is_noise_given: bool) -> Tensor:
    """Join the `statistics` of `y` with a summary of `y - u`, which looks like noise only if no detail was removed."""
    patches, kept = (extract_patches(image, 144) for image in (y, u))
    removed = patches - kept
    energy = np.mean(removed**2) + np.float32(1e-12)
    removed_power, power = (compute_power_spectrum(part).astype(np.float32) for part in (removed, patches))
    rows, columns = (np.diff(kept, axis=axis)[:, :15, :15] for axis in (1, 2))
    edges, strengths = (rows**2 + columns**2).mean(axis=0).ravel(), (removed[:, :15, :15] ** 2).mean(axis=0).ravel()
    energies = [
        np.array([energy, *np.square(list(levels.values())), np.mean(removed.mean(axis=0) ** 2) / energy]),
        *(
            compute_bin_means(values / energy) + 1e-3
            for values in (removed**2, removed_power, (removed**2).mean((0, 1, 2)))
        ),
        compute_bin_means(np.exp(np.log(power + np.float32(1e-9)).mean(axis=(0, 1, 2)))),  # each patch's spectral floor
        compute_bin_means(edges),
        np.array([part.mean() for part in np.array_split(strengths[edges.argsort()], 6)]) / energy + 1e-3,
    ]
    shifts = (0, 1), (1, 0), (1, 1), (0, 2), (2, 0)
    correlations = [np.mean(removed * np.roll(removed, shift, (1, 2))) / energy for shift in shifts]
    return _join_features(statistics, energies, [*correlations, is_noise_given])


def build_perceptron(input_width: int, output_width: int) -> nn.Sequential:
    layers = nn.Linear(input_width, 128), nn.GELU(), nn.Linear(128, 64), nn.GELU(), nn.Linear(64, output_width)
    return nn.Sequential(*layers)


class FeatureNetwork(nn.Module):
    """An ensemble of perceptrons on standardised features. Averaging their logits reduces the variance."""

    centre: Tensor
    scale: Tensor

    def __init__(self, input_width: int, output_width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(input_width))
        self.register_buffer("scale", torch.ones(input_width))
        self.members = nn.ModuleList(build_perceptron(input_width, output_width) for _ in range(MEMBER_COUNT))

    def standardise_features(self, features: Tensor) -> Tensor:
        return (features - self.centre) / self.scale

    def forward(self, features: Tensor) -> Tensor:
        standardised = self.standardise_features(features)
        return torch.stack([member(standardised) for member in self.members]).mean(0)


class DecisionNetworks(nn.Module):
    """`selector` gives a logit for each of `IMPULSE_OPTIONS`. `guard` gives the input of `to_restored_fraction`."""

    def __init__(self) -> None:
        super().__init__()
        self.selector = FeatureNetwork(STATISTIC_COUNT + 30, len(IMPULSE_OPTIONS))
        self.guard = FeatureNetwork(STATISTIC_COUNT + 57, 1)


def to_restored_fraction(logits: Tensor) -> Tensor:
    """Map the guard's output to 0–1, continuously. A confident output becomes exactly 0 or 1."""
    return (1.1 * logits.sigmoid() - 0.05).clamp(0, 1)


@cache
def load_decision_networks() -> DecisionNetworks:
    return load_pretrained_network(DecisionNetworks, WEIGHTS_FILE_NAME)
