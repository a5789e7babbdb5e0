"""Trains the two networks of `hyperdn_lib.blind.decisions`, for the weights of `mapped-tv` that the package holds."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hyperdn_lib.blind import decisions
from hyperdn_lib.blind.analysis import BLOCK_SIZE
from hyperdn_lib.blind.classifier import compute_classifier_input
from hyperdn_lib.denoisers import MAPPED_TV
from hyperdn_lib.denoisers.mapped_tv import collapse_equal_channels, estimate_noise_levels
from hyperdn_lib.denoisers.mapped_tv.impulses import apply_impulse_network
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.image.validity import find_constant_pixels, sample_valid_region
from hyperdn_lib.utils.parallel import run_in_parallel
from hyperdn_lib.utils.rng import make_rng
from tools.map_examples import Example, make_training_example, split_photos

MSE_FLOOR = 3e-6  # 55 dB. A smaller error lowers the loss little
GUARD_MSE_FLOOR = 3e-5  # 45 dB. With a lower floor, clean examples dominate the loss and faint noise is kept
STATISTIC_NOISE, SUMMARY_NOISE = 0.6, 0.2  # in standard deviations. The many statistics are the easier to overfit
Label = dict[str, Tensor]


def draw_sample(dataset: str, index: int, is_validation: bool) -> Example:
    """Draw an example and keep its valid region, as `hd.denoise` does. A few become small images or strips."""
    rng = make_rng("decision example", index)
    photos = split_photos(dataset)[is_validation]
    # The exponent makes the rare kinds more frequent, since the difficult decisions are about them.
    images = np.dstack(make_training_example(photos, 1.2, index, rng.random() < 0.5, frequency_exponent=0.6)[0])
    side = rng.choice([rng.integers(8, 48), 64, 96, 128, 192], p=[0.06, 0.2, 0.4, 0.24, 0.1])
    images = images[:side, :side] if rng.random() < 0.98 else np.hstack(np.split(images[: 4 * rng.integers(1, 5)], 4))
    is_constant = find_constant_pixels(Example(*np.dsplit(images, 3)).noisy)
    x, y, without_impulses = np.dsplit(sample_valid_region(images, is_constant, BLOCK_SIZE), 3)
    channel_count = collapse_equal_channels(y).shape[2]
    return Example(*(np.ascontiguousarray(image[..., :channel_count]) for image in (x, y, without_impulses)))


def _run_option(x: Array, y: Array, statistics: Tensor, option: str | None) -> tuple[Tensor, Array]:
    """Return the guard's features, and the coefficients (a, b, c) of the MSE a + 2bt + ct² at restored fraction t."""
    if option:
        y = MAPPED_TV.remove_impulses(y, decisions.make_impulse_params(option, statistics))
        statistics = compute_classifier_input(y)
    levels = estimate_noise_levels(y)
    u = MAPPED_TV(y, lam=1.0, **levels)
    error, removed = (u - x).astype(float), (y - u).astype(float)
    coefficients = np.array([np.mean(error**2), np.mean(error * removed), np.mean(removed**2)])
    return decisions.compute_guard_features(statistics, y, u, levels, False), coefficients


def _compute_lowest_mse(coefficients: Array) -> float:
    a, b, c = coefficients
    fraction = np.clip(-b / (c + 1e-20), 0, 1)
    return float(a + 2 * b * fraction + c * fraction**2)


def label_example(dataset: str, index: int, is_validation: bool = False) -> Label:
    """Run the impulse options on one example. The guard's label is that of the best option."""
    x, y, without_impulses = draw_sample(dataset, index, is_validation)
    statistics, (repaired, probabilities) = compute_classifier_input(y), apply_impulse_network(y)
    has_impulses = not np.array_equal(y, without_impulses)
    runs = [
        _run_option(x, y, statistics, option) for option in decisions.IMPULSE_OPTIONS[: None if has_impulses else 1]
    ]
    errors = np.array([_compute_lowest_mse(coefficients) for _, coefficients in runs]) + MSE_FLOOR
    if (
        not has_impulses
    ):  # a removal then adds about the network's change to the error, and the name is wrong: 1 dB more
        errors = np.append(errors, [1.26 * (errors[0] + np.mean((repaired - y) ** 2))] * 2)
    guard_features, coefficients = runs[errors.argmin()]
    return {
        "impulse_features": decisions.compute_impulse_features(statistics, y, repaired, probabilities),
        "index": torch.tensor(index),
        "regrets": torch.tensor(10 * np.log10(errors / errors.min()), dtype=torch.float32),
        "guard_features": guard_features,
        "coefficients": torch.tensor(coefficients),
        "is_noisy": torch.tensor(not np.array_equal(x, without_impulses)),
    }


def compute_selector_loss(logits: Tensor, label: Label) -> Tensor:
    """Return the expected regret in dB, plus a cross-entropy that keeps a gradient for confident mistakes."""
    regrets = label["regrets"].clamp(max=12)
    cross_entropy = torch.nn.functional.cross_entropy(logits, (-3 * regrets).softmax(1))
    return (logits.softmax(1) * regrets).sum(1).mean() + 2 * cross_entropy


def compute_guard_loss(logits: Tensor, label: Label) -> Tensor:
    """Return the error in dB, in which the dB by which the result is worse than a noisy input count three times."""
    a, b, c = label["coefficients"].T
    fraction = decisions.to_restored_fraction(logits[:, 0])
    mse, input_mse = (a + 2 * b * fraction + c * fraction**2).clamp(min=0), (a + 2 * b + c).clamp(min=0)
    error_db = 10 * (mse + GUARD_MSE_FLOOR).log10()
    harm_db = (error_db - 10 * (input_mse + GUARD_MSE_FLOOR).log10()).relu()
    # A confident mistake has no gradient in those terms. A cross-entropy has one, in proportion to the dB at stake.
    smoothing_gain_db = 10 * ((input_mse + GUARD_MSE_FLOOR) / (a + GUARD_MSE_FLOOR)).log10()
    cross_entropy = torch.nn.functional.softplus(logits[:, 0] * smoothing_gain_db.sign())
    stakes = torch.where(smoothing_gain_db > 0, smoothing_gain_db.clamp(max=3), -smoothing_gain_db.clamp(min=-12))
    return (error_db + 2 * harm_db * label["is_noisy"] + 0.4 * stakes * cross_entropy).mean()


def _fit_network(
    network: decisions.FeatureNetwork,
    features: Tensor,
    labels: Label,
    compute_loss: Callable[..., Tensor],
    step_count: int,
) -> None:
    """Train with noise on the features, which prevents overfitting and makes the output vary slowly with them."""
    network.centre[:], network.scale[:] = features.mean(0), features.std(0) + 0.1
    is_statistic = torch.arange(len(network.scale)) < decisions.STATISTIC_COUNT
    features = network.standardise_features(features)
    noise_levels = torch.where(is_statistic, STATISTIC_NOISE, SUMMARY_NOISE)
    for member in network.members:
        optimiser = torch.optim.AdamW(member.parameters(), weight_decay=0.2, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, step_count)
        for _ in range(step_count):
            indices = torch.randint(len(features), (128,))
            noisy_features = features[indices] + noise_levels * torch.randn(len(indices), len(network.scale))
            optimiser.zero_grad()
            compute_loss(member(noisy_features), {name: values[indices] for name, values in labels.items()}).backward()
            optimiser.step()
            schedule.step()


def fit_decision_networks(examples: list[Label], step_count: int = 5000) -> decisions.DecisionNetworks:
    """Train new networks on the results of `label_example`."""
    torch.manual_seed(0)
    networks = decisions.DecisionNetworks()
    labels = {name: torch.stack([example[name] for example in examples]) for name in examples[0]}
    impulse_features, guard_features = labels.pop("impulse_features"), labels.pop("guard_features")
    _fit_network(networks.selector, impulse_features, labels, compute_selector_loss, step_count)
    # The last feature says whether the user has named the noise. That is true of some noisy examples and no clean one.
    guard_features[:, -1] = labels["is_noisy"] * (torch.rand(len(examples)) < 0.15)
    _fit_network(networks.guard, guard_features, labels, compute_guard_loss, step_count)
    return networks


def train_decision_networks(dataset: str, example_count: int) -> decisions.DecisionNetworks:
    """Label `example_count` examples on all cores, and train on them."""
    tasks = [partial(label_example, dataset, index) for index in range(example_count)]
    return fit_decision_networks(
        sorted(run_in_parallel(tasks, label_example, -1), key=lambda label: int(label["index"]))
    )
