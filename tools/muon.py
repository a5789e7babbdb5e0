"""A resumable training loop with Muon (Jordan et al. 2024), which trains small U-Nets several times faster than Adam.

`torch.optim.Muon` does not accept convolution kernels.
"""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm import trange

from hyperdn_lib.predictor.training import TrainingConfig, compute_learning_rate
from hyperdn_lib.utils.cache_keys import compute_cache_key
from hyperdn_lib.utils.files import write_atomically

CHECKPOINT_INTERVAL = 500  # steps


@torch.no_grad()
def apply_muon_step(kernel: Tensor, momentum: Tensor, learning_rate: float) -> None:
    """Update `momentum`, and move `kernel` along the orthogonal matrix nearest to the smoothed gradient."""
    assert kernel.grad is not None
    gradient = kernel.grad.lerp(momentum.lerp_(kernel.grad, 0.1), 0.9).flatten(1)
    eigenvalues, eigenvectors = torch.linalg.eigh(gradient @ gradient.T)
    inverse_roots = (eigenvalues.clamp(min=0) + 1e-5 * eigenvalues[-1] + 1e-20).rsqrt()
    direction = eigenvectors * inverse_roots @ (eigenvectors.T @ gradient)
    kernel -= learning_rate * (direction.view(kernel.shape) + 0.02 * kernel)


def train_with_muon(
    network: nn.Module,
    compute_loss: Callable[[int], Tensor],
    step_count: int,
    cache_directory: Path,
    max_gradient_norm: float,
    learning_rate: float = 0.01,
) -> None:
    """Minimise `compute_loss(step)` in place, with Muon for convolution kernels and Adam for the other parameters.

    Training resumes from a checkpoint in `cache_directory`. Its file name is a key of the initial weights, the other
    arguments, and all the code and data that they reach, so a change to any of them starts a new run.
    """
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    key = compute_cache_key(train_with_muon, network, compute_loss, step_count, max_gradient_norm, learning_rate)
    checkpoint_path, first_step = cache_directory / f"{type(network).__name__}-{key}.safetensors", 0
    if checkpoint_path.exists():
        weights = load_file(checkpoint_path)
        first_step = int(weights.pop("steps"))
        network.load_state_dict(weights)
    schedule = TrainingConfig(learning_rate=learning_rate, warmup_fraction=0.01)
    momenta = {weight: torch.zeros_like(weight) for weight in network.parameters() if weight.ndim == 4}
    adam = torch.optim.Adam([weight for weight in network.parameters() if weight.ndim < 4], betas=(0.9, 0.98))
    for step in trange(first_step, step_count, desc=type(network).__name__, leave=False, delay=2):
        step_learning_rate = compute_learning_rate((step + 0.5) / step_count, schedule)
        network.zero_grad()
        compute_loss(step).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), max_gradient_norm)
        adam.param_groups[0]["lr"] = step_learning_rate / 5
        adam.step()
        for kernel, momentum in momenta.items():
            apply_muon_step(kernel, momentum, step_learning_rate)
        if (step + 1) % CHECKPOINT_INTERVAL == 0 or step + 1 == step_count:
            weights = {name: value.cpu().contiguous() for name, value in network.state_dict().items()}
            with write_atomically(checkpoint_path) as temporary_path:
                save_file(weights | {"steps": torch.tensor(step + 1)}, temporary_path)
