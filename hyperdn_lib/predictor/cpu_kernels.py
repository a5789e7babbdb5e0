"""Faster float32 versions of the three operations that dominate a ConvNeXt's training step on a CPU.

They are a 1×1 convolution, GELU, and the weight gradient of a depthwise convolution. Results differ from torch's only
by rounding.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import uint64
from numpy import float32 as f32
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hyperdn_lib.image.conversion import Array
from hyperdn_lib.utils.jit import jit_compile, jit_kernel

# Abramowitz and Stegun's formula 26.2.17 for the normal distribution's tail, whose error is under 1e-7.
TAIL_SCALE = f32(0.2316419)
TAIL_COEFFICIENTS = tuple(map(f32, [1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530, 0]))
EXP_COEFFICIENTS = tuple(f32(1 / math.factorial(power)) for power in range(6, -1, -1))
MIN_GELU_SIZE = 2**14  # torch is as fast for fewer values


@jit_kernel
def evaluate_polynomial(coefficients: tuple, x: f32) -> f32:
    value = f32(0)
    for coefficient in coefficients:
        value = value * x + coefficient
    return value


@jit_kernel
def compute_gelu(inputs: Array, outputs: Array, slopes: Array) -> None:
    """Write x·Φ(x) and its derivative for each value x. Polynomials replace exp and erf, which would not vectorise."""
    for i in range(uint64(len(inputs))):
        x = inputs[i]
        magnitude = min(abs(x), f32(6))
        density = evaluate_polynomial(EXP_COEFFICIENTS, magnitude * magnitude / f32(-32))
        for _ in range(4):  # exp(a) = exp(a/16)¹⁶
            density *= density
        density *= f32(1 / math.sqrt(2 * math.pi))
        tail = density * evaluate_polynomial(TAIL_COEFFICIENTS, f32(1) / (f32(1) + TAIL_SCALE * magnitude))
        probability = f32(1) - tail if x > 0 else tail
        outputs[i], slopes[i] = x * probability, probability + x * density


def view_flat(tensor: Tensor) -> Array:
    """Return the values of a tensor without gaps, in their order in memory."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).numpy()


class Gelu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor) -> Tensor:
        outputs, slopes = torch.empty_like(inputs), torch.empty_like(inputs)
        compute_gelu(*map(view_flat, (inputs, outputs, slopes)))
        context.save_for_backward(slopes)
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return gradients[0] * context.saved_tensors[0]


@jit_compile
def correlate_channels(padded: Array, gradient: Array, size: int) -> Array:
    """Return the size×size×C weight gradient, from a layer's padded inputs and its B×H×W×C output `gradient`."""
    batch_size, height, width, channel_count = gradient.shape
    padded_rows, rows = padded.reshape(batch_size, height + size - 1, -1), gradient.reshape(batch_size, height, -1)
    sums = np.zeros((size, size, width * channel_count), f32)
    for image in range(batch_size):
        for dy in range(size):
            for dx in range(size):
                total, shift = sums[dy, dx], uint64(dx * channel_count)
                for row in range(0, height, 3):  # three rows share each load and store of `total`
                    for j in range(uint64(len(total))):
                        total[j] += (
                            rows[image, row, j] * padded_rows[image, row + dy, j + shift]
                            + rows[image, row + 1, j] * padded_rows[image, row + dy + 1, j + shift]
                            + rows[image, row + 2, j] * padded_rows[image, row + dy + 2, j + shift]
                        )
    return sums.reshape(size, size, width, channel_count).sum(axis=2)


class DepthwiseConvolution(torch.autograd.Function):
    """A convolution of each channel with its own square kernel of odd size, which keeps the image's size."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(inputs, weight)
        return functional.conv2d(inputs, weight, bias, padding=weight.shape[-1] // 2, groups=len(weight))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (inputs, weight), gradient = context.saved_tensors, gradients[0].contiguous(memory_format=torch.channels_last)
        margin, extra_rows = weight.shape[-1] // 2, -inputs.shape[2] % 3
        input_gradient = functional.conv2d(gradient, weight.flip(2, 3), padding=margin, groups=len(weight))
        padded = functional.pad(inputs.permute(0, 2, 3, 1), (0, 0, margin, margin, margin, margin + extra_rows))
        rows = functional.pad(gradient.permute(0, 2, 3, 1), (0, 0, 0, 0, 0, extra_rows))
        sums = correlate_channels(padded.contiguous().numpy(), rows.contiguous().numpy(), weight.shape[-1])
        return input_gradient, torch.from_numpy(sums).permute(2, 0, 1)[:, None], rows.flatten(0, 2).sum(0)


def convolve(inputs: Tensor, weight: Tensor, bias: Tensor, *options: Any) -> Tensor:
    """Return `torch.conv2d` for the seven arguments that `nn.Conv2d` passes."""
    size, is_channels_last = weight.shape[-1], inputs.is_contiguous(memory_format=torch.channels_last)
    if weight.shape[2:] == (1, 1) and options == ((1, 1), (0, 0), (1, 1), 1):
        if is_channels_last:
            return functional.linear(inputs.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
        products = torch.baddbmm(bias[:, None], weight.flatten(1).expand(len(inputs), -1, -1), inputs.flatten(2))
        return products.unflatten(2, inputs.shape[2:])
    is_depthwise = weight.shape == (inputs.shape[1], 1, size, size) and size % 2 == 1
    if is_depthwise and options == ((1, 1), (size // 2, size // 2), (1, 1), len(weight)):
        return DepthwiseConvolution.apply(inputs, weight, bias)
    return torch.conv2d(inputs, weight, bias, *options)


class FastCpuKernels(TorchFunctionMode):
    """A context in which this thread's float32 CPU layers use the functions of this module, where they apply."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.conv2d, functional.gelu) and args and args[0].dtype == torch.float32:
            inputs = args[0]
            if function is torch.conv2d and len(args) == 7 and inputs.ndim == 4 and args[2] is not None:
                return convolve(*args)
            is_dense = inputs.is_contiguous() or inputs.is_contiguous(memory_format=torch.channels_last)
            is_exact = function is functional.gelu and (kwargs or {}).get("approximate", "none") == "none"
            if is_exact and is_dense and inputs.numel() >= MIN_GELU_SIZE:
                return Gelu.apply(inputs)
        return function(*args, **kwargs or {})
