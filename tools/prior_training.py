"""Trains the bundled diffusion prior by denoising score matching."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hyperdn_lib.data.datasets import sample_crops
from hyperdn_lib.denoisers.diffpir.unet import DATA_STD, SmallUNet
from hyperdn_lib.image.conversion import Array, to_uint8
from hyperdn_lib.utils.devices import DEVICE
from hyperdn_lib.utils.rng import make_rng
from tools.muon import train_with_muon

PATCH_SIZE, BATCH_SIZE = 48, 12


def sample_training_batch(crops: Sequence[Array], rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Return randomly rotated and flipped patches on the scale −1…1, 10% of them grey, and a noise level for each."""
    patches = []
    for index in rng.integers(len(crops), size=BATCH_SIZE):
        top, left = rng.integers(len(crops[index]) - PATCH_SIZE + 1, size=2)
        x = crops[index][top : top + PATCH_SIZE, left : left + PATCH_SIZE]
        x = np.rot90(x, int(rng.integers(4)))[:: rng.choice([-1, 1])]
        patches.append(x.mean(axis=2, keepdims=True).repeat(3, axis=2) if rng.random() < 0.1 else x)
    # 93% of the levels lie where DiffPIR's result depends on the prior; the others cover the whole schedule.
    log_sigmas = np.where(
        rng.random(BATCH_SIZE) < 0.93, rng.normal(-2.1, 0.95, BATCH_SIZE), rng.uniform(-4.7, 5.1, BATCH_SIZE)
    )
    pixels = torch.tensor(np.stack(patches)).float().permute(0, 3, 1, 2)
    return pixels / 127.5 - 1, torch.tensor(np.exp(log_sigmas)).float()


def train_prior(
    dataset: str, step_count: int, cache_directory: Path, network: SmallUNet | None = None, max_sigma_ratio: float = 1
) -> SmallUNet:
    """Train `network`, or a new one, on crops of `dataset`. An interrupted run resumes from `cache_directory`.

    The true noise level is up to `max_sigma_ratio` times the level that the network receives. DiffPIR's iterates
    contain residual noise from the data in addition to the sampler's own, so the prior must estimate the excess.
    """
    crops = [to_uint8(crop.load_pixels()) for crop in sample_crops(dataset, 192, min(step_count, 2400), (0.5, 1))]
    torch.manual_seed(0)
    network = (network or SmallUNet()).to(DEVICE)

    def compute_loss(step: int) -> Tensor:
        x, sigma = (tensor.to(DEVICE) for tensor in sample_training_batch(crops, make_rng("prior", step)))
        input_sigma = sigma if max_sigma_ratio == 1 else sigma / max_sigma_ratio ** torch.rand_like(sigma)
        estimate = network(x + sigma[:, None, None, None] * torch.randn_like(x), input_sigma)
        # The square root gives flat patches about the same weight as textured ones.
        return ((estimate - x).square().mean((1, 2, 3)) * (sigma**-2 + DATA_STD**-2)).sqrt().mean()

    train_with_muon(network, compute_loss, step_count, cache_directory, max_gradient_norm=0.3)
    return network.cpu()
