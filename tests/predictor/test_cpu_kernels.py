"""The CPU kernels of the training step give torch's own values and gradients."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hyperdn_lib.predictor.cpu_kernels import FastCpuKernels
from hyperdn_lib.predictor.encoders import BUNDLED_BACKBONE, ConvNeXt


def assert_matches_torch(module, inputs, tolerance):
    results = []
    for context in (nullcontext(), FastCpuKernels()):
        with context:
            outputs = module(inputs.requires_grad_())
        weights = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0))
        results.append([outputs, *torch.autograd.grad((weights * outputs).sum(), [inputs, *module.parameters()])])
    for expected, actual in zip(*results, strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * float(expected.detach().abs().max()))


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize("stride", [1, 2])
def test_gelu_matches_torch(approximate, stride):
    assert_matches_torch(nn.GELU(approximate), torch.linspace(-12, 12, 2**16)[::stride], 1e-6)


@given(
    st.sampled_from([1, 2, 3, 7]),
    st.sampled_from([{}, {"stride": 2}, {"bias": False}, {"dilation": 2}]),
    st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 11), st.integers(1, 11)),
    st.booleans(),
    st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_convolution_matches_torch(size, options, shape, is_depthwise, memory_format):
    torch.manual_seed(0)
    padding, groups = size // 2 * options.get("dilation", 1), shape[1] if is_depthwise else 1
    layer = nn.Conv2d(shape[1], shape[1], size, padding=padding, groups=groups, **options)
    assert_matches_torch(layer, torch.randn(shape).contiguous(memory_format=memory_format), 1e-4)


def test_encoder_matches_torch():
    torch.manual_seed(0)
    assert_matches_torch(ConvNeXt(BUNDLED_BACKBONE, pretrained=True), torch.rand(3, 3, 40, 56), 1e-4)
