"""Inference with one trained network."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyperdn_lib.denoisers.base import Denoiser, Params
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.noise.base import Noise
from hyperdn_lib.predictor.network import Network
from hyperdn_lib.utils.devices import use_full_precision


@dataclass
class TrainedModel:
    """A network and the configurations that it was trained on."""

    network: Network
    known: list[tuple[str, str]]  # (denoiser name, noise key)
    notes: dict[str, Any] = field(default_factory=dict)  # training metadata: labels, seed, commit and history

    def prepare_input(self, y: Array) -> Tensor:
        """Preprocess one image into a batch of size 1 on the network's device."""
        return torch.tensor(self.network.encoder.prepare(y)[None], dtype=torch.float32, device=self.network.device)

    def predict_point(self, inputs: Tensor, denoiser: Denoiser, noise: str | Noise, observed: Params) -> Array:
        """`predict_points` for the result of `prepare_input`."""
        return self.predict_points(inputs, denoiser, noise, [observed])[0]

    @use_full_precision()
    def predict_points(
        self, inputs: Tensor, denoiser: Denoiser, noise: str | Noise, observed: Sequence[Params]
    ) -> Array:
        """Eq. 2: the search coordinates for a batch of prepared images, clipped to the training labels' bounds."""
        with self.network.limit_threads():
            outputs = self.network.eval()(inputs, self.network.make_condition(denoiser, noise, observed))
        points = self.network.decode_outputs(outputs, denoiser).cpu().numpy().astype(float)
        return np.clip(points, *self.network.get_bounds(denoiser))

    def predict_images(
        self, images: Sequence[Array], denoiser: Denoiser, noise: str | Noise, observed: Sequence[Params]
    ) -> Array:
        """`predict_points` for images of one shape."""
        inputs = torch.from_numpy(np.array(self.network.encoder.prepare_batch(images), np.float32))
        return self.predict_points(inputs.to(self.network.device), denoiser, noise, observed)
