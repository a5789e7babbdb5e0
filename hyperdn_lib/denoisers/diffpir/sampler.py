"""The DiffPIR sampler for denoising (Zhu et al. 2023), with η = 0.

Its variable is x = x₀ + σₜ·ε, which is DDPM's xₜ/√ᾱₜ, and its images are on the scale −1…1. A *weight* is the
product λσ². At each step, τ = weight/σₜ² is the weight of the prior's estimate relative to the noisy image y.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from hyperdn_lib.denoisers.diffpir.priors import ALPHA_BARS, Prior, compute_sigmas
from hyperdn_lib.image.axes import get_channel_groups
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.noise.estimation import estimate_sigma
from hyperdn_lib.utils.devices import DEVICE, use_full_precision
from hyperdn_lib.utils.rng import make_rng

STEP_COUNT, T = 100, len(ALPHA_BARS)  # the sampler's steps, and those of the prior's schedule
TIMESTEPS = np.maximum(T - 1 - np.sqrt(np.linspace(0, T**2, STEP_COUNT)).astype(int), 0)  # 999, 899, 857, …, 5, 0
SIGMAS = compute_sigmas(ALPHA_BARS)[TIMESTEPS].tolist()
# With ζ = 1, a step whose τ is below `MIN_TAU` does not affect the result, provided that `MIN_STEP_COUNT` steps follow.
MIN_TAU, MIN_STEP_COUNT = 0.25, 6
BATCH_PIXEL_COUNT = 2**20 if DEVICE == "cuda" else 2**14  # on a CPU, a batch is faster only if it fits the cache


def find_first_step(weight: float, zeta: float = 1, skip: bool = True) -> int:
    """Return the index of the first step that the sampler must run for this `weight`."""
    if not skip or zeta < 1:
        return 0
    return min(sum(weight / sigma**2 < MIN_TAU for sigma in SIGMAS), STEP_COUNT - MIN_STEP_COUNT)


@use_full_precision()
def sample_batch(y: Tensor, weights: Sequence[float], prior: Prior, zeta: float, seed: int, skip: bool) -> Tensor:
    """Denoise one 3×H×W image with each of `weights`, using the same noise sequence for all."""
    first_steps = [find_first_step(weight, zeta, skip) for weight in weights]
    x0 = y.expand(len(weights), *y.shape).clone()
    implied_noise = torch.zeros_like(x0) if zeta < 1 else None  # ε̂ of the previous step
    for step in range(min(first_steps), STEP_COUNT):
        sigma, active = SIGMAS[step], [index for index, first_step in enumerate(first_steps) if first_step <= step]
        generator = torch.Generator().manual_seed(int(make_rng("diffpir", seed, step).integers(2**31)))
        noise = torch.randn(y.shape, generator=generator, dtype=y.dtype).to(y.device)
        if implied_noise is not None and step > 0:
            noise = (1 - zeta) ** 0.5 * implied_noise + zeta**0.5 * noise
        x = x0[active] + sigma * noise
        estimate = prior(x, sigma).clamp_(-1, 1)
        if step == STEP_COUNT - 1:  # the last step has no data-consistency update
            break
        tau = y.new_tensor([min(weights[index] / sigma**2, 1e12) for index in active])[:, None, None, None]
        x0[active] = (y + tau * estimate) / (1 + tau)
        if implied_noise is not None:
            implied_noise = (x - x0) / sigma
    return estimate


def convert_grey_to_rgb(grey: Array) -> Array:
    """Return three channels whose mean is `grey`, each with independent noise of three times its variance."""
    noise = make_rng("grey").standard_normal((*grey.shape, 3), np.float32)
    return grey[..., None] + np.float32(3**0.5 * estimate_sigma(grey)) * (noise - noise.mean(axis=2, keepdims=True))


def sample_images(
    y: Array, weights: Sequence[float], prior: Prior, zeta: float = 1, seed: int = 0, skip: bool = True
) -> Iterator[Array]:
    """Yield the denoised image for each weight. The first three channels are RGB, and any other is a grey image."""
    planes = np.atleast_3d(y)
    groups = [planes[..., channels] for channels in get_channel_groups(planes.shape[2], planes.shape[2] >= 3)]
    rgb_images = [convert_grey_to_rgb(group[..., 0]) if group.shape[2] == 1 else group for group in groups]
    batch_size = max(BATCH_PIXEL_COUNT // planes[..., 0].size, 1)
    for start in range(0, len(weights), batch_size):
        results = []
        for group, rgb_image in zip(groups, rgb_images, strict=True):
            pixels, is_grey = torch.tensor(2 * np.moveaxis(rgb_image, -1, 0) - 1, device=DEVICE), group.shape[2] == 1
            batch_weights = [weight * (3 if is_grey else 1) for weight in weights[start : start + batch_size]]
            result = sample_batch(pixels, batch_weights, prior, zeta, seed, skip)
            results.append(result.mean(1, keepdim=True) if is_grey else result)
        for u in (torch.cat(results, 1).permute(0, 2, 3, 1) + 1) / 2:
            yield u.contiguous().cpu().numpy().reshape(y.shape)
