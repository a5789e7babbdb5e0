"""Two classical filters. A `Denoiser` takes its default name from its function, so these names are stored data."""

from typing import TYPE_CHECKING

from hyperdn_lib.image.conversion import Array

if TYPE_CHECKING:
    from torch import Tensor


def gaussian_blur(y: Tensor, width: Tensor) -> Tensor:
    """Convolve with a Gaussian whose standard deviation is `width` pixels, with a symmetric border, in torch."""
    import torch

    radius = min(int(4 * width.item()) + 1, 4 * max(y.shape))
    taps = torch.softmax(-((torch.arange(-radius, radius + 1) / width.clamp(min=1e-3)) ** 2) / 2, 0)
    for axis in (0, 1):
        length = y.shape[axis]
        index = torch.arange(-radius, length + radius) % (2 * length)
        padded = y.index_select(axis, torch.minimum(index, 2 * length - 1 - index))
        y = sum((tap * padded.narrow(axis, shift, length) for shift, tap in enumerate(taps)), torch.zeros(()))
    return y


def nlm(y: Array, h: float) -> Array:
    """Apply scikit-image's non-local means, with 5×5 patches in a 13×13 search window."""
    from skimage.restoration import denoise_nl_means

    return denoise_nl_means(y, 5, 6, h, channel_axis=-1 if y.ndim == 3 else None).reshape(y.shape)
