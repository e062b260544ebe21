"""The learned butterfly."""

import numpy as np
import pytest
import torch

from lswm_kernels._core.tensors import relative_error
from lswm_kernels.conv.layers import parameter_groups
from lswm_kernels.conv.layers.butterfly import Butterfly
from tests.conv.layers.oracle import FP32, FP64, every_kind, formula, gradients, make, sequence


def butterfly_layer(kind, max_len, dtype=torch.float64):
    return make(kind, max_len, dtype, bidirectional=True, butterfly=True)


def perturbed(module):
    for name, parameter in module.named_parameters():
        if "offsets" in name:
            torch.nn.init.normal_(parameter, std=0.2)
    return module


def cooley_tukey(x, matrices):
    """Decimation in frequency, by the book, with `matrices` in place of the small DFTs."""
    if not matrices:
        return x
    radix, size = len(matrices[0]), len(x)
    spectrum = np.zeros(size, complex)
    for k, row in enumerate(matrices[0] @ x.reshape(radix, -1)):
        twiddles = np.exp(-2j * np.pi * k * np.arange(len(row)) / size)
        spectrum[k::radix] = cooley_tukey(row * twiddles, matrices[1:])
    return spectrum


def matrices_of(transform):
    offsets = [torch.view_as_complex(offset.detach()).numpy() for offset in transform.offsets()]
    return [np.fft.fft(np.eye(len(offset))) + offset for offset in offsets]


@every_kind
@pytest.mark.parametrize(
    ("max_len", "length"), [(1, 4), (8, 8), (9, 5), (24, 24), (24, 25), (24, 100), (130, 130)]
)
def test_a_new_butterfly_is_the_fft_convolution(kind, max_len, length):
    layer, x = butterfly_layer(kind, max_len), sequence(2, length).requires_grad_()
    y, expected = layer(x), formula(layer, x)
    assert relative_error(y, expected) < FP64
    inputs = [x, layer.conv.kernel.weight, layer.conv.reverse_kernel.weight]
    for actual, wanted in zip(gradients(y, inputs), gradients(expected, inputs), strict=True):
        assert relative_error(actual, wanted) < FP64


def test_fp32():
    layer, x = butterfly_layer("longconv", 784, torch.float32), sequence(1, 784, torch.float32)
    assert relative_error(layer(x), formula(layer, x)) < FP32


@pytest.mark.parametrize(("max_len", "radices"), [(5, [10]), (128, [16, 16]), (300, [16, 16, 3])])
def test_learned_matrices_take_the_place_of_the_small_dfts(max_len, radices):
    butterfly = perturbed(Butterfly(max_len, dtype=torch.float64))
    assert [len(offset) for offset in butterfly.input_transform.offsets()] == radices
    z, kernel, reverse = torch.randn(3, max_len, dtype=torch.float64)
    signal, response = np.zeros((2, np.prod(radices)))
    signal[:max_len], response[:max_len], response[-max_len:] = z, kernel, reverse.flip(0)
    spectrum = cooley_tukey(signal, matrices_of(butterfly.input_transform))
    spectrum *= cooley_tukey(response, matrices_of(butterfly.kernel_transform))
    expected = torch.from_numpy(np.fft.ifft(spectrum).real[:max_len])
    y = butterfly(z[None, None], kernel[None], reverse[None])
    assert relative_error(y[0, 0], expected) < FP64


@every_kind
def test_padding_does_not_change_a_trained_butterfly(kind):
    layer, x, lengths = perturbed(butterfly_layer(kind, 16)), sequence(3, 50), [3, 17, 50]
    y = layer(x, lengths)
    for row, length in enumerate(lengths):
        assert relative_error(y[row, :length], layer(x[row : row + 1, :length])[0]) < FP64


def test_the_matrices_alone_can_learn_what_a_convolution_cannot():
    layer, x = butterfly_layer("longconv", 16), sequence(8, 16)
    with torch.no_grad():
        target = torch.func.functional_call(
            layer, {"conv.butterfly.input_transform.offsets.0": 0.2 * torch.randn(16, 16, 2)}, x
        )
    layer.requires_grad_(False).conv.butterfly.requires_grad_()
    optimizer, before = torch.optim.Adam(parameter_groups(layer, 0.02)), layer(x)
    for _ in range(40):
        optimizer.zero_grad()
        (layer(x) - target).square().mean().backward()
        optimizer.step()
    assert all(offset.any() for offset in layer.conv.butterfly.parameters())
    assert relative_error(layer(x), target) < relative_error(before, target) / 3


@every_kind
def test_it_is_refused_where_it_would_be_wrong(kind):
    with pytest.raises(ValueError, match="needs bidirectional=True"):
        make(kind, butterfly=True)
    with pytest.raises(ValueError, match="tied to its sampling rate"):
        butterfly_layer(kind, 8)(sequence(1, 4), rate=0.5)
