"""The network that reads a noisy image and predicts the solver's weights. It never outputs a pixel."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad, pixel_unshuffle

from hyperdn_lib.denoisers.mapped_tv.solver import TERMS
from hyperdn_lib.denoisers.mapped_tv.unet import UNet, compress_outliers, compute_local_mean, load_pretrained_network

WEIGHTS_FILE_NAME = "maps.safetensors"
HUBER_THRESHOLD_RATIO = 0.6  # the Huber threshold δ, over the local noise level
MAX_QUADRATIC_WEIGHT = 4.0  # the upper bound of c = w/δ, which keeps the problem well conditioned


def estimate_local_noise(y: Tensor, levels: Tensor) -> Tensor:
    """Return a rough noise level for each 2×2 cell: the RMS of a local estimate and of the whole image's `levels`."""
    diagonal_details = y[..., ::2, ::2] - y[..., 1::2, ::2] - y[..., ::2, 1::2] + y[..., 1::2, 1::2]
    local_sigma = compute_local_mean(0.63 * diagonal_details.abs().mean(1, keepdim=True), 4)  # σ, for white noise
    # JPEG compression and demosaicking remove most of the finest noise, so a coarse level may be the largest.
    global_sigma = torch.maximum(levels[:, :1], 0.7 * levels[:, 1:].amax(1, keepdim=True))
    return ((local_sigma**2 + global_sigma**2) / 2).sqrt()


@cache
def make_spectral_windows() -> tuple[Tensor, Tensor]:
    """Return a 16×16 taper, under which white noise has its variance as its power, and a high-pass weighting."""
    with torch.inference_mode(False):
        taper = torch.hann_window(18, periodic=False, dtype=torch.float32)[1:-1] / 6.375**0.5
        squared_frequency = (torch.fft.fftfreq(16)[:, None] ** 2 + torch.fft.rfftfreq(16) ** 2).flatten().float()
        return torch.outer(taper, taper), (16 * squared_frequency).clamp(max=1) ** 2


def compute_spectral_features(luminance: Tensor, sigma: Tensor) -> Tensor:
    """Describe the spectrum of the 16×16 window around each cell: its floor and its mean over `sigma`, and its peak.

    A grating or a mosaic has as much fine detail as noise has, but only at a few frequencies.
    """
    taper, high_pass = make_spectral_windows()
    windows = pad(luminance, (4, 4, 4, 4), mode="reflect")[:, 0].unfold(1, 16, 8).unfold(2, 16, 8)
    spectrum = torch.fft.rfft2((windows - windows.mean((3, 4), keepdim=True)) * taper)
    power = (spectrum.real.square() + spectrum.imag.square()).flatten(3) + 1e-7
    fine_power = power * high_pass
    logs = torch.stack([power.log().mean(3), fine_power.mean(3).log(), fine_power.amax(3).log()], 1)
    floor, mean, peak = interpolate(logs, scale_factor=4, mode="bilinear").chunk(3, 1)
    return torch.cat([floor / 2 - sigma.log(), mean / 2 - sigma.log(), 2 * (peak - mean - 2)], 1)


class MapNetwork(UNet):
    """Predicts the weight of each of the solver's `TERMS`, for each pixel and each opponent plane."""

    def __init__(self) -> None:
        super().__init__(input_width=21, widths=(48, 64, 64))
        self.tail = nn.Linear(48, len(TERMS) * 3 * 4)
        # The initial weights are spatially constant, decrease with a term's distance, and are larger for chrominance.
        squared_distance = torch.tensor(TERMS[:, :2]).square().sum(1).float()
        initial_bias = -2.5 - 1.2 * squared_distance.log()[:, None] + torch.tensor([0, 1.5, 1.5])
        self.tail.weight.data *= 0.3
        self.tail.bias.data = initial_bias.repeat_interleave(4)

    def forward(self, y: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
        """Map B×C×H×W planes and B×3 noise levels to each 2×2 cell's features, and Huber thresholds as H×2×B×W/2."""
        y, levels, plane_count = compress_outliers(y), levels[..., None, None], y.shape[1]
        sigma = estimate_local_noise(y, levels)
        y = pad(y, (0, 0, 0, 0, 0, 3 - plane_count))
        mean = compute_local_mean(y, 2)
        details = (pixel_unshuffle(y, 2) - mean.repeat_interleave(4, dim=1)) / sigma
        inputs = [
            details / (1 + details.abs() / 8).sqrt(),  # compressed, so that a strong edge does not dominate
            (levels / sigma).log(),
            sigma.log() / 2 + 1.5,
            2 * (mean[:, :1] / plane_count**0.5).clamp(-0.2, 1.2) - 1,
            torch.full_like(sigma, plane_count == 1),
            compute_spectral_features(y[:, :1], sigma),
        ]
        pixel_sigma = sigma.permute(2, 1, 0, 3).repeat_interleave(2, dim=0).expand(-1, 2, -1, -1)
        return self.compute_features(inputs), HUBER_THRESHOLD_RATIO * pixel_sigma

    def predict_quadratic_weights(self, features: Tensor, planes: slice, strength: float = 1) -> Tensor:
        """Return the solver's weights c for these colour `planes`, as K×H×2×(B·C)×W/2."""
        batch_size, width, row_count, column_count = features.shape
        weight = self.tail.weight.view(len(TERMS), 3, 4, width)[:, planes].reshape(-1, width)
        bias = self.tail.bias.view(len(TERMS), 3, 4)[:, planes].reshape(-1, 1)
        cells = torch.addmm(bias, weight, features.permute(0, 2, 3, 1).flatten(0, 2).T).sigmoid_()
        # Each cell has four outputs per term and plane, one for each of its pixels.
        pixels = cells.view(len(TERMS), -1, 2, 2, batch_size, row_count, column_count).permute(0, 5, 2, 3, 4, 1, 6)
        weights = pixels.reshape(len(TERMS), 2 * row_count, 2, -1, column_count).float()
        return weights.mul_(MAX_QUADRATIC_WEIGHT * strength)


@cache
def load_map_network() -> MapNetwork:
    """Return the pretrained network."""
    return load_pretrained_network(MapNetwork, WEIGHTS_FILE_NAME)
