"""Trains the networks of `mapped-tv`, and then the decisions of `hd.denoise`: `python -m tools.map_training`.

The map network's loss is the error of the solver's exact minimiser, so it cannot exploit an early stop. Its gradient
comes from implicit differentiation, which costs one more solve and equals unrolling infinitely many iterations.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numba import uint64
from safetensors.torch import save_file
from scipy.ndimage import gaussian_filter
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from hyperdn_lib.blind import decisions
from hyperdn_lib.denoisers.mapped_tv import impulses, solver
from hyperdn_lib.denoisers.mapped_tv.network import WEIGHTS_FILE_NAME, MapNetwork, load_map_network
from hyperdn_lib.denoisers.mapped_tv.solver import PADDING_ROWS, TERMS, pad_and_flatten, view_unpadded
from hyperdn_lib.image.conversion import OPPONENT, Array
from hyperdn_lib.utils.files import WEIGHTS_DIRECTORY
from hyperdn_lib.utils.jit import jit_compile
from tools.decision_training import train_decision_networks
from tools.map_examples import make_batch_sampler
from tools.muon import train_with_muon

MAP_STEP_COUNT, IMPULSE_STEP_COUNT, DECISION_EXAMPLE_COUNT = 36_000, 10_000, 20_000
MIN_MEAN_WEIGHT = 0.005
MSE_FLOOR = 6e-6  # 52 dB. A smaller error lowers the loss little


@jit_compile
def compute_differences(u: Array, offsets: Array, block_size: int) -> Array:
    """Return Dₖu for each term k, in the solver's flat layout."""
    differences = np.zeros((len(TERMS), len(u)), np.float32)
    for k in range(len(TERMS)):
        for block in range(2 * PADDING_ROWS, len(u) // block_size - 2 * PADDING_ROWS):
            forward, backward = offsets[block % 2, k, 0], offsets[block % 2, k, 1]
            is_second_order = np.float32(TERMS[k, 2] - 1)
            for j in range(uint64(block_size)):
                i = uint64(block * block_size) + j
                differences[k, i] = u[i + forward] - u[i] + is_second_order * (u[i + backward] - u[i])
    return differences


class DifferentiableSolver(torch.autograd.Function):
    """The solver's minimiser, differentiable in the quadratic weights. Tensors have the layout of `split_columns`."""

    @staticmethod
    def forward(context: Any, y: Tensor, weights: Tensor, thresholds: Tensor, tol: float) -> Tensor:
        flat_y, flat_weights, flat_thresholds = (pad_and_flatten(t.detach().numpy()) for t in (y, weights, thresholds))
        solver.zero_outside_terms(view_unpadded(flat_weights, weights.shape), len(y), 2 * y.shape[3])
        block_size = solver.get_block_size(y.numpy())
        u = solver.minimise_objective(flat_y, flat_weights, flat_thresholds, block_size, tol * float(thresholds.mean()))
        context.saved_arrays = u, flat_weights, flat_thresholds, block_size, tol
        return torch.from_numpy(view_unpadded(u, y.shape))

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[None, Tensor, None, None]:
        (u, weights, thresholds, block_size, tol), (gradient,) = context.saved_arrays, output_gradients
        offsets, gradient_rms = solver.compute_flat_offsets(block_size), float(gradient.square().mean().sqrt()) + 1e-30
        differences = compute_differences(u, offsets, block_size)
        clipped = np.maximum(np.minimum(differences, thresholds), -thresholds)
        # The Hessian is that of a quadratic problem with only the terms that lie below their Huber threshold.
        active_weights, flat_gradient = weights * (clipped == differences), pad_and_flatten(gradient.numpy())
        adjoint = solver.minimise_objective(
            flat_gradient, active_weights, thresholds + 1e9, block_size, 2 * tol * gradient_rms
        )
        clipped *= compute_differences(-adjoint, offsets, block_size)
        weight_gradient = view_unpadded(clipped, (len(weights), *gradient.shape))
        solver.zero_outside_terms(weight_gradient, len(gradient), 2 * gradient.shape[3])
        return None, torch.from_numpy(weight_gradient), None, None


def to_solver_layout(planes: Array) -> Tensor:
    """Convert B×C×H×W to H×2×(B·C)×W/2."""
    return torch.from_numpy(solver.split_columns(np.concatenate(planes).swapaxes(0, 1)))


def imitate_impulse_removal(y: Array, without_impulses: Array, levels: Array) -> Array:
    """Replace the impulses that stand out from the other noise by a local mean, much as the impulse network does."""
    is_kept = np.abs(y - without_impulses) < 0.02 + 1.5 * levels[:, 0, None, None, None]
    if is_kept.all():
        return y
    sums, counts = (gaussian_filter(np.float32(image), 0.7, axes=(2, 3)) for image in (y * is_kept, is_kept))
    return np.where(is_kept, y, sums / (counts + 1e-9))


def train_map_network(
    network: MapNetwork, dataset: str, step_count: int, cache_directory: Path, learning_rate: float = 0.007
) -> None:
    """Train `network` in place on `dataset`. An interrupted run resumes from `cache_directory`."""
    sample_batch = make_batch_sampler(dataset, impulse_factor=0.3, batch_size=6, window_size=64)

    def compute_loss(step: int) -> Tensor:
        (clean, noisy, without_impulses), levels = sample_batch(step)
        noisy, channel_count = imitate_impulse_removal(noisy, without_impulses, levels), noisy.shape[1]
        if channel_count == 3:
            clean, noisy = (np.einsum("ic,bchw->bihw", OPPONENT, images) for images in (clean, noisy))
        x, y = to_solver_layout(clean), to_solver_layout(noisy)
        features, thresholds = network(torch.from_numpy(noisy), torch.from_numpy(levels))
        weights = network.predict_quadratic_weights(features, slice(channel_count))
        # Each example is solved in units of its own mean threshold, so that one tolerance suits all noise levels.
        thresholds = thresholds.repeat_interleave(channel_count, dim=2)
        scale = thresholds.mean((0, 1, 3), keepdim=True)
        u = scale * DifferentiableSolver.apply(y / scale, weights, thresholds / scale, 0.02)
        mse, noisy_mse = ((image - x).square().mean((0, 1, 3)).view(len(levels), -1).mean(1) for image in (u, y))
        # Negative PSNR, up to a constant factor. The floor limits the weight of flat windows, whose MSE is near zero.
        log_error = (mse + (0.1 * noisy_mse).clamp(max=1e-3) + 2.5 * MSE_FLOOR).log()
        # The loss of a clean example is steep, and can drive all weights to zero, where the sigmoid has no gradient.
        # So it counts less, and a noisy example pays for a mean weight under `MIN_MEAN_WEIGHT`.
        mean_weight = weights.mean((0, 1, 2, 4)).view(len(levels), -1).mean(1)
        penalty = 0.05 * (MIN_MEAN_WEIGHT / (mean_weight + 1e-9)).log().relu()
        return torch.where(noisy_mse > 0, log_error + penalty, 0.35 * log_error).mean()

    train_with_muon(network, compute_loss, step_count, cache_directory, 1, learning_rate)


def train_impulse_network(
    network: impulses.ImpulseNetwork, dataset: str, step_count: int, cache_directory: Path
) -> None:
    """Train `network` to replace the impulses of a noisy image by the clean values, and to change nothing else."""
    sample_batch = make_batch_sampler(dataset, impulse_factor=15, batch_size=12, window_size=40)

    def compute_loss(step: int) -> Tensor:
        x, y, without_impulses = torch.from_numpy(sample_batch(step)[0])
        (repaired, logits), is_impulse = network(y), (y - without_impulses).abs() > 0.04
        mse = (repaired - torch.where(is_impulse, x, y)).square().mean((1, 2, 3))
        other_noise_mse = (without_impulses - x).square().mean((1, 2, 3))
        log_error = (mse + (0.05 * other_noise_mse).clamp(max=1e-4) + MSE_FLOOR).log()
        cross_entropy = binary_cross_entropy_with_logits(logits, is_impulse.float(), reduction="none").mean((1, 2, 3))
        return (log_error + 0.4 * (cross_entropy + 2e-3).log()).mean()

    train_with_muon(network, compute_loss, step_count, cache_directory, 1, learning_rate=0.006)


def _save_weights(network: torch.nn.Module, file_name: str) -> None:
    weights = {name: value.half().contiguous() for name, value in network.state_dict().items()}
    save_file(weights, WEIGHTS_DIRECTORY / file_name)


def build_weights(cache_directory: Path) -> None:
    """Train on BSDS500, and overwrite the bundled weights. The decisions are trained for the two new networks."""
    torch.manual_seed(0)
    map_network, impulse_network = MapNetwork(), impulses.ImpulseNetwork()
    train_impulse_network(impulse_network, "bsds500", IMPULSE_STEP_COUNT, cache_directory)
    _save_weights(impulse_network, impulses.WEIGHTS_FILE_NAME)
    train_map_network(map_network, "bsds500", MAP_STEP_COUNT, cache_directory)
    _save_weights(map_network, WEIGHTS_FILE_NAME)
    impulses.load_impulse_network.cache_clear()
    load_map_network.cache_clear()
    _save_weights(train_decision_networks("bsds500", DECISION_EXAMPLE_COUNT), decisions.WEIGHTS_FILE_NAME)


if __name__ == "__main__":
    build_weights(Path("results/laptop/cache"))
