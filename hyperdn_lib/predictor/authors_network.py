"""The architecture of the authors' published checkpoint, expressed as a `Network`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hyperdn_lib.denoisers.base import Denoiser
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.predictor.conditioning import DEFAULT_VOCABULARY, SLOT_COUNT, Condition, ConditionEncoder
from hyperdn_lib.predictor.encoders import ConvNeXt, Encoder
from hyperdn_lib.predictor.heads import SlotReadout
from hyperdn_lib.predictor.network import Network


class AuthorsConvNeXt(ConvNeXt):
    """A `ConvNeXt` whose projections have no bias, and are pooled to 12×12 before they are averaged."""

    def __init__(self, name: str = "convnextv2_base", stages: Sequence[int] = (0, 1)) -> None:
        super().__init__(name, stages)
        pool: Any
        for pool in self.pools:
            pool[0].bias = None
            pool.append(nn.AdaptiveAvgPool2d(12))


def build_attribute_encoder(input_count: int, dropout: float) -> nn.Sequential:
    layers = nn.LayerNorm(input_count), nn.Linear(input_count, 32), nn.GELU(), nn.Dropout(dropout), nn.Linear(32, 16)
    return nn.Sequential(*layers)


class AuthorsConditionEncoder(ConditionEncoder):
    """Concatenates the embeddings of the prior (32 values), data term, noise flags and metadata (16 values each)."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.width, self.prior = 80, nn.Embedding(len(DEFAULT_VOCABULARY.priors), 32)
        self.noise, self.metadata = build_attribute_encoder(6, dropout), build_attribute_encoder(5, dropout)

    def forward(self, condition: Condition) -> Tensor:
        tokens = [self.prior(condition.prior), self.data_term(condition.data_term)]
        return torch.cat([*tokens, self.noise(condition.noise), self.metadata(condition.metadata)], dim=1)


class AuthorsReadout(SlotReadout):
    """The slot readout with an unscaled score, a linear term in the slot embedding, and a bias in the shortcut.

    The authors pack the active parameters from the left in the order λ, γ, δ, and index `gain`, `bias` and `shortcut`
    by those positions. The output is rearranged to this library's fixed slots (δ, λ, γ).
    """

    def __init__(self, hidden: int) -> None:
        super().__init__(hidden)
        self.shortcut, self.slot_offset = nn.Linear(hidden, SLOT_COUNT), nn.Linear(32, 1)

    def forward(self, h: Tensor, condition: Condition) -> Tensor:
        active = (condition.role != 0).long().roll(-1, dims=1)  # in the order λ, γ, δ
        packed_indices = (active.cumsum(1) - active).roll(1, dims=1)
        embeddings = self.role(condition.role) + self.scale(condition.scale)
        score = (self.query(h)[:, None] * self.key(embeddings)).sum(-1) + self.slot_offset(embeddings)[..., 0]
        terms = condition.data_term, condition.prior
        gain, bias = self.gain[terms], self.bias[terms] + self.shortcut(h)
        return gain.gather(1, packed_indices) * score + bias.gather(1, packed_indices)


class AuthorsNetwork(Network):
    """The authors' network. Predictions are clipped only for denoisers that fine-tuning has added."""

    def __init__(
        self,
        encoder: Encoder,
        head: Callable[[int], nn.Module] = AuthorsReadout,
        hidden: int = 512,
        dropout: float = 0.1,
    ) -> None:
        super().__init__(encoder, head, hidden, dropout)
        self.conditions = AuthorsConditionEncoder(dropout)
        width = encoder.width + self.conditions.width
        self.trunk[0], self.trunk[1] = nn.LayerNorm(width), nn.Linear(width, hidden)

    def get_bounds(self, denoiser: Denoiser) -> tuple[Array, Array]:
        if denoiser.name in self.vocabulary.ranges:
            return super().get_bounds(denoiser)
        return np.full_like(denoiser.space.lower, -np.inf), np.full_like(denoiser.space.upper, np.inf)
