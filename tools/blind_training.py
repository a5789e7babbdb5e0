"""The labels and the training of the network that `hd.denoise` uses."""

import numpy as np
import torch
from torch import Tensor

from hyperdn_lib.blind.classifier import NOISE_CLASSES, BlindNetwork
from hyperdn_lib.image.metrics import convert_mse_to_psnr
from hyperdn_lib.inference.predictor import Predictor
from hyperdn_lib.predictor.dataset import Batch
from hyperdn_lib.predictor.network import Network
from hyperdn_lib.predictor.training import TrainingConfig
from hyperdn_lib.predictor_plus.losses import compute_regret_loss
from hyperdn_lib.search.labels import STEPS_PER_DB, LabelSet, Source
from hyperdn_lib.study.sources import LabelCounts
from hyperdn_lib.study.study import Study

MAX_PSNR = 42  # dB; smaller errors are invisible, and must not dominate the loss


def plan_blind_sources(pool: str = "bsds500") -> LabelCounts:
    def make_source(denoiser: str, noise: str, dataset: str = pool, size: int = 80, max_scale: float = 3) -> Source:
        return Source(denoiser, noise, dataset, size, (0.4, max_scale), wide=True, tol=2e-3, precision=0.03)

    # Different sizes give the sources different crops. Camera crops are upscaled, since camera files are oversampled.
    # Noise-free crops are not, since upscaled film grain is indistinguishable from camera noise.
    return {
        make_source("colour-tv", "none", size=96, max_scale=1): 800,
        Source("colour-tv", "camera", pool, 112, (1, 5), wide=True, tol=3e-3, precision=0.05): 1200,
        make_source("colour-tv", "gaussian"): 900,
        make_source("colour-tv", "poisson", size=81): 300,
        make_source("colour-tv", "poisson-gaussian", size=82): 300,
        **{make_source("despeckled-tv", noise, size=64 + i): 300 for i, noise in enumerate(NOISE_CLASSES[5:])},
        make_source("colour-tv", "none", "drawings", 96, 1): 400,
        make_source("colour-tv", "gaussian", "drawings", 64, 1): 100,
        make_source("despeckled-tv", "bw-impulse", "drawings", 64, 1): 100,
        make_source("despeckled-tv", "none", max_scale=1): 100,
        make_source("despeckled-tv", "gaussian"): 100,
        make_source("colour-tgv", "none", size=48, max_scale=1): 64,
        make_source("colour-tgv", "camera", size=48): 64,
        make_source("colour-tgv", "gaussian", size=48): 64,
        make_source("l2-tv", "none", size=96, max_scale=1): 250,
        make_source("l2-tv", "camera", size=96): 250,
    }


def cap_surfaces(labels: LabelSet) -> LabelSet:
    """Add the MSE of `MAX_PSNR` to each surface, which limits its PSNR smoothly."""
    errors = (10 ** (-surface.astype(np.float64) / STEPS_PER_DB / 10) for surface in labels.table["surface"])
    surfaces = [convert_mse_to_psnr(mse + 10 ** (-MAX_PSNR / 10)) * STEPS_PER_DB for mse in errors]
    return LabelSet(labels.source, labels.table.assign(surface=surfaces))


def compute_blind_loss(network: Network, outputs: Tensor, batch: Batch) -> Tensor:
    """The regret plus the noise classifier's cross-entropy."""
    assert isinstance(network, BlindNetwork)
    target = torch.full_like(
        batch.rows, NOISE_CLASSES.index(batch.dataset.labels.source.resolved_noise.key), device=outputs.device
    )
    regret = compute_regret_loss(network, outputs, batch)
    return regret + 0.3 * torch.nn.functional.cross_entropy(network.classify_noise(batch.inputs), target)


def train_blind_predictor(study: Study) -> Predictor:
    label_sets = [cap_surfaces(labels) for labels in study.get_labels(plan_blind_sources())]
    config = TrainingConfig(
        compute_blind_loss,
        epochs=60,
        batch_size=40,
        learning_rate=1.5e-3,
        weight_decay=0.05,
        validation_count=7,
        draw_count=3,
    )
    return study.train(BlindNetwork, label_sets, config, seed_count=1)[0]
