"""DeQuIP, denoising by quantum interactive patches (Dutta et al. 2022), in torch.

Each zero-mean patch P defines a potential V = P + p·Σ|P − Q|/distance², where the sum is over the neighbouring
patches Q. P is projected on the d lowest eigenvectors of H = diag(V) + F·max(V)·L, with L = −∇², and coefficients
below T are removed. Both thresholds are sigmoids, so that d and T have gradients. Pixel values are on 0–255.
"""

from collections.abc import Iterator
from functools import cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

PATCH_SIZE, PATCH_STRIDE, SEARCH_RADIUS = 7, 3, 7  # neighbouring patches lie within a window of 21×21 pixels
THRESHOLD_SHARPNESS = 4  # the slope of the sigmoid at T
BATCH_SIZE = 2048  # patches per batch of eigendecompositions


@cache
def make_laplacian() -> Tensor:
    """Return L for one patch, with a Neumann border.

    The factor 1.01 separates repeated eigenvalues, whose eigenvectors would have no gradient.
    """
    identity = torch.eye(PATCH_SIZE, dtype=torch.float32)
    difference = identity.diff(dim=0)
    laplacian_1d = difference.T @ difference
    return torch.kron(laplacian_1d, identity) + 1.01 * torch.kron(identity, laplacian_1d)


def _unfold_patches(strip: Tensor) -> Tensor:
    """Return every patch of an H×W strip, as (H − 6)×(W − 6)×49."""
    return strip.unfold(0, PATCH_SIZE, 1).unfold(1, PATCH_SIZE, 1).flatten(2)


def iterate_patch_batches(plane: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield a few rows of patches at a time: their flat pixel indices, values and interactions, each N×49."""
    border = SEARCH_RADIUS + PATCH_SIZE - PATCH_STRIDE  # patches overhang the image, so that edge pixels lie in several
    indices = np.pad(
        np.arange(plane.numel()).reshape(plane.shape), (border, border + PATCH_STRIDE - 1), mode="symmetric"
    )
    window_size = 2 * SEARCH_RADIUS + PATCH_SIZE
    row_count, column_count = ((length - window_size) // PATCH_STRIDE + 1 for length in indices.shape)
    rows_per_batch = max(BATCH_SIZE // column_count, 1)

    def select_shifted(patches: Tensor, row_offset: int = 0, column_offset: int = 0) -> Tensor:
        """Select the patches at this offset from each position of the strided grid."""
        top, left, height = SEARCH_RADIUS + row_offset, SEARCH_RADIUS + column_offset, len(patches) - 2 * SEARCH_RADIUS
        return patches[top : top + height : PATCH_STRIDE, left::PATCH_STRIDE][:, :column_count]

    for first_row in range(0, row_count, rows_per_batch):
        last_row = min(first_row + rows_per_batch, row_count) - 1
        strip_indices = torch.tensor(indices[first_row * PATCH_STRIDE : last_row * PATCH_STRIDE + window_size])
        patches = _unfold_patches(plane.flatten()[strip_indices])
        centred = patches - patches.mean(2, keepdim=True)
        reference = select_shifted(centred)
        interaction = torch.zeros_like(reference)
        for row_offset, column_offset in product(range(-SEARCH_RADIUS, SEARCH_RADIUS + 1), repeat=2):
            if squared_distance := row_offset**2 + column_offset**2:
                interaction += (reference - select_shifted(centred, row_offset, column_offset)).abs() / squared_distance
        pixel_indices = select_shifted(_unfold_patches(strip_indices))
        yield pixel_indices.flatten(0, 1), select_shifted(patches).flatten(0, 1), interaction.flatten(0, 1)


def threshold_patches(patches: Tensor, interaction: Tensor, p: Tensor, F: Tensor, d: Tensor, T: Tensor) -> Tensor:
    """Denoise N×49 `patches`, each in the eigenbasis of its own Hamiltonian H."""
    mean = patches.mean(1, keepdim=True)
    potential = patches - mean + p * interaction
    max_potential = potential.amax(1, keepdim=True).clamp(min=1e-3)  # dividing H by it preserves the eigenvectors
    _, basis = torch.linalg.eigh(torch.diag_embed(potential / max_potential) + F * make_laplacian().to(patches))
    coefficients = ((patches - mean)[:, None] @ basis)[:, 0]
    rank_mask = torch.sigmoid(d - torch.arange(PATCH_SIZE**2) - 0.5)
    magnitude_mask = torch.sigmoid(THRESHOLD_SHARPNESS * (coefficients.abs() / T - 1))
    return mean + (basis @ (coefficients * rank_mask * magnitude_mask)[..., None])[..., 0]


def solve_dequip(y: Tensor, p: Tensor, F: Tensor, d: Tensor, T: Tensor) -> Tensor:
    """Denoise each channel of `y`. An output pixel is the mean over the denoised patches that cover it."""
    if y.ndim == 3:
        return torch.stack([solve_dequip(plane, p, F, d, T) for plane in y.unbind(2)], dim=2)
    total, patch_count = y.new_zeros(y.numel()), y.new_zeros(y.numel())
    for pixel_indices, patches, interaction in iterate_patch_batches(255 * y):
        total.index_add_(0, pixel_indices.flatten(), threshold_patches(patches, interaction, p, F, d, T).flatten())
        patch_count.index_add_(0, pixel_indices.flatten(), y.new_ones(pixel_indices.numel()))
    return (total / patch_count / 255).reshape(y.shape)
