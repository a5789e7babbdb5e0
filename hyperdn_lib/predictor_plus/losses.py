"""Losses in dB, computed from the labels' stored PSNR surfaces."""

import numpy as np
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from hyperdn_lib.predictor.conditioning import SLOT_COUNT, get_slot_indices
from hyperdn_lib.predictor.dataset import Batch
from hyperdn_lib.predictor.losses import compute_slot_mse
from hyperdn_lib.predictor.network import Network
from hyperdn_lib.predictor_plus.network import CurveReadout


def compute_regret_loss(network: Network, outputs: Tensor, batch: Batch) -> Tensor:
    """The mean gap to the oracle in dB, plus a small MSE term that provides a gradient where the surface is flat."""
    regret = batch.compute_regret(network.decode_outputs(outputs, batch.denoiser)).mean()
    return regret + 0.01 * compute_slot_mse(network, outputs, batch)


def compute_curve_loss(network: Network, outputs: Tensor, batch: Batch) -> Tensor:
    """For a `CurveReadout`: the error of the curve's increments on the label's grid, its roughness, and the regret."""
    axis = get_slot_indices(batch.denoiser).index(0)
    grid = batch.denoiser.space.axes[axis]
    predicted = CurveReadout.interpolate_curve(outputs[:, SLOT_COUNT:], np.interp(grid, grid[[0, -1]], (-3, 3)))
    target = batch.dataset.surfaces.compute_profile(batch.rows, axis).to(outputs.device)
    # asinh compresses large increments, whose sign matters more than their magnitude.
    increment_loss = smooth_l1_loss((predicted.diff() / 0.3).asinh(), (target.diff() / 0.3).asinh())
    roughness = outputs[:, SLOT_COUNT:].diff(n=2).abs().mean()
    return increment_loss + 0.01 * roughness + 0.3 * compute_regret_loss(network, outputs, batch)
