"""Diffusion priors: the bundled network, diffusers' U-Nets, and the paper's prior from a checkpoint file."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module, util
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from hyperdn_lib.denoisers.diffpir.unet import SmallUNet
from hyperdn_lib.image.tiling import iterate_tiles
from hyperdn_lib.utils.devices import DEVICE, PrivateGenerator, supports_bfloat16
from hyperdn_lib.utils.files import WEIGHTS_DIRECTORY

PRIOR_WEIGHTS_PATH = WEIGHTS_DIRECTORY / "prior.safetensors"
ALPHA_BARS = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))  # DDPM's linear schedule
DDPM_SCHEDULERS = ("DDPMScheduler", "DDIMScheduler")  # DDIM samples from the same models
TILE_MARGIN = 32  # pixels of context on each side of a tile


def compute_sigmas(alpha_bars: Any) -> Any:
    """Return the noise levels σₜ = √((1 − ᾱₜ)/ᾱₜ)."""
    return np.sqrt((1 - alpha_bars) / alpha_bars)


@dataclass(frozen=True)
class Prior:
    """`estimate(x, σ)` returns the mean of x₀ given x = x₀ + σ·ε, for B×3×H×W images on the scale −1…1."""

    estimate: Callable[[Tensor, float], Tensor]
    size_multiple: int = 1  # `estimate` receives a height and a width that are multiples of this
    max_tile_size: int = 256  # larger images are split into tiles of this size, margins included, to bound memory

    def __call__(self, x: Tensor, sigma: float) -> Tensor:
        result = torch.empty_like(x)
        for tile in iterate_tiles(x.shape[2:], self.max_tile_size - 2 * TILE_MARGIN, TILE_MARGIN):
            pixels = x[..., *tile.source]
            for axis in (2, 3):
                if padding := -pixels.shape[axis] % self.size_multiple:
                    indices = np.pad(np.arange(pixels.shape[axis]), (0, padding), mode="reflect")
                    pixels = pixels.index_select(axis, torch.tensor(indices, device=x.device))
            result[..., *tile.target] = self.estimate(pixels, sigma)[..., *tile.inner]
        return result


def wrap_ddpm_network(
    network: Callable[[Tensor, Tensor], Tensor], alpha_bars: Any, prediction_type: str, size_multiple: int
) -> Prior:
    """Make a prior from `network(√ᾱₜ·x, t)`, where t is the step of `alpha_bars` whose noise level is nearest to σ."""

    def estimate_clean(x: Tensor, sigma: float) -> Tensor:
        t = int(np.abs(compute_sigmas(alpha_bars) - sigma).argmin())
        scale = (1 + sigma**2) ** -0.5
        output = network(scale * x, torch.full((len(x),), t, device=x.device))[:, :3]  # other channels are variances
        if prediction_type == "v_prediction":
            return scale * (scale * x - sigma * output)
        return output if prediction_type == "sample" else x - sigma * output

    return Prior(estimate_clean, size_multiple)


def load_diffusers_prior(name: str) -> Prior:
    """Load an unconditional RGB `UNet2DModel` and its scheduler, by their name on the hub or their directory."""
    diffusers = _import_optional("diffusers")

    def load_component(load: Callable[..., Any], subfolder: str, **options: Any) -> Any:
        try:  # a pipeline stores each component in a subdirectory; older models store all at the top level
            return load(name, subfolder=subfolder, **options)
        except OSError:
            return load(name, **options)

    try:
        config = load_component(diffusers.DDPMScheduler.load_config, "scheduler")
        unet = load_component(
            diffusers.UNet2DModel.from_pretrained, "unet", use_safetensors=True, low_cpu_mem_usage=False
        )
    except (OSError, ValueError) as error:
        raise ValueError(
            f"the prior {name} is not a checkpoint file, or a diffusers model with safetensors weights and a scheduler "
            f"({error})"
        ) from error
    if (class_name := config.get("_class_name")) not in DDPM_SCHEDULERS:
        raise ValueError(f"the prior {name} has a {class_name}; DiffPIR needs a model trained with a DDPM schedule")
    scheduler = diffusers.DDPMScheduler.from_config(config)
    if unet.config.in_channels != 3 or unet.class_embedding is not None:
        raise ValueError(f"the prior {name} is not an unconditional model of RGB pixels")
    unet.to(DEVICE, torch.float32).eval()
    alpha_bars, size_multiple = scheduler.alphas_cumprod.double().numpy(), 2 ** (len(unet.down_blocks) - 1)
    return wrap_ddpm_network(
        lambda x, t: unet(x, t).sample, alpha_bars, scheduler.config.prediction_type, size_multiple
    )


def load_guided_diffusion_prior(path: Path) -> Prior:
    """Load OpenAI's 256x256_diffusion_uncond, or the smaller FFHQ model of that family, into deepinv's network."""
    try:
        # With `weights_only`, a file that holds any object other than tensors raises an error, and no code runs.
        weights = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        is_large = len(weights["input_blocks.0.0.weight"]) == 256
        network = _import_optional("deepinv").models.DiffUNet(large_model=is_large, pretrained=None)
        # deepinv's network stores its schedule in two buffers, which OpenAI's file lacks.
        schedule_buffers = {name: value for name, value in network.named_buffers() if "alphas_cumprod" in name}
        network.load_state_dict(schedule_buffers | weights)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, LookupError, EOFError) as error:
        raise ValueError(f"{path} does not hold the plain weights of 256x256_diffusion_uncond") from error
    return wrap_ddpm_network(network.to(DEVICE, torch.float32).eval().forward_diffusion, ALPHA_BARS, "epsilon", 32)


def _import_optional(package: str) -> Any:
    if not util.find_spec(package):
        raise ImportError(f"this prior needs {package}: pip install {package}")
    return import_module(package)


@lru_cache(maxsize=2)
def load_prior(name: str = "shipped") -> Prior:
    """Load the bundled prior ("shipped"), a checkpoint file, or a diffusers model by its name or directory."""
    with PrivateGenerator():
        path = Path(name).expanduser()
        if name == "shipped":
            network = SmallUNet()
            network.load_state_dict(load_file(PRIOR_WEIGHTS_PATH))
            network.to(DEVICE, torch.float32).to(memory_format=torch.channels_last)
            for child in network.children():
                if supports_bfloat16(DEVICE) and child is not network.level:
                    child.bfloat16()
            return Prior(lambda x, sigma: network(x, x.new_full((len(x),), sigma)), size_multiple=8, max_tile_size=512)
        if path.suffix in (".pt", ".pth", ".safetensors"):
            return load_guided_diffusion_prior(path)
        return load_diffusers_prior(str(path) if path.is_dir() else name)
