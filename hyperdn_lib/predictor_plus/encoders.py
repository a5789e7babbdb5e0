"""Image encoders whose inputs are the precomputed statistics of `features.py`, not pixels."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from hyperdn_lib.image.conversion import Array
from hyperdn_lib.predictor.encoders import Encoder
from hyperdn_lib.predictor_plus import features


class StatisticsEncoder(Encoder):
    """One linear layer and a GELU on multi-scale noise statistics."""

    uses_precomputed_features = True
    summarise = staticmethod(features.summarise_general)

    def __init__(self, width: int = 192) -> None:
        super().__init__(width=width)
        self.width = width
        self.layer = nn.Linear(len(self.prepare(np.zeros((1, 1)))), width)

    def prepare(self, y: Array) -> Array:
        return features.summarise_images(self.summarise, [y])[0]

    def prepare_batch(self, images: Sequence[Array]) -> Sequence[Array]:
        if type(self).prepare is not StatisticsEncoder.prepare:  # a subclass has other inputs than `summarise` gives
            return super().prepare_batch(images)
        return list(features.summarise_images(self.summarise, images))

    def forward(self, batch: Tensor) -> Tensor:
        return nn.functional.gelu(self.layer(batch))


class MixtureEncoder(StatisticsEncoder):
    """Adds statistics of the image with its impulses inpainted, since impulses dominate the general statistics."""

    def prepare(self, y: Array) -> Array:
        return np.concatenate([super().prepare(y), features.compute_inpainted_statistics(y)])


class WhitenedEncoder(StatisticsEncoder):
    """A linear layer on ZCA-whitened statistics, which are strongly correlated and informative in their differences."""

    is_residual = True
    centre: Tensor
    whitening: Tensor

    def __init__(self, width: int = 128) -> None:
        super().__init__(width)
        self.register_buffer("centre", torch.zeros(self.layer.in_features))
        self.register_buffer("whitening", torch.eye(self.layer.in_features))

    def calibrate(self, prepared: Iterable[Array]) -> None:
        if not self.centre.any():  # fine-tuning keeps the first calibration
            sample = torch.tensor(np.concatenate([inputs[:4096] for inputs in prepared]), dtype=torch.float64)
            variances, directions = torch.linalg.eigh(sample.T.cov(correction=0))
            self.centre.copy_(sample.mean(0))
            # The regulariser 0.3 limits the gain of low-variance directions, which contain only noise.
            self.whitening.copy_(directions / (variances + 0.3).sqrt() @ directions.T)

    def forward(self, batch: Tensor) -> Tensor:
        return self.layer((batch - self.centre) @ self.whitening)


class GaussianEncoder(WhitenedEncoder):
    """The encoder of the specialist for Gaussian noise."""

    summarise = staticmethod(features.summarise_gaussian)


class ImpulseEncoder(WhitenedEncoder):
    """The encoder of the specialist for pure impulse noise. It requires impulses that are exactly 0 or 1."""

    summarise = staticmethod(features.summarise_impulses)

    def supports_image(self, y: Array) -> bool:
        return features.has_saturated_impulses(y)
