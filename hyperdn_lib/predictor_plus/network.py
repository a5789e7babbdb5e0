"""The changes that `hyperdn+` makes to the paper's network."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from hyperdn_lib.denoisers.base import Denoiser
from hyperdn_lib.image.conversion import Array
from hyperdn_lib.predictor.conditioning import Condition
from hyperdn_lib.predictor.encoders import Encoder
from hyperdn_lib.predictor.heads import SlotReadout
from hyperdn_lib.predictor.network import Network
from hyperdn_lib.search.grid import make_spline_basis


class PlusNetwork(Network):
    """Predicts the search coordinates (δ/λ instead of δ), each scaled so that its bounds are −3 and 3."""

    def __init__(
        self, encoder: Encoder, head: Callable[[int], nn.Module] = SlotReadout, hidden: int = 512, dropout: float = 0
    ) -> None:
        super().__init__(encoder, head, hidden, dropout)

    def get_output_transform(self, denoiser: Denoiser) -> tuple[Array, Array]:
        lower, upper = self.get_bounds(denoiser)
        _, offsets = self.vocabulary.calibrations.get(denoiser.name, (1, 0))  # the bounds already set the scales
        return np.diag(upper - lower) / 6, (upper + lower) / 2 + offsets


class CurveReadout(SlotReadout):
    """A slot readout that predicts PSNR as a function of δ/λ, and outputs that curve's argmax in slot 0.

    Under impulse noise the curve has many local maxima, in which gradient descent on a single predicted value stalls.
    The curve's values at `knots` are appended to the padded vector. This head requires a `PlusNetwork`.
    """

    knots = np.linspace(-3, 3, 41)
    basis = make_spline_basis(knots)

    def __init__(self, hidden: int) -> None:
        super().__init__(hidden)
        self.rises = nn.Linear(hidden, len(self.knots))  # the increments between consecutive knots

    def forward(self, h: Tensor, condition: Condition) -> Tensor:
        curve, coordinates = 0.3 * self.rises(h).cumsum(1), np.linspace(-3, 3, 401)
        peak = h.new_tensor(coordinates)[self.interpolate_curve(curve, coordinates).argmax(1, keepdim=True)]
        return torch.cat([peak, super().forward(h, condition)[:, 1:], curve], dim=1)

    @classmethod
    def interpolate_curve(cls, curve: Tensor, coordinates: Array) -> Tensor:
        return curve @ curve.new_tensor(cls.basis(coordinates)).T
