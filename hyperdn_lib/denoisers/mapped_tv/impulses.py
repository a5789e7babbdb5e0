"""Impulse removal: a network marks the samples that are impulses, and only those are replaced."""

from functools import cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, pixel_shuffle, pixel_unshuffle

from hyperdn_lib.denoisers.mapped_tv.unet import (
    LINEAR_RANGE,
    UNet,
    compress_outliers,
    compute_local_mean,
    load_pretrained_network,
    pad_to_multiple,
)
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.utils.memo import memoise_in_block

WEIGHTS_FILE_NAME = "impulses.safetensors"


def _compute_median_of_three(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return b.clamp(torch.minimum(a, c), torch.maximum(a, c))


def _filter_median(y: Tensor) -> Tensor:
    """Return the median of the row medians of each 3×3 window."""
    y = pad(y, (1, 1, 1, 1), mode="reflect")
    rows = _compute_median_of_three(y[..., :-2], y[..., 1:-1], y[..., 2:])
    return _compute_median_of_three(rows[..., :-2, :], rows[..., 1:-1, :], rows[..., 2:, :])


def _sum_neighbours(y: Tensor) -> Tensor:
    """Return the sum over each 3×3 window, with weight 1 for the four nearest neighbours and 1/4 for the corners."""
    y = pad(y, (1, 1, 1, 1))
    rows = y[..., :-2] + 4 * y[..., 1:-1] + y[..., 2:]
    return (rows[..., :-2, :] + 4 * rows[..., 1:-1, :] + rows[..., 2:, :]) / 4 - 4 * y[..., 1:-1, 1:-1]


class ImpulseNetwork(UNet):
    """Predicts for each sample whether it is an impulse, and a correction to the mean of its other neighbours."""

    def __init__(self) -> None:
        super().__init__(input_width=50, widths=(24, 32, 32))
        self.tail = nn.Linear(24, 2 * 3 * 4)
        self.tail.weight.data *= 0.3

    def forward(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the B×C×H×W grey or RGB images `y` without their impulses, and the logit of each sample being one."""
        channel_count, compressed = y.shape[1], compress_outliers(y)
        median = _filter_median(_filter_median(compressed))
        residual = compressed - median
        log_scale = compute_local_mean((residual.abs() + 0.004).log().mean(1, keepdim=True), 4)
        scale = log_scale.exp()
        is_saturated = (y == 0) | (y == 1)
        is_extreme = (y == y.amin((2, 3), keepdim=True)) | (y == y.amax((2, 3), keepdim=True))
        sample_features = [
            2 * compressed - 1,
            (residual / scale / 2).asinh(),
            4 * residual.clamp(-1, 1),
            is_saturated.float() + is_extreme.float(),
        ]
        stacked = torch.cat([feature.expand(-1, 3, -1, -1) for feature in sample_features], 1)
        cell_scale = log_scale[..., ::2, ::2] / 2 + 2
        inputs = [pixel_unshuffle(stacked, 2), cell_scale, torch.full_like(cell_scale, channel_count == 1)]
        outputs = self.tail(self.compute_features(inputs).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        logits, correction = (half[:, :channel_count] for half in pixel_shuffle(outputs.contiguous(), 2).chunk(2, 1))
        logits = 4 * logits - 3
        # The mask is exactly 0 or 1 where the network is confident, so that other samples keep their exact values.
        mask = (1.1 * logits.sigmoid() - 0.05).clamp(0, 1)
        # A fraction of a hot pixel would still be a large error, so a sample far outside 0–1 is replaced whole.
        mask = torch.maximum(mask, (residual.abs() - LINEAR_RANGE).clamp(0, 1))
        estimate = median + _sum_neighbours((1 - mask) * residual) / (_sum_neighbours(1 - mask) + 0.2)
        return y.lerp(estimate + (scale + 0.03) * correction, mask), logits


@cache
def load_impulse_network() -> ImpulseNetwork:
    return load_pretrained_network(ImpulseNetwork, WEIGHTS_FILE_NAME)


@memoise_in_block
def apply_impulse_network(y: Array) -> tuple[Array, Array]:
    """Return the H×W×C grey or RGB image `y` without impulses, and the probability that each sample is an impulse."""
    height, width = y.shape[:2]
    planes = torch.from_numpy(pad_to_multiple(np.moveaxis(y, 2, 0)))
    repaired, logits = (output[0, :, :height, :width].movedim(0, 2) for output in load_impulse_network()(planes[None]))
    return repaired.numpy(), logits.sigmoid().numpy()
