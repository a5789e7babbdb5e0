"""The U-Net that the map network and the impulse network share."""

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate

from hyperdn_lib.image.conversion import Array
from hyperdn_lib.utils.devices import PrivateGenerator
from hyperdn_lib.utils.files import WEIGHTS_DIRECTORY

SIZE_MULTIPLE = 8  # the height and the width of an input image are multiples of this
LINEAR_RANGE = 2.0  # `compress_outliers` does not change values up to this magnitude


def pad_to_multiple(planes: Array) -> Array:
    """Return a contiguous copy of C×H×W `planes`, reflected at the bottom and the right to the next valid size."""
    padding = [(0, 0), (0, -planes.shape[1] % SIZE_MULTIPLE), (0, -planes.shape[2] % SIZE_MULTIPLE)]
    return np.ascontiguousarray(np.pad(planes, padding, mode="reflect"))


def compress_outliers(y: Tensor) -> Tensor:
    """Compress large values logarithmically, so that a hot pixel or a light source does not dominate the features."""
    return y.clamp(-LINEAR_RANGE, LINEAR_RANGE) * (1 + (y.abs() / LINEAR_RANGE).clamp(min=1).log())


def compute_local_mean(planes: Tensor, upscale_factor: int) -> Tensor:
    """Return means over 12×12 windows, at `upscale_factor` / 4 times the resolution of `planes`."""
    means = avg_pool2d(avg_pool2d(planes, 4), 3, 1, 1, count_include_pad=False)
    return interpolate(means, scale_factor=upscale_factor, mode="bilinear")


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.second.weight.data *= 0.3

    def forward(self, features: Tensor) -> Tensor:
        return self.second(self.first(features).relu_()).add_(features)


class UNet(nn.Module):
    """A U-Net with three levels. Its input has one feature vector for each 2×2 cell of the image."""

    def __init__(self, input_width: int, widths: tuple[int, int, int]) -> None:
        super().__init__()
        self.head = nn.Conv2d(input_width, widths[0], 3, padding=1)
        self.encode, self.decode = (nn.ModuleList(map(ResidualBlock, levels)) for levels in (widths, widths[:2]))
        self.down = nn.ModuleList(nn.Conv2d(widths[i], widths[i + 1], 2, stride=2) for i in (0, 1))
        self.up = nn.ModuleList(nn.ConvTranspose2d(widths[i + 1], widths[i], 2, stride=2) for i in (0, 1))

    def compute_features(self, inputs: list[Tensor]) -> Tensor:
        """Return `widths[0]` features for each cell. The `inputs` are joined along their channel axis."""
        features, skips = self.head(torch.cat(inputs, 1).contiguous(memory_format=torch.channels_last)), []
        for level in (0, 1):
            skips.append(self.encode[level](features))
            features = self.down[level](skips[level])
        features = self.encode[2](features)
        for level in (1, 0):
            features = self.decode[level](self.up[level](features).add_(skips[level]))
        return features


def load_pretrained_network[Network: nn.Module](network_class: type[Network], file_name: str) -> Network:
    """Build a network with the weights that ship with the package."""
    with PrivateGenerator():
        network = network_class().float()
    network.load_state_dict(load_file(WEIGHTS_DIRECTORY / file_name))
    return network.to(memory_format=torch.channels_last).requires_grad_(False)  # type: ignore[call-overload]
