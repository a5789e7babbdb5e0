"""The paper's losses. Each maps the network, its padded outputs and the batch to a scalar."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from hyperdn_lib.predictor.conditioning import get_slot_indices
from hyperdn_lib.predictor.dataset import Batch
from hyperdn_lib.predictor.network import Network
from hyperdn_lib.utils.devices import get_constant

Loss = Callable[[Network, Tensor, Batch], Tensor]


def select_active_slots(padded: Tensor, batch: Batch) -> Tensor:
    """The columns of the slots that the batch's denoiser uses."""
    return padded.index_select(1, get_constant(get_slot_indices(batch.denoiser), batch.condition.role))


def compute_squared_errors(network: Network, outputs: Tensor, batch: Batch) -> Tensor:
    """The squared error of each active slot. Padding slots are excluded."""
    matrix, offset = network.get_output_transform(batch.denoiser)
    targets = (batch.best_points - get_constant(offset, outputs)) @ get_constant(np.linalg.inv(matrix), outputs)
    return (select_active_slots(outputs, batch) - targets) ** 2


def compute_slot_mse(network: Network, outputs: Tensor, batch: Batch) -> Tensor:
    """Eq. 4: the mean squared error."""
    return compute_squared_errors(network, outputs, batch).mean()


def compute_role_weighted_loss(network: Network, outputs: Tensor, batch: Batch) -> Tensor:
    """Eq. 5: the squared error, weighted by one learned log-variance for each role."""
    log_variance = network.log_variance[select_active_slots(batch.condition.role, batch)]
    return ((-log_variance).exp() * compute_squared_errors(network, outputs, batch) + log_variance).mean() / 2
