"""The paper's baseline: one small CNN for each configuration (after Afkham, Chung and Chung 2021)."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from hyperdn_lib.predictor.conditioning import Condition
from hyperdn_lib.predictor.encoders import Encoder
from hyperdn_lib.predictor.heads import PlainHead
from hyperdn_lib.predictor.losses import compute_slot_mse
from hyperdn_lib.predictor.network import Network
from hyperdn_lib.predictor.training import TrainingConfig


class ConvolutionalEncoder(Encoder):
    """Three blocks of 5×5 convolutions, pooled to 4×4."""

    width = 64 * 4 * 4

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential()
        for in_channels, out_channels in pairwise((3, 16, 32, 64)):
            self.blocks.extend([nn.Conv2d(in_channels, out_channels, 5, padding=2), nn.BatchNorm2d(out_channels)])
            self.blocks.extend([nn.MaxPool2d(2), nn.ReLU()])  # these commute; pooling first quarters the ReLU's cost
        self.blocks.extend([nn.AdaptiveAvgPool2d(4), nn.Flatten()])

    def forward(self, batch: Tensor) -> Tensor:
        return self.blocks(batch.contiguous(memory_format=torch.channels_last))


class PerConfigurationCNN(Network):
    """Appendix A's baseline network, which is not conditioned on the denoiser or the noise."""

    def __init__(self) -> None:
        super().__init__(ConvolutionalEncoder(), PlainHead, hidden=64, dropout=0)
        del self.conditions
        self.trunk = nn.Sequential()
        for in_features, out_features in pairwise((self.encoder.width, 256, 128, 64)):
            self.trunk.extend([nn.Linear(in_features, out_features), nn.ReLU()])

    def compute_features(self, batch: Tensor, condition: Condition) -> Tensor:
        return self.trunk(self.encoder(batch))


def make_cnn_config(label_count: int, max_crop_count: int) -> TrainingConfig:
    """The authors' schedule, with the epochs limited so that training processes about `max_crop_count` crops."""
    return TrainingConfig(
        compute_slot_mse,
        epochs=min(500 if label_count <= 2 else 100, math.ceil(max_crop_count / label_count)),
        batch_size=8,
        learning_rate=1e-3,
        final_learning_rate=1e-3,
        weight_decay=1e-3,
        warmup_fraction=0,
        validation_fraction=0,
        validation_count=1,
    )
