"""The layers' formulas in float64, as sums over positions, sharing no code with the package."""

import pytest
import torch
from torch.nn.functional import gelu

from lswm_kernels.conv.layers import H3Conv, LongConv

WIDTH = 6
# Each operator is held to 2e-6; a layer chains up to two of them with three matrix products.
FP32 = 5e-6
FP64 = 1e-12

KINDS = {
    "longconv": lambda *args, **options: LongConv(WIDTH, *args, **options),
    "longconv_channels": lambda *args, **options: LongConv(WIDTH, *args, channels=2, **options),
    "h3": lambda *args, **options: H3Conv(WIDTH, *args, **options),
    "h3_heads": lambda *args, **options: H3Conv(WIDTH, *args, head_dim=2, **options),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def make(kind, max_len=20, dtype=torch.float64, **options):
    """A layer whose kernels and skips, unlike new ones, all weigh heavily in its output."""
    layer = KINDS[kind](max_len, dtype=dtype, **options)
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            if name.endswith("kernel.weight"):
                parameter.normal_(std=max_len**-0.5)
            elif name.endswith("skip"):
                parameter.normal_()
            elif name.endswith("output_weight"):
                parameter.mul_(20)
    return layer


def sequence(batch, length, dtype=torch.float64):
    return torch.randn(batch, length, WIDTH, dtype=dtype)


def gradients(y, inputs):
    weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return torch.autograd.grad(y, inputs, weights)


def toeplitz(taps, delays):
    inside = (delays >= 0) & (delays < taps.shape[1])
    return taps[:, delays.clamp(0, taps.shape[1] - 1)] * inside


def mixing_matrix(weights, conv, length, squash):
    """[channel, output position, input position]"""
    delays = torch.arange(length)[:, None] - torch.arange(length)
    matrix = weights[f"{conv}.skip"][:, None, None] * (delays == 0)
    for name, lags in (("kernel", delays), ("reverse_kernel", -delays - 1)):
        if (taps := weights.get(f"{conv}.{name}.weight")) is not None:
            if squash:  # at a threshold of 0, this formula would lose a zero tap's gradient
                taps = taps.sign() * (taps.abs() - squash).relu()
            matrix = matrix + toeplitz(taps, lags)
    return matrix


def formula(layer, x):
    """A layer with direct kernels and no smoothing, differentiable in x and in its parameters."""
    weights = {name: parameter.double() for name, parameter in layer.named_parameters()}
    x = x.double()

    def mixing(conv):
        return mixing_matrix(weights, conv, x.shape[1], layer.options.squash)

    def linear(name, value):
        return value @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    if isinstance(layer, LongConv):
        names = ["conv", "conv_1", "conv_2"][: layer.channels]
        y = gelu(torch.cat([torch.einsum("hts,bsh->bth", mixing(name), x) for name in names], 2))
        value, gate = linear("output", y).chunk(2, -1)
        return value * gate.sigmoid()
    q, k, v = linear("qkv", x).chunk(3, -1)
    k = torch.einsum("hts,bsh->bth", mixing("key_conv"), k)
    q, k, v = (value.unflatten(-1, (-1, layer.head_dim)) for value in (q, k, v))
    attention = torch.einsum("bthi,bshi->bhts", q, k) * mixing("conv")
    return linear("output", torch.einsum("bhts,bshj->bthj", attention, v).flatten(2))
