"""Labels' error surfaces as cubic splines that torch can differentiate."""

import torch
from torch import Tensor

from hyperdn_lib.search.grid import compute_axis_profiles, find_spline_peaks, make_spline_basis
from hyperdn_lib.search.labels import LabelSet


class SplineSurfaces:
    """Interpolates each label's surface between the grid points. `rows` are indices into the labels."""

    def __init__(self, labels: LabelSet) -> None:
        axes, surfaces = labels.source.resolved_denoiser.space.axes, labels.surfaces
        grid_maxima = surfaces.max(axis=tuple(range(1, surfaces.ndim)), keepdims=True)
        self.values = torch.tensor(surfaces - grid_maxima).float()
        self.splines = [(torch.tensor(axis).float(), torch.tensor(make_spline_basis(axis).c).float()) for axis in axes]
        peaks = torch.tensor(find_spline_peaks(surfaces, axes)).float()
        # A spline's peak differs slightly from the label's optimum. Queries are shifted so that the two coincide.
        self.peak_offsets = peaks - torch.tensor(labels.points).float()
        self.peak_values = self.interpolate_values(torch.arange(len(labels)), peaks)

    def interpolate_values(self, rows: Tensor, points: Tensor) -> Tensor:
        """Evaluate each row's spline at its point, one axis at a time."""
        values = self.values[rows]
        for (knots, coefficients), coordinates in zip(self.splines, points.T, strict=True):
            coordinates = coordinates.clamp(knots[0], knots[-1])
            cell = (torch.bucketize(coordinates.detach(), knots) - 1).clamp(0, len(knots) - 2)
            t, (a, b, c, d) = (coordinates - knots[cell])[:, None], coefficients[:, cell]
            values = torch.bmm((((a * t + b) * t + c) * t + d)[:, None], values.reshape(len(rows), len(knots), -1))
        return values.flatten()

    def compute_profile(self, rows: Tensor, axis: int) -> Tensor:
        """Return each row's values along `axis`, maximised over the other axes."""
        return torch.tensor(compute_axis_profiles(self.values[rows].numpy(), axis))

    def compute_regret(self, rows: Tensor, points: Tensor) -> Tensor:
        """Return each point's gap to its row's oracle, in dB."""
        values = self.interpolate_values(rows, points.cpu() + self.peak_offsets[rows])
        return (self.peak_values[rows] - values).to(points.device)
