"""A label set as batches of tensors."""

from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hyperdn_lib.denoisers.base import Denoiser
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.predictor.conditioning import Condition
from hyperdn_lib.predictor.network import Network
from hyperdn_lib.search.labels import LabelSet
from hyperdn_lib.search.surfaces import SplineSurfaces
from hyperdn_lib.utils.cache import NPY_CODEC, Cache, CacheTask
from hyperdn_lib.utils.cache_keys import compute_cache_key


class Batch(NamedTuple):
    """A batch of labels from a single source."""

    inputs: Tensor
    condition: Condition
    best_points: Tensor  # the oracle's search coordinates
    rows: Tensor  # indices into `dataset`
    dataset: LabelDataset

    @property
    def denoiser(self) -> Denoiser:
        return self.dataset.labels.source.resolved_denoiser

    def compute_regret(self, points: Tensor) -> Tensor:
        """The gap to the oracle in dB at each of these search coordinates."""
        return self.dataset.surfaces.compute_regret(self.rows, points)


class LabelDataset:
    """Labels and their images, preprocessed by the network's encoder and held on its device.

    Draw 0 is the labelled image. The other `draw_count - 1` draws resample the noise at the same levels, and a
    quarter of them keep only the green channel.
    """

    def __init__(self, labels: LabelSet, network: Network, draw_count: int = 1, cache: Cache | None = None) -> None:
        self.labels, self.network, self.draw_count, self.cache = labels, network, draw_count, cache
        if operator := labels.source.resolved_denoiser.operator:
            operator.require_images(labels.make_sample(0)[0].shape)
        network.register_denoiser(labels.source.resolved_denoiser)
        self.condition = network.make_condition(labels.source.resolved_denoiser, labels.source.noise, labels.observed)
        self.best_points = torch.tensor(labels.points).float().to(network.device)

    @cached_property
    def surfaces(self) -> SplineSurfaces:
        return SplineSurfaces(self.labels)

    def prepare_inputs(self, draw: int) -> Array:
        inputs = []
        for index in range(len(self.labels)):
            y = self.labels.make_sample(index, draw)[1].image
            if draw and (index + draw) % 4 == 0 and y.ndim == 3:
                y = y[..., 1]
            inputs.append(self.network.encoder.prepare(y))
        return np.stack(inputs, dtype=np.float32)

    def load_inputs(self, draw: int) -> Array:
        """Cached inputs are memory-mapped, and shared by all label sets of the same noisy images."""
        if self.cache is None:
            return self.prepare_inputs(draw)
        code = type(self).prepare_inputs, self.network.encoder, type(self.labels.source).make_sample
        key = compute_cache_key(code, self.labels.images_key, draw, weights=False)
        return self.cache.get_or_compute("features", [CacheTask(key, partial(self.prepare_inputs, draw))], NPY_CODEC)[0]

    @cached_property
    def inputs(self) -> list[Tensor]:
        """The inputs of all labels, one tensor for each draw."""
        return [torch.from_numpy(self.load_inputs(draw)).to(self.network.device) for draw in range(self.draw_count)]

    def make_batch(self, rows: Tensor, training: bool = False) -> Batch:
        """With `training`, each input comes from a random draw, and the batch is augmented."""
        device = self.network.device
        device_rows = rows.to(device, non_blocking=True)
        inputs = self.inputs[0][device_rows]
        if training:
            draws = torch.randint(self.draw_count, rows.shape)
            for draw in range(1, self.draw_count):
                inputs[draws == draw] = self.inputs[draw][rows[draws == draw]]
            inputs = self.network.encoder.augment(inputs)
        return Batch(inputs, self.condition.select_rows(device_rows, device), self.best_points[device_rows], rows, self)
