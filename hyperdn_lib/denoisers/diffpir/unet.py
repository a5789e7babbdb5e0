"""The network of the bundled diffusion prior, which is small enough to train and to sample on a CPU."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

DATA_STD = 0.5  # the standard deviation of photographs on the scale −1…1


class GatedBlock(nn.Module):
    """A residual block that the noise level scales and shifts. Its gates make shrinkage easy to learn."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.level = nn.Linear(32, 2 * width)

    def forward(self, features: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.level(embedding)[..., None, None].chunk(2, dim=1)
        values, gates = torch.addcmul(shift, self.first(features), 1 + scale).chunk(2, dim=1)
        gates = gates.contiguous(memory_format=torch.channels_last)
        return features + self.second(torch.cat([values * gates.sigmoid(), gates.relu()], dim=1))


class SmallUNet(nn.Module):
    """Estimates x₀ from x₀ + σ·ε, at a half, a quarter and an eighth of the image's resolution.

    The U-Net's input and output are scaled to unit variance at every noise level (Karras et al. 2022).
    """

    def __init__(self) -> None:
        super().__init__()
        widths = 32, 48, 64
        self.level = nn.Sequential(nn.Linear(1, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU())
        self.head, self.tail = nn.Conv2d(12, 32, 3, padding=1), nn.Conv2d(32, 12, 3, padding=1)
        self.gate = nn.Conv2d(32, 32, 1)
        self.down = nn.ModuleList(nn.Conv2d(widths[i], widths[i + 1], 2, stride=2) for i in (0, 1))
        self.up = nn.ModuleList(nn.ConvTranspose2d(widths[i + 1], widths[i], 2, stride=2) for i in (0, 1))
        self.encode = nn.ModuleList(GatedBlock(width) for width in widths)
        self.decode = nn.ModuleList(GatedBlock(width) for width in widths[:2])

    def forward(self, x: Tensor, sigma: Tensor) -> Tensor:
        embedding, sigma = self.level(sigma.log()[:, None] / 2 + 1), sigma[:, None, None, None]
        cells = pixel_unshuffle(x, 2).contiguous(memory_format=torch.channels_last)
        # The local mean colour is subtracted from each 2×2 cell, so that the detail can be divided by the noise level.
        mean = (x[..., ::2, ::2] + x[..., 1::2, ::2] + x[..., ::2, 1::2] + x[..., 1::2, 1::2]) / 4
        mean = mean.repeat_interleave(4, dim=1).contiguous(memory_format=torch.channels_last)
        mean = nn.functional.avg_pool2d(mean, 3, 1, 1, count_include_pad=False)
        input_std = (sigma**2 + DATA_STD**2).sqrt()
        residual = self.predict_residual((cells - mean) / (sigma + 0.1) + 0.3 * mean / input_std, embedding)
        return x * (DATA_STD / input_std) ** 2 + sigma * DATA_STD / input_std * pixel_shuffle(residual.float(), 2)

    def predict_residual(self, cells: Tensor, embedding: Tensor) -> Tensor:
        """Run the U-Net itself, in the dtype of its weights, which may have less precision than the image."""
        features, embedding, skips = (
            self.head(cells.to(self.head.weight.dtype)),
            embedding.to(self.head.weight.dtype),
            [],
        )
        for block, down in zip(self.encode, self.down, strict=False):
            skips.append(block(features, embedding))
            features = down(skips[-1])
        features = self.encode[-1](features, embedding)
        for i in (1, 0):
            features = self.decode[i](self.up[i](features) + skips[i], embedding)
        return self.tail(2 * features * self.gate(features).sigmoid())
